"""Starting either side of a benchmark as its users would, in processes of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from instep.launch.machine import worker_environment

HERE = Path(__file__).parent
INSTEP = (sys.executable, "-m", "instep")


def start_instep(
    workload: str, steps: int, workers: int, out: Path, *options: str
) -> subprocess.Popen[str]:
    """With all defaults: exactness, prefetching, the run folder and TensorBoard are on."""
    command = [*INSTEP, "train", str(HERE / "workloads.py")]
    command += ["--set", f"workload={workload}", "--set", f"steps={steps}"]
    command += ["--workers", str(workers), "--out", str(out), *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output_of(process: subprocess.Popen[str]) -> str:
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{process.args} failed:\n{output}")
    return output


def records_in(out: Path) -> list[dict]:
    path = out / "metrics.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # The last may be half written.


def step_ends_of_instep(
    workload: str, steps: int, workers: int, folder: Path, *options: str
) -> list[float]:
    output_of(start_instep(workload, steps, workers, folder, *options))
    return [record["time"] for record in records_in(folder)]


def step_ends_of_ddp(
    workload: str, steps: int, workers: int, folder: Path, fetch: str
) -> list[float]:
    command = [sys.executable, str(HERE / "ddp.py"), workload, str(steps), fetch]
    outputs = [output_of(rank) for rank in start_ranks([*command, str(folder / "store")], workers)]
    return json.loads(outputs[0].splitlines()[-1])


def start_ranks(command: list[str], count: int) -> list[subprocess.Popen[str]]:
    environment = os.environ | worker_environment(threads=1)  # The allocator's tuning, too.
    return [
        subprocess.Popen(
            command,
            env=environment | {"RANK": str(rank), "WORLD_SIZE": str(count)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
