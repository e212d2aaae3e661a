"""Which cluster launcher started this process, by the variables that each of them sets."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instep.errors import RunError
from instep.launch.horovodrun import HorovodRank
from instep.launch.rank import Rank

LAUNCHER_VARIABLES: tuple[str, ...] = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_NPROCS"),
    *("SLURM_STEP_ID", "SLURM_STEPID", "PMI_RANK", "PMI_SIZE", "PMIX_RANK"),
    *("LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOROVOD_RANK", "HOROVOD_SIZE"),
)

_PORTS = range(20_000, 32_000)  # Below those that Linux gives to outgoing connections.
_LAST_SRUN_STEP = 0xFFFFFFF0  # Higher numbers stand for batch scripts and salloc's shells.


def find_rank(environ: Mapping[str, str]) -> Rank | None:
    """None unless a launcher started this process. One that runs under srun has the say."""
    if "TORCHELASTIC_RUN_ID" in environ and "RANK" in environ:
        return _torchrun_rank(_Variables(environ, "torchrun"))
    if {"RANK", "LOCAL_SIZE", "CROSS_RANK"} <= environ.keys():
        return _deepspeed_rank(_Variables(environ, "deepspeed"))
    if {"HOROVOD_RANK", "HOROVOD_GLOO_RENDEZVOUS_ADDR"} <= environ.keys():
        return _horovodrun_rank(_Variables(environ, "horovodrun"))
    if "SLURM_STEP_ID" in environ:
        variables = _Variables(environ, "srun")
        # Some versions of Slurm print the special steps' numbers as negative.
        if 0 <= int(variables.text("SLURM_STEP_ID", r"-?\d{1,10}")) <= _LAST_SRUN_STEP:
            return _srun_rank(variables)
    return None


@dataclass(frozen=True)
class _Variables:
    environ: Mapping[str, str]
    launcher: str

    def text(self, name: str, pattern: str = r"\S+") -> str:
        if name not in self.environ:
            raise RunError(f"this looks like a rank of {self.launcher}, but {name} is not set")
        if not re.fullmatch(pattern, self.environ[name]):
            raise RunError(f"{name}={self.environ[name]!r} is not what {self.launcher} sets")
        return self.environ[name]

    def number(
        self, name: str, least: int, most: int = 2**32, *, default: int | None = None
    ) -> int:
        if default is not None and not self.environ.get(name):
            return default
        number = int(self.text(name, r"\d{1,10}"))
        if not least <= number <= most:
            raise RunError(f"{name} is {number}, but must be from {least} to {most}")
        return number


def _torchrun_rank(variables: _Variables) -> Rank:
    return Rank(
        **_place(variables, "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK"),
        run_id=variables.environ["TORCHELASTIC_RUN_ID"],
        first_node=variables.text("MASTER_ADDR"),
        port=variables.number("MASTER_PORT", 1, 65_535),
        agent_store=variables.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _deepspeed_rank(variables: _Variables) -> Rank:
    return Rank(
        **_place(variables, "WORLD_SIZE", "LOCAL_SIZE", "RANK", "LOCAL_RANK"),
        run_id="deepspeed",
        first_node=variables.text("MASTER_ADDR"),
        port=variables.number("MASTER_PORT", 1, 65_535),
    )


def _horovodrun_rank(variables: _Variables) -> Rank:
    names = (f"HOROVOD_{name}" for name in ("SIZE", "LOCAL_SIZE", "RANK", "LOCAL_RANK"))
    return HorovodRank(
        **_place(variables, *names),
        run_id="horovodrun",
        first_node=variables.text("HOROVOD_GLOO_RENDEZVOUS_ADDR"),
        port=variables.number("HOROVOD_GLOO_RENDEZVOUS_PORT", 1, 65_535),
        interface=variables.text("HOROVOD_GLOO_IFACE"),
    )


def _place(variables: _Variables, *names: str) -> dict[str, Any]:
    """By the names of the variables for the size, the local size, the rank and the local rank."""
    size = variables.number(names[0], 1)
    local_size = variables.number(names[1], 1, size)
    return {
        "size": size,
        "local_size": local_size,
        "rank": variables.number(names[2], 0, size - 1),
        "local_rank": variables.number(names[3], 0, local_size - 1),
    }


def _srun_rank(variables: _Variables) -> Rank:
    # SLURM_NTASKS and SLURM_NODELIST can be the whole job's, of which a step may use a part.
    size = variables.number("SLURM_STEP_NUM_TASKS", 1)
    rank = variables.number("SLURM_PROCID", 0, size - 1)
    group = r"[1-9]\d{0,5}(\(x[1-9]\d{0,5}\))?"
    tasks = _tasks_per_node(variables.text("SLURM_STEP_TASKS_PER_NODE", f"{group}(,{group})*"))
    node = variables.number("SLURM_NODEID", 0, len(tasks) - 1)
    if rank == 0 and node != 0:
        raise RunError(f"task 0 must run on the step's first node, but SLURM_NODEID is {node}")
    hosts = r"([\w.-]|\[\d+([,-]\d+)*\])+"
    first, last = _outer_nodes(variables.text("SLURM_STEP_NODELIST", f"{hosts}(,{hosts})*"))
    run_id = f"{variables.text('SLURM_JOB_ID')}.{variables.text('SLURM_STEP_ID')}"
    port = _PORTS[zlib.crc32(run_id.encode()) % len(_PORTS)]
    per_task = variables.environ.get("SLURM_GPUS_PER_TASK", "")  # As in "2" or "a100:1,v100:1".
    return Rank(
        rank=rank,
        size=size,
        local_rank=variables.number("SLURM_LOCALID", 0, tasks[node] - 1),
        local_size=tasks[node],
        run_id=run_id,
        first_node=first,
        last_node=last,
        port=variables.number("MASTER_PORT", 1, 65_535, default=port),
        cpus=variables.number("SLURM_CPUS_PER_TASK", 1, default=1),
        gpus_per_task=sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", per_task))),
        gpus_on_node=variables.number("SLURM_GPUS_ON_NODE", 0, default=0),
    )


def _tasks_per_node(text: str) -> list[int]:
    """`4(x2),3` stands for 4, 4 and 3."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _outer_nodes(nodes: str) -> tuple[str, str]:
    """The first and the last of a list such as `a[01-04,07],b[2-3]`: `a01` and `b3`."""
    firsts = re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes)
    lasts = re.sub(r"\[[^]]*?(\d+)\]", r"\1", nodes)
    return firsts.split(",")[0], lasts.split(",")[-1]
