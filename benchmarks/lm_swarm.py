"""Perplexity of the `lm` recipe's tiny model under `sync`, and in a low-bandwidth swarm.

Two workers train on equally many tokens of Debian's `python3.11-doc`, with the same batch on each
and the recipe's defaults otherwise. The swarm averages as in `swarm_bandwidth.py`. Its schedule
moves once a round, and its result depends on timing.
"""

from lm_quality import SOURCES
from swarm_bandwidth import AVERAGING

import instep
from instep.recipes import lm

WORKERS, BATCH, ROUNDS, LOCAL_STEPS = 2, 4, 12, 100


def run(strategy: str | instep.swarm.Averaging, steps: int, batch_size: int) -> str:
    sizes = {"batch_size": batch_size, "micro_batch_size": BATCH}
    job = lm.job(data=SOURCES, steps=steps, eval_every=steps, **sizes)
    result = instep.train(job, workers=WORKERS, strategy=strategy)
    tokens, last = sum(step["weight"] for step in result.history), result.evaluations[-1]
    return f"{tokens:12,.0f}{len(result.history):8,}{last['perplexity']:12.2f}"


def main() -> None:
    synchronous = run("sync", ROUNDS * LOCAL_STEPS, WORKERS * BATCH)
    swarm = run(instep.swarm.Averaging(**AVERAGING), ROUNDS, WORKERS * BATCH * LOCAL_STEPS)
    print(f"{'tokens':>17}{'rounds':>8}{'perplexity':>12}\nsync {synchronous}\nswarm{swarm}")


if __name__ == "__main__":
    main()
