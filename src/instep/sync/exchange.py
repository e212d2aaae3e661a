"""From the nodes that the members hold to the root of the tree on every member.

The flat gradient is cut into one slice per member. Each node's slices go to their owners, who
finish the tree and send the finished slices to everyone. With one node per member that is an
all-reduce's traffic. Where machines have several members, each has a *deputy* for each slice, who
adds up what the machine has before it goes out, and hands round what comes back. So a machine sends
as much as one member would. The rest of a tally is small, or wanted whole, so it goes to everyone
as a `Note`.

All this may be done for one bucket after another, so that the first go out while a member still
computes the last. The notes go with the last bucket, and until then nobody has the total.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import torch
from torch import Tensor

from instep.compute import streams
from instep.compute.buckets import ALIGNMENT, Bucket
from instep.compute.preview import Preview
from instep.compute.tally import Tally
from instep.net.group import Swapper, Transfers
from instep.state.notes import Note
from instep.tree import Forest, Node, fold

_SMALLEST_SLICE = 16_384  # Elements. Below this, one more message costs more than it saves.
_NOTES = msgspec.msgpack.Decoder(list[tuple[Node, Note]])

Held = list[tuple[Node, int]]  # Each with a rank, in order.
Parts = dict[Node, list[Tensor]]  # A slice of each vector.


@dataclass(frozen=True)
class Seat:
    """A member's place in a group."""

    group: Swapper
    rank: int
    machines: Sequence[int]  # By rank.
    device: torch.device

    @property
    def size(self) -> int:
        return len(self.machines)

    @cached_property
    def households(self) -> dict[int, list[int]]:
        """Each machine's ranks. Where deputies would be of no use, all count as one machine's."""
        ranks = defaultdict(list)
        for rank, machine in enumerate(self.machines):
            ranks[machine].append(rank)
        return (
            ranks if 1 < len(ranks) < self.size else {self.machines[self.rank]: [*range(self.size)]}
        )

    def deputy(self, owner: int, machine: int) -> int:
        ranks = self.households[machine]
        return (
            owner
            if len(self.households) == 1 or self.machines[owner] == machine
            else ranks[owner % len(ranks)]
        )

    def slices(self, flats: list[Tensor], rank: int) -> list[Tensor]:
        """The part of each vector that `rank` owns, which may be empty."""
        widths = [-(-len(flat) // (self.size * ALIGNMENT)) * ALIGNMENT for flat in flats]
        widths = [max(width, _SMALLEST_SLICE) for width in widths]
        return [flat[rank * w : (rank + 1) * w] for flat, w in zip(flats, widths, strict=True)]


class Adder:
    """Adds vectors, and writes to none of those that are `kept`."""

    def __init__(self, kept: Iterable[Tensor], preferred: Iterable[Tensor] = ()) -> None:
        self._kept = {id(tensor): tensor for tensor in kept}
        self._preferred = {id(tensor): tensor for tensor in preferred}

    def __call__(self, left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
        return [self._add(a, b) for a, b in zip(left, right, strict=True)]

    def own(self, vector: Tensor) -> Tensor:
        """One with its numbers that may be written to."""
        return vector.clone() if id(vector) in self._kept else vector

    def _add(self, left: Tensor, right: Tensor) -> Tensor:
        # Addition commutes to the last bit, so the sum may land in whichever spares a copy.
        if id(right) in self._preferred or id(left) in self._kept:
            left, right = right, left
        return left + right if id(left) in self._kept else left.add_(right)


class _Mail:
    """Everyone's notes. Their lengths ride on a bucket's first swap, and they on its last."""

    def __init__(self, seat: Seat, nodes: Held, mine: Mapping[Node, Tally]) -> None:
        self._peers = [rank for rank in range(seat.size) if rank != seat.rank]
        notes = msgspec.msgpack.encode([(node, Note.of(tally)) for node, tally in mine.items()])
        self._own = [torch.frombuffer(bytearray(notes), dtype=torch.uint8)] if mine else []
        self._lengths = {r: torch.zeros(1, dtype=torch.int64) for _, r in nodes if r != seat.rank}
        self._incoming: dict[int, Tensor] = {}

    def lengths(self) -> tuple[Transfers, Transfers]:
        told = [(peer, torch.tensor([len(own)])) for peer in self._peers for own in self._own]
        return told, list(self._lengths.items())

    def texts(self) -> tuple[Transfers, Transfers]:
        lengths = self._lengths.items()
        self._incoming = {rank: torch.empty(int(n), dtype=torch.uint8) for rank, n in lengths}
        told = [(peer, own) for peer in self._peers for own in self._own]
        return told, list(self._incoming.items())

    def read(self) -> list[tuple[Node, Note]]:
        texts = (*self._own, *self._incoming.values())
        return [pair for text in texts for pair in _NOTES.decode(text.numpy().data)]


def exchange(
    seat: Seat,
    nodes: Held,
    mine: Mapping[Node, Tally | Preview],
    buckets: Sequence[Bucket],
    arrived: Callable[[dict[int, Tensor]], None] = lambda sums: None,
) -> Tally:
    """The total. `mine` is only read, so it is still good for another try if this one fails.
    `arrived` gets each bucket's sums, among which an unused parameter's is zero."""
    *early, last = buckets or [Bucket({})]
    start, dense = streams.mark(seat.device), dict[int, Tensor]()
    for bucket in early:
        ready = {
            node: own.gradients(bucket.parameters) if isinstance(own, Preview) else (own.dense, [])
            for node, own in mine.items()
        }
        marks = [start, *(mark for _, marks in ready.values() for mark in marks)]
        with streams.aside(seat.device, marks, seat.group) as flats:
            flats += _sum(seat, nodes, bucket, {node: own for node, (own, _) in ready.items()})
        dense |= (sums := bucket.views(flats))
        arrived(sums)
    tallies = {node: own.whole() if isinstance(own, Preview) else own for node, own in mine.items()}
    mail = _Mail(seat, nodes, tallies)
    sums = last.views(_sum(seat, nodes, last, {n: t.dense for n, t in tallies.items()}, mail))
    arrived(sums)
    return total_of(nodes[-1][0].stop, mail.read(), dense | sums, seat.device)


def _sum(
    seat: Seat,
    nodes: Held,
    bucket: Bucket,
    mine: Mapping[Node, Mapping[int, Tensor]],
    mail: _Mail | None = None,
) -> list[Tensor]:
    """The root's vectors of one bucket."""
    me, count, home = seat.rank, nodes[-1][0].stop, seat.machines[seat.rank]
    near, far = seat.households[home], [machine for machine in seat.households if machine != home]
    total = bucket.blank(seat.device)
    targets = [seat.slices(total, owner) for owner in range(seat.size)]
    flats = {node: bucket.flatten(dense, seat.device) for node, dense in mine.items()}
    parts = [
        {n: seat.slices(flat, owner) for n, flat in flats.items()} for owner in range(seat.size)
    ]
    deputies = [seat.deputy(owner, home) for owner in range(seat.size)]
    charges = [owner for owner, deputy in enumerate(deputies) if deputy == me]
    add = Adder(
        (t for owner in charges for part in parts[owner].values() for t in part), targets[me]
    )

    told, heard = mail.lengths() if mail else ([], [])
    at_home = [(node, rank) for node, rank in nodes if rank != me and rank in near]
    awaited = _await(parts, dict.fromkeys(charges, at_home), targets, in_place=None if far else me)
    seat.group.swap(_outgoing(parts, deputies, me) + told, awaited + heard)
    if far:
        sums = [
            _merged(count, parts[owner], add) if owner in charges else {}
            for owner in range(seat.size)
        ]
        parts, abroad = sums, {me: _abroad(seat, nodes, far)}
        seat.group.swap(_outgoing(parts, range(seat.size), me), _await(parts, abroad, targets, me))
    for target, root in zip(targets[me], fold(count, parts[me].items(), add), strict=True):
        if root is not target:
            target.copy_(root)

    if far:
        seat.group.swap(
            [(seat.deputy(me, machine), part) for machine in far for part in targets[me]],
            [(owner, part) for owner in charges if owner != me for part in targets[owner]],
        )
    told, heard = mail.texts() if mail else ([], [])
    seat.group.swap(
        [
            (rank, part)
            for rank in near
            if rank != me
            for owner in charges
            for part in targets[owner]
        ]
        + told,
        [
            (deputy, part)
            for deputy, whole in zip(deputies, targets, strict=True)
            if deputy != me
            for part in whole
        ]
        + heard,
    )
    return total


def total_of(
    count: int, notes: list[tuple[Node, Note]], dense: Mapping[int, Tensor], device: torch.device
) -> Tally:
    """The root, from every node's note and the sums of their dense gradients."""
    if any(note.tensors or note.norms or note.metrics for _, note in notes):
        total = fold(count, ((node, note.tally(device)) for node, note in notes), Tally.absorb)
    else:  # Each member reads every note, so the usual kind is worth a shorter way.
        sums = fold(count, ((node, complex(n.weight, n.loss)) for node, n in notes), operator.add)
        total = Tally(weight=sums.real, loss=sums.imag)
    total.dense = {n: dense[n] for n in sorted({n for _, note in notes for n in note.dense})}
    return total


def _outgoing(parts: list[Parts], takers: Iterable[int], me: int) -> Transfers:
    return [
        (taker, tensor)
        for taker, own in zip(takers, parts, strict=True)
        if taker != me
        for node in sorted(own)
        for tensor in own[node]
    ]


def _await(
    parts: list[Parts], coming: dict[int, Held], targets: list[list[Tensor]], in_place: int | None
) -> Transfers:
    """Make room in `parts` for the nodes that are `coming` of each slice. One of the slice
    `in_place` is received where its sum belongs."""
    transfers: Transfers = []
    for owner, nodes in coming.items():
        for index, (node, rank) in enumerate(nodes):
            first = owner == in_place and not index
            parts[owner][node] = (
                targets[owner] if first else [*map(torch.empty_like, targets[owner])]
            )
            transfers += [(rank, tensor) for tensor in parts[owner][node]]
    return transfers


def _merged(
    count: int, parts: Parts, add: Callable[[list[Tensor], list[Tensor]], list[Tensor]]
) -> Parts:
    forest = Forest(count, add)
    for node, tensors in parts.items():
        forest.add(node, tensors)
    return forest.values


def _abroad(seat: Seat, nodes: Held, machines: list[int]) -> Held:
    """What other machines' deputies for this member's slice will have made of their nodes."""
    forests: dict[int, Forest[None]] = {
        m: Forest(nodes[-1][0].stop, lambda *_: None) for m in machines
    }
    for node, rank in nodes:
        if seat.machines[rank] in forests:
            forests[seat.machines[rank]].add(node, None)
    return sorted((node, seat.deputy(seat.rank, m)) for m in machines for node in forests[m].values)
