"""Test accuracy and time from launch to exit of the recipes, with their default settings."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launching import output_of


def run(recipe: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "instep", "train", recipe, "--out", out]
        start = time.monotonic()
        output_of(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        seconds = time.monotonic() - start
        last = json.loads((Path(out) / "eval.jsonl").read_text().splitlines()[-1])
    print(
        f"{recipe}: {last['accuracy']:.2%} of {last['samples']:,}, in {seconds:.1f} s", flush=True
    )
    return last["accuracy"], seconds


if __name__ == "__main__":
    digits_in_time = run("digits")[1] < 30
    fashion_is_accurate = run("fashion-mnist")[0] >= 0.91
    raise SystemExit(0 if digits_in_time and fashion_is_accurate else 1)
