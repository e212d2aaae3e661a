"""How synchronous training keeps its optimizer. The host that begins a run decides."""

from dataclasses import dataclass

from instep.job import whole_number


@dataclass(frozen=True, kw_only=True)
class ShardedOptimizer:
    """Synchronous training in which each worker has a share of the optimizer's state (ZeRO-1).

    instep.train(job, workers=8, strategy=instep.ShardedOptimizer(replicas=1))
    """

    replicas: int = 0
    """Further workers that hold each shard. If all its holders die, the run replays its steps from
    the last checkpoint."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", whole_number("replicas", self.replicas, 0))
