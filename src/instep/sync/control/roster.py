"""Who the members are, which generation they form, and how far behind each one is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from instep.errors import RunError
from instep.sync.control.actions import Action, Send
from instep.sync.control.messages import AwaitState, Broken, Regroup

_MOST_BREAKS = 5  # Of groups in a row, with no member lost to explain them.
_BACKLOG_BYTES = 256 * 2**20  # Of totals that a member has yet to apply.
_BACKLOG_ROUNDS = (2, 256)


@dataclass
class _Member:
    gpu: int | None
    has_state: bool = True
    backlog: int = 0  # Commits that it has not applied.


class Roster:
    def __init__(
        self, gpus: Mapping[str, int | None], gradient_bytes: int, emit: Callable[[Action], None]
    ) -> None:
        self._members = {name: _Member(gpu) for name, gpu in gpus.items()}
        self._arriving: dict[str, _Member] = {}
        self._emit = emit
        least, most = _BACKLOG_ROUNDS
        self._most_backlog = min(max(_BACKLOG_BYTES // max(gradient_bytes, 1), least), most)
        self._breaks = 0
        self.generation = 0
        self.regroup()

    def __contains__(self, name: str) -> bool:
        return name in self._members

    @property
    def names(self) -> list[str]:
        """By rank."""
        return list(self._members)

    @property
    def overloaded(self) -> bool:
        """Whether the run must wait for a member to catch up, to bound that member's memory."""
        return any(member.backlog >= self._most_backlog for member in self._members.values())

    def with_state(self, backlog: int | None = None) -> list[str]:
        """The members that can work, and are at most `backlog` commits behind."""
        return [
            name
            for name, member in self._members.items()
            if member.has_state and (backlog is None or member.backlog <= backlog)
        ]

    def donor(self) -> str:
        return min(self.with_state(), key=lambda name: self._members[name].backlog)

    def arrived(self, name: str, gpu: int | None) -> None:
        self._arriving[name] = _Member(gpu, has_state=False)

    def admit(self) -> list[str]:
        """Newcomers receive every total from here on, and apply them once they have the state."""
        names = list(self._arriving)
        if names:
            self._members |= self._arriving
            self._arriving = {}
            self._emit(Send(names, AwaitState()))
            self.regroup()
        return names

    def restored(self, name: str) -> None:
        self._members[name].has_state = True

    def remove(self, name: str) -> bool:
        """Returns whether it was a member."""
        self._arriving.pop(name, None)
        if self._members.pop(name, None) is None:
            return False
        self._breaks = 0
        return True

    def broken(self, name: str, message: Broken) -> None:
        self._breaks += 1
        if self._breaks >= _MOST_BREAKS:
            raise RunError(f"the workers cannot exchange tensors. {name} says: {message.error}")

    def regroup(self) -> None:
        self.generation += 1
        gpus = {member.gpu for member in self._members.values()}
        nccl = None not in gpus and len(gpus) == len(self._members)  # NCCL wants a GPU each.
        self._emit(Send(self.names, Regroup(self.generation, self.names, nccl)))

    def committed(self) -> None:
        self._breaks = 0
        for member in self._members.values():
            member.backlog += 1

    def applied(self, name: str) -> None:
        self._members[name].backlog -= 1
