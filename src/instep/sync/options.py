"""How to run a job, as opposed to what it is."""

from dataclasses import dataclass
from pathlib import Path

from instep.errors import JobError
from instep.job import positive_number, whole_number

STRATEGIES = ("sync",)
DEFAULT_TIMEOUT = 5.0
_MOST_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    workers: int | None = None
    threads: int = 1
    timeout: float = DEFAULT_TIMEOUT
    strategy: str = "sync"
    out: Path | None = None
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "threads", "checkpoint_every"):
            if getattr(self, name) is not None or name == "threads":
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        if (self.workers or 0) > _MOST_WORKERS:
            raise JobError(f"workers must be at most {_MOST_WORKERS}, not {self.workers}")
        positive_number("timeout", self.timeout)
        if self.strategy not in STRATEGIES:
            raise JobError(
                f"no strategy {self.strategy!r}: this version has {', '.join(STRATEGIES)}"
            )
        if self.checkpoint_every is not None and self.out is None:
            raise JobError("checkpoint_every needs a run folder: give `out`")
