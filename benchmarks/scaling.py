"""Control messages and the driver's work per step, for up to 1,000 members in the simulator.

Members are four to a host, differ in speed by up to 60%, and average four micro-batches a step.
Both figures are counts, so they do not depend on the machine.
"""

import importlib
import sys
from pathlib import Path

SIZES = (64, 128, 256, 512, 1000)
MOST_GROWTH = 1.25  # Of the cost per member, from the smallest size to any other.

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    work_per_step = importlib.import_module("sim_costs").work_per_step
    print("members   messages a step (per member)   lines run by the driver's host (per member)")
    costs = []
    for size in SIZES:
        messages, lines = work_per_step(size, per_host=4)
        costs.append((messages / size, lines / size))
        print(f"{size:7,}{messages:18,.0f} ({messages / size:4.1f})", end="")
        print(f"{lines:39,.0f} ({lines / size:,.0f})", flush=True)
    growth = max(max(column) / column[0] for column in zip(*costs, strict=True))
    print(f"the cost per member grows {growth:.2f} times at most")
    raise SystemExit(0 if growth <= MOST_GROWTH else 1)
