"""What the driver is told, and what it asks for in return."""

from collections.abc import Sequence
from dataclasses import dataclass

from instep.errors import InstepError
from instep.events import Event
from instep.net.message import Message
from instep.plan import Progress

Pieces = Sequence[bytes | memoryview]


@dataclass(frozen=True)
class Received:
    member: str
    message: Message


@dataclass(frozen=True)
class Joined:
    """A worker with the right job has arrived after the start."""

    member: str
    gpu: int | None


@dataclass(frozen=True)
class Lost:
    member: str


@dataclass(frozen=True)
class Interrupted:
    """The user wants the run to end now, with a checkpoint."""


@dataclass(frozen=True)
class Tick:
    """Time has passed: the run starts, or `Driver.deadline` has come."""


Input = Received | Joined | Lost | Interrupted | Tick


@dataclass(frozen=True)
class Send:
    members: Sequence[str]
    message: Message


@dataclass(frozen=True)
class Dismiss:
    """End these workers for good. Each then comes back as `Lost`."""

    members: Sequence[str]


@dataclass(frozen=True)
class Save:
    progress: Progress
    snapshot: Pieces


@dataclass(frozen=True)
class Outcome:
    """What a run that reached its end has to show."""

    step: int
    digest: str
    model: Pieces


@dataclass(frozen=True)
class End:
    """With neither an outcome nor an error, the run only evaluated, or was interrupted."""

    outcome: Outcome | None = None
    error: InstepError | None = None


Action = Send | Dismiss | Save | End | Event
