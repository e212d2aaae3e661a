"""Which round comes next: steps, evaluations, alignments, and the reasons to stop."""

import math
from collections.abc import Callable

from instep.errors import JobError, TaintedError
from instep.events import Log, Record, user_metrics
from instep.plan import Progress
from instep.sync.control.messages import Facts, Kind, Round
from instep.sync.control.setup import Setup

_MOST_DIVERGED = 10  # Steps in a row.
_CALM_STEPS = 4  # Without a moved buffer, before micro-batches are trusted to run unchained again.
_MOST_UNALIGNED = 32  # Steps. The gap doubles up to this while mixed hardware is found to agree.


class Course:
    def __init__(self, setup: Setup, progress: Progress, log: Callable[[Log], None]) -> None:
        self.task, self.plan, self.progress = setup.task, setup.facts.plan, progress
        self._facts, self._log = setup.facts, log
        self._rounds = 0
        self._embedded = False
        self._moved_at: int | None = None  # The last step in which a buffer moved.
        self._aligned_at, self._align_gap = -1, 1
        self.awaits_result = False

    @property
    def between_steps(self) -> bool:
        """Whether a member that stands where `progress` does has all that the others have."""
        return not (self._embedded or self.awaits_result)

    def upcoming(self) -> Kind | None:
        """None at the end of the run."""
        step, evaluated = self.progress.step, self.progress.evaluated == self.progress.step
        if self.task != "train":
            return None if evaluated else Kind(self.task)
        if self._embedded:
            return Kind.BACKPROPAGATE
        last = step >= self.plan.steps or self._out_of_patience()
        if self.progress.mixed and step >= self._aligned_at + (1 if last else self._align_gap):
            return Kind.ALIGN
        if self.plan.eval_samples and not evaluated and (last or _is_scheduled(self._facts, step)):
            return Kind.EVALUATE
        if last:
            return None
        return Kind.EMBED if self._facts.two_passes else Kind.GRADIENT

    def open(self, kind: Kind) -> Round:
        self._rounds += 1
        if not (round_ := Round(self._rounds, kind, self.progress.step)).trains:
            return round_
        step = self.progress.step + 1
        chained = self._moved_at is not None and step <= self._moved_at + _CALM_STEPS
        return Round(self._rounds, kind, step, chained)

    def buffer_moved(self, round_: Round, name: str) -> None:
        if self._moved_at is None:
            self._log(
                Log(
                    "WARNING",
                    f"the forward pass changes the buffer {name}. To keep it as a plain loop "
                    "would, each worker repeats the forward passes before its own, which limits "
                    "the speed-up. The job's merge_buffer avoids that.",
                )
            )
        self._moved_at = round_.step

    def drifted(self) -> None:
        """An alignment found a member whose weights differed."""
        self._align_gap = 1

    def committed(self, round_: Round) -> None:
        self._embedded = round_.kind is Kind.EMBED
        self.awaits_result = round_.kind is Kind.EVALUATE
        if round_.ends_step:
            self.progress.step = round_.step
        elif round_.kind is Kind.ALIGN:
            self._aligned_at = round_.step
            self._align_gap = min(2 * self._align_gap, _MOST_UNALIGNED)

    def observe(self, round_: Round, record: Record) -> None:
        """Take a committed round's result."""
        take_result(self.progress, self._facts, round_, record)
        if round_.trains:
            self._watch_numbers(round_.step, record)
            return
        self.awaits_result = False
        rule, progress = self._facts.early_stopping, self.progress
        if rule is None or not _is_scheduled(self._facts, round_.step):
            return
        if rule.metric not in (metrics := _metrics(record)):
            raise JobError(
                f"early stopping watches {rule.metric!r}, but evaluation gives {', '.join(metrics)}"
            )
        if self._out_of_patience():
            note = f"{rule.metric} has not improved in {progress.since_best} evaluations"
            self._log(Log("INFO", f"stopping early at step {progress.step}: {note}"))

    def _out_of_patience(self) -> bool:
        rule = self._facts.early_stopping
        return rule is not None and self.progress.since_best >= rule.patience

    def _watch_numbers(self, step: int, record: Record) -> None:
        if (what := _divergence(record)) is None:
            return
        if self.progress.diverged >= min(_MOST_DIVERGED, self.plan.steps):
            raise TaintedError(
                f"{what} at step {step}, and {self.progress.diverged} steps in a row were not "
                "finite: check the data, the loss and the learning rate"
            )
        if self.progress.diverged == 1:
            self._log(
                Log("WARNING", f"{what} at step {step}: steps that are not finite are skipped")
            )


def take_result(progress: Progress, facts: Facts, round_: Round, record: Record) -> None:
    """Every member does this too, so that any of them can tell a new driver where the run is."""
    if round_.trains:
        progress.step = max(progress.step, round_.step)
        if _divergence(record):
            progress.diverged += 1
        elif record["weight"] and math.isfinite(record["grad_norm"]):
            progress.diverged = 0
        return
    progress.evaluated, rule = round_.step, facts.early_stopping
    # An evaluation that is only there because the run ends must not sway a longer run.
    if rule is None or not _is_scheduled(facts, round_.step):
        return
    value, sign = _metrics(record).get(rule.metric, math.nan), 1 if rule.mode == "max" else -1
    gain = math.inf if progress.best is None else sign * (value - progress.best)
    if math.isfinite(value) and gain > rule.min_delta:
        progress.best, progress.since_best = value, 0
    else:
        progress.since_best += 1


def _divergence(record: Record) -> str | None:
    if not math.isfinite(record["loss"]):
        return f"the loss is {record['loss']}"
    # An overflow is how fp16 finds its loss scale.
    if math.isfinite(record["grad_norm"]) or record.get("loss_scale", 0) > 1:
        return None
    return f"the gradient's norm is {record['grad_norm']}"


def _is_scheduled(facts: Facts, step: int) -> bool:
    return step > 0 and facts.plan.eval_every is not None and step % facts.plan.eval_every == 0


def _metrics(record: Record) -> dict[str, float]:
    return {"loss": record["loss"], **user_metrics(record)}
