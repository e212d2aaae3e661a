"""A worker's time by phase."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self.add(phase, time.perf_counter() - start)

    @contextmanager
    def rest(self, phase: str) -> Iterator[None]:
        """The time in here that goes to no other phase."""
        before = sum(self._seconds.values())
        with self(phase):
            yield
            self.add(phase, before - sum(self._seconds.values()))

    def add(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def take(self) -> dict[str, float]:
        """The seconds since the last call."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds
