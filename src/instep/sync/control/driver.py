"""The one authority of a run. `messages.py` describes a round; this file holds its transitions.

Nothing changes a model before `Commit`, which is sent only when every member of the current
generation holds the round's total. So whatever happens before it can be redone, and whoever is lost
after it takes nothing along.
"""

from collections import defaultdict
from collections.abc import Mapping

from instep.errors import InstepError, JobError, RunError
from instep.plan import Progress
from instep.sync.control import messages as m
from instep.sync.control.actions import (
    Action,
    End,
    Input,
    Interrupted,
    Joined,
    Lost,
    Received,
    Send,
)
from instep.sync.control.course import Course, Task
from instep.sync.control.dealer import Dealer
from instep.sync.control.journal import Journal
from instep.sync.control.keeper import Keeper, Saving
from instep.sync.control.roster import Roster
from instep.sync.control.speeds import Speeds
from instep.sync.control.tree import Node, cover


class Driver:
    def __init__(
        self,
        task: Task,
        facts: m.Facts,
        gpus: Mapping[str, int | None],
        progress: Progress,
        saving: Saving | None,
        now: float,
    ) -> None:
        """`gpus` names the first members, which all hold the state that `progress` belongs to."""
        self._actions: list[Action] = []
        self._emit = self._actions.append
        self._roster = Roster(gpus, facts.gradient_bytes, self._emit)
        self._course = Course(task, facts, progress, self._emit)
        self._journal = Journal(facts.plan, self._emit, now)
        self._keeper = Keeper(self._roster, progress, saving, self._emit, now)
        self._speeds: dict[m.Kind, Speeds] = defaultdict(Speeds)
        self._dealer: Dealer | None = None  # Of the open round.
        self._nodes: list[tuple[Node, str]] | None = None  # Of the exchange under way.
        self._reduced: set[str] = set()
        self._interrupted = self._ended = False
        self.deadline: float | None = None  # When a `Tick` is wanted: someone would be late.

    def handle(self, event: Input, now: float) -> list[Action]:
        if self._ended:
            return []
        try:
            match event:
                case Received(member, message) if member in self._roster:
                    self._receive(member, message, now)
                case Joined(member, gpu):
                    self._roster.arrived(member, gpu)
                case Lost(member) if self._roster.remove(member):
                    self._lose(member)
                case Interrupted():
                    self._interrupted, self._dealer, self._nodes = True, None, None
            self._advance(now)
        except InstepError as error:
            self._end(End(error=error))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _advance(self, now: float) -> None:
        """Take the run as far as what is known allows."""
        self.deadline = None
        if self._nodes is not None and self._reduced.issuperset(self._roster.names):
            self._commit(now)
        if self._dealer is None:
            self._between_rounds(now)
        dealer = self._dealer
        if dealer is None or self._nodes is not None:
            return
        # One commit behind is normal: the deal arrives together with the last round's commit.
        dealer.deal(self._roster.with_state(backlog=1), now)
        if not dealer.complete:
            self.deadline = dealer.relieve(self._roster.with_state(backlog=0), now)
        elif dealer.round.kind is m.Kind.PREDICT:
            self._end(End())
        else:
            self._reduce(dealer)

    def _between_rounds(self, now: float) -> None:
        course, keeper = self._course, self._keeper
        if course.awaits_result:
            return
        kind = None if self._interrupted else course.upcoming()
        between_steps = course.between_steps or self._interrupted
        save = (
            between_steps and kind is not m.Kind.EVALUATE and keeper.checkpoint_due(not kind, now)
        )
        if (save or not kind) and not self._journal.settled:
            return
        if save:
            if keeper.saving:
                return  # One at a time, so that they cannot pile up.
            keeper.checkpoint(now)
        if kind is None:
            self._finish(now)
        elif not self._roster.overloaded:
            if between_steps and course.task == "train" and (newcomers := self._roster.admit()):
                keeper.equip(newcomers)
            self._open(kind)

    def _open(self, kind: m.Kind) -> None:
        round_ = self._course.open(kind)
        size = self._course.plan.micro_batches(*round_.batch)
        self._dealer = Dealer(round_, size, self._speeds[kind], self._emit)

    def _reduce(self, dealer: Dealer) -> None:
        self._nodes, self._reduced = cover(dealer.size, dealer.held), set()
        ranks = {name: rank for rank, name in enumerate(self._roster.names)}
        nodes = [(node, ranks[name]) for node, name in self._nodes]
        self._emit(Send(self._roster.names, m.Reduce(dealer.round, nodes)))

    def _commit(self, now: float) -> None:
        assert self._dealer is not None and self._nodes is not None
        round_ = self._dealer.round
        self._emit(Send(self._roster.names, m.Commit(round_)))
        self._roster.committed()
        self._course.committed(round_)
        self._journal.committed(round_, self._roster.names, self._nodes, now)
        self._dealer = self._nodes = None

    def _finish(self, now: float) -> None:
        if self._course.task == "train" and not self._interrupted:
            outcome = self._keeper.outcome(now)
            self.deadline = self._keeper.deadline
            if outcome is not None:
                self._end(End(outcome))
        elif not self._keeper.saving:
            self._end(End())

    def _end(self, end: End) -> None:
        self._journal.flush()
        self._emit(end)
        self._ended, self.deadline = True, None

    def _lose(self, member: str) -> None:
        if not self._roster.with_state():
            raise RunError(f"every worker was lost, after step {self._course.progress.step}")
        for speeds in self._speeds.values():
            speeds.forget(member)
        if self._dealer is not None:
            self._dealer.lost(member)
        self._journal.lost(member)
        self._keeper.lost(member)
        self._regroup()

    def _regroup(self) -> None:
        """An exchange under way is given up. The members keep their sums for the next one."""
        self._roster.regroup()
        self._nodes = None

    def _receive(self, member: str, message: object, now: float) -> None:
        roster, dealer = self._roster, self._dealer
        if isinstance(message, m.Done):
            self._speeds[message.round.kind].observe(member, message.seconds)
        match message:
            case m.Done(kept=True) if dealer and message.round == dealer.round:
                self._done(dealer, member, message, now)
            case m.Failed() if dealer and message.round == dealer.round:
                dealer.failed(member, message)
            case m.Recalled() if dealer and message.round == dealer.round:
                dealer.recalled(member)
            case m.Reduced() if dealer and message == m.Reduced(dealer.round, roster.generation):
                self._reduced.add(member)
            case m.Broken(generation=roster.generation):
                roster.broken(member, message)
                self._regroup()
            case m.Publish(generation=roster.generation):
                self._emit(Send(roster.names, message))
            case m.Applied():
                roster.applied(member)
                if dealer:
                    dealer.began(member, now)
                if self._journal.applied(member, message):
                    assert message.record is not None
                    self._course.observe(message.round, message.record)
            case m.Restored():
                roster.restored(member)
            case m.Exported():
                self._keeper.exported(message, before_saving=self._journal.flush)
            case m.Fatal():
                raise error_of(message)

    def _done(self, dealer: Dealer, member: str, message: m.Done, now: float) -> None:
        if message.moved_buffer is not None:
            self._course.buffer_moved(dealer.round, message.moved_buffer)
            if not dealer.round.chained:
                self._open(dealer.round.kind)
                return
        dealer.done(member, message.number, now)


def error_of(fatal: m.Fatal) -> InstepError:
    return JobError(fatal.error) if fatal.in_job else RunError(fatal.error)
