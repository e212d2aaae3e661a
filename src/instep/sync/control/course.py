"""Which round comes next: steps, evaluations, and the reasons to stop."""

import math
from collections.abc import Callable
from typing import Literal

from instep.errors import JobError, RunError
from instep.events import Log, Record, user_metrics
from instep.plan import Progress
from instep.sync.control.messages import Facts, Kind, Round

Task = Literal["train", "evaluate", "predict"]

_MOST_DIVERGED = 10  # Steps in a row.
_CALM_STEPS = 4  # Without a moved buffer, before micro-batches are trusted to run unchained again.


class Course:
    def __init__(
        self, task: Task, facts: Facts, progress: Progress, log: Callable[[Log], None]
    ) -> None:
        self.task, self.plan, self.progress = task, facts.plan, progress
        self._facts, self._log = facts, log
        self._rounds = 0
        self._embedded = False
        self._moved_at: int | None = None  # The last step in which a buffer moved.
        self.awaits_result = False

    @property
    def between_steps(self) -> bool:
        return not self._embedded

    def upcoming(self) -> Kind | None:
        """None at the end of the run."""
        step, evaluated = self.progress.step, self.progress.evaluated == self.progress.step
        if self.task != "train":
            return None if evaluated else Kind(self.task)
        if self._embedded:
            return Kind.BACKPROPAGATE
        last = step >= self.plan.steps or self._out_of_patience()
        if self.plan.eval_samples and not evaluated and (last or self._is_scheduled(step)):
            return Kind.EVALUATE
        if last:
            return None
        return Kind.EMBED if self._facts.two_passes else Kind.GRADIENT

    def open(self, kind: Kind) -> Round:
        self._rounds += 1
        if kind in (Kind.EVALUATE, Kind.PREDICT):
            return Round(self._rounds, kind, self.progress.step)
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

    def committed(self, round_: Round) -> None:
        self._embedded = round_.kind is Kind.EMBED
        self.awaits_result = round_.kind is Kind.EVALUATE
        if round_.ends_step:
            self.progress.step = round_.step

    def observe(self, round_: Round, record: Record) -> None:
        """Take a committed round's result."""
        if round_.trains:
            self._watch_numbers(round_.step, record)
            return
        self.awaits_result, self.progress.evaluated = False, round_.step
        # An evaluation that is only there because the run ends must not sway a longer run.
        if self.task == "train" and self._is_scheduled(round_.step):
            self._watch_metric(record)

    def _is_scheduled(self, step: int) -> bool:
        return step > 0 and self.plan.eval_every is not None and step % self.plan.eval_every == 0

    def _out_of_patience(self) -> bool:
        rule = self._facts.early_stopping
        return rule is not None and self.progress.since_best >= rule.patience

    def _watch_numbers(self, step: int, record: Record) -> None:
        if not math.isfinite(record["loss"]):
            what = f"the loss is {record['loss']}"
        elif math.isfinite(record["grad_norm"]):
            self.progress.diverged = 0 if record["weight"] else self.progress.diverged
            return
        elif record.get("loss_scale", 0) > 1:
            return  # An overflow: this is how fp16 finds its loss scale.
        else:
            what = f"the gradient's norm is {record['grad_norm']}"
        self.progress.diverged += 1
        if self.progress.diverged >= min(_MOST_DIVERGED, self.plan.steps):
            raise RunError(
                f"{what} at step {step}, and {self.progress.diverged} steps in a row were not "
                "finite: check the data, the loss and the learning rate"
            )
        if self.progress.diverged == 1:
            self._log(
                Log("WARNING", f"{what} at step {step}: steps that are not finite are skipped")
            )

    def _watch_metric(self, record: Record) -> None:
        rule, progress = self._facts.early_stopping, self.progress
        if rule is None:
            return
        metrics = {"loss": record["loss"], **user_metrics(record)}
        if rule.metric not in metrics:
            raise JobError(
                f"early stopping watches {rule.metric!r}, but evaluation gives {', '.join(metrics)}"
            )
        value, sign = metrics[rule.metric], 1 if rule.mode == "max" else -1
        gain = math.inf if progress.best is None else sign * (value - progress.best)
        if math.isfinite(value) and gain > rule.min_delta:
            progress.best, progress.since_best = value, 0
            return
        progress.since_best += 1
        if self._out_of_patience():
            note = f"{rule.metric} has not improved in {progress.since_best} evaluations"
            self._log(Log("INFO", f"stopping early at step {progress.step}: {note}"))
