"""All that a replica is between two steps, as bytes. It serves joining and checkpoints alike."""

import dataclasses
import logging
from typing import Any

import torch
from torch import Tensor

from instep.compute.replica import LossScale, Replica
from instep.descriptions import difference
from instep.errors import RunError
from instep.state import codec

FORMAT = 1


def describe(replica: Replica) -> dict[str, Any]:
    """A snapshot's entries. The tensors are not copies."""
    return {
        "format": FORMAT,
        "step": replica.step,
        "parameters": dict(replica.model.named_parameters()),
        "buffers": replica.buffers.values(),
        "optimizer": replica.optimizer.state_dict(),
        "scheduler": scheduler_state(replica.scheduler),
        "schedule": replica.schedule,
        "scale": dataclasses.asdict(replica.scale) if replica.scale else None,
    }


def take(replica: Replica, **more: Any) -> bytes:
    """Raises `codec.UnstorableError` if the optimizer keeps objects of its own."""
    return codec.dumps(more | describe(replica))


def restore(replica: Replica, data: bytes) -> dict[str, Any]:
    """Bring a replica to the snapshot's step, from any other. Returns the snapshot's entries."""
    state: dict[str, Any] = codec.loads(data)
    adopt(replica, state)
    return state


def adopt(replica: Replica, state: dict[str, Any]) -> None:
    """As `restore`, from the entries. Of those, the parameters may be `Deferred`."""
    if state["format"] != FORMAT:
        raise RunError(f"the snapshot has format {state['format']}: upgrade instep to read it")
    if change := difference(state["schedule"], replica.schedule, "the scheduler's"):
        note = "%s: from step %d on, the run follows the new schedule"
        logging.getLogger("instep").warning(note, change, state["step"] + 1)
        state["scheduler"] = None
    if state["scheduler"] is None and replica.scheduler and state["step"] < replica.step:
        replica.start_over()
    behind, replica.step = state["step"] - replica.step, state["step"]
    for name, parameter in replica.model.named_parameters():
        parameter.detach().copy_(codec.fetched(state["parameters"][name]))
    replica.buffers.write(
        {name: b if b is None else b.to(replica.device) for name, b in state["buffers"].items()}
    )
    replica.buffers.settle()
    if state["scheduler"] is not None:
        assert replica.scheduler is not None
        replica.scheduler.load_state_dict(state["scheduler"])
    elif replica.scheduler is not None:
        for _ in range(behind):
            replica.step_scheduler(after_update=False)
    if change:
        state["optimizer"]["param_groups"] = replica.optimizer.state_dict()["param_groups"]
    restore_optimizer(replica.optimizer, state["optimizer"])
    if state["scale"] is not None:
        replica.scale = LossScale(**state["scale"])


def scheduler_state(scheduler: Any) -> Any:
    """None for a scheduler that cannot be stored. That one is stepped forward on restoring."""
    if not hasattr(scheduler, "state_dict"):
        return None
    state = scheduler.state_dict()
    try:
        codec.dumps(state)
    except codec.UnstorableError:
        return None
    return state


def restore_optimizer(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    groups = optimizer.param_groups
    optimizer.load_state_dict(stored)
    # torch makes new groups, and a hand-written scheduler may hold on to the old ones.
    for group, loaded_group in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded_group)
    optimizer.param_groups = groups
    # torch casts the state to each parameter's type, which would round fp32 state of bf16 weights.
    parameters = [p for group in groups for p in group["params"]]
    for number, entries in stored["state"].items():
        if not isinstance(number, int):
            continue
        loaded = optimizer.state[parameters[number]]
        for key, value in entries.items():
            if isinstance(value, Tensor) and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)
