"""Fetching state from members: for a newcomer, for a checkpoint, and at the end of the run.

A member answers an `Export` in turn with its commits, so the answer shows the state as of the last
commit that was sent before the request.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from instep.errors import RunError
from instep.events import Log
from instep.plan import Progress
from instep.sync.control.actions import Action, Dismiss, Outcome, Pieces, Save, Send
from instep.sync.control.messages import Export, Exported, Restore
from instep.sync.control.roster import Roster

_CHECKPOINT_SECONDS = 300.0
_LAST_CALL_SECONDS = 2.0


@dataclass(frozen=True)
class Saving:
    """A run with a folder saves every five minutes, at its end, and after every `every` steps."""

    every: int | None = None


@dataclass
class _Request:
    donor: str
    what: Literal["snapshot", "model", "digest"]
    newcomers: list[str] | None = None
    progress: Progress | None = None


class Keeper:
    def __init__(
        self,
        roster: Roster,
        progress: Progress,
        saving: Saving | None,
        emit: Callable[[Action], None],
        now: float,
    ) -> None:
        self._roster, self._progress, self._saving, self._emit = roster, progress, saving, emit
        self._requests: dict[int, _Request] = {}
        self._count = 0
        self._saved: tuple[int, int] | None = (progress.step, progress.evaluated)
        self._saved_at = now
        self._model: Pieces | None = None
        self._digests: dict[str, str] = {}
        self.deadline: float | None = None

    @property
    def saving(self) -> bool:
        return any(request.progress for request in self._requests.values())

    def checkpoint_due(self, ending: bool, now: float) -> bool:
        step = self._progress.step
        if self._saving is None or self._saved == (step, self._progress.evaluated):
            return False
        if ending or self._saved is None or now - self._saved_at >= _CHECKPOINT_SECONDS:
            return True
        return self._saving.every is not None and step % self._saving.every == 0

    def checkpoint(self, now: float) -> None:
        self._saved, self._saved_at = (self._progress.step, self._progress.evaluated), now
        self._ask(_Request(self._roster.donor(), "snapshot", progress=copy.copy(self._progress)))

    def equip(self, newcomers: list[str]) -> None:
        self._ask(_Request(self._roster.donor(), "snapshot", newcomers=newcomers))

    def outcome(self, now: float) -> Outcome | None:
        """Ask for the model and for every member's digest, and return the outcome once they are
        in. A member that lags is given until `deadline`."""
        if self._model is None and not any(r.what == "model" for r in self._requests.values()):
            self._ask(_Request(self._roster.donor(), "model"))
        asked = {r.donor for r in self._requests.values() if r.what != "snapshot"}
        for member in self._roster.with_state():
            if member not in asked and member not in self._digests:
                asked.add(member)
                self._ask(_Request(member, "digest"))
        if self._model is None or self.saving:
            return None
        self.deadline = self.deadline or now + _LAST_CALL_SECONDS
        if asked and now < self.deadline:
            return None
        if len(set(self._digests.values())) > 1:
            found = ", ".join(f"{m} has {d[:12]}" for m, d in sorted(self._digests.items()))
            raise RunError(
                f"the workers ended with different weights ({found}): something in the job "
                "changes the model outside the optimizer, or draws from a generator of its own"
            )
        return Outcome(self._progress.step, next(iter(self._digests.values())), self._model)

    def exported(self, message: Exported, before_saving: Callable[[], None]) -> None:
        request = self._requests.pop(message.request)
        if message.error is not None:
            self._give_up(request, message.error)
        elif request.progress is not None:
            before_saving()  # No checkpoint may be ahead of the records.
            self._emit(Save(request.progress, message.pieces))
        elif request.newcomers is not None:
            self._emit(Send(request.newcomers, Restore("snapshot", pieces=message.pieces)))
        else:
            assert message.digest is not None
            self._digests[request.donor] = message.digest
            if request.what == "model":
                self._model = message.pieces

    def lost(self, member: str) -> None:
        for number in [n for n, request in self._requests.items() if request.donor == member]:
            request = self._requests.pop(number)
            if request.newcomers is not None:
                self.equip(request.newcomers)
            elif request.progress is not None:
                self._saved = None

    def _ask(self, request: _Request) -> None:
        self._count += 1
        self._requests[self._count] = request
        self._emit(Send([request.donor], Export(self._count, request.what)))

    def _give_up(self, request: _Request, error: str) -> None:
        """An optimizer whose state cannot be stored still trains, on the members it has."""
        if request.newcomers is not None:
            self._emit(Dismiss(request.newcomers))
        self._saving = None
        self._emit(Log("WARNING", f"there can be no checkpoints and no new workers: {error}"))
