"""The `fashion-mnist` recipe on 3 trainers with the server's defaults, beside `sync`."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from launching import INSTEP, output_of, records_in


def accuracy(strategy: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [*INSTEP, "train", "fashion-mnist", "--workers", "3", "--strategy", strategy]
        output_of(subprocess.Popen([*command, "--out", out], stdout=subprocess.PIPE, text=True))
        last = json.loads((Path(out) / "eval.jsonl").read_text().splitlines()[-1])
        staleness = [record.get("staleness", 0) for record in records_in(Path(out))]
    note = f"staleness {statistics.mean(staleness):.2f} on average and {max(staleness)} at most"
    print(f"{strategy}: {last['accuracy']:.2%} of {last['samples']:,}, {note}", flush=True)
    return last["accuracy"]


if __name__ == "__main__":
    raise SystemExit(0 if accuracy("server") >= accuracy("sync") - 0.01 else 1)
