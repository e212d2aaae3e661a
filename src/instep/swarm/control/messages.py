"""All that peers say to each other.

One peer *leads*, as `net/membership.py` decides. It adds up the peers' progress (`Report`, `View`)
and calls *rounds*: once the peers are `Ready` it has them `Reduce`, and when all hold the mean it
lets them use it (`Commit`). Every seated peer takes part in every round, on a thread of its own,
with or without a contribution. So a peer that is busy misses nothing, and applies the means later.
"""

import enum
from typing import Any, NamedTuple

import msgspec

from instep.events import Log
from instep.net.message import Message, Parcel
from instep.net.peers import Peer


class Card(msgspec.Struct, frozen=True):
    """A peer as the others know it. Its name ends with a hash of its key."""

    peer: Peer
    machine: str
    bandwidth: float | None = None  # Mbit/s.
    auxiliary: bool = False


class Enrol(Message, frozen=True):
    card: Card
    key: bytes
    signature: bytes  # Of the link's name and the leader's, so it is good for no other link.


class Welcome(Message, frozen=True):
    pass


class Rejected(Message, frozen=True):
    """The answer to a `Report` or an `Offer` that does not fit the swarm."""

    reason: str


class Notice(Message, frozen=True):
    log: Log


# Progress. A report names no peer: it counts for the one whose link it came over.


class Report(Message, frozen=True, kw_only=True):
    serial: int
    target: int | None  # An observer may leave it to the swarm.
    observer: bool = False
    optimizing: bool = False  # Its epochs are an `Optimizer`'s rounds.
    epoch: int = 0
    samples: int = 0
    batch: int = 0  # The size of its last batch, and so probably of the one that it now begins.
    speed: float = 0.0  # Samples a second.
    expiry: float = 60.0
    waiting: bool = False  # For a verdict, before it begins another batch.


class Verdict(enum.Enum):
    GO = "go"
    HOLD = "hold"  # The batches that others have begun will fill the epoch.
    CLOSE = "close"


class View(Message, frozen=True, kw_only=True):
    serial: int = -1  # Of the receiver's last report that it includes.
    verdict: Verdict = Verdict.GO
    target: int | None = None
    epoch: int = 0
    samples: int = 0
    batches: int = 0  # The sum of all peers' batch sizes.
    peers: int = 0
    outbound_only: int = 0
    speed: float = 0.0


# Rounds.


class Slot(msgspec.Struct, frozen=True):
    """A tensor that may be averaged.

    A *change* is a gradient or the way that a parameter has come, and counts as zero for a
    contributor that lacks it. Anything else is averaged over those that have it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    change: bool
    compressed: bool


class Schema(msgspec.Struct, frozen=True, kw_only=True):
    slots: list[Slot]
    compression: str | None = None
    group_size: int | None = None
    in_step: bool = True  # Every peer applies every round, and one that cannot is given the state.
    most_backlog: int = 4  # Rounds whose means a peer may hold unapplied.
    settings: dict[str, Any] = {}
    identity: dict[str, str] | None = None  # A `Job`'s. A loop of the user's own has none.

    def description(self) -> dict[str, Any]:
        own = {"compression": self.compression, "group_size": self.group_size}
        tensors = {slot.name: f"{slot.dtype} {list(slot.shape)}" for slot in self.slots}
        order = {"the order of tensors": list(tensors)}
        return self.settings | own | {"the tensor": tensors} | order


class Position(NamedTuple):
    """Peers of one position hold the same state, or the means that lead to it."""

    round: int
    lineage: str  # The generation that made the round, or a digest of a state that none made.


class Offer(Message, frozen=True):
    """Asks for a seat in the rounds, in place of any that the peer has."""

    serial: int
    position: Position
    schema: Schema | None  # None for an auxiliary peer.
    ready: int = 0


class Seated(Message, frozen=True):
    """With a token, the peer's state is not the swarm's, and the `State` of that token follows."""

    serial: int  # Of the offer.
    round: int
    token: int | None = None


class Restored(Message, frozen=True):
    token: int


class Unseated(Message, frozen=True):
    """From a peer, which is too far behind. To a peer, which is to offer itself anew."""


class Ready(Message, frozen=True):
    round: int


class Regroup(Message, frozen=True):
    generation: str
    members: list[Card]  # By rank.
    shares: list[float]  # Of the sum, for each to make.
    schema: Schema
    direct: bool  # Otherwise tensors go through the leader.


class Reduce(Message, frozen=True):
    round: int


Figures = dict[str, tuple[float, float]]  # For logs: a weighted sum and its weight, by name.


class Part(msgspec.Struct, frozen=True):
    """What a peer has put into a round."""

    samples: int
    figures: Figures = {}
    rates: list[dict[str, Any]] = []  # By parameter group: what a loop's scheduler may have set.
    bytes_sent: int = 0  # Of tensors, in that round.


class Reduced(Message, frozen=True):
    generation: str
    round: int
    part: Part | None


class Broken(Message, frozen=True):
    generation: str
    error: str


class Commit(Message, frozen=True):
    position: Position
    parts: dict[str, Part]  # Of the receiver's group, by contributor.


class Checksum(Message, frozen=True):
    position: Position
    value: int


class Reached(Message, frozen=True):
    """The epoch of a peer that is not kept in step, by which a donor is chosen."""

    epoch: int


class Fetch(Message, frozen=True):
    """Answered with a `State` that has no token, and no pieces if there is no other peer."""


class Export(Message, frozen=True):
    request: int


class State(Parcel, frozen=True):
    """From the donor the token is the request's number."""

    token: int | None
    error: str | None = None


# Between the members of a generation.


class Hello(Message, frozen=True):
    """Opens a link for tensors."""

    name: str


class Tensors(Parcel, frozen=True):
    generation: str
    rank: int  # The sender's.
    to: list[str]


ToRounds = (
    Offer | Restored | Unseated | Ready | Reduced | Broken | Checksum | Reached | Fetch | State
)
ToSeat = Seated | Unseated | Regroup | Reduce | Commit | Export | State
BetweenPeers = (
    Enrol | Welcome | Rejected | Notice | Report | View | Hello | Tensors | ToRounds | ToSeat
)
