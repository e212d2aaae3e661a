"""A model that lives on the server, as the job's functions see it on a trainer."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from instep.errors import JobError
from instep.server import requests as r
from instep.server.nests import map_tensors, tensors_in
from instep.state import codec

Ask = Callable[[r.Wish], Any]


class RemoteModel(nn.Module):
    """Its submodules and methods can be called, and its tensors and plain values read."""

    def __init__(self, ask: Ask, device: torch.device) -> None:
        super().__init__()
        self._ask, self._device = ask, device
        self._kinds: dict[r.Path, str] = {}
        self._anchor = torch.zeros((), requires_grad=True)  # Stands for the weights in the graph.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._invoke((), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return self._reach((name,))

    def __getitem__(self, key: int | str) -> Any:
        return self._reach((key,))

    def named_parameters(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise JobError(
            "a remote model's parameters are on the server: read one by its name, or compute what "
            "you need of them in a method of the model"
        )

    def _reach(self, path: r.Path) -> Any:
        if path not in self._kinds and not str(path[-1]).startswith("_"):
            self._kinds[path] = self._ask(r.Look(path)).kind
        if (kind := self._kinds.get(path, "nothing")) == "nothing":
            raise AttributeError(f"the remote model has no {'.'.join(map(str, path))}")
        return _Part(self, path) if kind == "part" else self._invoke(path, (), {})

    def _invoke(self, path: r.Path, args: Any, kwargs: Any) -> Any:
        arguments, recording = map_tensors(lambda t: t, [args, kwargs]), torch.is_grad_enabled()
        given = tensors_in(arguments)
        tracked = [n for n, tensor in enumerate(given) if tensor.requires_grad and recording]
        try:
            content = codec.dumps([arguments, torch.get_rng_state()])
        except codec.UnstorableError as error:
            raise JobError(f"in the arguments of the remote model, {error}") from None
        autocast = torch.is_autocast_enabled(self._device.type)
        result = self._ask(r.Invoke(path, content, self.training, recording, autocast, tracked))
        value, generator = codec.loads(result.content)
        torch.set_rng_state(generator)
        outputs = [tensor.to(self._device) for tensor in tensors_in(value)]
        if result.tracked:
            inputs = [given[place] for place in tracked]

            def reverse(slopes: tuple[Tensor | None, ...]) -> list[Tensor | None]:
                answer = self._ask(r.Reverse(result.call, codec.dumps(slopes)))
                pairs = zip(codec.loads(answer.content), inputs, strict=True)
                return [g if g is None else g.to(tensor.device) for g, tensor in pairs]

            ends = [outputs[place] for place in result.tracked]
            joined = _Call.apply(reverse, ends, self._anchor, *inputs)  # type: ignore[no-untyped-call]
            for place, output in zip(result.tracked, joined, strict=True):
                outputs[place] = output
        found: Iterator[Tensor] = iter(outputs)
        return map_tensors(lambda _: next(found), value)


class _Part:
    """A submodule or a method."""

    def __init__(self, model: RemoteModel, path: r.Path) -> None:
        self._model, self._path = model, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model._invoke(self._path, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return self._model._reach((*self._path, name))

    def __getitem__(self, key: int | str) -> Any:
        return self._model._reach((*self._path, key))


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reverse: Any, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.reverse = reverse
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *slopes: Tensor | None) -> Any:
        return None, None, None, *ctx.reverse(slopes)
