"""Records as JSON: to the run folder's files, and to memory for `instep.train`'s result."""

from collections import deque
from pathlib import Path
from typing import IO

import msgspec

from instep.events import Evaluated, Event, Log, Record, Stepped

_MOST_UNWRITTEN = 100_000


class JsonLines:
    """A line is one unbuffered write, so a reader sees it at once. NaN and infinity become null."""

    def __init__(self, metrics: Path, evaluations: Path, log: Path) -> None:
        self._paths: dict[type, Path] = {Stepped: metrics, Evaluated: evaluations, Log: log}
        self._files: dict[type, IO[bytes]] = {}
        self._unwritten = {kind: deque[bytes](maxlen=_MOST_UNWRITTEN) for kind in self._paths}

    def write(self, event: Event) -> None:
        if not isinstance(event, Stepped | Evaluated | Log):
            return
        kind = type(event)
        line = msgspec.json.encode(event if isinstance(event, Log) else event.record) + b"\n"
        self._unwritten[kind].append(line)
        self._flush(kind)

    def close(self) -> None:
        try:
            for kind in self._paths:
                self._flush(kind)
        finally:
            for file in self._files.values():
                file.close()

    def _flush(self, kind: type) -> None:
        """What a full disk refuses is tried again with the next line."""
        lines = self._unwritten[kind]
        if lines and kind not in self._files:
            self._files[kind] = self._paths[kind].open("ab", buffering=0)
        while lines:
            file = self._files[kind]
            if (written := file.write(lines[0])) < len(lines[0]):
                file.truncate(file.tell() - written)
                raise OSError("the disk is full")
            lines.popleft()


class History:
    """The same records as the files hold."""

    def __init__(self) -> None:
        self.steps: list[Record] = []
        self.evaluations: list[Record] = []

    def write(self, event: Event) -> None:
        if isinstance(event, Stepped | Evaluated):
            records = self.steps if isinstance(event, Stepped) else self.evaluations
            records.append(msgspec.json.decode(msgspec.json.encode(event.record)))

    def close(self) -> None:
        pass
