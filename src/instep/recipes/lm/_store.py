"""The cache of what is made from a corpus. One process makes an entry while the others wait."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

import instep
from instep.recipes._cache import cache_folder

FORMAT = 1


def stored(key: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` has filled for this key, now or earlier."""
    folder = cache_folder("lm") / hashlib.sha256(ascii([FORMAT, key]).encode()).hexdigest()[:32]
    try:
        if not _whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):
                if not _whole(folder):
                    _fill(folder, make)
    except OSError as error:
        note = f"cannot keep tokens in {folder.parent}: {error.strerror}"
        raise instep.JobError(f"{note}. XDG_CACHE_HOME chooses another place") from None
    return folder


def _fill(folder: Path, make: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        make(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / "sizes").write_text(_sizes(folder))


def _whole(folder: Path) -> bool:
    """The list of sizes is written last, and shows a file that was cut or removed since."""
    try:
        return (folder / "sizes").read_text() == _sizes(folder) != ""
    except FileNotFoundError:
        return False


def _sizes(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.name != "sizes")
    return "".join(f"{path.name} {path.stat().st_size}\n" for path in files)
