"""Samples per second of instep beside DDP, in alternating runs.

Usage: python benchmarks/speed.py [reference] [uneven] [--runs N]
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from launching import step_ends_of_ddp, step_ends_of_instep


class Workload(NamedTuple):
    workers: int
    batch_size: int
    steps: int
    warm_up: int  # Steps that are not timed.
    target: float


WORKLOADS = {
    "reference": Workload(workers=2, batch_size=1024, steps=120, warm_up=20, target=0.9),
    "uneven": Workload(workers=4, batch_size=512, steps=20, warm_up=5, target=2.5),
}
SYSTEMS = {
    "instep": step_ends_of_instep,
    "DDP, fetching samples": functools.partial(step_ends_of_ddp, fetch="samples"),
    "DDP, fetching batches": functools.partial(step_ends_of_ddp, fetch="batches"),
}


def measure(name: str, runs: int) -> bool:
    workload = WORKLOADS[name]
    rates: dict[str, list[float]] = {system: [] for system in SYSTEMS}
    for _ in range(runs):
        for system, step_ends in SYSTEMS.items():
            with tempfile.TemporaryDirectory() as folder:
                ends = step_ends(name, workload.steps, workload.workers, Path(folder))
            timed = ends[workload.warm_up - 1 :]
            rates[system].append((len(timed) - 1) * workload.batch_size / (timed[-1] - timed[0]))
    print(f"{name}, {workload.workers} workers: samples/s, median (range) of {runs} runs")
    medians = {system: statistics.median(values) for system, values in rates.items()}
    for system, values in rates.items():
        print(f"  {system:26}{medians[system]:8,.0f} ({min(values):,.0f} to {max(values):,.0f})")
    ratio = medians.pop("instep") / max(medians.values())
    print(f"  instep / the faster DDP: {ratio:.2f}, for a target of {workload.target}", flush=True)
    return ratio >= workload.target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    met = [measure(name, arguments.runs) for name in arguments.workloads]
    raise SystemExit(0 if all(met) else 1)
