"""Run the benchmarks, and put what each prints between its marks in `docs/performance.md`.

Usage: python benchmarks/all.py [NAME]..., by default all that the page has marks for. A benchmark
that misses its target still gets its figures in. One that breaks leaves the page as it was.
"""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/performance.md"
PLOTTED = ("speed", "overhead")
_MARKED = re.compile(r"(<!-- (\w+)\.py -->\n).*?(<!-- end -->)", re.DOTALL)


def run(name: str) -> bool:
    plot = ["--plot", str(PAGE.with_name(f"{name}.svg"))] * (name in PLOTTED)
    done = subprocess.run(
        [sys.executable, HERE / f"{name}.py", *plot], capture_output=True, text=True
    )
    print(f"{name}.py\n{done.stdout}{done.stderr}", flush=True)
    if done.returncode and ("Traceback" in done.stderr or not done.stdout.strip()):
        return False
    figures = figures_in(done.stdout) + f"![{name}.py's figures]({name}.svg)\n\n" * bool(plot)
    text = _MARKED.sub(
        lambda m: f"{m[1]}{figures}{m[3]}" if m[2] == name else m[0], PAGE.read_text()
    )
    PAGE.write_text(text)
    return done.returncode == 0


def figures_in(output: str) -> str:
    """Its tables if it has any, and else all of it as it stands."""
    if tables := re.findall(r"(?:^\|.*\n)+", output, re.MULTILINE):
        return "".join(f"\n{table}" for table in tables) + "\n"
    return f"\n```\n{output}```\n\n"


if __name__ == "__main__":
    names = sys.argv[1:] or [match[2] for match in _MARKED.finditer(PAGE.read_text())]
    if missed := [name for name in names if not run(name)]:
        sys.exit(f"missed a target, or broke: {', '.join(missed)}")
