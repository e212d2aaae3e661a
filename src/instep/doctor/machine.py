"""What can be told of this machine without torch."""

import contextlib
import os
import platform
import secrets
import shutil
import sys
from pathlib import Path

import psutil
import zmq

from instep.doctor.findings import Finding, gibibytes
from instep.hosting.versions import installed_versions
from instep.launch.machine import count_cores, processor_name
from instep.net.memory import new_file, open_file
from instep.net.peers import PROTOCOL


def examine_machine() -> list[Finding]:
    version, python = installed_versions().get("instep"), platform.python_version()
    processor, cores = processor_name(), count_cores()
    return [
        Finding(
            "instep",
            "ok",
            f"{version or 'not installed as a package'}, protocol {PROTOCOL}",
            {"version": version, "protocol": PROTOCOL},
        ),
        Finding("python", "ok", f"{python} at {sys.executable}", {"version": python}),
        Finding("system", "ok" if sys.platform == "linux" else "warning", platform.platform()),
        Finding("cpu", "ok", f"{processor}, {cores} usable core(s)", {"cores": cores}),
        _memory(),
        _shared_memory(),
        _link(),
    ]


def _memory() -> Finding:
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    with contextlib.suppress(OSError, ValueError):  # A container's limit, if it has one.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    available = min(available, total)
    detail = f"{gibibytes(total)}, of which up to {gibibytes(available)} available"
    return Finding("memory", "ok", detail, {"bytes": total, "available_bytes": available})


def _shared_memory() -> Finding:
    mark, works = secrets.randbits(63), False
    if (file := new_file(mark, 1)) is not None:
        with file:
            if (again := open_file(os.getpid(), mark, file.fileno())) is not None:
                with again:
                    works = file.write(b"x") == 1 and again.read(1) == b"x"
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    detail = "works" if works else "is refused, so workers will exchange tensors through sockets"
    detail += f"; /dev/shm, which NCCL uses, has {gibibytes(free)} free"
    return Finding(
        "shared memory", "ok" if works else "warning", detail, {"dev_shm_free_bytes": free}
    )


def _link() -> Finding:
    version, encrypts = zmq.zmq_version(), zmq.has("curve")
    detail = "with CURVE" if encrypts else "lacks CURVE, which every run needs: reinstall pyzmq"
    return Finding(
        "zeromq", "ok" if encrypts else "error", f"{version} {detail}", {"version": version}
    )
