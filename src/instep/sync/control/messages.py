"""All that the driver and its members say to each other.

Work comes in *rounds*. In a round the driver deals micro-batches (`Deal`), hears of each (`Done`),
has the members exchange their sums (`Reduce`, `Reduced`), and once all hold the total lets them use
it (`Commit`, `Applied`). A step is one round, or two for a `BatchLoss`. Every attempt at a round
has a new number and every membership a new generation; messages about an older one are dropped.
"""

import enum
from typing import Any, Literal

import msgspec

from instep.events import Log, Record
from instep.job import EarlyStopping
from instep.net.message import Message, Parcel
from instep.plan import Plan, Spec, Split
from instep.sync.control.tree import Node


class Kind(enum.Enum):
    GRADIENT = "gradient"
    EMBED = "embed"
    BACKPROPAGATE = "backpropagate"
    EVALUATE = "evaluate"
    PREDICT = "predict"


class Round(msgspec.Struct, frozen=True):
    number: int
    kind: Kind
    step: int  # The step that it works towards, or whose weights it evaluates.
    chained: bool = False  # See `compute/buffers.py`.

    @property
    def trains(self) -> bool:
        return self.kind not in (Kind.EVALUATE, Kind.PREDICT)

    @property
    def ends_step(self) -> bool:
        return self.trains and self.kind is not Kind.EMBED

    @property
    def batch(self) -> tuple[Split, int]:
        return ("train", self.step) if self.trains else ("eval", 0)

    def spec(self, number: int) -> Spec:
        return Spec(*self.batch, number)


class Facts(msgspec.Struct, frozen=True):
    """What a worker found when it loaded the job."""

    plan: Plan
    two_passes: bool
    early_stopping: EarlyStopping | None
    identity: dict[str, Any]  # What must not change when a run resumes.
    arithmetic: str  # What else the last bits depend on.
    digest: str  # Of the initial weights.
    parameters: int
    gradient_bytes: int


# From a member to the driver.


class Hello(Message, frozen=True):
    facts: Facts
    gpu: int | None


class Restored(Message, frozen=True):
    """The member has loaded the state that it was waiting for."""


class Done(Message, frozen=True):
    round: Round
    number: int
    seconds: float
    kept: bool = True  # A micro-batch that was recalled meanwhile is only a measure of speed.
    moved_buffer: str | None = None  # One that the round should have been chained for.


class Predicted(Parcel, frozen=True):
    """Precedes a micro-batch's `Done`. Predictions go to the driver and are not exchanged."""

    number: int


class Failed(Message, frozen=True):
    round: Round
    number: int
    error: str


class Recalled(Message, frozen=True):
    """From here on, no recalled micro-batch enters the member's sums."""

    round: Round


class Reduced(Message, frozen=True):
    round: Round
    generation: int


class Broken(Message, frozen=True):
    generation: int
    error: str


class Applied(Message, frozen=True):
    round: Round
    record: Record | None  # None if the round has no result, or the member's state was past it.
    seconds: dict[str, float]  # By phase, since its last report.


class Exported(Parcel, frozen=True):
    request: int
    digest: str | None = None
    error: str | None = None


class Logs(Message, frozen=True):
    records: list[Log]


class Fatal(Message, frozen=True):
    """Something that no retry will mend."""

    error: str
    in_job: bool


class Goodbye(Message, frozen=True):
    """A member's answer to `Stop`, after its last logs."""


# Both ways.


class Publish(Message, frozen=True):
    """An entry in the store through which a generation's group forms."""

    generation: int
    key: str
    value: bytes


# From the driver to members.


class Regroup(Message, frozen=True):
    generation: int
    members: list[str]  # By rank.
    nccl: bool


class AwaitState(Message, frozen=True):
    """Use no total until `Restore` has come."""


class Restore(Parcel, frozen=True):
    what: Literal["snapshot", "model"]


class Deal(Message, frozen=True):
    round: Round
    numbers: list[int]
    last_try: bool = False


class Recall(Message, frozen=True):
    round: Round
    numbers: list[int]


class Reduce(Message, frozen=True):
    round: Round
    nodes: list[tuple[Node, int]]  # Each with the rank that holds it.


class Commit(Message, frozen=True):
    round: Round


class Export(Message, frozen=True):
    request: int
    what: Literal["snapshot", "model", "digest"]


class Stop(Message, frozen=True):
    """The run is over."""


ToDriver = (
    Hello | Restored | Done | Predicted | Failed | Recalled | Reduced | Broken | Applied | Exported
    | Logs | Fatal | Publish | Goodbye
)  # fmt: skip
ToMember = (
    Publish | Regroup | AwaitState | Restore | Deal | Recall | Reduce | Commit | Export | Stop
)
