"""Transfers that run beside a GPU's kernels, and hold up neither them nor the host."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Mark = torch.cuda.Event | None


def is_remote(tensor: Tensor) -> bool:
    """Whether reading it means waiting for a device."""
    return not tensor.is_cpu


def reading(tensor: Tensor) -> Callable[[], Tensor]:
    """Begin a copy to the host. Asking for it waits for no kernel that was launched later, so the
    device has work meanwhile."""
    copy, done = tensor.detach().to("cpu", non_blocking=True, copy=True), mark(tensor.device)

    def read() -> Tensor:
        if done is not None:
            done.synchronize()
        return copy

    return read


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """To a GPU from pinned memory, on a stream of its own."""
    if device.type == "cpu":
        return tensor
    computing, copying = torch.cuda.current_stream(device), _side_stream(device, None)
    with torch.cuda.stream(copying):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # Or the next copy could get its memory while kernels read it.
    return moved


def mark(device: torch.device) -> Mark:
    """The end of what this thread's stream has been given so far."""
    if device.type != "cuda":
        return None
    event: Mark = torch.cuda.current_stream(device).record_event()
    return event


def follow(marks: Iterable[Mark]) -> None:
    """What this thread's stream is given from now on comes after these."""
    for event in filter(None, marks):
        event.wait()


@contextmanager
def aside(device: torch.device, owner: int) -> Iterator[list[Tensor]]:
    """Work in here runs beside kernels that other threads launch later, and is over at the end.
    Tensors that it makes for later use must be put in the list."""
    results: list[Tensor] = []
    if device.type != "cuda":
        yield results
        return
    usual, side = torch.cuda.current_stream(device), _side_stream(device, owner)
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        yield results
    side.synchronize()
    for tensor in results:
        tensor.record_stream(usual)


@functools.lru_cache(maxsize=8)
def _side_stream(device: torch.device, owner: int | None) -> torch.cuda.Stream:
    """Each owner has its own, since an abandoned one may be stuck."""
    return torch.cuda.Stream(device)
