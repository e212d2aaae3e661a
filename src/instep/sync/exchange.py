"""From the nodes that the members hold to the root of the tree on every member.

The flat gradient is cut into one slice per member. In the first swap each node's slices go to their
owners, who finish the tree; in the second the owners send the finished slices to everyone. With one
node per member that is an all-reduce's traffic. The rest of a tally is small, or wanted whole, so
it goes to everyone as *notes* and each member finishes that tree itself.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from instep.compute.buffers import Change
from instep.compute.layout import ALIGNMENT, Layout
from instep.compute.tally import Tally
from instep.net.group import Swapper
from instep.state import codec
from instep.tree import Node, fold

_SMALLEST_SLICE = 16_384  # Elements. Below this, one more message costs more than it saves.


@dataclass(frozen=True)
class Seat:
    """A member's place in a group."""

    group: Swapper
    rank: int
    size: int
    layout: Layout
    device: torch.device

    def slices(self, flats: list[Tensor], rank: int) -> list[Tensor]:
        """The part of each vector that `rank` owns, which may be empty."""
        widths = [-(-len(flat) // (self.size * ALIGNMENT)) * ALIGNMENT for flat in flats]
        widths = [max(width, _SMALLEST_SLICE) for width in widths]
        return [flat[rank * w : (rank + 1) * w] for flat, w in zip(flats, widths, strict=True)]


def exchange(
    seat: Seat, nodes: list[tuple[Node, int]], mine: dict[Node, Tally], gradients: bool
) -> Tally:
    """The total. `mine` is only read, so it is still good for another try if this one fails."""
    count = nodes[-1][0].stop
    peers = [rank for rank in range(seat.size) if rank != seat.rank]
    senders = sorted({rank for _, rank in nodes} - {seat.rank})
    flats = {n: seat.layout.flatten(t.dense, seat.device) for n, t in mine.items() if gradients}
    total = seat.layout.blank(seat.device) if gradients else []
    owned = seat.slices(total, seat.rank)
    parts = {node: seat.slices(flats.get(node, []), seat.rank) for node in mine}
    for index, node in enumerate(node for node, _ in nodes if node not in mine):
        parts[node] = list(map(torch.empty_like, owned)) if index else owned
    notes = {seat.rank: _write_notes(mine)} if mine else {}
    lengths = {rank: torch.zeros(1, dtype=torch.int64) for rank in senders}
    seat.group.swap(
        [(peer, s) for peer in peers for flat in flats.values() for s in seat.slices(flat, peer)]
        + [(peer, torch.tensor([len(own)])) for peer in peers for own in notes.values()],
        [(rank, part) for node, rank in nodes if rank != seat.rank for part in parts[node]]
        + list(lengths.items()),
    )
    for index, target in enumerate(owned):
        _sum_into(target, count, [(node, part[index]) for node, part in parts.items()], set(mine))
    incoming = {rank: torch.empty(int(n), dtype=torch.uint8) for rank, n in lengths.items()}
    seat.group.swap(
        [(peer, tensor) for peer in peers for tensor in (*owned, *notes.values())],
        [(peer, part) for peer in peers for part in seat.slices(total, peer)]
        + list(incoming.items()),
    )
    tally, used = _read_notes(count, list((notes | incoming).values()), seat.device)
    tally.dense = seat.layout.views(total, used)
    return tally


def _sum_into(
    target: Tensor, count: int, parts: list[tuple[Node, Tensor]], kept: set[Node]
) -> None:
    """The parts of the `kept` nodes are not written to. `target` may be one of the others."""
    read_only = {id(part) for node, part in parts if node in kept}

    def add(left: Tensor, right: Tensor) -> Tensor:
        # Addition commutes to the last bit, so the sum may land in whichever spares a copy.
        if right is target or id(left) in read_only:
            left, right = right, left
        return left + right if id(left) in read_only else left.add_(right)

    if (root := fold(count, parts, add)) is not target:
        target.copy_(root)


def _write_notes(mine: dict[Node, Tally]) -> Tensor:
    notes = [
        (tuple(node), vars(tally) | {"dense": list(tally.dense), "buffers": vars(tally.buffers)})
        for node, tally in mine.items()
    ]
    return torch.frombuffer(bytearray(codec.dumps(notes)), dtype=torch.uint8)


def _read_notes(count: int, notes: list[Tensor], device: torch.device) -> tuple[Tally, list[int]]:
    """The total without its dense gradients, and the numbers of those that any node has."""
    tallies, used = [], set()
    for note in notes:
        for node, fields in codec.loads(note.numpy().tobytes(), device):
            used.update(fields.pop("dense"))
            fields["buffers"] = Change(**fields["buffers"])
            tallies.append((Node(*node), Tally(**fields)))
    return fold(count, tallies, Tally.absorb), sorted(used)
