"""All that a host shows and stores: the terminal, the user's hook, the history and the run folder.

Of a cluster launcher's ranks, only the first shows anything, and one per disk writes the folder.
The others *stand by*, and take over both if they come to lead.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from instep.events import Event, Finished, Started
from instep.hosting.ledger import Ledger, event_of
from instep.hosting.news import End
from instep.hosting.options import Storage
from instep.hosting.store import Store, ticket_in
from instep.launch.source import Source
from instep.net.ticket import Ticket
from instep.report.records import History
from instep.report.reporter import Reporter
from instep.report.terminal import terminal
from instep.state.checkpoints import Checkpoint, Origin
from instep.state.folder import FolderInUseError

_RETRY_SECONDS = 0.5


class Place(Protocol):
    """How a host has come to its run."""

    founder: bool
    joins: bool  # By a ticket, and not as a rank.
    shown: bool


class Outputs:
    def __init__(
        self,
        storage: Storage,
        place: Place,
        training: bool,
        history: History | None,
        on_storing: Callable[[], None] = lambda: None,
        every_step: bool = False,
    ) -> None:
        self._on_storing, self._every_step = on_storing, every_step
        self._storage, self._place, self._history = storage, place, history
        self.reporter = Reporter()
        self.store: Store | None = None
        self._early: deque[Event] | None = deque(maxlen=20_000)  # For the folder, once it is open.
        self._shown = place.shown
        self.has_checkpoints = True
        self._standing_by = False
        self._retry_at = 0.0
        if self._shown:
            self._show(training)
            try:
                self._open_store()
            except BaseException:
                self.reporter.close()
                raise

    def emit(self, event: Event) -> None:
        """From any thread."""
        if (early := self._early) is not None:
            early.append(event)
        self.reporter.emit(event)

    def begin(self, origin: Origin, steps: int, ticket: Ticket) -> Checkpoint | None:
        self._origin, self._steps, out = origin, steps, self._storage.out
        if not self._shown and out is not None:
            former = ticket_in(out)
            shared = former is not None and ticket.addresses[0] in former.addresses
            self._standing_by = shared or self._storage.out_is_made_up
            if not self._standing_by:
                return self._try_to_begin()
        if self.store is None:
            return None
        if not self._place.founder:
            self.store.refuse_another_run(ticket)
        return self.store.begin(origin, steps, self._place.joins)

    def start(self, ledger: Ledger | None, started: Started) -> None:
        self._started, store = started, self.store
        early, self._early = list(self._early or ()), None
        if self._history is not None:
            if store is not None:
                store.fill(self._history)
            self.reporter.add("the history", self._history)
        if store is not None:
            if ledger is not None:
                ledger.remember(store.past_events(), time.monotonic())
            self._use_store(early)
        self.reporter.open()
        self.emit(started)

    def take_over(self, ledger: Ledger, now: float) -> None:
        """For a host that leads. The former writer may take a moment to let go of the folder."""
        if not self._shown:
            self._shown = True
            self._show(True, [self._started])
        if self._standing_by and now >= self._retry_at:
            self._retry_at, self._standing_by = now + _RETRY_SECONDS, False
            checkpoint = self._try_to_begin()
            if self.store is not None:
                mark = checkpoint.progress.mark if checkpoint else (0, -1)
                missing = map(event_of, ledger.since(mark, now))
                self._use_store([self._started, *missing])
                self.reporter.open()

    def conclude(self, end: End, exporting: Source | None) -> None:
        store, outcome = self.store, end.outcome
        if outcome is not None:
            path = str(store.write_model(outcome.model, outcome.step, exporting)) if store else None
            mixed = outcome.promised and not outcome.exact
            self.emit(Finished(outcome.step, outcome.digest, path, mixed))
        elif store is not None and self.has_checkpoints:
            saved = store.say_where_it_resumes()
            if not saved and end.error is None and store.folder.metrics.exists():
                self.reporter.warn("no worker gave its state in time, so there is no checkpoint")

    def close(self) -> None:
        if self.store is not None:
            self.store.wait()
        self.reporter.close()
        if self.store is not None:
            self.store.folder.close()

    def _show(self, progress: bool, first: Sequence[Event] = ()) -> None:
        self.reporter.add("the terminal", terminal(progress, self._every_step), first)
        if self._storage.hook is not None:
            self._storage.hook.attach(self.reporter, first)
        self.reporter.open()

    def _open_store(self) -> None:
        if self._storage.out is not None:
            self.store = Store(self._storage.out, self._storage.checkpoint_to, self.reporter)

    def _try_to_begin(self) -> Checkpoint | None:
        try:
            self._open_store()
            return self.store.begin(self._origin, self._steps) if self.store else None
        except FolderInUseError:
            self.store, self._standing_by = None, True
            return None

    def _use_store(self, first: list[Event]) -> None:
        assert self.store is not None
        self.store.add_sinks(first)
        self._on_storing()
