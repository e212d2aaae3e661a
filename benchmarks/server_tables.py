"""Peak memory and time per step of `examples/recommender.py`, as its table grows."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from launching import HERE, INSTEP, output_of, records_in

ROWS, RUNS, STEPS, WARM_UP = (1_000_000, 10_000_000), 3, 1000, 100
FLAT = 1.1


def run(rows: int) -> tuple[float, float, float]:
    """Milliseconds per step, and the peak megabytes of a trainer and of a server."""
    peaks = {"w": 0.0, "s": 0.0}
    with tempfile.TemporaryDirectory() as out:
        command = [*INSTEP, "train", HERE.parent / "examples/recommender.py", "--out", out]
        command += ["--strategy", "server", "--shards", "2", "--workers", "2"]
        command += ["--set", f"users={rows}", "--set", f"steps={STEPS}"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for worker in psutil.Process(process.pid).children():
                    role, status = worker.cmdline()[-1][0], Path(f"/proc/{worker.pid}/status")
                    kilobytes = int(status.read_text().partition("VmHWM:")[2].split()[0])
                    peaks[role] = max(peaks.get(role, 0), kilobytes * 1024 / 1e6)
            time.sleep(0.5)
        output_of(process)
        ends = [record["time"] for record in records_in(Path(out))][WARM_UP - 1 :]
    return (ends[-1] - ends[0]) / (len(ends) - 1) * 1000, peaks["w"], peaks["s"]


if __name__ == "__main__":
    runs = [[run(rows) for rows in ROWS] for _ in range(RUNS)]
    ratios = []
    for figure, name in enumerate(("ms per step", "a trainer's peak MB", "a server's peak MB")):
        small, large = ([pair[size][figure] for pair in runs] for size in range(2))
        ratios.append(statistics.median(large) / statistics.median(small))
        spans = [
            f"{statistics.median(v):.1f} ({min(v):.1f} to {max(v):.1f})" for v in (small, large)
        ]
        print(f"{name}: {spans[0]} for {ROWS[0]:,} rows, {spans[1]} for {ROWS[1]:,}")
    raise SystemExit(0 if max(ratios[:2]) <= FLAT else 1)
