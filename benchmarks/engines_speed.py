"""Steps a second under each engine, beside a hand-written script on it, in alternating runs.

Usage: python benchmarks/engines_speed.py [ENGINE]... [--runs N]. Horovod is left out unless it is
installed, and horovodrun listens on every interface.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path

from figures import head, rate, ratios, row, spread, verdict
from launching import HERE, output_of, start_ranks, step_ends_of_instep

STEPS, WARM_UP, TARGET = 50, 10, 0.95
ENGINES = ["ddp", "fsdp", "deepspeed1", "deepspeed2", "deepspeed3"]
ENGINES += ["horovod"] * bool(importlib.util.find_spec("horovod"))


def by_hand(engine: str, folder: Path) -> list[float]:
    command = [sys.executable, str(HERE / "peer_engines.py"), engine, str(STEPS), f"{folder}/store"]
    if engine == "horovod":
        command = [
            str(Path(sys.executable).with_name("horovodrun")),
            "--gloo",
            "-np",
            "2",
            *command,
        ]
    outputs = [output_of(rank) for rank in start_ranks(command, 1 if engine == "horovod" else 2)]
    return json.loads(outputs[0].partition("ends ")[2].splitlines()[0])


def by_instep(engine: str, folder: Path) -> list[float]:
    options = ["--strategy", engine.rstrip("123"), *(["--zero", engine[-1]] * engine[-1].isdigit())]
    return step_ends_of_instep("reference", STEPS, 2, folder, *options)


def measure(engine: str, runs: int) -> bool:
    ours, theirs = [], []
    for run in range(runs):
        for system, rates in [(by_instep, ours), (by_hand, theirs)][:: (-1) ** run]:
            with tempfile.TemporaryDirectory() as folder:
                rates.append(rate(system(engine, Path(folder)), WARM_UP))
    paired = ratios(ours, theirs)
    row(engine, spread(ours, ".1f"), spread(theirs, ".1f"), spread(paired, ".2f"))
    return statistics.median(paired) >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=ENGINES)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    head("Engine", "instep", "By hand", f"Ratio (target {TARGET})")
    verdict(measure(engine, arguments.runs) for engine in arguments.engines)
