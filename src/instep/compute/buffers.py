"""Buffers that end a step as a plain loop leaves them, though micro-batches run side by side.

A micro-batch never changes the model for good. What it did to the buffers is taken as a `Change`,
the buffers are put back, and the changes are combined in micro-batch order like the gradients.

- BatchNorm moves a statistic `r` to `decay * r + offset`, and neither number depends on `r`. Such
  maps compose, so every micro-batch can start from the step's values.
- Of any other buffer nothing is known. Either the job's `merge_buffer` says how to combine the
  outcomes, or the step is *chained*: a micro-batch starts from the values that the one before it
  left, which a worker finds by running the earlier forward passes itself.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor, nn

from instep.compute import streams
from instep.compute.norms import Norms, name_of

Values = dict[str, Tensor | None]  # By buffer name. A registered buffer may be None.
Merge = Callable[[str, Tensor, list[Tensor]], Tensor]

_COPIED_BLINDLY = 2**24  # Bytes. A GPU's buffer up to this size is sooner copied than asked about.


@dataclass
class Change:
    """What some consecutive micro-batches did to the buffers."""

    # [3, channels] in float64, or None if no statistic moved: the decay, offset and number of
    # updates for the means and variances of all BatchNorm layers, end to end.
    norms: Tensor | None = None
    final: Values = field(default_factory=dict)  # Values that stand, whatever came before.
    afters: list[Values] = field(default_factory=list)  # One per micro-batch, for `merge_buffer`.

    def then(self, later: Change) -> Change:
        if self.norms is None or later.norms is None:
            norms = later.norms if self.norms is None else self.norms
        else:
            (decay, offset, updates), (decay2, offset2, updates2) = self.norms, later.norms
            norms = torch.stack([decay * decay2, offset * decay2 + offset2, updates + updates2])
        return Change(norms, self.final | later.final, self.afters + later.afters)


class Buffers:
    """Knows the values that a model's buffers had when the step began."""

    def __init__(self, model: nn.Module, merge: Merge | None) -> None:
        self._merge = merge
        self._modules = dict(model.named_modules())
        self._norms = Norms(self._modules)
        self.settle()

    def settle(self) -> None:
        """Take the present values as the step's."""
        self._homes: Values = dict(self._all())
        self._start = {name: _copy(tensor) for name, tensor in self._homes.items()}
        self._norms.settle()

    @property
    def start(self) -> Values:
        """Copies of the step's values. They are never written to."""
        return self._start

    def fits(self, change: Change) -> bool:
        """Whether a change from elsewhere is one of these buffers."""
        names = {name for values in (change.final, *change.afters) for name in values}
        if change.norms is not None and change.norms.shape != (3, self._norms.width):
            return False
        return all(name.rpartition(".")[0] in self._modules for name in names)

    def moved(self, also: Values, but: Container[str] = ()) -> Values:
        """Copies of the buffers that differ from the step's or are in `also`, but BatchNorm's."""
        return {
            name: _copy(tensor)
            for name, tensor in self._all()
            if name not in self._norms.names
            and name not in but
            and (name in also or not same(tensor, self._start.get(name)))
        }

    def look(self) -> Callable[[], Values]:
        """What has `moved` by now, to be asked for once a GPU has been given more work."""
        pairs = self._remote()
        moved = self.moved({}, but=pairs)
        if not pairs:
            return lambda: moved
        copies = {name: tensor.clone() for name, (tensor, _) in pairs.items()}
        differ = [(raw_bytes(now) != raw_bytes(start)).any() for now, start in pairs.values()]
        read = streams.reading(torch.stack([flag.to(differ[0].device) for flag in differ]))
        return lambda: moved | dict(compress(copies.items(), read().tolist()))

    def _remote(self) -> dict[str, tuple[Tensor, Tensor]]:
        """A GPU's small buffers that are still in their places, each with the step's value."""
        return {
            name: (tensor.data, start)
            for name, tensor in self._all()
            if tensor is not None
            and streams.is_remote(tensor)
            and name not in self._norms.names
            and tensor is self._homes.get(name)
            and (start := self._start[name]) is not None
            and _fits(tensor, start)
            and tensor.layout == torch.strided
            and tensor.is_contiguous()
            and tensor.nbytes <= _COPIED_BLINDLY
            and not tensor.requires_grad
        }

    def change(self, moved: Values) -> Change:
        """What the micro-batch that just ran did, given what `moved` found after its forward."""
        if self._merge is None:
            return Change(self._norms.measure(), final=moved)
        return Change(self._norms.measure(), afters=[moved])

    def outcome(self) -> Change:
        """A change that leads from the step's values to the present ones."""
        norms = {name: _copy(self._read(name)) for name in self._norms.names}
        return Change(final=norms | self.moved({}))

    def write(self, values: Values) -> None:
        """In place wherever the shape allows, so that whatever shares a buffer goes on doing so."""
        for name, value in values.items():
            home = self._homes.get(name)
            if home is not None and value is not None and _fits(value, home):
                # A view cannot detach.
                (home.detach_() if home.requires_grad else home).copy_(value)
            else:
                home = _copy(value)
            path, _, key = name.rpartition(".")
            self._modules[path]._buffers[key] = home

    def put_back(self) -> None:
        """Return to the step's values."""
        pairs = self._remote()
        for data, start in pairs.values():
            data.copy_(start)  # Not through the buffer, which a kept graph may have saved.
        names = [*self._norms.names, *self.moved({}, but=pairs)]
        self.write({name: self._start.get(name) for name in names})

    def play(self, change: Change) -> None:
        """Move from the step's values by `change`."""
        if change.norms is not None:
            self.write(self._norms.after(change.norms))
        for name in sorted({name for after in change.afters for name in after}):
            self.write({name: self.merged(name, self._start.get(name), change.afters)})
        self.write(change.final)

    def merged(self, name: str, before: Tensor | None, outcomes: list[Values]) -> Tensor | None:
        assert self._merge is not None
        afters = [outcome.get(name, before) for outcome in outcomes]
        if before is None or any(a is None or not _fits(a, before) for a in afters):
            return afters[-1]  # A cache that grew: there is nothing to merge.
        merged = self._merge(name, before.clone(), [a for a in afters if a is not None])
        return merged.to(before.dtype)

    def commit(self, change: Change) -> None:
        if change.norms is not None or change.final or any(change.afters):
            self.play(change)
            self.settle()

    def values(self) -> Values:
        return dict(self._all())

    def _all(self) -> Iterator[tuple[str, Tensor | None]]:
        for path, module in self._modules.items():
            for key, tensor in module._buffers.items():
                yield name_of(path, key), tensor

    def _read(self, name: str) -> Tensor | None:
        path, _, key = name.rpartition(".")
        tensor: Tensor | None = self._modules[path]._buffers[key]
        return tensor


def raw_bytes(tensor: Tensor) -> Tensor:
    """A dense tensor's elements in logical order, as a vector of bytes."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _fits(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.layout) == (b.shape, b.dtype, b.layout)


def same(a: Tensor | None, b: Tensor | None) -> bool:
    """By content, since a write through `.data` leaves no other trace, and NaN equals NaN."""
    if a is None or b is None or not _fits(a, b):
        return a is b
    if a.layout != torch.strided:
        a, b = a.to_sparse().coalesce(), b.to_sparse().coalesce()
        return same(a.indices(), b.indices()) and same(a.values(), b.values())
    return torch.equal(a, b) or torch.equal(raw_bytes(a), raw_bytes(b))
