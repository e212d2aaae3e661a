"""A tally without its dense gradients, in a form that is quick to send."""

import msgspec
import torch

from instep.compute.buffers import Change
from instep.compute.tally import Tally
from instep.state import codec


class Note(msgspec.Struct, array_like=True):
    weight: float
    loss: float
    metrics: dict[str, tuple[float, float]]
    dense: list[int]  # The numbers of the gradients that it had.
    tensors: bytes  # As a rule there are none.

    @classmethod
    def of(cls, tally: Tally) -> "Note":
        any_tensor = tally.loose or tally.rows or tally.buffers.moves
        tensors = codec.dumps([tally.loose, tally.rows, vars(tally.buffers)]) if any_tensor else b""
        return cls(tally.weight, tally.loss, tally.metrics, list(tally.dense), tensors)

    def tally(self, device: torch.device) -> Tally:
        tally = Tally(weight=self.weight, loss=self.loss, metrics=self.metrics)
        if self.tensors:
            tally.loose, tally.rows, buffers = codec.loads(self.tensors, device)
            tally.buffers = Change(**buffers)
        return tally
