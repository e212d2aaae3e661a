"""Records as JSON: to the run folder's files, and to memory for `instep.train`'s result."""

from pathlib import Path
from typing import IO

import msgspec

from instep.events import Evaluated, Event, Log, Record, Stepped


class JsonLines:
    """A line is one unbuffered write, so a reader sees it at once. NaN and infinity become null."""

    def __init__(self, metrics: Path, evaluations: Path, log: Path) -> None:
        self._paths: dict[type, Path] = {Stepped: metrics, Evaluated: evaluations, Log: log}
        self._files: dict[type, IO[bytes]] = {}

    def write(self, event: Event) -> None:
        if not isinstance(event, Stepped | Evaluated | Log):
            return
        if type(event) not in self._files:
            self._files[type(event)] = self._paths[type(event)].open("ab", buffering=0)
        file = self._files[type(event)]
        line = msgspec.json.encode(event if isinstance(event, Log) else event.record) + b"\n"
        if (written := file.write(line)) < len(line):
            file.truncate(file.tell() - written)
            raise OSError("the disk is full")

    def close(self) -> None:
        for file in self._files.values():
            file.close()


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
