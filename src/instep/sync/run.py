"""One host of a run: its pure logic, wired to workers, other hosts, reporters and the folder."""

import contextlib
import importlib
import resource
import time
from collections import deque
from dataclasses import dataclass, field

from instep.events import Log, Started
from instep.hosting.crew import Crew, Trade
from instep.hosting.options import Options
from instep.hosting.orders import refuse_in_worker
from instep.hosting.store import ticket_in
from instep.launch.signals import LEAVE_SECONDS, StopSignals
from instep.launch.source import Source
from instep.net.link import Bell, wait
from instep.net.peers import Dial, HangUp, Say
from instep.net.ticket import Ticket
from instep.plan import Progress
from instep.report.records import History
from instep.state.checkpoints import Checkpoint, Origin
from instep.sync.control import actions as a
from instep.sync.control import messages as m
from instep.sync.control.host import Host
from instep.sync.control.setup import Setup, Task
from instep.sync.entrance import Entrance
from instep.sync.outputs import Outputs

_LOG_BYTES = 64_000  # A second, to the driver's host. This host's own log misses none.
_TRADE = Trade("instep.sync.process", m.FromWorker, m.Applied)


@dataclass
class Run:
    source: Source
    options: Options
    task: Task = "train"
    weights: bytes | None = None  # A model file, to evaluate or predict with.
    history: History | None = None
    predictions: dict[int, a.Pieces] = field(default_factory=dict)

    def execute(self) -> a.Outcome | None:
        """Whether it returns or raises, no process is left and all reports are written."""
        refuse_in_worker()
        training = self.task == "train"
        self._logs: deque[Log] = deque()
        self._log_second = self._log_bytes = 0
        self._following = False
        with StopSignals() as self._signals, contextlib.ExitStack() as reports:
            with contextlib.ExitStack() as links:
                self._bell = Bell()
                links.callback(self._bell.close)
                self._signals.on_signal = self._bell.ring
                self._entrance = Entrance(self.options, training, self._signals.check, links)
                self._outputs = Outputs(
                    self.options.storage, self._entrance, training, self.history
                )
                reports.callback(self._outputs.close)
                site = self._entrance.site
                self._crew = Crew(self.source, self.options, _TRADE, site, self._bell, self._log)
                links.callback(self._crew.close)
                self._crew.start()
                end = self._serve(self._begin())
            self._outputs.conclude(end)
            if end.error is not None:
                raise end.error
            return end.outcome

    def _begin(self) -> list[a.Input]:
        entrance, outputs, out = self._entrance, self._outputs, self.options.storage.out
        if out is not None:
            importlib.import_module("instep.report.tensorboard")  # Slow: done as workers start.
        hello, workers = self._crew.assemble(entrance.keep_up)
        facts, self._ticket = hello.facts, entrance.ticket(ticket_in(out))
        origin = Origin(facts.identity, hello.profile.arithmetic, self._ticket.run)
        self._checkpoint = outputs.begin(origin, facts.plan.steps, self._ticket)
        progress = self._checkpoint.progress if self._checkpoint else Progress()
        _allow_many_connections()
        self._network, me = entrance.open(self._ticket)
        setup = Setup(
            task=self.task,
            facts=facts,
            timeout=entrance.timeout,
            threads=entrance.threads,
            hosts=entrance.rank.size if entrance.rank and entrance.founder else 1,
        )
        self._host = Host(setup, me, progress.mark, time.monotonic())
        self._host.start([*reversed(self._ticket.addresses), *entrance.keep_up()], entrance.founder)
        device = "cpu" if hello.profile.gpu is None else "cuda"
        outputs.start(
            self._host,
            Started(len(workers), device, facts.parameters, progress.step, facts.plan.steps),
        )
        self._write_ticket()
        entrance.invite(Ticket(self._ticket.secret, me.addresses))
        if self.options.reach.listen and outputs.store:
            path = outputs.store.folder.ticket
            note = f"listening on {', '.join(me.addresses)}; the ticket is {path}"
            outputs.emit(Log("INFO", note))
        return [a.Arrived(workers)]

    def _serve(self, inputs: list[a.Input]) -> a.End:
        host, give_up_at = self._host, None
        while True:
            now = time.monotonic()
            if self._signals.received and give_up_at is None:
                inputs.append(a.Interrupted())
                give_up_at = now + LEAVE_SECONDS
            if self._logs:
                inputs.append(a.Logged([self._logs.popleft() for _ in range(len(self._logs))]))
            if end := self._handle(inputs, now):
                return end
            if give_up_at is not None and now >= give_up_at:
                return a.End()
            deadline = min(filter(None, (give_up_at, host.deadline)), default=None)
            sources = [*self._crew.sources, *self._network.sources]
            ready = wait(sources, None if deadline is None else deadline - time.monotonic())
            inputs = [*self._crew.take(ready), *self._network.take(ready)]

    def _handle(self, inputs: list[a.Input], now: float) -> a.End | None:
        host, membership, known = self._host, self._host.membership, self._host.membership.known
        for event in inputs if self.task == "predict" else ():
            if isinstance(event, a.Received) and isinstance(event.message, m.Predicted):
                self.predictions[event.message.number] = event.message.pieces
        for action in host.handle(inputs, now):
            match action:
                case a.Send(members, message):
                    self._crew.send(members, message)
                case Say() | Dial() | HangUp():
                    self._network.perform(action)
                case a.Dismiss():
                    self._crew.dismiss(action)
                case a.Recover(members):
                    if restore := self._stored_state():
                        self._crew.send(members, restore)
                case a.Save():
                    assert self._outputs.store is not None
                    self._outputs.store.save(action.progress, action.snapshot)
                case a.End():
                    return action
                case _:
                    self._outputs.emit(action)
        self._following = membership.uplink is not None
        if membership.belongs:
            self._entrance.arrived()
        if membership.leading:
            self._outputs.take_over(host, now)
        if membership.known is not known or membership.leading:
            self._write_ticket()
        return None

    def _stored_state(self) -> m.Restore | None:
        if self.weights is not None:
            return m.Restore("model", Progress(), "given", pieces=[self.weights])
        checkpoint: Checkpoint | None = self._checkpoint
        store, self._checkpoint = self._outputs.store, None
        if checkpoint is None and store is not None and store.saved_step is not None:
            checkpoint = store.folder.checkpoints.newest(self._outputs.reporter.warn)
        if checkpoint is None:
            return None
        pieces = list(checkpoint.snapshot)
        return m.Restore("snapshot", checkpoint.progress, checkpoint.sha256, pieces=pieces)

    def _write_ticket(self) -> None:
        if (store := self._outputs.store) is not None:
            store.write_ticket(Ticket(self._ticket.secret, self._host.membership.ticket_addresses))

    def _log(self, log: Log) -> None:
        """From any thread."""
        self._outputs.emit(log)
        if self._following:
            if (second := int(time.monotonic())) != self._log_second:
                self._log_second, self._log_bytes = second, 0
            self._log_bytes += len(log.message) + 50
            if self._log_bytes <= _LOG_BYTES * (1 if log.level in ("DEBUG", "INFO") else 2):
                self._logs.append(log)
                self._bell.ring()


def _allow_many_connections() -> None:
    """Strangers' idle connections must not use up the descriptors that the run needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
