"""The parameters that are trained, and taking their gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from instep.compute.buckets import Bucket, summing_dtype
from instep.compute.tally import Tally
from instep.errors import JobError

_WIDE = (torch.float32, torch.float64)


class Layout:
    """Frozen parameters have no number, and sparse embeddings are in no bucket."""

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
        self.dense = Bucket({n: p for n, p in enumerate(self.parameters) if id(p) not in sparse})

    def collect(self, factor: float) -> Tally:
        """Take the gradients off the parameters, times `factor`, in at least fp32."""
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise JobError(f"{name} was frozen when the run began, and now has a gradient")
        tally, seen = Tally(), set()
        for number, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is None:
                continue
            gradient = widened(gradient)
            if gradient.is_sparse:
                tally.loose[number] = gradient.coalesce() * factor
                continue
            # Autograd can hand two parameters views of one tensor, and tallies add in place.
            if (address := gradient.untyped_storage().data_ptr()) in seen:
                gradient = gradient.clone()
            seen.add(address)
            (tally.dense if number in self.dense.parameters else tally.loose)[number] = gradient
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


def widened(gradient: Tensor) -> Tensor:
    """As it is summed: in at least fp32, and not a lazy view. It may be the same tensor."""
    if gradient.dtype not in _WIDE:
        gradient = gradient.to(summing_dtype(gradient.dtype)).resolve_conj()
    return gradient.resolve_neg() if gradient.is_neg() else gradient


def sparse_only(model: nn.Module) -> set[int]:
    """The ids of the parameters that belong to sparse embeddings and to nothing else."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(map(id, module.parameters(recurse=False)))
    return sparse - dense
