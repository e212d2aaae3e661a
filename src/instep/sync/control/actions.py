"""What a host's logic is told, and what it asks for in return."""

from collections.abc import Sequence
from dataclasses import dataclass

from instep.errors import InstepError
from instep.events import Event, Log
from instep.hosting.news import Arrived as Arrived
from instep.hosting.news import Deserted as Deserted
from instep.hosting.news import Dismiss as Dismiss
from instep.hosting.news import Lost as Lost
from instep.hosting.news import Outcome as Outcome
from instep.hosting.news import Received as Received
from instep.net.message import Message
from instep.net.peers import Closed, Dial, HangUp, Heard, Say
from instep.plan import Progress

Pieces = Sequence[bytes | memoryview]


@dataclass(frozen=True)
class Logged:
    """By the host's own workers."""

    records: list[Log]


@dataclass(frozen=True)
class Interrupted:
    """The user wants this host to leave now, with a checkpoint."""


Input = Arrived | Received | Lost | Deserted | Logged | Heard | Closed | Interrupted


@dataclass(frozen=True)
class Send:
    members: Sequence[str]
    message: Message


@dataclass(frozen=True)
class Recover:
    """Send these workers the state that the host has stored, if it has any."""

    members: Sequence[str]


@dataclass(frozen=True)
class Save:
    progress: Progress
    snapshot: Pieces


@dataclass(frozen=True)
class End:
    """With neither an outcome nor an error, the run only evaluated, or was interrupted."""

    outcome: Outcome | None = None
    error: InstepError | None = None


Action = Send | Dismiss | Recover | Save | End | Dial | Say | HangUp | Event
