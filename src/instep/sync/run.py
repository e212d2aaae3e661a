"""One run on this machine: the driver's logic, wired to workers, reporters and the run folder."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from instep.errors import JobError
from instep.events import Finished, Log, Started
from instep.launch.signals import StopSignals
from instep.launch.source import Source
from instep.plan import Progress
from instep.report.records import History
from instep.report.reporter import Reporter
from instep.report.terminal import terminal
from instep.state.checkpoints import Checkpoint
from instep.state.folder import read_records
from instep.sync.control import messages as m
from instep.sync.control.actions import (
    Dismiss,
    End,
    Input,
    Interrupted,
    Outcome,
    Pieces,
    Received,
    Save,
    Send,
    Tick,
)
from instep.sync.control.course import Task
from instep.sync.control.driver import Driver
from instep.sync.control.keeper import Saving
from instep.sync.crew import Crew
from instep.sync.options import Options
from instep.sync.orders import IN_WORKER
from instep.sync.store import Store

_SAVE_SECONDS = 7.0  # How long a stop signal waits for a worker to hand over its state.


@dataclass
class Run:
    source: Source
    options: Options
    task: Task = "train"
    weights: bytes | None = None  # A model file, to evaluate or predict with.
    history: History | None = None
    predictions: dict[int, Pieces] = field(default_factory=dict)

    def execute(self) -> Outcome | None:
        """Whether it returns or raises, no process is left and all reports are written."""
        if IN_WORKER in os.environ:
            raise JobError(
                "the job starts a run as it is loaded: put that call under "
                '`if __name__ == "__main__":`'
            )
        self._reporter = Reporter()
        self._store: Store | None = None
        with StopSignals() as self._signals, ExitStack() as cleanup:
            cleanup.callback(self._close_reports)
            self._reporter.add("the terminal", terminal(progress=self.task == "train"))
            self._reporter.open()
            self._crew = Crew(self.source, self.options, self._reporter.emit)
            try:
                self._signals.on_signal = self._crew.wake
                self._crew.start()
                end = self._drive(self._begin())
            finally:
                self._crew.close()
            return self._conclude(end)

    def _begin(self) -> Driver:
        if self.options.out is not None:
            self._store = Store(self.options.out, self._reporter)
        facts, gpus = self._crew.assemble(self._signals.check)
        checkpoint = self._store.begin(facts) if self._store else None
        progress = checkpoint.progress if checkpoint else Progress()
        if checkpoint is not None:
            self._crew.send(gpus, m.Restore("snapshot", pieces=list(checkpoint.snapshot)))
        elif self.weights is not None:
            self._crew.send(gpus, m.Restore("model", pieces=[self.weights]))
        if self.history is not None:
            if self._store is not None:
                self.history.steps += read_records(self._store.folder.metrics)
                self.history.evaluations += read_records(self._store.folder.evaluations)
            self._reporter.add("the history", self.history)
        self._reporter.open()
        device = "cpu" if None in gpus.values() else "cuda"
        self._reporter.emit(
            Started(len(gpus), device, facts.parameters, progress.step, facts.plan.steps)
        )
        saving = Saving(self.options.checkpoint_every) if self._store else None
        return Driver(self.task, facts, gpus, progress, saving, time.monotonic())

    def _drive(self, driver: Driver) -> End:
        inputs: list[Input] = [Tick()]
        give_up_at = None
        while True:
            if self._signals.received and give_up_at is None:
                inputs.append(Interrupted())
                give_up_at = time.monotonic() + _SAVE_SECONDS
            for event in inputs:
                if end := self._handle(driver, event):
                    return end
            now = time.monotonic()
            if give_up_at is not None and now >= give_up_at:
                return End()
            deadline = give_up_at or driver.deadline
            inputs = self._crew.poll(None if deadline is None else deadline - now) or [Tick()]

    def _handle(self, driver: Driver, event: Input) -> End | None:
        if isinstance(event, Received) and isinstance(event.message, m.Predicted):
            self.predictions[event.message.number] = event.message.pieces
        for action in driver.handle(event, time.monotonic()):
            match action:
                case Send(members, message):
                    self._crew.send(members, message)
                case Dismiss(members):
                    self._crew.dismiss(members)
                case Save(progress, snapshot):
                    assert self._store is not None
                    self._store.save(Checkpoint(progress, snapshot))
                case End():
                    return action
                case _:
                    self._reporter.emit(action)
        return None

    def _conclude(self, end: End) -> Outcome | None:
        store, outcome = self._store, end.outcome
        if outcome is not None:
            path = str(store.write_model(outcome.model)) if store else None
            self._reporter.emit(Finished(outcome.step, outcome.digest, path))
        elif store is not None:
            store.wait()
            if store.saved_step is not None:
                note = f"a run in {store.folder.path} resumes after step {store.saved_step}"
                self._reporter.emit(Log("INFO", note))
        if end.error is not None:
            raise end.error
        return outcome

    def _close_reports(self) -> None:
        if self._store is not None:
            self._store.wait()
        self._reporter.close()
        if self._store is not None:
            self._store.folder.close()
