"""A member's side of the protocol. It answers the driver at once, on the link's thread, and lays
out the work for the computing thread, which may be deep in a micro-batch meanwhile."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch

from instep.compute.layout import Layout
from instep.compute.tally import Tally
from instep.net.message import Message
from instep.plan import Plan
from instep.sync.control import messages as m
from instep.sync.control.tree import Forest, Node
from instep.sync.exchange import Exchanger

_LOOK_AHEAD = 256


@dataclass(frozen=True, eq=False)
class Piece:
    """A micro-batch to compute."""

    round: m.Round
    number: int
    last_try: bool
    following: list[int]  # What waits behind it.
    first_deal: list[int]  # The best guess at the next step's.


@dataclass(frozen=True)
class Total:
    """A round's sum, to be used once it is committed."""

    round: m.Round
    tally: Tally
    seconds: float


Order = Total | m.Restore | m.Export | m.Stop


class Desk:
    def __init__(
        self,
        name: str,
        plan: Plan,
        layout: Layout,
        device: torch.device,
        send: Callable[[Message], None],
    ) -> None:
        self._name, self._plan, self._layout, self._device = name, plan, layout, device
        self._send = send
        self._changed = threading.Condition()
        self._orders: deque[Order] = deque()  # These come first: the deal assumes that they ran.
        self._awaiting_state = False
        self._exchanger: Exchanger | None = None
        self._enter(None)

    def _enter(self, round_: m.Round | None) -> None:
        self._round = round_
        size = self._plan.micro_batches(*round_.batch) if round_ else 0
        self._forest: Forest[Tally] = Forest(size, Tally.absorb)
        self._queue: deque[tuple[int, bool]] = deque()
        self._first_deal: list[int] = []
        self._running: Piece | None = None
        self._total: Total | None = None

    def next(self) -> Order | Piece:
        """Wait for the computing thread's next task."""
        with self._changed:
            self._changed.wait_for(
                lambda: (self._orders or self._queue) and not self._awaiting_state
            )
            if self._orders:
                return self._orders.popleft()
            assert self._round is not None
            number, last_try = self._queue.popleft()
            following = [n for n, _ in islice(self._queue, _LOOK_AHEAD)]
            self._running = Piece(self._round, number, last_try, following, self._first_deal)
            return self._running

    def finish(self, piece: Piece, tally: Tally, seconds: float, moved_buffer: str | None) -> None:
        """Summing and saying so happen under one lock, so the driver knows which sums exist."""
        with self._changed:
            kept = self._running is piece
            if kept:
                self._forest.add(Node(piece.number, piece.number + 1), tally)
                self._running = None
            self._send(m.Done(piece.round, piece.number, seconds, kept, moved_buffer))

    def fail(self, piece: Piece, error: str) -> None:
        with self._changed:
            if self._running is piece:
                self._queue.clear()  # The driver is about to recall it.
                self._running = None
                self._send(m.Failed(piece.round, piece.number, error))

    def receive(self, message: m.ToMember) -> None:
        with self._changed:
            if isinstance(message, m.Deal | m.Reduce) and message.round != self._round:
                self._enter(message.round)
            self._receive(message)
            self._changed.notify()

    def _receive(self, message: m.ToMember) -> None:
        match message:
            case m.Deal(numbers=numbers):
                self._first_deal = self._first_deal or numbers
                self._queue += [(n, message.last_try) for n in numbers if not self._forest.holds(n)]
            case m.Recall():
                self._recall(set(message.numbers))
                self._send(m.Recalled(message.round))
            case m.Reduce() if self._exchanger:
                self._exchanger.submit(message, self._forest.values)
            case m.Commit() if self._total:
                self._orders.append(self._total)
                self._enter(None)
            case m.Regroup():
                self._regroup(message)
            case m.Publish() if self._exchanger:
                self._exchanger.store.deliver(message.key, message.value)
            case m.Export():
                self._orders.append(message)
            case m.AwaitState():
                self._awaiting_state = True
            case m.Restore() | m.Stop():
                self._orders.appendleft(message)
                self._awaiting_state = False
            case _:
                raise RuntimeError(f"the driver sent {message} out of turn")

    def _recall(self, numbers: set[int]) -> None:
        self._queue = deque(item for item in self._queue if item[0] not in numbers)
        if self._running and self._running.number in numbers:
            self._running = None

    def _regroup(self, message: m.Regroup) -> None:
        if self._exchanger:
            self._exchanger.abandon()
        self._total = None
        self._exchanger = Exchanger(
            self._name, message, self._layout, self._device, self._send, self._reduced
        )
        self._exchanger.start()

    def _reduced(self, order: m.Reduce, generation: int, tally: Tally, seconds: float) -> None:
        with self._changed:
            if self._exchanger and self._exchanger.generation == generation:
                self._total = Total(order.round, tally, seconds)
                self._send(m.Reduced(order.round, generation))
