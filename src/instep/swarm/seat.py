"""A peer's part in each round: a thread per generation, and the result that waits for `Commit`."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

import msgspec

from instep.net.group import LinkGroup, Meter, Swapper
from instep.net.message import Message
from instep.net.shared import SharedGroup
from instep.swarm.averaging import Contribution, Means, average
from instep.swarm.compression import Memory
from instep.swarm.control import messages as m
from instep.swarm.control.node import Adrift
from instep.swarm.mesh import Mesh
from instep.swarm.summing import Place

_MOST_EARLY = 1024  # Senders whose tensors came before the news of their generation.


class Occupant(Protocol):
    """Whatever sits in the rounds. Only `contribution` is called off the peer's own thread."""

    @property
    def seated(self) -> bool: ...

    def receive(self, message: Message) -> None:
        """It must `Offer` itself after each `Welcome` and `Unseated`."""

    def contribution(self, round_: int) -> Contribution | None: ...

    def committed(self, commit: m.Commit, means: Means) -> None: ...


class Helper:
    """The occupant of an auxiliary peer."""

    def __init__(self, tell: Callable[[Message], None]) -> None:
        self._tell, self.seated = tell, True

    def receive(self, message: Message) -> None:
        if isinstance(message, m.Welcome | m.Unseated):
            self._tell(m.Offer(0, m.Position(0, ""), None))

    def contribution(self, round_: int) -> None:
        return None

    def committed(self, commit: m.Commit, means: Means) -> None:
        pass


class Seat:
    def __init__(
        self,
        name: str,
        mesh: Mesh,
        tell: Callable[[Message], None],
        soon: Callable[[Callable[[], None]], None],
    ) -> None:
        """`soon` has the peer's thread make a call."""
        self._name, self._mesh, self._tell, self._soon = name, mesh, tell, soon
        self.occupant: Occupant | None = None
        self._exchanger: _Exchanger | None = None
        self._ending: list[_Exchanger] = []
        self._held: tuple[Means, Memory] | None = None
        self._memory = Memory()
        self._early: dict[tuple[str, int], list[m.Tensors]] = {}

    def receive(self, message: Message) -> None:
        occupant = self.occupant
        if isinstance(message, m.Tensors):
            self.arrive("", message)
        elif occupant is None:
            return
        elif not isinstance(message, m.Regroup | m.Reduce | m.Commit):
            if isinstance(message, Adrift):
                self.leave()
            elif isinstance(message, m.Seated) and message.token is not None:
                self.forget()
            occupant.receive(message)
        elif not occupant.seated:
            return
        elif isinstance(message, m.Regroup):
            self._regroup(message, occupant)
        elif isinstance(message, m.Reduce) and self._exchanger:
            self._exchanger.orders.put((message.round, self._memory))
        elif isinstance(message, m.Commit) and self._held:
            (means, self._memory), self._held = self._held, None
            occupant.committed(message, means)

    def arrive(self, link: str, tensors: m.Tensors) -> None:
        if self._exchanger and self._exchanger.generation == tensors.generation:
            self._exchanger.link.deliver(tensors.rank, tensors.pieces)
            return
        # Over one link, a rank's later generation leaves its earlier ones of no use.
        former = self._early.pop((link, tensors.rank), [])
        kept = [earlier for earlier in former if earlier.generation == tensors.generation]
        self._early[link, tensors.rank] = [*kept, tensors]
        if len(self._early) > _MOST_EARLY:
            del self._early[next(iter(self._early))]

    def forget(self) -> None:
        """What compression has left out belongs to one state."""
        self._memory = Memory()

    def leave(self) -> None:
        exchanger, self._exchanger, self._held = self._exchanger, None, None
        if exchanger is not None:
            exchanger.link.close()
            exchanger.orders.put(None)
            self._ending = [thread for thread in self._ending if thread.is_alive()] + [exchanger]

    def close(self, timeout: float) -> None:
        """Leave, and wait for the threads of all groups that were left."""
        self.leave()
        for thread in self._ending:
            thread.join(timeout)

    def _regroup(self, group: m.Regroup, occupant: Occupant) -> None:
        self.leave()
        self._mesh.regroup(group)
        self._exchanger = exchanger = _Exchanger(self._name, group, occupant, self._report)
        for key, early in list(self._early.items()):
            if early[0].generation == group.generation:
                for tensors in self._early.pop(key):
                    exchanger.link.deliver(tensors.rank, tensors.pieces)
        exchanger.start()

    def _report(
        self, exchanger: "_Exchanger", news: Message | Exception, held: tuple[Means, Memory] | None
    ) -> None:
        def take() -> None:
            if exchanger is not self._exchanger:
                return
            if isinstance(news, Exception):
                raise news
            if isinstance(news, m.Tensors):
                self._mesh.post(news)
            else:
                self._held = held
                self._tell(news)

        self._soon(take)


class _Exchanger(threading.Thread):
    def __init__(
        self,
        name: str,
        group: m.Regroup,
        occupant: Occupant,
        report: Callable[["_Exchanger", Message | Exception, tuple[Means, Memory] | None], None],
    ) -> None:
        super().__init__(name=f"instep-{group.generation}", daemon=True)
        self._group, self._occupant, self._report = group, occupant, report
        self._names = [card.peer.name for card in group.members]
        self.generation, self._rank = group.generation, self._names.index(name)
        self.link = LinkGroup(self._post)
        self.orders: SimpleQueue[tuple[int, Memory] | None] = SimpleQueue()

    def run(self) -> None:
        cards = self._group.members
        swapper: Swapper = self.link
        try:
            if len({card.machine for card in cards}) < len(cards):
                swapper = SharedGroup(self.link, self._rank, len(cards))
            training = [rank for rank, card in enumerate(cards) if not card.auxiliary]
            meter = Meter(swapper)
            place = Place(meter, self._rank, self._group.shares, training)
            while order := self.orders.get():
                self._serve(place, meter, *order)
        except Exception as error:  # noqa: BLE001 - It ends this peer, unless the group was left.
            self._report(self, error, None)
        swapper.close()

    def _serve(self, place: Place, meter: Meter, round_: int, memory: Memory) -> None:
        contribution = self._occupant.contribution(round_)
        part, meter.sent = contribution.part if contribution else None, 0
        held = average(place, self._group.schema, contribution, memory)
        part = part and msgspec.structs.replace(part, bytes_sent=meter.sent)
        self._report(self, m.Reduced(self.generation, round_, part), held)

    def _post(self, ranks: list[int], pieces: list[memoryview]) -> None:
        names = [self._names[rank] for rank in ranks]
        self._report(self, m.Tensors(self.generation, self._rank, names, pieces=pieces), None)
