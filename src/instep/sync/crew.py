"""The launcher's workers as the driver sees them: started, admitted, heard, replaced, ended."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from instep.errors import InstepError, JobError, RunError
from instep.events import Log
from instep.launch.local import Exited, Pool
from instep.launch.machine import count_cores, count_gpus, worker_environment
from instep.launch.source import HandedOver, Source
from instep.net.link import Hub
from instep.net.message import Message
from instep.state.folder import difference
from instep.sync.control import messages as m
from instep.sync.control.actions import Input, Joined, Lost, Received
from instep.sync.control.driver import error_of
from instep.sync.options import Options
from instep.sync.orders import Orders

_MOST_RESTARTS = 3  # In a row, of workers that each lived less than
_SHORT_LIFE = 60.0  # seconds.
_GOODBYE_SECONDS = 1.0


@dataclass
class _Seat:
    gpu: int | None
    started: float
    restarts: int
    admitted: bool = False
    dismissed: bool = False
    unlinked: bool = False


class Crew:
    def __init__(self, source: Source, options: Options, log: Callable[[Log], None]) -> None:
        self._source, self._options, self._log = source, options, log
        self._secret = secrets.token_bytes(32)
        self._hub = Hub(self._secret, m.ToDriver, options.timeout)
        self._exits: deque[Exited] = deque()
        self._pool = Pool(
            "instep.sync.process",
            worker_environment(options.threads),
            [source.descriptor] if isinstance(source, HandedOver) else [],
            self._notice,
        )
        self._seats: dict[str, _Seat] = {}
        self._started = 0
        self._facts: m.Facts | None = None
        self._assembled = False
        self.send, self.wake = self._hub.send, self._hub.wake

    def start(self) -> None:
        gpus, options = count_gpus(), self._options
        for slot in range(options.workers or gpus or max(count_cores() // options.threads, 1)):
            self._start(slot % gpus if gpus else None, restarts=0)

    def assemble(self, check: Callable[[], None]) -> tuple[m.Facts, dict[str, int | None]]:
        """Wait until each worker has loaded the job or died. `check` may raise to stop the wait."""
        while any(not seat.admitted or seat.unlinked for seat in self._seats.values()):
            check()
            self.poll(None)
        if not self._seats or self._facts is None:
            raise RunError("every worker died while it loaded the job")
        self._assembled = True
        return self._facts, {name: seat.gpu for name, seat in self._seats.items()}

    def poll(self, timeout: float | None) -> list[Input]:
        inputs: list[Input] = []
        for name, message in self._hub.receive(timeout):
            if isinstance(message, m.Logs):
                for record in message.records:
                    self._log(record)
            elif (seat := self._seats.get(name)) is None:
                continue
            elif message is None:
                seat.unlinked = True
                silence = f"gave no sign of life for {self._options.timeout:g} s, and was ended"
                self._pool.kill_if_it_lingers(name, silence)
                inputs.append(Lost(name))
            elif seat.admitted:
                inputs.append(Received(name, message))
            elif self._admit(name, seat, message):
                inputs.append(Joined(name, seat.gpu))
        while self._exits:
            exited = self._exits.popleft()
            self._replace(exited)
            inputs.append(Lost(exited.name))
        return inputs

    def dismiss(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._seats:
                self._seats[name].dismissed = True
                self._pool.kill(name)

    def close(self) -> None:
        """Collect the workers' last log records, but wait for none that is busy."""
        try:
            waiting = {n for n, seat in self._seats.items() if seat.admitted and not seat.unlinked}
            self.send(waiting, m.Stop())
            deadline = time.monotonic() + _GOODBYE_SECONDS
            while waiting and (left := deadline - time.monotonic()) > 0:
                for name, message in self._hub.receive(left):
                    for record in message.records if isinstance(message, m.Logs) else ():
                        self._log(record)
                    if message is None or isinstance(message, m.Goodbye):
                        waiting.discard(name)
        finally:
            self._pool.close()
            self._hub.close()

    def _start(self, gpu: int | None, restarts: int) -> str:
        name = f"w{self._started}"  # Never used again, so no message can be taken for another's.
        self._started += 1
        orders = Orders(
            name, self._hub.address, self._secret, gpu, self._options.threads, self._source
        )
        self._pool.start(name, msgspec.to_builtins(orders))
        self._seats[name] = _Seat(gpu, time.monotonic(), restarts)
        return name

    def _admit(self, name: str, seat: _Seat, message: Message) -> bool:
        """A bad job ends a run that is starting. Later it only costs the newcomer its place."""
        try:
            if isinstance(message, m.Fatal):
                raise error_of(message)
            assert isinstance(message, m.Hello)
            self._facts = self._facts or message.facts
            _check_alike(self._facts, message.facts)
            seat.admitted = True
        except InstepError as error:
            if not self._assembled:
                raise
            self._log(Log("WARNING", f"{name} cannot join: {error}"))
            self.dismiss([name])
        return seat.admitted

    def _replace(self, exited: Exited) -> None:
        seat = self._seats.pop(exited.name)
        if seat.dismissed:
            return
        news = f"{exited.name} {exited.how}"
        restarts = seat.restarts if time.monotonic() - seat.started < _SHORT_LIFE else 0
        if self._assembled and self._seats and restarts < _MOST_RESTARTS:
            news += f"; {self._start(seat.gpu, restarts + 1)} starts in its place"
        self._log(Log("WARNING", news))

    def _notice(self, news: Log | Exited) -> None:
        if isinstance(news, Log):
            self._log(news)
        else:
            self._exits.append(news)
            self.wake()


def _check_alike(first: m.Facts, other: m.Facts) -> None:
    found = difference(first.identity, other.identity)
    found = found or difference(msgspec.to_builtins(first.plan), msgspec.to_builtins(other.plan))
    if found:
        raise JobError(f"two workers loaded different jobs: {found}")
    if first.digest != other.digest:
        raise JobError(
            "two workers built different initial weights: the job's model must draw its random "
            "numbers from torch's, NumPy's or `random`'s global generator, or from a seeded one"
        )
