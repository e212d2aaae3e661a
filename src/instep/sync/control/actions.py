"""What a host's logic is told, and what it asks for in return."""

from collections.abc import Sequence
from dataclasses import dataclass

from instep.events import Event
from instep.hosting.news import Arrived as Arrived
from instep.hosting.news import Deserted as Deserted
from instep.hosting.news import Dismiss as Dismiss
from instep.hosting.news import End as End
from instep.hosting.news import Input as Input
from instep.hosting.news import Interrupted as Interrupted
from instep.hosting.news import Logged as Logged
from instep.hosting.news import Lost as Lost
from instep.hosting.news import Outcome as Outcome
from instep.hosting.news import Pieces as Pieces
from instep.hosting.news import Received as Received
from instep.hosting.news import Save as Save
from instep.hosting.news import Send as Send
from instep.net.peers import Dial, HangUp, Say


@dataclass(frozen=True)
class Recover:
    """Send these workers the state that the host has stored, if it has any."""

    members: Sequence[str]


Action = Send | Dismiss | Recover | Save | End | Dial | Say | HangUp | Event
