"""torch's DistributedDataParallel."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from instep.compute.replica import Replica
from instep.engines.engine import Forward, Runner
from instep.engines.replicated import Replicated
from instep.engines.settings import Choice
from instep.engines.team import Team


class Ddp(Replicated):
    def __init__(self, replica: Replica, team: Team, choice: Choice) -> None:
        super().__init__(replica, team, choice)
        team.open_default_group()
        # Each pass reaches every parameter through `_Reaching`, so DDP need search for none.
        self._reduced = list(self._dense.values())
        self._runner: nn.Module = Runner(nn.ParameterList(self._reduced))
        if self._reduced:
            self._runner = DistributedDataParallel(self._runner, gradient_as_bucket_view=True)

    def run(self, forward: Forward, last: bool) -> None:
        def reaching_all() -> Any:
            if (loss := forward()) is None:
                loss = torch.zeros((), device=self.replica.device, requires_grad=True)
            return _Reaching.apply(loss, *self._reduced) if last else loss  # type: ignore[no-untyped-call]

        held_back = self._reduced and not last
        with self._runner.no_sync() if held_back else contextlib.nullcontext():  # type: ignore[operator]
            self._runner(reaching_all).backward()


class _Reaching(torch.autograd.Function):
    """Ties parameters into a loss's graph, and gives them no gradient."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return slope, *[None] * context.count
