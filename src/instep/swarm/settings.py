"""How a swarm averages. All of its peers must say the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from instep.errors import JobError
from instep.job import positive_number, whole_number

_ROUNDINGS = ("fp16", "bf16", "8bit")
_USUAL_AMOUNTS = {"topk": "0.01", "powersgd": "4"}


@dataclass(frozen=True, kw_only=True)
class Averaging:
    """By default gradients are averaged, and each epoch is one step of large-batch training."""

    local_steps: bool = False
    """Step on every local batch, and average the way that the parameters have come."""
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    """With local steps: SGD with Nesterov momentum on that average, as in DiLoCo."""
    delayed: bool = False
    """Go on computing during a round, and apply its result at the end of the next epoch."""
    compression: str | None = None
    """`fp16`, `bf16`, `8bit`, `topk:FRACTION` or `powersgd:RANK`."""
    group_size: int | None = None
    """With local steps: average in groups of this many, drawn anew for each round."""
    statistics: Sequence[str] = ()
    """With local steps: entries of the optimizer's state to average too, such as `exp_avg_sq`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "outer_lr", positive_number("outer_lr", self.outer_lr))
        if self.outer_momentum and positive_number("outer_momentum", self.outer_momentum) >= 1:
            raise JobError(f"outer_momentum must be below 1, not {self.outer_momentum}")
        object.__setattr__(self, "outer_momentum", float(self.outer_momentum))
        object.__setattr__(self, "statistics", names_of("statistics", self.statistics))
        object.__setattr__(self, "group_size", group_size_of(self.group_size))
        outer = (self.outer_lr, self.outer_momentum) != (1, 0)
        wanted = {"an outer optimizer": outer, "group_size": self.group_size}
        for name, given in (wanted | {"statistics": self.statistics}).items():
            if given and not self.local_steps:
                raise JobError(f"{name} needs local_steps=True")
        if self.group_size and (outer or self.delayed):
            raise JobError("group_size goes with neither an outer optimizer nor delayed=True")
        read_compression(self.compression, of_changes=not self.group_size)


def names_of(option: str, names: Sequence[str]) -> tuple[str, ...]:
    names = tuple(names.split(",") if isinstance(names, str) else names)
    if not all(isinstance(name, str) and name for name in names):
        raise JobError(f"{option} must be names, not {names!r}")
    return names


def group_size_of(size: int | None) -> int | None:
    return None if size is None else whole_number("group_size", size, least=2)


def read_compression(text: str | None, of_changes: bool = True) -> tuple[str | None, float]:
    """The kind, and its fraction or rank."""
    if text is None or text in _ROUNDINGS:
        return text, 0
    kind, _, amount = str(text).partition(":")
    if kind not in _USUAL_AMOUNTS:
        choices = ", ".join([*_ROUNDINGS, "topk:FRACTION", "powersgd:RANK"])
        raise JobError(f"compression must be one of {choices}, not {text!r}")
    if not of_changes:
        raise JobError(f"{kind} compresses changes, and here the parameters themselves are sent")
    try:
        number = float(amount or _USUAL_AMOUNTS[kind])
    except ValueError:
        number = math.nan
    if kind == "topk" and not 0 < number <= 1:
        raise JobError(f"topk takes a fraction above 0 and up to 1, not {amount!r}")
    if kind == "powersgd" and not (number.is_integer() and 1 <= number <= 256):
        raise JobError(f"powersgd takes a rank from 1 to 256, not {amount!r}")
    return kind, number
