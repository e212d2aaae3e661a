"""What the `clip` recipe's tiny model learns on 2 workers.

Usage: python benchmarks/clip_quality.py [digits] [fashion] [emoji]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clip_data import write_emoji, write_fashion
from launching import INSTEP, output_of

LOSSES = ("infonce", "infoloob", "cloob", "siglip", "filip")


def train(**settings: object) -> tuple[dict, float]:
    """The last evaluation, and the seconds from launch to exit."""
    with tempfile.TemporaryDirectory() as out:
        command, start = (
            [*INSTEP, "train", "clip", "--workers", "2", "--out", out],
            time.monotonic(),
        )
        command += [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        output_of(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        last = (Path(out) / "eval.jsonl").read_text().splitlines()[-1]
    return json.loads(last), time.monotonic() - start


def digits(folder: Path) -> bool:
    last, seconds = train()
    print(f"digits: zero-shot {last['zero_shot_top1']:.1%}, in {seconds:.0f} s", flush=True)
    return seconds < 90


def fashion(folder: Path) -> bool:
    write_fashion(folder)
    zero_shot = {"classes": folder / "classes", "templates": folder / "prompts.txt"}
    last, seconds = train(data=folder / "*.tar", epochs=6, crop=1, eval_every=10**6, **zero_shot)
    print(f"fashion: zero-shot {last['zero_shot_top1']:.1%}, in {seconds:.0f} s", flush=True)
    return last["zero_shot_top1"] >= 0.85


def emoji(folder: Path) -> bool:
    count, met = write_emoji(folder), True
    chance = "/".join(f"{k / count:.1%}" for k in (1, 5, 10))
    print(f"emoji: recall at 1/5/10 among {count} held-out pairs, where chance is {chance}")
    for loss in LOSSES:
        data = {"data": folder / "train.csv", "val_data": folder / "held-out.csv"}
        last, seconds = train(loss=loss, epochs=15, eval_every=10**6, **data)
        ways = {
            way: [last[f"{way}_r{k}"] for k in (1, 5, 10)]
            for way in ("image_to_text", "text_to_image")
        }
        texts = [f"{way} {'/'.join(f'{r:.1%}' for r in recall)}" for way, recall in ways.items()]
        print(f"  {loss:9}{', '.join(texts)}, in {seconds:.0f} s", flush=True)
        met &= all(recall[2] > 3 * 10 / count for recall in ways.values())
    return met


if __name__ == "__main__":
    results = []
    for name in sys.argv[1:] or ["digits", "fashion", "emoji"]:
        with tempfile.TemporaryDirectory() as place:
            results.append(
                {"digits": digits, "fashion": fashion, "emoji": emoji}[name](Path(place))
            )
    raise SystemExit(0 if all(results) else 1)
