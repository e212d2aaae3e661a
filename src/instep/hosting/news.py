"""What a host learns of its workers, how it ends one, and what a run ends with."""

from collections.abc import Sequence
from dataclasses import dataclass

from instep.net.message import Message


@dataclass(frozen=True)
class Arrived:
    """These workers of the host's own have loaded the job."""

    members: Sequence[str]


@dataclass(frozen=True)
class Received:
    member: str
    message: Message


@dataclass(frozen=True)
class Lost:
    member: str


@dataclass(frozen=True)
class Deserted:
    """The host has no worker left, and will start none."""


@dataclass(frozen=True)
class Dismiss:
    """End a worker, which then comes back as `Lost`."""

    member: str
    reason: str
    replace: bool = False


@dataclass(frozen=True)
class Outcome:
    """What a run that reached its end has to show."""

    step: int
    digest: str
    exact: bool
    model: Sequence[bytes | memoryview]


News = Arrived | Received | Lost | Deserted
