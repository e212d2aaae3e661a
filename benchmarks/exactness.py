"""One job with dropout, augmentation and BatchNorm, on 1, 2, 3 and 5 workers and through a kill."""

import itertools
import tempfile
import time
from pathlib import Path

import psutil
from launching import output_of, records_in, start_instep

STEPS, KILL_AFTER = 200, 40


def run(workers: int, kill: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        process = start_instep("noisy", STEPS, workers, Path(folder))
        if kill:
            while len(records_in(Path(folder))) < KILL_AFTER and process.poll() is None:
                time.sleep(0.05)
            psutil.Process(process.pid).children()[0].kill()
        digest = output_of(process).split()[-1]
        records = records_in(Path(folder))
    counts = [str(count) for count, _ in itertools.groupby(r["workers"] for r in records)]
    if kill and len(counts) == 1:
        raise SystemExit("the kill came too late to matter")
    print(f"workers {' -> '.join(counts):14}{'SIGKILL' if kill else '':9}{digest}", flush=True)
    return digest


if __name__ == "__main__":
    digests = {run(workers, kill=False) for workers in (1, 2, 3, 5)} | {run(3, kill=True)}
    print(f"{len(digests)} distinct digest(s)")
    raise SystemExit(0 if len(digests) == 1 else 1)
