"""The parameters that are trained, and where their gradients lie in flat vectors."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep.compute.tally import Tally
from instep.errors import JobError

ALIGNMENT = 16  # Elements. Every gradient and every slice starts on a cache line.


class _Place(NamedTuple):
    dtype: torch.dtype
    offset: int
    strides: tuple[int, ...]  # The parameter's own, as autograd gives them to its gradient.


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Layout:
    """Frozen parameters have no number, and sparse embeddings no place: neither is sent whole."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        optimized = {id(p) for group in optimizer.param_groups for p in group["params"]}
        self._all = dict(model.named_parameters())
        if not optimized <= {id(p) for p in self._all.values()}:
            raise JobError("the optimizer holds parameters that are not the model's")
        self.parameters = [p for p in self._all.values() if id(p) in optimized and p.requires_grad]
        self._frozen = {
            name: p for name, p in self._all.items() if id(p) in optimized and not p.requires_grad
        }
        sparse = _sparse_only(model)
        self._places: dict[int, _Place] = {}
        self.sizes: dict[torch.dtype, int] = defaultdict(int)
        for number, parameter in enumerate(self.parameters):
            if id(parameter) not in sparse:
                dtype = summing_dtype(parameter.dtype)
                strides = torch.empty_like(parameter, device="meta").stride()
                self._places[number] = _Place(dtype, self.sizes[dtype], strides)
                self.sizes[dtype] += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT

    @property
    def nbytes(self) -> int:
        return sum(size * dtype.itemsize for dtype, size in self.sizes.items())

    def collect(self, factor: float) -> Tally:
        """Take the gradients off the parameters, times `factor`, in at least fp32."""
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise JobError(f"{name} was frozen when the run began, and now has a gradient")
        tally, seen = Tally(), set()
        for number, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                continue
            gradient = parameter.grad.to(summing_dtype(parameter.dtype))
            if gradient.is_sparse:
                tally.loose[number] = gradient.coalesce() * factor
                continue
            # Autograd can hand two parameters views of one tensor, and tallies add in place.
            if gradient.untyped_storage().data_ptr() in seen:
                gradient = gradient.clone()
            seen.add(gradient.untyped_storage().data_ptr())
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

    def blank(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(n, dtype=dtype, device=device) for dtype, n in self.sizes.items()]

    def flatten(self, dense: dict[int, Tensor], device: torch.device) -> list[Tensor]:
        """A copy of the gradients, as one vector per type. The padding is left unwritten."""
        flats = self.blank(device)
        for number, view in self.views(flats, self._places).items():
            if number in dense:
                view.copy_(dense[number])
            else:
                # Adding -0.0 changes no number; adding 0.0 would turn a -0.0 into 0.0.
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
        return flats

    def views(self, flats: list[Tensor], numbers: Iterable[int]) -> dict[int, Tensor]:
        by_dtype = {flat.dtype: flat for flat in flats}
        views = {}
        for number in numbers:
            dtype, offset, strides = self._places[number]
            views[number] = by_dtype[dtype].as_strided(
                self.parameters[number].shape, strides, offset
            )
        return views


def _sparse_only(model: nn.Module) -> set[int]:
    """The ids of the parameters that belong to sparse embeddings and to nothing else."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(map(id, module.parameters(recurse=False)))
    return sparse - dense
