"""`checkpoints/step-N/`: a snapshot, and a manifest with its checksum and the run's progress."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from instep.errors import RunError
from instep.plan import Progress
from instep.state.files import partial_name, rename_durably, write_durably

FORMAT = 1
_KEPT = 2


class Checkpoint(NamedTuple):
    progress: Progress
    snapshot: Sequence[bytes | memoryview]


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    sha256: str
    progress: Progress


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, checkpoint: Checkpoint) -> None:
        """Older checkpoints go only once this one is whole."""
        target = self._folder / f"step-{checkpoint.progress.step:09d}"
        manifest = _Manifest(FORMAT, _checksum(checkpoint.snapshot), checkpoint.progress)
        partial = partial_name(self._folder / "step")
        partial.mkdir(parents=True, exist_ok=True)
        try:
            write_durably(partial / "state.safetensors", checkpoint.snapshot)
            write_durably(partial / "manifest.json", [msgspec.json.encode(manifest)])
            if target.exists():  # The same weights: only the progress can be newer.
                for name in ("state.safetensors", "manifest.json"):
                    rename_durably(partial / name, target / name)
            else:
                rename_durably(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        older = [path for path in self.paths() if _step(path) < checkpoint.progress.step]
        for path in older[_KEPT - 1 :]:
            shutil.rmtree(path)

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there never was one."""
        paths = self.paths()
        for path in paths:
            try:
                return _read(path)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                warn(f"the checkpoint {path} is damaged and was passed over: {error}")
        if paths:
            raise RunError(f"no checkpoint in {self._folder} is whole: choose another folder")
        return None

    def paths(self) -> list[Path]:
        """Newest first."""
        found = [path for path in self._folder.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(found, key=_step, reverse=True)


def check_format(path: Path, content: bytes, newest: int) -> None:
    found = msgspec.json.decode(content, type=_Versioned).format
    if found > newest:
        raise RunError(f"{path} has format {found}, and this instep reads up to {newest}: upgrade")


def _read(path: Path) -> Checkpoint:
    content = (path / "manifest.json").read_bytes()
    check_format(path, content, FORMAT)
    manifest = msgspec.json.decode(content, type=_Manifest)
    snapshot = [(path / "state.safetensors").read_bytes()]
    if _checksum(snapshot) != manifest.sha256:
        raise ValueError("state.safetensors does not match its checksum")
    if manifest.progress.step != _step(path):
        raise ValueError(f"its manifest is that of step {manifest.progress.step}")
    return Checkpoint(manifest.progress, snapshot)


def _checksum(pieces: Sequence[bytes | memoryview]) -> str:
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def _step(path: Path) -> int:
    return int(path.name[5:])
