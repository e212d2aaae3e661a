"""The whole check, and its report."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from instep.errors import JobError, RunError
from instep.hosting.options import Options
from instep.job import whole_number
from instep.launch.source import JobFile, Recipe
from instep.verify import runs
from instep.verify.compare import Difference, first_difference
from instep.verify.runs import Run
from instep.verify.trace import Brief, Built, Cause, Clue, Fault, Killed, Stood, Unstorable

STEPS = 8
_MORE_STEPS = 32  # For a job whose first updates are left out, as under fp16.
_AFTER_THE_KILL = 5  # Steps.
_PAUSES = (1, 4, 16)  # A run that falls short of its faults is made again, with longer ones.
_SHOWN = 16  # Digits of a digest in the table.


def verify(
    source: Recipe | JobFile,
    steps: int | None,
    workers: int,
    threads: int,
    say: Callable[[str], None],
) -> bool:
    """Returns whether the weights are equal. Raises if the job fails, or nothing can be shown."""
    Options(workers=whole_number("workers", workers, 2), threads=threads)
    brief = Brief(source, STEPS if steps is None else whole_number("steps", steps))
    say("training on 1 worker")
    alone = _alone(brief, threads)
    if steps is None and _is_idle(alone):
        brief = replace(brief, steps=_MORE_STEPS)
        alone = _alone(brief, threads)
    if _is_idle(alone):
        raise JobError(
            f"the parameters stand still at step {len(alone.records)}, so equal weights would "
            "show little: give more --steps"
        )
    say(f"training on {workers} workers, with a kill")
    together = _together(brief, threads, workers, alone)
    for line in (*_events(alone, together), "", *_table(alone, together, workers), ""):
        say(line)

    def causes(clue: Clue) -> list[str]:
        lab = runs.run(replace(brief, clue=clue, device=alone.all(Built)[0].device), threads)
        return [cause.text for cause in lab.all(Cause)]

    if difference := first_difference(alone, together):
        say(f"DIFFERENT: {_where(difference)}")
        say(difference.seen)
        found = causes(difference.clue) or ["Not found: the job failed in the experiments."]
        say("\n".join(["likely cause:", *(f"  {cause}" for cause in found)]))
        return False
    if together.error is not None:
        say(f"DIFFERENT: the job runs on 1 worker, and fails on {workers}: {together.error}")
        return False
    for unstorable in alone.all(Unstorable):
        say(f"warning: no worker can join or resume this job: in the optimizer, {unstorable.why}")
    for cause in causes(Clue("norms", 1)) if alone.all(Built)[0].own_norms else ():
        say(f"warning: {cause}")
    say("EQUAL: the weights are the same after every step")
    say(f"digest {alone.all(Stood)[-1].digest}")
    return True


def _alone(brief: Brief, threads: int) -> Run:
    run = runs.run(brief, threads)
    if run.error is not None:
        raise run.error
    return run


def _is_idle(alone: Run) -> bool:
    """Whether the job goes on beyond a run whose last two steps changed no parameter."""
    stands = sorted(alone.all(Stood), key=lambda stood: stood.step)
    late = {stood.trained for stood in stands if stood.step >= len(alone.records) - 2}
    return len(late) == 1 and len(alone.records) < alone.all(Built)[0].steps


def _together(brief: Brief, threads: int, workers: int, alone: Run) -> Run:
    steps = len(alone.records)
    step_seconds = min(record["seconds"] for record in alone.records)
    for factor in _PAUSES:
        fault = Fault(
            workers=workers,
            kill_step=max(steps - _AFTER_THE_KILL, 2) if steps > 2 else 1,
            awaits_newcomer=steps > 1 and not alone.all(Unstorable),
            pause=factor * (0.25 + min(step_seconds, 5.0)),
            patience=60 + 4 * alone.seconds,
        )
        run = runs.run(replace(brief, fault=fault), threads)
        if run.error is not None or first_difference(alone, run):
            return run
        if (shortfall := runs.shortfall(run, fault)) is None:
            return run
    raise RunError("\n".join([f"the check is void, since {shortfall}", *run.warnings[-3:]]))


def _events(alone: Run, together: Run) -> Iterator[str]:
    for killed in together.all(Killed):
        yield f"{killed.worker} got SIGKILL in micro-batch {killed.number} of step {killed.step}"
    for name in sorted(together.newcomers):
        if steps := together.steps_of(name):
            yield f"{name} took its place, from a snapshot of step {steps[0] - 1}"
    if shares := together.shares:
        yield "micro-batches: " + ", ".join(f"{n} by {name}" for name, n in sorted(shares.items()))
    if alone.all(Built)[0].micro_batches == 1:
        yield "a step has one micro-batch, so workers can only take turns: more will not be faster"
    if len(alone.records) == 1:
        yield "there is only one step, so no worker could join from a snapshot"


def _table(alone: Run, together: Run, workers: int) -> Iterator[str]:
    yield f"step  {'1 worker':{_SHOWN}}  {workers} workers"
    for step, digest in sorted({stood.step: stood.digest for stood in alone.all(Stood)}.items()):
        theirs = {stood.digest for stood in together.all(Stood) if stood.step == step}
        if theirs:
            shown, mark = min(theirs - {digest} or theirs), "  differs" * (theirs != {digest})
            yield f"{step:4}  {digest[:_SHOWN]}  {shown[:_SHOWN]}{mark}"


def _where(difference: Difference) -> str:
    tensors, workers = difference.tensors, ", ".join(difference.workers)
    return (
        f"first at step {difference.step}, in {tensors[0]} "
        f"({len(tensors)} of {difference.of} tensors, on {workers})"
    )
