"""A host's use of its run folder. Nothing here makes training wait for a disk."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from instep.errors import JobError, RunError
from instep.events import Change, Changed, Evaluated, Event, Log, Stepped
from instep.hosting.export import export
from instep.hosting.timeline import MOST_CHANGES
from instep.launch.source import Source
from instep.net.ticket import Ticket, read_ticket
from instep.plan import Progress
from instep.report.records import History, JsonLines
from instep.report.reporter import Reporter
from instep.state.checkpoints import Checkpoint, Origin
from instep.state.files import Pieces, write_atomically, write_privately
from instep.state.folder import RunFolder, read_records

_FILES = "the run folder"
_REMEMBERED = 50_000  # Records of an earlier start, for hosts that join this one.
_MOST_WAITING = 2  # Checkpoints. With a disk slower than they come, the oldest is left out.


class Store:
    def __init__(self, path: Path, checkpoint_to: str | None, reporter: Reporter) -> None:
        self.folder, self._reporter = RunFolder(path, checkpoint_to), reporter
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._waiting: list[tuple[Checkpoint, threading.Event]] = []
        self._lock = threading.Lock()
        self._ticket: Ticket | None = None
        self.saved_step: int | None = None

    def refuse_another_run(self, ticket: Ticket) -> None:
        """For a host that joins."""
        former = ticket_in(self.folder.path)
        if (former is None or former.secret != ticket.secret) and self.folder.metrics.exists():
            note = "holds another run than the ticket's: choose another folder"
            raise RunError(f"{self.folder.path} {note}")

    def begin(self, origin: Origin, steps: int, joining: bool = False) -> Checkpoint | None:
        self._origin = origin
        try:
            checkpoint = self.folder.begin(origin, steps, self._reporter.warn, joining)
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.path}: {error.strerror}") from None
        self.saved_step = checkpoint.progress.step if checkpoint else None
        return checkpoint

    def add_sinks(self, first: list[Event]) -> None:
        from instep.report.tensorboard import TensorBoard

        folder = self.folder
        files = JsonLines(folder.metrics, folder.evaluations, folder.log, folder.members)
        self._reporter.add(_FILES, files, first)
        self._reporter.add("TensorBoard's file", TensorBoard(folder.tensorboard), first)

    def fill(self, history: History) -> None:
        history.steps += read_records(self.folder.metrics)
        history.evaluations += read_records(self.folder.evaluations)

    def past_events(self) -> Iterable[Stepped | Evaluated]:
        events: list[Stepped | Evaluated] = []
        for kind, path in ((Stepped, self.folder.metrics), (Evaluated, self.folder.evaluations)):
            for record in read_records(path, _REMEMBERED):
                events.append(kind(record, time.time() - (record.pop("time", None) or 0)))
        return sorted(events, key=lambda event: event.record["step"])

    def past_changes(self) -> Changed:
        """No damage to them is worth refusing a run for."""
        changes, now = deque[Change](maxlen=MOST_CHANGES), time.time()
        with contextlib.suppress(OSError), self.folder.members.open("rb") as file:
            for line in file:
                with contextlib.suppress(msgspec.MsgspecError, KeyError, TypeError, ValueError):
                    r = msgspec.json.decode(line, type=dict)
                    fields = (
                        r["step"],
                        r["event"],
                        r["name"],
                        r.get("reason"),
                        None,
                        now - r["time"],
                    )
                    changes.append(msgspec.convert(fields, Change))
        return Changed(list(changes), anew=True)

    def name_strategy(self, strategy: str) -> None:
        try:
            self.folder.note(strategy=strategy)
        except OSError as error:
            self._reporter.warn(f"cannot write to {self.folder.path}: {error.strerror}")

    def write_ticket(self, ticket: Ticket) -> None:
        if ticket != self._ticket:
            self._ticket = ticket
            try:
                write_privately(self.folder.ticket, ticket.text() + "\n")
            except OSError as error:
                self._reporter.warn(f"cannot write {self.folder.ticket}: {error.strerror}")

    def save(self, progress: Progress, snapshot: Sequence[bytes | memoryview]) -> None:
        save = Checkpoint(self._origin, progress, snapshot)
        with self._lock:
            self._waiting.append((save, self._reporter.marker(_FILES)))
            del self._waiting[:-_MOST_WAITING]
        self._writer.submit(self._write)

    def write_model(self, pieces: Pieces, step: int, exporting: Source | None) -> Path:
        self.wait()  # A model with no checkpoint beside it could not be trained on.
        try:
            write_atomically(self.folder.model, pieces)
            self.folder.note(finished_at=step)
        except OSError as error:
            raise RunError(f"cannot write {self.folder.model}: {error.strerror}") from None
        if exporting is not None:
            self._reporter.emit(Log("INFO", f"exported to {export(exporting, self.folder.model)}"))
        return self.folder.model

    def say_where_it_resumes(self) -> bool:
        """Returns whether there is a checkpoint."""
        self.wait()
        if self.saved_step is not None:
            note = f"a run in {self.folder.path} resumes after step {self.saved_step}"
            self._reporter.emit(Log("INFO", note))
        return self.saved_step is not None

    def wait(self) -> None:
        self._writer.shutdown()

    def _write(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            save, records_written = self._waiting.pop(0)
        try:
            records_written.wait()
            self.folder.checkpoints.save(save)
            self.saved_step = save.progress.step
            self.folder.note(has_checkpoint=True)
        except OSError as error:
            self._reporter.warn(
                f"cannot write the checkpoint of step {save.progress.step}: {error}"
            )


def ticket_in(folder: Path | None) -> Ticket | None:
    """A damaged ticket only means that the run gets a new one."""
    try:
        return None if folder is None else read_ticket(folder / "ticket")
    except JobError:
        return None
