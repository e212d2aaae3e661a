"""A rank's loop. Every rank works out the same figures, and so makes the same decisions."""

import copy
import functools
import logging
import math
import threading
import time
from collections.abc import Callable

import msgspec
from torch import Tensor

from instep.compute.buffers import Change
from instep.compute.stopwatch import Stopwatch
from instep.compute.tally import Tally
from instep.engines import storing
from instep.engines.control import messages as m
from instep.engines.engine import Engine, Reduced
from instep.engines.passes import EnginePasses
from instep.errors import JobError, RunError
from instep.events import PHASES, Record
from instep.hosting import verdicts
from instep.hosting.messages import Facts
from instep.hosting.process import Loaded
from instep.net.message import Message
from instep.plan import Split
from instep.state import codec
from instep.state.streams import OpenFile


class _Note(msgspec.Struct, array_like=True):
    """What a rank tells the others of a step or an evaluation."""

    weight: float
    loss: float
    metrics: dict[str, tuple[float, float]]
    tensors: bytes
    share: Record
    used: bytes
    squares: float
    path: int
    save: bool  # Only rank 0's counts.
    pause: bool


class Worker:
    def __init__(
        self,
        loaded: Loaded,
        facts: Facts,
        engine: Engine,
        begin: m.Begin,
        send: Callable[[Message], None],
    ) -> None:
        self._facts, self._plan, self._begin, self._send = facts, facts.plan, begin, send
        self._engine, self._replica, self._team = engine, engine.replica, engine.team
        self._stopwatch = Stopwatch(loaded.device)
        self.passes = EnginePasses(engine, facts.plan, loaded.loader, self._stopwatch)
        self._progress, self._saved = copy.copy(begin.progress), begin.progress.mark
        self._progress.mixed, self._progress.owed = True, ()
        self._recorded_at = self._saved_at = time.monotonic()

    def run(self, pausing: threading.Event, files: dict[str, OpenFile]) -> None:
        """`files` stay open until the host has taken them."""
        self._pausing, self._files = pausing, files
        progress, facts = self._progress, self._facts
        while True:
            if verdicts.evaluation_is_due(progress, facts):
                orders = self._evaluate()
            elif not verdicts.is_over(progress, facts):
                orders = self._step()
            else:
                break
            if orders.pause or orders.save:
                self._save(orders.pause)
            if orders.pause:
                return
        self._save(paused=False)
        self._hand_in()

    def _step(self) -> _Note:
        engine, replica, step = self._engine, self._replica, self._progress.step + 1
        own = self.passes.train(step)
        with self._stopwatch("reduce"):
            own.loose = (share := engine.finish()).loose
            total, notes = self._exchange(own, "train", step, share.squares, share.path)
        if len({note.path for note in notes}) > 1:
            raise JobError(
                f"in step {step} the ranks ran different parts of the model, and this engine needs "
                "the same on all: use ddp, sync or deepspeed at stage 1"
            )
        used = functools.reduce(int.__or__, (int.from_bytes(n.used, "little") for n in notes))
        loose = {n: g / self._team.size for n, g in total.loose.items() if used >> n & 1}
        divisor = replica.divisor(total, len(self._plan.batch("train", step)), replica.loss_scale)
        reduced = Reduced(used, math.fsum(note.squares for note in notes), loose, divisor or 1.0)
        with self._stopwatch("update"):
            result = replica.advance(total, functools.partial(engine.update, reduced))
        engine.gate.used, engine.gate.order = 0, []
        self._progress.step = step
        verdicts.count_step(self._progress, result)
        self._record("train", result, notes)
        if step == self._begin.progress.step + 1:
            self._send(m.Worked())
        return notes[0]

    def _evaluate(self) -> _Note:
        total, notes = self._exchange(self.passes.evaluate_share(), "eval", 0)
        result = self._engine.look(lambda: self.passes.summarize(total))
        # On mixed hardware the last bits could differ, and with them the decision to stop.
        result = msgspec.msgpack.decode(self._team.gather(msgspec.msgpack.encode(result))[0])
        verdicts.count_evaluation(self._progress, self._facts, self._progress.step, result)
        self._record("eval", result, notes)
        return notes[0]

    def _exchange(
        self, own: Tally, split: Split, step: int, squares: float = 0.0, path: int = 0
    ) -> tuple[Tally, list[_Note]]:
        numbers, seconds = self.passes.own(split, step), self._stopwatch.take()
        samples = len(self._plan.positions(split, step, numbers.start, numbers.stop))
        share = {"micro_batches": len(numbers), "samples": samples}
        tensors = [own.loose, own.rows, vars(own.buffers)]
        any_tensor = own.loose or own.rows or own.buffers.moves
        used, every = self._engine.gate.used, self._begin.checkpoint_every
        note = _Note(
            weight=own.weight,
            loss=own.loss,
            metrics=own.metrics,
            tensors=codec.dumps(tensors) if any_tensor else b"",
            share=share | {phase: round(seconds.get(phase, 0.0), 6) for phase in PHASES},
            used=used.to_bytes(-(-used.bit_length() // 8), "little"),
            squares=squares,
            path=path,
            save=bool(step and every and step % every == 0)
            or time.monotonic() - self._saved_at >= self._begin.checkpoint_seconds,
            pause=self._pausing.is_set(),
        )
        gathered = self._team.gather(msgspec.msgpack.encode(note))
        notes = [msgspec.msgpack.decode(data, type=_Note) for data in gathered]
        return functools.reduce(Tally.absorb, map(self._tally_of, notes)), notes

    def _tally_of(self, note: _Note) -> Tally:
        tally = Tally(weight=note.weight, loss=note.loss, metrics=note.metrics)
        if note.tensors:
            loose: dict[int, Tensor]
            loose, tally.rows, buffers = codec.loads(note.tensors, self._replica.device)
            tally.loose, tally.buffers = loose, Change(**buffers)
        return tally

    def _record(self, split: Split, result: Record, notes: list[_Note]) -> None:
        if self._team.rank:
            return
        step, now = self._progress.step, time.monotonic()
        members = {name: note.share for name, note in zip(self._begin.names, notes, strict=True)}
        head = {"step": step, "epoch": self._plan.epoch(step)}
        head |= {"samples": len(self._plan.batch(split, step)), "workers": len(members)}
        record = head | result | {"seconds": round(now - self._recorded_at, 6), "members": members}
        judge = verdicts.judge_step if split == "train" else verdicts.judge_evaluation
        self._recorded_at, note = now, None
        try:
            note = judge(self._progress, self._facts, step, result)
        finally:
            self._send(m.Recorded(record, split == "eval", note))

    def _save(self, paused: bool) -> None:
        path = None
        if self._progress.mark != self._saved:
            try:
                path = self._kept(storing.write_checkpoint(self._engine, self._begin.folder))
            except (codec.UnstorableError, OSError) as error:
                if not self._team.rank:
                    note = "cannot take the checkpoint of step %d: %s"
                    logging.getLogger("instep").warning(note, self._progress.step, error)
        self._saved, self._saved_at = self._progress.mark, time.monotonic()
        if not self._team.rank:
            self._send(m.Saved(copy.copy(self._progress), path, paused))

    def _hand_in(self) -> None:
        spool, digest = storing.write_model(self._engine, self._begin.folder)
        try:
            if (path := self._kept(spool)) is not None:
                self._send(m.Trained(self._progress.step, digest, path))
        except OSError as error:
            raise RunError(f"cannot write the model: {error.strerror}") from None

    def _kept(self, spool: storing.Spool) -> str | None:
        if spool.error is not None:
            raise spool.error
        if spool.file is None:
            return None
        self._files[spool.file.path] = spool.file
        return spool.file.path
