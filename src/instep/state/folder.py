"""The run folder: who may write to it, which job it belongs to, and where that job stands."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from instep.errors import RunError
from instep.events import Record
from instep.plan import Progress
from instep.state.checkpoints import Checkpoint, Checkpoints, check_format
from instep.state.files import write_atomically

FORMAT = 1


class _RunFile(msgspec.Struct):
    format: int
    arithmetic: str
    job: dict[str, Any]


class RunFolder:
    """Locked until `close`, or the process's death. A new folder is made only by `begin`, so a job
    that fails to load leaves none behind."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.evaluations = path / "eval.jsonl"
        self.log = path / "log.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._run_file = path / "run.json"
        self._lock: int | None = None
        if path.exists():
            self._acquire()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise RunError(f"cannot use {self.path} as the run folder: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise RunError(f"another run is writing to {self.path}") from None

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def begin(
        self, job: dict[str, Any], arithmetic: str, steps: int, warn: Callable[[str], None]
    ) -> Checkpoint | None:
        """Claim the folder for `job`, and return the checkpoint to go on from, if there is one.

        Lines written after that checkpoint are dropped, since their steps will run again.
        """
        if self._lock is None:
            self._acquire()
        checkpoint = self.checkpoints.newest(warn)
        if checkpoint is not None:
            if (before := self._check_same(job).arithmetic) != arithmetic:
                warn(
                    f"this run began with {before} and goes on with {arithmetic}: it will equal "
                    "an unbroken run only within rounding"
                )
            if checkpoint.progress.step > steps:
                raise RunError(
                    f"{self.path} is at step {checkpoint.progress.step}, "
                    f"past the job's {steps} steps: choose another folder"
                )
        else:
            is_ours = self._run_file.exists() and self._read_run_file()
            for path in (self.model, *([] if is_ours else [self.metrics, self.evaluations])):
                if path.exists():
                    raise RunError(
                        f"{path} exists, with no checkpoint to go on from: choose another folder"
                    )
            described = msgspec.json.encode(_RunFile(FORMAT, arithmetic, job))
            write_atomically(self._run_file, [msgspec.json.format(described), b"\n"])
        progress = checkpoint.progress if checkpoint else Progress()
        for path, last in ((self.metrics, progress.step), (self.evaluations, progress.evaluated)):
            if path.exists():
                write_atomically(path, (line for line, r in _lines(path) if r["step"] <= last))
        return checkpoint

    def _read_run_file(self) -> _RunFile:
        try:
            content = self._run_file.read_bytes()
            check_format(self._run_file, content, FORMAT)
            return msgspec.json.decode(content, type=_RunFile)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise RunError(f"cannot read {self._run_file} as instep's: {error}") from None

    def _check_same(self, job: dict[str, Any]) -> _RunFile:
        before = self._read_run_file()
        if found := difference(before.job, msgspec.json.decode(msgspec.json.encode(job))):
            raise RunError(f"{self.path} holds another job ({found}): choose another folder")
        return before


def difference(old: Any, new: Any, name: str = "") -> str | None:
    """The first thing in which two descriptions of a job differ, in words."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else f"{name} was {old}, and is now {new}"
    for key in old | new:
        if found := difference(old.get(key), new.get(key), f"{name} {key}".strip()):
            return found
    return None


def read_records(path: Path) -> list[Record]:
    return [record for _, record in _lines(path)] if path.exists() else []


def _lines(path: Path) -> Iterator[tuple[bytes, Record]]:
    """A last line that a crash cut short is left out. Any other bad line is an error."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith(b"\n"):
                    return
                record = None
            if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
                raise RunError(f"line {number} of {path} is not a record of a step")
            yield line.rstrip() + b"\n", record
