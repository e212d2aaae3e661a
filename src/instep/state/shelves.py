"""Where checkpoints lie: named sets of files in a folder, or behind an fsspec URL."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from instep.errors import JobError
from instep.state.files import partial_name, rename_durably, write_durably
from instep.state.streams import OpenFile

Files = Mapping[str, Sequence[bytes | memoryview]]


class Shelf(Protocol):
    """Every failure is an `OSError`."""

    place: str

    def names(self) -> list[str]: ...

    def read(self, name: str, file: str) -> OpenFile: ...

    def put(self, name: str, files: Files) -> None:
        """The last file appears only once the others are whole."""

    def remove(self, name: str) -> None: ...


def open_shelf(place: str) -> Shelf:
    if "://" not in place or place.startswith("file://"):
        return LocalShelf(Path(place.removeprefix("file://")).expanduser())
    return RemoteShelf(place)


class LocalShelf:
    def __init__(self, folder: Path) -> None:
        self._folder, self.place = folder, str(folder)

    def names(self) -> list[str]:
        self._folder.mkdir(parents=True, exist_ok=True)
        return [path.name for path in self._folder.iterdir()]

    def read(self, name: str, file: str) -> OpenFile:
        return OpenFile(self._folder / name / file)

    def put(self, name: str, files: Files) -> None:
        target, partial = self._folder / name, partial_name(self._folder / "step")
        partial.mkdir(parents=True, exist_ok=True)
        try:
            for file, pieces in files.items():
                write_durably(partial / file, pieces)
            if target.exists():
                for file in files:
                    rename_durably(partial / file, target / file)
            else:
                rename_durably(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name)


class RemoteShelf:
    """An object store renames no folder, so a set counts once its last file has been moved in."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._url, self._credentials = url, re.findall(r"://([^/]*@)", url)
        self.place = self._without_credentials(url).partition("?")[0].rstrip("/")
        try:
            for part in url.split("::"):
                fsspec.get_filesystem_class(part.partition("://")[0])
        except (ImportError, ValueError) as error:
            raise JobError(f"cannot use {self.place} for checkpoints: {error}") from None

    def names(self) -> list[str]:
        with self._connected() as (system, root):
            system.makedirs(root, exist_ok=True)
            manifests = system.glob(f"{root}/*/manifest.json")
            return [path.split("/")[-2] for path in manifests]

    def read(self, name: str, file: str) -> OpenFile:
        copy = OpenFile.nameless()
        with self._connected() as (system, root):
            system.get_file(f"{root}/{name}/{file}", copy.path)
        return copy

    def put(self, name: str, files: Files) -> None:
        with self._connected() as (system, root):
            folder, last = f"{root}/{name}", list(files)[-1]
            again = system.exists(f"{folder}/{last}")
            system.makedirs(folder, exist_ok=True)
            for file, pieces in files.items():
                # Moving costs a copy, so the large file is moved only over one that is in use.
                path = f"{folder}/{file}.partial" if again or file == last else f"{folder}/{file}"
                with system.open(path, "wb") as stream:
                    for piece in pieces:
                        stream.write(piece)
                if path.endswith(".partial"):
                    system.mv(path, f"{folder}/{file}")
            for folder in system.glob(f"{root}/step-*"):  # What a cut-off upload left.
                if folder.split("/")[-1] < name and not system.exists(f"{folder}/{last}"):
                    system.rm(folder, recursive=True)

    def remove(self, name: str) -> None:
        with self._connected() as (system, root):
            system.rm(f"{root}/{name}/manifest.json")
            system.rm(f"{root}/{name}", recursive=True)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[tuple[Any, str]]:
        """Anew each time: servers drop idle connections, and other hosts change the listings."""
        import fsspec

        try:
            system, root = fsspec.url_to_fs(
                self._url, skip_instance_cache=True, use_listings_cache=False
            )
            yield system, root.rstrip("/")
        except Exception as error:  # noqa: BLE001 - Each back end has errors of its own.
            raise OSError(self._without_credentials(f"{type(error).__name__}: {error}")) from None

    def _without_credentials(self, text: str) -> str:
        for credentials in self._credentials:
            text = text.replace(credentials, "")
        return text
