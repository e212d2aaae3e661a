"""The production control logic of several hosts, on a simulated clock and network, with faults.

The invariants are asserted where things happen: in `Member.apply` and in `Machine.perform`.
"""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass, field

from sim_member import Member, pair

from instep.events import Evaluated, Log, Stepped
from instep.net.peers import Closed, Dial, HangUp, Heard, Peer, Say
from instep.plan import Plan
from instep.sync.control import actions as a
from instep.sync.control import messages as m
from instep.sync.control.host import Host
from instep.sync.control.setup import Setup
from instep.sync.control.tree import fold


@dataclass
class Folder:
    """What outlives a host."""

    steps: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    saves: list = field(default_factory=list)
    ticket: list = field(default_factory=list)


@dataclass(eq=False)
class Plug:
    """One end of a link, with what is on its way to it. None stands for the other's closing."""

    machine: "Machine"
    link: str
    heard_at: float
    other: "Plug" = None
    inbox: deque = field(default_factory=deque)
    background_until: float = 0.0


class Machine:
    """A host, its workers and its links."""

    def __init__(self, world, costs, place, folder, founder, arithmetic=""):
        self.world, self.place, self.folder, self.founder = world, place, folder, founder
        self.name, self.address = f"h{next(world.names)}", place and f"10.0.0.{place}:1"
        self.profile = m.Profile(arithmetic, self.name, None, world.trusting)
        self.members, self.plugs, self.logs, self._workers = {}, {}, [], itertools.count()
        self.alive, self.frozen_until, self.end, self._deadline = True, 0.0, None, None
        mark = folder.saves[-1].progress.mark if folder.saves else (0, -1)
        del folder.steps[mark[0] :]
        folder.evaluations[:] = [r for r in folder.evaluations if r["step"] <= mark[1]]
        setup = Setup(task="train", facts=world.facts, timeout=world.timeout)
        self.host = Host(setup, Peer(self.name, (self.address,) if place else ()), mark, world.now)
        past = [*map(Stepped, folder.steps), *map(Evaluated, folder.evaluations)]
        self.host.ledger.remember(sorted(past, key=lambda e: e.record["step"]), world.now)
        self.host.saver.saving = world.saving
        self.host.start(folder.ticket, founder)
        world.machines.append(self)
        world.living.append(self)
        self.add_workers(costs)

    def add_workers(self, costs):
        prefix = "" if self.founder else f"{self.name}."
        names = [f"{prefix}w{next(self._workers)}" for _ in costs]
        for name, cost in zip(names, costs, strict=True):
            self.members[name] = Member(self, name, cost if callable(cost) else lambda _, c=cost: c)
        self.world.later(0, self, lambda: self.tell(a.Arrived(names)))

    def kill_worker(self, name, replace=False):
        member = self.members.pop(name)
        self.world.post(member, self, lambda: self.tell(a.Lost(name)))
        if replace:
            self.world.later(0.3, self, lambda: self.add_workers([member.cost]))
        elif not self.members:
            self.world.post(member, self, lambda: self.tell(a.Deserted()))

    def crash(self, silently=False):
        """A process's links close at once. A whole machine's only fall silent."""
        self.alive, self.members = False, {}
        self.world.living = [machine for machine in self.world.living if machine is not self]
        for plug in [] if silently else list(self.plugs.values()):
            self.unplug(plug)
        self.plugs = {}

    def unplug(self, plug):
        del self.plugs[plug.link]
        if plug.other:
            self.world.transmit(plug.other, None)

    def tell(self, *events):
        self.world.events += len(events)
        for action in self.host.handle(events, self.world.now):
            self.perform(action)
        self.folder.ticket = list(self.host.membership.known)
        if self.host.deadline not in (None, self._deadline):
            self._deadline = self.host.deadline
            self.world.later(self._deadline - self.world.now + 1e-6, self, self.tell)

    def perform(self, action):
        world, folder = self.world, self.folder
        match action:
            case a.Send(names, message):
                for member in filter(None, map(self.members.get, names)):
                    world.messages += 1
                    world.post(self, member, lambda member=member: member.receive(message))
            case Say(links, message, in_background):
                for plug in filter(None, map(self.plugs.get, links)):
                    world.say(plug, message, in_background)
            case Dial(link, address):
                world.dial(self, link, address)
            case HangUp(link) if link in self.plugs:
                self.unplug(self.plugs[link])
            case a.Dismiss(name, _, replace) if name in self.members:
                self.kill_worker(name, replace)
            case a.Recover(names) if folder.saves:
                save = folder.saves[-1]
                restore = m.Restore("snapshot", save.progress, self.name, pieces=save.snapshot)
                self.perform(a.Send(names, restore))
            case Stepped(record):
                assert record["step"] == len(folder.steps) + 1, "a step is missing or repeated"
                assert record["samples"] == world.plan.batch_size
                folder.steps.append(record)
            case Evaluated(record):
                folder.evaluations.append(record)
            case a.Save(progress, snapshot):
                assert snapshot == [world.states[progress.step]], "a checkpoint of other weights"
                assert len(folder.steps) >= progress.step, "a checkpoint ahead of the records"
                folder.saves.append(action)
            case Log():
                self.logs.append(action.message)
            case a.End():
                self.end = action
                self.crash()


