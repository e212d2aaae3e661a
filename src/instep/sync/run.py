"""One host of synchronous training, or of an evaluation or a prediction."""

import time
from collections.abc import Sequence

from instep.hosting.crew import Site, Trade
from instep.hosting.launcher import Launcher
from instep.hosting.options import Options
from instep.launch.source import Source
from instep.net.message import Message
from instep.net.peers import Peer
from instep.plan import Progress
from instep.report.records import History
from instep.sync.control import actions as a
from instep.sync.control import messages as m
from instep.sync.control.host import Host
from instep.sync.control.saver import Saving
from instep.sync.control.setup import Setup, Task


class Run(Launcher[Host]):
    _strategy = "sync"
    _trade = Trade("instep.sync.process", m.FromWorker, m.Applied)
    _between_hosts = m.BetweenHosts

    def __init__(
        self,
        source: Source,
        options: Options,
        task: Task = "train",
        weights: bytes | None = None,
        history: History | None = None,
        replicas: int | None = None,
    ) -> None:
        """`weights` is a model file, to evaluate or predict with. With a number of `replicas`, even
        0, the optimizer is sharded."""
        super().__init__(source, options, history)
        self._task, self._weights, self._training = task, weights, task == "train"
        self._replicas = replicas
        self._commits: dict[str, m.Commit] = {}
        self.predictions: dict[int, a.Pieces] = {}

    def _site(self) -> Site:
        return self._entrance.site._replace(brief=self._replicas is not None)

    def _logic(self, hello: m.Hello, me: Peer, progress: Progress) -> Host:
        entrance = self._entrance
        setup = Setup(
            task=self._task,
            facts=hello.facts,
            timeout=entrance.timeout,
            threads=entrance.threads,
            hosts=entrance.hosts,
            replicas=self._replicas if hello.facts.shards else None,
        )
        return Host(setup, me, progress.mark, time.monotonic())

    def _handle(self, inputs: list[a.Input], now: float) -> a.End | None:
        for event in inputs if self._task == "predict" else ():
            if isinstance(event, a.Received) and isinstance(event.message, m.Predicted):
                self.predictions[event.message.number] = event.message.pieces
        end = super()._handle(inputs, now)
        self._send_commits(list(self._commits))
        return end

    def _send(self, members: Sequence[str], message: Message) -> None:
        """A commit waits for the deal that follows it as a rule, to wake each worker once."""
        if isinstance(message, m.Deal) and len(members) == 1 and members[0] in self._commits:
            message = m.Onward(self._commits.pop(members[0]), message)
        self._send_commits(members)
        if isinstance(message, m.Commit):
            self._commits |= dict.fromkeys(members, message)
        else:
            self._crew.send(members, message)

    def _send_commits(self, members: Sequence[str]) -> None:
        for member in members:
            if (commit := self._commits.pop(member, None)) is not None:
                self._crew.send([member], commit)

    def _stores(self) -> None:
        storage = self._options.storage
        self._host.saver.saving = Saving(storage.checkpoint_seconds, storage.checkpoint_every)

    def _perform(self, action: a.Recover | a.Save) -> None:
        match action:
            case a.Recover(members):
                if restore := self._stored_state():
                    self._send(members, restore)
            case a.Save():
                assert self._outputs.store is not None
                self._outputs.store.save(action.progress, action.snapshot)

    def _stored_state(self) -> m.Restore | None:
        if self._weights is not None:
            return m.Restore("model", Progress(), "given", pieces=[self._weights])
        if (checkpoint := self._stored()) is None:
            return None
        pieces = list(checkpoint.snapshot)
        return m.Restore("snapshot", checkpoint.progress, checkpoint.sha256, pieces=pieces)
