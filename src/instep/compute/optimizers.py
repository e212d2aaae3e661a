"""What must be known of an optimizer to give it only some of the parameters, or pieces of them."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import optimizer as base

State = dict[str, Any]  # Of one parameter.

# Elements. A kernel rounds a tensor's ragged end differently, and 8 bits share a scale.
GRAIN = 256

# Each element of a parameter is updated from its own gradient and state alone.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.SparseAdam, optim.Adamax, optim.NAdam),
    *(optim.RAdam, optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_BLOCKWISE = ("adam", "lion", "momentum", "rmsprop", "adagrad")  # By bitsandbytes' names.
_SCALARS = ("step", "mu_product", "eta", "mu")  # They have the shape of a scalar parameter too.
_NESTED = "__bnb_optimizer_quant_state__"


def is_hooked(optimizer: optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Then pieces that are cut at multiples of `GRAIN` get the whole's bits."""
    return type(optimizer) in _ELEMENTWISE


def is_plain(optimizer: optim.Optimizer) -> bool:
    """Elementwise, and with no code of the job's around its `step`. A scheduler's is harmless."""
    wrapper = vars(optimizer).get("step")
    wrapped = wrapper is not None and not (
        getattr(wrapper, "__code__", None) is not None
        and wrapper.__code__.co_filename == optim.lr_scheduler.__file__
        and wrapper.__wrapped__ is type(optimizer).step
    )
    watched = base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks
    return is_elementwise(optimizer) and not (wrapped or watched or is_hooked(optimizer))


def is_of_bitsandbytes(optimizer: Any) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)


def is_blockwise(optimizer: Any) -> bool:
    """As `is_elementwise`, for pieces that are large enough to be quantized."""
    if not type(optimizer).__module__.startswith("bitsandbytes."):
        return False
    overrides = optimizer.mng.pid2config or optimizer.mng.module_weight_config_triple
    return optimizer.optimizer_name in _BLOCKWISE and not (optimizer.args.max_unorm or overrides)


def has_elements(key: str, value: Any, shape: Sequence[int]) -> bool:
    """Whether this entry of a parameter's state has a number for each of its elements."""
    return key not in _SCALARS and getattr(value, "shape", None) == shape and "qmap" not in key


def copied(value: Any) -> Any:
    """An entry of a state, for a piece of the parameter to have as its own."""
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def live(stored: State) -> State:
    """A parameter's state from a `state_dict`, as its optimizer keeps it."""
    nested: State = stored.get(_NESTED, {})
    return {key: value for key, value in stored.items() if key != _NESTED} | nested


def placed(state: State, group: Mapping[str, Any], device: torch.device) -> State:
    stays = () if group.get("fused") or group.get("capturable") else ("step",)
    return {
        key: value.to(device) if isinstance(value, Tensor) and key not in stays else value
        for key, value in state.items()
    }


@contextlib.contextmanager
def standing_in(
    optimizer: optim.Optimizer, pieces: Mapping[Any, Sequence[Tensor]], states: Any
) -> Iterator[None]:
    """In here the optimizer has these `pieces` in place of their parameters, and these `states`."""
    own, lists = optimizer.state, [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [piece for p in group["params"] for piece in pieces.get(p, (p,))]
    optimizer.state = states
    try:
        yield
    finally:
        optimizer.state = own
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters


def without_hooks(optimizer: optim.Optimizer) -> optim.Optimizer:
    optimizer._optimizer_step_pre_hooks.clear()
    optimizer._optimizer_step_post_hooks.clear()
    return optimizer


def works_in_parts(
    make: Callable[[], optim.Optimizer], device: torch.device, by_element: bool
) -> bool:
    """Whether a tensor's update is the same without the others, or even in pieces, and needs no
    more than its `state`. An optimizer that is not known is tried on made-up tensors."""
    if is_elementwise(optimizer := make()) or is_blockwise(optimizer):
        return True
    if is_of_bitsandbytes(optimizer):
        return not by_element
    numbers = torch.randn(4, 2, 64, 128, generator=torch.Generator().manual_seed(0)).to(device)
    numbers *= torch.logspace(-1, 1, 128 * 64, device=device).view(64, 128)
    try:
        whole = _tried([optimizer] * 3, [list(pair) for pair in numbers])[1]
        cut = [list(b.view(2, -1)) if by_element else [b] for _, b in numbers]
        parts = _tried([make(), make(), make()], cut)
    except Exception:  # noqa: BLE001 - The job's optimizer may raise anything.
        return False
    moved = [tensor.view(-1) - numbers[0, 1].view(-1) for tensor in (whole, torch.cat(parts))]
    return bool(torch.dist(moved[0], moved[1]) <= 1e-3 * by_element * moved[0].norm())


def _tried(optimizers: list[optim.Optimizer], tensors: list[list[Tensor]]) -> list[Tensor]:
    """The first `tensors` after a step of each optimizer, with the others as their gradients."""
    groups = [[t.clone() for t in tensors[0]] for _ in optimizers[0].param_groups]
    states: dict[Tensor, State] = defaultdict(dict)
    settings = [{"lr": 0.01} for _ in groups]
    for optimizer, gradients in zip(optimizers, tensors[1:], strict=True):
        for group, parameters, numbers in zip(
            optimizer.param_groups, groups, settings, strict=True
        ):
            group.update(copy.copy(numbers), params=parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
        optimizer.state, settings = states, optimizer.param_groups  # type: ignore[assignment]
        with torch.random.fork_rng(devices=[]):
            without_hooks(optimizer).step()
    if not all(isinstance(key, Tensor) for key in states):
        raise KeyError("some of its state belongs to no parameter")
    return [torch.stack(same).mean(0) for same in zip(*groups, strict=True)]
