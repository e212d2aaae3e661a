"""The parameters that are trained, and where their gradients lie in flat vectors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from instep.compute.tally import Tally
from instep.errors import JobError

ALIGNMENT = 16  # Elements. Every gradient and every slice starts on a cache line.
_LARGE = 2**19  # Elements. Such a gradient is a vector by itself, and is sent without a copy.
_WIDE = (torch.float32, torch.float64)


class _Place(NamedTuple):
    vector: int
    offset: int
    strides: tuple[int, ...]  # The parameter's own, as autograd gives them to its gradient.


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Layout:
    """Frozen parameters have no number, and sparse embeddings no place: neither is sent whole."""

    def __init__(self, model: nn.Module, parameters: Iterable[Tensor]) -> None:
        """`parameters` are the optimizer's."""
        optimized = set(map(id, parameters))
        self._all = dict(model.named_parameters())
        if not optimized <= {id(p) for p in self._all.values()}:
            raise JobError("the optimizer holds parameters that are not the model's")
        self.parameters = [p for p in self._all.values() if id(p) in optimized and p.requires_grad]
        self._frozen = {
            name: p for name, p in self._all.items() if id(p) in optimized and not p.requires_grad
        }
        sparse = sparse_only(model)
        self._places: dict[int, _Place] = {}
        self.vectors: list[tuple[torch.dtype, int]] = []  # Each with its length.
        self._large: set[int] = set()
        of_small: dict[torch.dtype, int] = {}
        for number, parameter in enumerate(self.parameters):
            if id(parameter) in sparse:
                continue
            dtype, size = summing_dtype(parameter.dtype), parameter.numel()
            vector = len(self.vectors)
            if size >= _LARGE:
                self._large.add(number)
            else:
                vector, size = of_small.setdefault(dtype, vector), -(-size // ALIGNMENT) * ALIGNMENT
            if vector == len(self.vectors):
                self.vectors.append((dtype, 0))
            offset = self.vectors[vector][1]
            self.vectors[vector] = dtype, offset + size
            strides = torch.empty_like(parameter, device="meta").stride()
            self._places[number] = _Place(vector, offset, strides)

    @property
    def nbytes(self) -> int:
        return sum(size * dtype.itemsize for dtype, size in self.vectors)

    def collect(self, factor: float) -> Tally:
        """Take the gradients off the parameters, times `factor`, in at least fp32."""
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise JobError(f"{name} was frozen when the run began, and now has a gradient")
        tally, seen = Tally(), set()
        for number, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is None:
                continue
            if gradient.dtype not in _WIDE:
                gradient = gradient.to(summing_dtype(gradient.dtype)).resolve_conj()
            if gradient.is_sparse:
                tally.loose[number] = gradient.coalesce() * factor
                continue
            if gradient.is_neg():
                gradient = gradient.resolve_neg()
            # Autograd can hand two parameters views of one tensor, and tallies add in place.
            if (address := gradient.untyped_storage().data_ptr()) in seen:
                gradient = gradient.clone()
            seen.add(address)
            (tally.dense if number in self._places else tally.loose)[number] = gradient
        if factor != 1:
            for gradient in (*tally.dense.values(), *tally.loose.values()):
                if not gradient.is_sparse:
                    gradient.mul_(factor)
        self.clear()
        return tally

    def clear(self) -> None:
        for parameter in self._all.values():
            parameter.grad = None

    def versions(self) -> dict[str, int]:
        """Counters that rise when a parameter is written in place."""
        return {name: parameter._version for name, parameter in self._all.items()}

    def refuse_changes(self, before: dict[str, int]) -> None:
        for name, version in self.versions().items():
            if version != before[name]:
                raise JobError(
                    f"the forward pass changed the parameter {name}, so workers would drift apart: "
                    "change parameters only in the optimizer"
                )

    def blank(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(n, dtype=dtype, device=device) for dtype, n in self.vectors]

    def flatten(
        self, dense: dict[int, Tensor], device: torch.device, room: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """The gradients as vectors, which may share their memory. Those that must be copied
        together go into `room`, if it is given. Padding is left unwritten."""
        ready = {
            self._places[number].vector: dense[number].as_strided((dense[number].numel(),), (1,))
            for number in self._large & dense.keys()
            if dense[number].stride() == self._places[number].strides
        }
        copied = [number for number, place in self._places.items() if place.vector not in ready]
        ready = dict(enumerate(room)) | ready
        flats = [
            ready[vector] if vector in ready else torch.empty(n, dtype=dtype, device=device)
            for vector, (dtype, n) in enumerate(self.vectors)
        ]
        for number, view in self.views(flats, copied).items():
            if number in dense:
                view.copy_(dense[number])
            else:
                # Adding -0.0 changes no number; adding 0.0 would turn a -0.0 into 0.0.
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
        return flats

    def views(self, flats: list[Tensor], numbers: Iterable[int]) -> dict[int, Tensor]:
        views, starts = {}, [int(flat.storage_offset()) for flat in flats]
        for number in numbers:
            vector, offset, strides = self._places[number]
            shape = self.parameters[number].shape
            views[number] = flats[vector].as_strided(shape, strides, starts[vector] + offset)
        return views


def sparse_only(model: nn.Module) -> set[int]:
    """The ids of the parameters that belong to sparse embeddings and to nothing else."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(map(id, module.parameters(recurse=False)))
    return sparse - dense
