"""Where each sample of a WebDataset shard lies. A shard is read for that once, and it is cached.

A cache file is a line of JSON with the shard's summary, and then its samples in MessagePack.
"""

import hashlib
import itertools
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock
import msgspec

import instep
from instep.recipes.clip.data.files import reached
from instep.recipes.clip.data.pairs import PICTURES, Reading, shown

FORMAT = 1

_CAPTIONS = ("txt", "text", "caption", "json")
_LARGEST_CAPTION = 2**20  # Bytes of its file.


class Entry(msgspec.Struct, array_like=True):
    name: str  # Of the picture in the tar.
    start: int
    size: int
    caption: str


class Summary(msgspec.Struct):
    samples: int = 0
    problems: list[str] = []
    fields: list[str] = []  # All that its samples have.


class Index:
    def __init__(self, url: str, reading: Reading) -> None:
        self.url, self._reading = url, reading
        try:
            with reached(url) as (system, path):
                info = system.info(path)
                marks = [info.get(key) for key in ("size", "mtime", "ETag", "etag", "modify")]
                place = system.unstrip_protocol(path) if "://" not in url else shown(url)
        except OSError as error:
            raise instep.JobError(f"cannot read the shard {shown(url)}: {error}") from None
        columns = reading.image_column, reading.caption_column, reading.encoding
        key = hashlib.sha256(ascii([FORMAT, place, marks, columns]).encode()).hexdigest()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._file = cache / "instep" / "shards" / key[:32]

    def summary(self, wait: bool) -> Summary | None:
        """None if another process is indexing it, and this one need not `wait`."""
        try:
            if (summary := self._stored()) is None:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(self._file.with_suffix(".lock"), timeout=-1 if wait else 0):
                    summary = self._stored() or self._make()[0]
        except filelock.Timeout:
            return None
        except OSError as error:
            note = f"cannot keep an index in {self._file.parent}: {error.strerror}"
            raise instep.JobError(f"{note}. XDG_CACHE_HOME chooses another place") from None
        return summary

    def entries(self) -> list[Entry]:
        try:
            content = self._file.read_bytes().partition(b"\n")[2]
            return msgspec.msgpack.decode(content, type=list[Entry])
        except (OSError, msgspec.DecodeError):  # Another machine's cache, or one that was cleared.
            return self._make()[1]

    def _stored(self) -> Summary | None:
        try:
            with self._file.open("rb") as file:
                return msgspec.json.decode(file.readline(), type=Summary)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _make(self) -> tuple[Summary, list[Entry]]:
        try:
            with reached(self.url) as (system, path), system.open(path, "rb") as file:
                summary, entries = _scan(file, system.size(path), shown(self.url), self._reading)
        except OSError as error:
            raise instep.JobError(f"cannot read the shard {shown(self.url)}: {error}") from None
        self._file.parent.mkdir(parents=True, exist_ok=True)
        partial = self._file.with_suffix(f".{os.getpid()}")
        partial.write_bytes(msgspec.json.encode(summary) + b"\n" + msgspec.msgpack.encode(entries))
        partial.replace(self._file)
        return summary, entries


def _scan(file: IO[bytes], size: int, shard: str, reading: Reading) -> tuple[Summary, list[Entry]]:
    summary, entries, fields = Summary(), [], set[str]()
    seen: set[str] = set()
    if file.read(2) == b"\x1f\x8b":
        raise instep.JobError(
            f"{shard} is compressed, and so cannot be read in any order: unpack it"
        )
    file.seek(0)
    files = _files(file, size, reading, summary.problems)
    for key, group in itertools.groupby(files, key=lambda found: found[0]):
        members = [found[1:] for found in group]
        by_field = {field: (member, content) for field, member, content in members}
        fields |= by_field.keys()
        try:
            if key in seen or len(by_field) < len(members):
                raise ValueError("is there twice")
            entries.append(_entry(by_field, reading))
        except ValueError as error:
            summary.problems.append(f"the key {key} {error}")
        seen.add(key)
    summary.samples, summary.fields = len(entries), sorted(fields)
    return summary, entries


def _files(
    file: IO[bytes], size: int, reading: Reading, problems: list[str]
) -> Iterator[tuple[str, str, tarfile.TarInfo, bytes]]:
    """Each whole file's key and field, with its content if it may hold the caption."""
    end, last = 0, "its start"
    try:
        # A name that is not UTF-8 is kept readable.
        with tarfile.open(fileobj=file, mode="r:", errors="backslashreplace") as tar:
            for member in tar:
                folder, _, name = member.name.rpartition("/")
                stem, _, field = name.partition(".")
                key = f"{folder}/{stem}".lstrip("./")
                last = f"the key {key}"
                if member.offset_data + member.size > size:
                    break
                end = member.offset_data + -(-member.size // 512) * 512
                if member.isfile() and stem and field:
                    field, content = field.lower(), b""
                    wanted = field in (*_CAPTIONS, (reading.caption_column or "").lower())
                    if wanted and member.size <= _LARGEST_CAPTION:
                        file.seek(member.offset_data)
                        content = file.read(member.size)
                    yield key, field, member, content
    except tarfile.TarError:
        pass
    file.seek(end)
    if file.read(512) != bytes(512):  # tarfile takes a bad or missing header for the end.
        problems.append(f"the tar is cut off or damaged at {last}" if end else "it is no whole tar")


def _entry(by_field: dict[str, tuple[tarfile.TarInfo, bytes]], reading: Reading) -> Entry:
    wanted = [reading.image_column.lower()] if reading.image_column else PICTURES
    # The last part decides, since a key with dots leaves the rest of it in its fields.
    pictures = [f for kind in wanted for f in by_field if kind in (f, f.rpartition(".")[2])]
    if not pictures:
        raise ValueError(f"has no picture, only {', '.join(by_field)}")
    if not (caption := _caption(by_field, reading)):
        raise ValueError(f"has no caption in {', '.join(by_field)}")
    member = by_field[pictures[0]][0]
    return Entry(member.name, member.offset_data, member.size, caption)


def _caption(by_field: dict[str, tuple[tarfile.TarInfo, bytes]], reading: Reading) -> str:
    """A file of its own, or else an entry of the sample's JSON."""
    names = [reading.caption_column.lower()] if reading.caption_column else _CAPTIONS[:-1]
    for name in names:
        if name in by_field:
            return reading.text(by_field[name][1]).strip()
    try:
        record = json.loads(by_field["json"][1]) if "json" in by_field else {}
    except (ValueError, RecursionError):
        raise ValueError("has JSON that cannot be read") from None
    texts = (
        {k.lower(): v for k, v in record.items() if isinstance(v, str)}
        if isinstance(record, dict)
        else {}
    )
    text = next((texts[name] for name in names if name in texts), "")
    return text.encode(errors="replace").decode().strip()
