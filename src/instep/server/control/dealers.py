"""Two ways to deal: one batch shared among the trainers, or a stream of whole batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from instep.events import Log
from instep.hosting.speeds import share_out
from instep.plan import Plan, Progress
from instep.server.control.leases import Lease, Leases, Work
from instep.server.settings import ParameterServer

_CALM_STEPS = 4  # Without a moved buffer, before trainers work side by side again.


class MovedBuffers:
    """Changes to a buffer other than BatchNorm's cannot be combined, unless the job says how.
    While one moves, trainers take turns."""

    def __init__(self, log: Callable[[Log], None]) -> None:
        self._log = log
        self.step: int | None = None  # The last in which one did.

    def lately(self, step: int) -> bool:
        return self.step is not None and step <= self.step + _CALM_STEPS

    def note(self, name: str, step: int) -> None:
        if self.step is None:
            note = (
                f"the forward pass changes the buffer {name}. To keep it as a plain loop would, "
                "only one trainer works at a time. The job's merge_buffer avoids that."
            )
            self._log(Log("WARNING", note))
        self.step = step


class Shared:
    """The micro-batches of one step or evaluation, in consecutive runs that are sized by speed."""

    def __init__(
        self, leases: Leases, work: Work, count: int, step: int, moved: MovedBuffers
    ) -> None:
        self._leases, self._work, self._count = leases, work, count
        self._step, self._moved = step, moved
        self.parts: list[list[Any]] = []  # What a summary is made of.

    def deal(self) -> None:
        leases, (kind, batch) = self._leases, self._work
        for lease in list(leases.open.values()):
            if lease.done and lease.done.moved:
                self._moved.note(lease.done.moved, batch)
                if len(lease.numbers) < self._count:
                    leases.recall(leases.open.values())
        for gap in self._gaps():
            if not (idle := leases.idle(self._work)):
                return
            speeds = leases.speeds[kind]
            if kind == "train" and self._moved.lately(batch):
                shares = {min(idle, key=speeds.costs(idle).__getitem__): len(gap)}
            elif len(gap) == self._count:
                shares = speeds.first_deal(len(gap), idle)
            else:
                shares = share_out(len(gap), speeds.costs(idle), {})
            for trainer, share in shares.items():
                numbers, gap = gap[:share], gap[share:]
                if numbers:
                    then = batch + 1 if kind == "train" else None
                    leases.grant(Lease(trainer, self._work, numbers, self._step), then, self.parts)

    def ready(self) -> list[Lease]:
        leases = self._in_order()
        return leases if not self._gaps() and all(lease.done for lease in leases) else []

    def _in_order(self) -> list[Lease]:
        return sorted(self._leases.open.values(), key=lambda lease: lease.numbers.start)

    def _gaps(self) -> list[range]:
        runs = [range(0), *(x.numbers for x in self._in_order()), range(self._count, self._count)]
        return [range(a.stop, b.start) for a, b in itertools.pairwise(runs) if a.stop < b.start]


class Stream:
    """Each trainer takes a whole batch, and pushes are applied in the order that they come.

    A lease is due at the last step that keeps its staleness within the bound. A batch is dealt, or
    a push applied, only if all leases can then still be applied in time, earliest first. So the
    bound holds without any push being thrown away.
    """

    def __init__(
        self, leases: Leases, plan: Plan, settings: ParameterServer, moved: MovedBuffers
    ) -> None:
        self._leases, self._plan, self._settings, self._moved = leases, plan, settings, moved
        self.progress = Progress()
        self._promised: dict[str, int] = {}  # The batch that each trainer is loading ahead.

    def deal(self) -> None:
        leases, step, moved = self._leases, self.progress.step, self._moved
        stale = [x for x in leases.open.values() if moved.step and x.read < moved.step]
        leases.recall(lease for lease in stale if lease.done and lease.done.moved)
        holders = {lease.trainer for lease in leases.open.values()}
        idle = [trainer for trainer in leases.idle() if trainer not in holders]
        self._promised = {t: b for t, b in self._promised.items() if t in holders or t in idle}
        due = step + 1 + self._bound()
        for trainer in sorted(idle, key=lambda trainer: self._promised.get(trainer, math.inf)):
            dues = [due, *(lease.due for lease in leases.open.values())]
            if step + len(dues) > self._horizon() or not _in_time(dues, step):
                return
            if (batch := self._batch_for(trainer)) is not None:
                numbers = range(self._plan.micro_batches("train", batch))
                taken = {batch, *self._promised.values()}
                then = next((b for b in self._waiting(self._plan.steps) if b not in taken), None)
                if then is not None:
                    self._promised[trainer] = then
                leases.grant(Lease(trainer, ("train", batch), numbers, step, due), then)

    def ready(self) -> list[Lease]:
        leases, step = list(self._leases.open.values()), self.progress.step
        for lease in sorted((x for x in leases if x.done), key=lambda x: (x.due, x.id)):
            if _in_time((other.due for other in leases if other is not lease), step + 1):
                if lease.done and lease.done.moved:
                    self._moved.note(lease.done.moved, step + 1)
                return [lease]
        return []

    def _bound(self) -> float:
        settings = self._settings
        if self._moved.lately(self.progress.step + 1):
            return 0
        if settings.consistency == "hogwild":
            return math.inf
        return 2 * len(self._leases.trainers) if settings.staleness is None else settings.staleness

    def _horizon(self) -> int:
        """An evaluation sees the model after all batches up to its step, and no other."""
        every, steps = self._plan.eval_every, self._plan.steps
        return steps if every is None else min((self.progress.step // every + 1) * every, steps)

    def _batch_for(self, trainer: str) -> int | None:
        promised = self._promised.pop(trainer, None)
        others = set(self._promised.values())
        most = len(others) + len(self.progress.owed) + 2
        waiting = itertools.islice(self._waiting(self._horizon()), most)
        able = [batch for batch in waiting if trainer in self._leases.idle(("train", batch))]
        # One that went back to the queue comes before the promised one, which keeps the order.
        free = [batch for batch in able if batch not in others]
        overtaken = free and promised in free and free[0] in self.progress.owed
        return promised if promised in free and not overtaken else next(iter(free or able), None)

    def _waiting(self, last: int) -> Iterator[int]:
        """The batches up to `last` that are neither applied nor leased, in order."""
        leased = {lease.work[1] for lease in self._leases.open.values()}
        fresh = range(self.progress.step + len(self.progress.owed) + 1, last + 1)
        batches = itertools.chain(self.progress.owed, fresh)
        return (batch for batch in batches if batch <= last and batch not in leased)


def count_batch(progress: Progress, batch: int) -> None:
    """Make the next step of `batch`. Earlier batches that it overtakes are owed."""
    highest = progress.step + len(progress.owed)
    owed = (*progress.owed, *range(highest + 1, batch))
    progress.step, progress.owed = progress.step + 1, tuple(b for b in owed if b != batch)


def _in_time(dues: Iterable[float], step: int) -> bool:
    return all(due >= step + turn for turn, due in enumerate(sorted(dues), start=1))
