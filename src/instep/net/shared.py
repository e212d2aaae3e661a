"""A group whose members on one machine pass their tensors through shared memory.

Each member writes what it sends into a nameless file, which a kill cannot leave behind, and
the group that it wraps carries only the offsets. It takes two such files in turn. Neighbours hear
from each other in every swap, so whoever ends one knows that they have all read the one before.
"""

import contextlib
import mmap
import os
import secrets
import zlib

import torch
from torch import Tensor

from instep.net.addresses import machine_name
from instep.net.group import Swapper, Transfers, by_rank

_MOST_BYTES = 256 * 2**20  # In a file. Larger swaps take the wrapped group, and no more memory.
_CACHE_LINE = 64


class _Board:
    """One of those files, mapped as far as it has been used."""

    def __init__(self, descriptor: int) -> None:
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 - Closed with the group.
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def span(self, offset: int, size: int) -> Tensor:
        if offset + size > len(self._bytes):
            memory = mmap.mmap(self.file.fileno(), offset + size)
            self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        return self._bytes[offset : offset + size]


class SharedGroup:
    def __init__(self, group: Swapper, rank: int, size: int) -> None:
        self._group, self._size, self._turn = group, size, 0
        self._own: list[_Board] = []
        self.neighbours: dict[int, list[_Board]] = {}
        peers, mark = [peer for peer in range(size) if peer != rank], secrets.randbits(63)
        if hasattr(os, "memfd_create"):  # Some builds of Python lack it, even on Linux.
            with contextlib.suppress(OSError):  # A sandbox may forbid it.
                self._own = [_new_board(mark) for _ in range(2)]
        descriptors = [board.file.fileno() for board in self._own] or [-1, -1]
        cards = self._tell_all(peers, [os.getpid(), mark, *descriptors])
        found = {peer: _open_boards(*card) for peer, card in cards.items()}
        opened = self._tell_all(peers, [bool(found.get(other)) for other in range(size)])
        for peer, boards in found.items():
            if boards and opened[peer][rank]:
                self.neighbours[peer] = boards
            else:
                _close(boards)

    def swap(self, sends: Transfers, receives: Transfers) -> None:
        self._turn = 1 - self._turn
        shared_out, shared_in = self._shared(sends), self._shared(receives)
        places = self._write([tensor for tensors in shared_out.values() for tensor in tensors])
        # A leading zero keeps a note from being empty, and so from being left out.
        told = {p: [0, *(places[id(t)] for t in shared_out.get(p, ()))] for p in self.neighbours}
        heard = {p: torch.tensor([0] * (1 + len(shared_in.get(p, ())))) for p in self.neighbours}
        self._group.swap(
            [(peer, torch.tensor(offsets)) for peer, offsets in told.items()]
            + [(peer, tensor) for peer, tensor in sends if peer not in shared_out],
            list(heard.items()) + [(peer, t) for peer, t in receives if peer not in shared_in],
        )
        for peer, targets in shared_in.items():
            board = self.neighbours[peer][self._turn]
            for target, offset in zip(targets, heard[peer].tolist()[1:], strict=True):
                target.view(torch.uint8).copy_(board.span(offset, target.nbytes))

    def close(self) -> None:
        for boards in (self._own, *self.neighbours.values()):
            _close(boards)
        self._own, self.neighbours = [], {}
        self._group.close()

    def _shared(self, transfers: Transfers) -> dict[int, list[Tensor]]:
        """Sender and receiver decide alike, since they know the same sizes."""
        return {
            peer: tensors
            for peer, tensors in by_rank(transfers).items()
            if peer in self.neighbours
            and sum(t.nbytes + _CACHE_LINE for t in tensors) <= _MOST_BYTES // self._size
        }

    def _write(self, tensors: list[Tensor]) -> dict[int, int]:
        """Returns their offsets by id. What goes to several members is written once."""
        places, end = {}, 0
        for tensor in tensors:
            if id(tensor) not in places:
                self._own[self._turn].span(end, tensor.nbytes).copy_(tensor.view(torch.uint8))
                places[id(tensor)] = end
                end += -(-tensor.nbytes // _CACHE_LINE) * _CACHE_LINE
        return places

    def _tell_all(self, peers: list[int], numbers: list[int]) -> dict[int, list[int]]:
        mine = torch.tensor(numbers, dtype=torch.int64)
        theirs = [(peer, torch.empty_like(mine)) for peer in peers]
        self._group.swap([(peer, mine) for peer in peers], theirs)
        return {peer: tensor.tolist() for peer, tensor in theirs}


def _label(mark: int) -> str:
    """Hosts in two network namespaces count as two machines, though they may share a kernel."""
    return f"instep-{mark}-{zlib.crc32(machine_name().encode())}"


def _new_board(mark: int) -> _Board:
    board = _Board(os.memfd_create(_label(mark)))
    board.file.truncate(_MOST_BYTES)  # Only the pages that are written take memory.
    return board


def _open_boards(pid: int, mark: int, *descriptors: int) -> list[_Board]:
    """There are none for a process of another machine, container or user."""
    paths = [f"/proc/{pid}/fd/{descriptor}" for descriptor in descriptors]
    with contextlib.suppress(OSError):
        if all(os.readlink(path).startswith(f"/memfd:{_label(mark)} ") for path in paths):
            return [_Board(os.open(path, os.O_RDWR)) for path in paths]
    return []


def _close(boards: list[_Board]) -> None:
    for board in boards:
        board.file.close()
