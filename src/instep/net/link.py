"""Typed messages between one hub and its spokes, over ZeroMQ with CURVE.

Messages from one sender arrive once and in order, or the link is reported closed; it is never
reopened. Both ends derive their keys from one secret, so without it nothing gets in or can be read.
"""

import contextlib
import hashlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from instep.net.message import Message, Parcel

_PIECE_BYTES = 4 * 2**20
_LARGEST_FRAME = 64 * 2**20


class Hub:
    """The listening end, for use by one thread. Only `wake` may be called from others."""

    def __init__(self, secret: bytes, incoming: Any, timeout: float) -> None:
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._context = zmq.Context()
        self._spoke_key = z85.decode(_key_pair(secret, "spoke")[0])
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._socket = _open(self._context, zmq.ROUTER)
        self._socket.curve_server = True
        self._socket.curve_secretkey = _key_pair(secret, "hub")[1]
        # ZeroMQ's own threads ask and answer these, so a busy interpreter is not taken for dead.
        self._socket.heartbeat_ivl = _milliseconds(timeout / 5)
        self._socket.heartbeat_timeout = _milliseconds(timeout)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.bind("tcp://127.0.0.1:*")
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._bell = _Bell()
        self._poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._gate, self._bell.descriptor):
            self._poller.register(source, zmq.POLLIN)
        self._names: dict[int, str] = {}  # The monitor knows a spoke only by its descriptor.

    def send(self, names: Iterable[str], message: Message) -> None:
        """Never waits. What is sent to a spoke that is gone is dropped."""
        frames = _encode(message)
        for name in names:
            self._socket.send_multipart([name.encode(), *frames], copy=False)

    def receive(self, timeout: float | None) -> list[tuple[str, Message | None]]:
        """What has arrived, waiting up to `timeout` for it. None says that a link has closed."""
        ready = dict(self._poller.poll(None if timeout is None else _milliseconds(timeout)))
        if self._bell.descriptor in ready:
            self._bell.clear()
        if self._gate in ready:
            self._answer_gate()
        # A descriptor's closing is announced before its reuse, so these are read first.
        closed = self._closed() if self._monitor in ready else []
        arrived: list[tuple[str, Message | None]] = []
        while int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            sender, *frames = self._socket.recv_multipart(copy=False)
            name = sender.bytes.decode()
            descriptor = int(frames[0].get(zmq.SRCFD))
            if self._names.get(descriptor) != name and name not in closed:
                closed += self._closed()
                self._names[descriptor] = name
            arrived.append((name, _decode(self._decoder, frames)))
        return arrived + [(name, None) for name in closed]

    def wake(self) -> None:
        self._bell.ring()

    def close(self) -> None:
        self._context.destroy(linger=0)
        self._bell.close()

    def _closed(self) -> list[str]:
        names = []
        while self._monitor.poll(0):
            descriptor = int(recv_monitor_message(self._monitor)["value"])
            if descriptor in self._names:
                names.append(self._names.pop(descriptor))
        return names

    def _answer_gate(self) -> None:
        """ZeroMQ's authentication protocol (RFC 27): admit only the key that the secret gives."""
        version, request, *_, key = self._gate.recv_multipart()
        status = b"200" if key == self._spoke_key else b"400"
        self._gate.send_multipart([version, request, status, b"", b"", b""])


class Spoke:
    """The dialling end. Any thread may `send`; one thread must `serve`."""

    def __init__(self, address: str, secret: bytes, name: str, incoming: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._context = zmq.Context()
        self._socket = _open(self._context, zmq.DEALER)
        self._socket.routing_id = name.encode()
        self._socket.curve_serverkey = _key_pair(secret, "hub")[0]
        self._socket.curve_publickey, self._socket.curve_secretkey = _key_pair(secret, "spoke")
        self._socket.reconnect_ivl = -1
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._socket.connect(address)
        self._outbox: deque[list[Any]] = deque()
        self._bell = _Bell()

    def send(self, message: Message) -> None:
        """Never waits."""
        self._outbox.append(_encode(message))
        self._bell.ring()

    def serve(self, deliver: Callable[[Any], None]) -> None:
        """Carry messages both ways until the link closes."""
        poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._bell.descriptor):
            poller.register(source, zmq.POLLIN)
        while self._monitor not in (ready := dict(poller.poll())):
            if self._bell.descriptor in ready:
                self._bell.clear()
            if self._socket in ready:
                deliver(_decode(self._decoder, self._socket.recv_multipart(copy=False)))
            with contextlib.suppress(zmq.Again):  # Only a closed link refuses a message.
                while self._outbox:
                    self._socket.send_multipart(self._outbox.popleft(), zmq.NOBLOCK, copy=False)
        self._context.destroy(linger=0)


class _Bell:
    """Wakes a poll from another thread or from a signal handler."""

    def __init__(self) -> None:
        self.descriptor, self._rope = os.pipe()
        os.set_blocking(self._rope, False)
        self._lock = threading.RLock()  # Keeps a late ring from a descriptor that was reused.
        self._open = True

    def ring(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._open:
                os.write(self._rope, b"\0")

    def clear(self) -> None:
        os.read(self.descriptor, 65536)

    def close(self) -> None:
        with self._lock:
            self._open = False
        os.close(self._rope)
        os.close(self.descriptor)


def _open(context: "zmq.Context[Any]", kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = 0  # The protocol bounds what is in flight; drop nothing.
    socket.maxmsgsize = _LARGEST_FRAME
    socket.linger = 0
    return socket


def _key_pair(secret: bytes, role: str) -> tuple[bytes, bytes]:
    private = z85.encode(hashlib.blake2b(role.encode(), key=secret, digest_size=32).digest())
    return zmq.curve_public(private), private


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(max(seconds * 1000, 0), 2**31 - 1))


def _encode(message: Message) -> list[Any]:
    if not isinstance(message, Parcel):
        return [msgspec.msgpack.encode(message)]
    frames: list[Any] = [msgspec.msgpack.encode(msgspec.structs.replace(message, pieces=[]))]
    for piece in (memoryview(piece) for piece in message.pieces):
        frames += [piece[at : at + _PIECE_BYTES] for at in range(0, len(piece), _PIECE_BYTES)]
    return frames


def _decode(decoder: "msgspec.msgpack.Decoder[Any]", frames: list[zmq.Frame]) -> Message:
    message: Message = decoder.decode(frames[0].buffer)
    if isinstance(message, Parcel):
        return msgspec.structs.replace(message, pieces=[frame.buffer for frame in frames[1:]])
    return message
