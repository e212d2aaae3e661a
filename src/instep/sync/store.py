"""The launcher's use of the run folder. Checkpoints are written while training goes on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instep.errors import RunError
from instep.report.records import JsonLines
from instep.report.reporter import Reporter
from instep.state.checkpoints import Checkpoint
from instep.state.files import Pieces, write_atomically
from instep.state.folder import RunFolder
from instep.sync.control.messages import Facts

_FILES = "the run folder"


class Store:
    def __init__(self, path: Path, reporter: Reporter) -> None:
        from instep.report.tensorboard import TensorBoard  # Slow, so done while workers start.

        self.folder, self._reporter = RunFolder(path), reporter
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._room = threading.Semaphore(2)  # With a disk slower than this, training has to wait.
        self.saved_step: int | None = None
        folder = self.folder
        reporter.add(_FILES, JsonLines(folder.metrics, folder.evaluations, folder.log))
        reporter.add("TensorBoard's file", TensorBoard(folder.tensorboard))

    def begin(self, facts: Facts) -> Checkpoint | None:
        try:
            checkpoint = self.folder.begin(
                facts.identity, facts.arithmetic, facts.plan.steps, self._reporter.warn
            )
        except OSError as error:
            raise RunError(f"cannot write to {self.folder.path}: {error.strerror}") from None
        self.saved_step = checkpoint.progress.step if checkpoint else None
        return checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        self._room.acquire()
        self._writer.submit(self._write, checkpoint, self._reporter.marker(_FILES))

    def write_model(self, pieces: Pieces) -> Path:
        self.wait()  # A model with no checkpoint beside it could not be trained on.
        try:
            write_atomically(self.folder.model, pieces)
        except OSError as error:
            raise RunError(f"cannot write {self.folder.model}: {error.strerror}") from None
        return self.folder.model

    def wait(self) -> None:
        self._writer.shutdown()

    def _write(self, checkpoint: Checkpoint, records_written: threading.Event) -> None:
        step = checkpoint.progress.step
        try:
            records_written.wait()
            self.folder.checkpoints.save(checkpoint)
            self.saved_step = step
        except OSError as error:
            self._reporter.warn(f"cannot write the checkpoint of step {step}: {error}")
        finally:
            self._room.release()
