"""Steps a second under each engine, beside a hand-written script on it, in turns.

Usage: python benchmarks/engines_speed.py [ENGINE]... [--launches N]. Horovod is left out unless it
is installed, and horovodrun listens on every interface.
"""

import argparse
import functools
import importlib.util
import statistics
import sys
from pathlib import Path

from figures import head, ratios, row, spread, verdict
from launching import HERE, ends_in, start_instep, start_ranks
from turns import ENDLESS, PATIENT, Running, race

TARGET = 0.95
ENGINES = ["ddp", "fsdp", "deepspeed1", "deepspeed2", "deepspeed3"]
ENGINES += ["horovod"] * bool(importlib.util.find_spec("horovod"))


def by_hand(engine: str, folder: Path) -> Running:
    command = [sys.executable, str(HERE / "peer_engines.py"), engine, str(folder)]
    if engine == "horovod":
        command = [
            str(Path(sys.executable).with_name("horovodrun")),
            "--gloo",
            "-np",
            "2",
            *command,
        ]
    return Running(
        start_ranks(command, 1 if engine == "horovod" else 2), lambda: [ends_in(folder / "0")]
    )


def by_instep(engine: str, folder: Path) -> Running:
    options = ["--strategy", engine.rstrip("123"), *(["--zero", engine[-1]] * engine[-1].isdigit())]
    process = start_instep("reference", ENDLESS, 2, folder, *options, *PATIENT)
    return Running([process], lambda: [ends_in(folder)])


def measure(engine: str, launches: int) -> bool:
    starts = {start.__name__: functools.partial(start, engine) for start in (by_instep, by_hand)}
    ours, theirs = race(starts, launches, turns=8, seconds=1.5).values()
    paired = ratios(ours, theirs)
    row(engine, spread(ours, ".1f"), spread(theirs, ".1f"), spread(paired, ".2f"))
    return statistics.median(paired) >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=ENGINES)
    parser.add_argument("--launches", type=int, default=3)
    arguments = parser.parse_args()
    head("Engine", "instep", "By hand", f"Ratio (target {TARGET})")
    verdict(measure(engine, arguments.launches) for engine in arguments.engines)