class World:
    def __init__(self, costs, micro_batches, steps, seed=0, saving=None, **changes):
        """`costs` holds the seconds per micro-batch, or a function of the time that gives them,
        for each worker of the first host."""
        self.random, self.now, self.saving = random.Random(seed), 0.0, saving
        self.computed = self.messages = self.events = self.downloads = 0
        self.latency, self.timeout, self.download_seconds = 1e-4, changes.pop("timeout", 5.0), 0.0
        self.trusting = changes.pop("trusting", False)
        self.plan = Plan(
            samples=micro_batches,
            batch_size=micro_batches,
            micro_batch_size=1,
            steps=steps,
            eval_samples=changes.pop("eval_samples", 0),
            eval_every=changes.pop("eval_every", None),
        )
        facts = {"two_passes": False, "early_stopping": None, "gradient_bytes": 2**25} | changes
        self.facts = m.Facts(self.plan, identity={}, parameters=1, **facts)
        self.fails, self.result = lambda name, step, number: False, lambda round_: {}
        self.machines, self.living, self.states, self.cuts = [], [], {0: 0}, set()
        self.names, self._places = itertools.count(), itertools.count(2)
        self._agenda, self._order, self._channels, self._exchanges = [], itertools.count(), {}, {}
        self.first = Machine(self, costs, 1, Folder(), founder=True)
        self.steps, self.evaluations = self.first.folder.steps, self.first.folder.evaluations
        self._heartbeat()

    @property
    def leaders(self):
        return [machine for machine in self.living if machine.host.membership.leading]

    @property
    def end(self):
        return self.first.end

    def join(self, costs, listening=True, arithmetic=""):
        ticket = [machine.address for machine in self.living if machine.address][:3]
        place = next(self._places) if listening else None
        return Machine(self, costs, place, Folder(ticket=ticket), False, arithmetic)

    def restart(self, machine, costs):
        """The same command again, on the same folder and port."""
        return Machine(self, costs, machine.place, machine.folder, machine.founder)

    def run(self, until=None):
        while self.living and (until is None or self._agenda[0][0] < until):
            self.now, _, owner, action = heapq.heappop(self._agenda)
            assert self.now < 2000, "the run is stuck"
            machine = getattr(owner, "machine", owner)
            if machine is None:
                action()
            elif self.now < machine.frozen_until:
                self.later(machine.frozen_until - self.now + 1e-9, owner, action)
            elif machine.alive and (owner is machine or machine.members.get(owner.name) is owner):
                action()
        self.now = max(self.now, until or 0)
        return self

    def later(self, seconds, owner, action):
        """A frozen machine does what it missed when it wakes."""
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), owner, action))

    def post(self, source, target, deliver, latency=1e-4):
        """Each direction between two parties keeps its order."""
        queue = self._channels.setdefault((source, target), deque())
        queue.append(deliver)
        self.later(self.random.expovariate(1 / latency), target, lambda: queue.popleft()())

    # The network.

    def passes(self, source, target):
        return (source.name, target.name) not in self.cuts

    def dial(self, machine, link, address):
        plug = machine.plugs[link] = Plug(machine, link, self.now)
        target = next((other for other in self.living if other.address == address), None)
        if target is None:
            if self.random.random() < 0.5:  # Refused, rather than unanswered.
                self.transmit(plug, None)
        elif self.passes(machine, target) and self.passes(target, machine):
            plug.other = target.plugs[link] = Plug(target, link, self.now, plug)

    def say(self, plug, message, in_background):
        self.messages += 1
        if plug.other and in_background:
            plug.background_until = max(plug.background_until, self.now) + self.download_seconds
            arrive = lambda: plug.link in plug.machine.plugs and self.transmit(plug.other, message)  # noqa: E731
            self.later(plug.background_until - self.now, None, arrive)
        elif plug.other:
            self.transmit(plug.other, message)

    def transmit(self, plug, message):
        plug.inbox.append(message)
        self._carry(plug, self.random.expovariate(1 / self.latency))

    def _carry(self, plug, seconds):
        def arrive():
            machine = plug.machine
            if machine.plugs.get(plug.link) is not plug:
                return
            if plug.other and not self.passes(plug.other.machine, machine):
                self._carry(plug, self.timeout / 5)  # TCP tries again.
            elif (message := plug.inbox.popleft()) is not None:
                machine.tell(Heard(plug.link, message))
            else:
                del machine.plugs[plug.link]
                machine.tell(Closed(plug.link))

        self.later(seconds, plug.machine, arrive)

    def _heartbeat(self):
        for machine in self.living:
            for plug in list(machine.plugs.values()):
                other = plug.other and plug.other.machine
                awake = other and other.alive and self.now >= other.frozen_until
                audible = awake and plug.link in other.plugs and self.passes(other, machine)
                if audible or self.now < machine.frozen_until:
                    plug.heard_at = self.now
                elif self.now - plug.heard_at >= self.timeout and plug.link in machine.plugs:
                    machine.unplug(plug)
                    machine.tell(Closed(plug.link))
        self.later(self.timeout / 5, None, self._heartbeat)

    def exchange(self, member, round_):
        """Each member's nodes are read when all have arrived, so a late change would show."""
        group = member.group
        arrived = self._exchanges.setdefault((id(group), round_), {"group": group})
        arrived[member.name] = member, member.forest
        if len(arrived) <= len(group.members):
            return
        peers = [arrived[name][0] for name in group.members]
        if any(peer.group is not group for peer in peers):
            return
        machines = {peer.machine for peer in peers} if self.cuts else ()
        pairs = itertools.permutations(machines, 2)
        if group.transport != "link" and not all(itertools.starmap(self.passes, pairs)):
            return
        values = [(n, arrived[group.members[rank]][1].values[n]) for n, rank in member.nodes]
        total = fold(member.nodes[-1][0].stop, values, pair)
        del self._exchanges[id(group), round_]

        def deliver(peer):
            if peer.group is group:
                peer.total = total
                peer.send(m.Reduced(round_, group.generation))

        for peer in peers:
            self.later(self.random.expovariate(1 / self.latency), peer, lambda p=peer: deliver(p))
