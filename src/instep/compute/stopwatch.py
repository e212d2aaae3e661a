"""A worker's time by phase. On a GPU it is the stream's, which timing does not wait for."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._spans: list[tuple[str, str | None, Any, Any]] = []
        self._phase: str | None = None

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """A phase within another does not count for both."""
        outer, self._phase, start = self._phase, phase, self._mark()
        try:
            yield
        finally:
            self._phase = outer
        self._spans.append((phase, outer, start, self._mark()))
        if len(self._spans) >= 1024:
            self._settle()

    def add(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def take(self) -> dict[str, float]:
        """The seconds since the last call."""
        self._settle()
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def wait(self) -> None:
        """Until a GPU has done all that was timed."""
        if self._on_gpu:
            self._settle()

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(True))

    def _settle(self) -> None:
        spans, self._spans = self._spans, []
        if self._on_gpu and spans:
            spans[-1][3].synchronize()
        for phase, outer, start, end in spans:
            seconds = start.elapsed_time(end) / 1000 if self._on_gpu else end - start
            self._seconds[phase] += seconds
            if outer is not None:
                self._seconds[outer] -= seconds
