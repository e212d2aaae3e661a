"""The production driver among imitation members, on a simulated clock, with seeded faults.

A member's "gradient" is the nested tuple of the micro-batches in it, which shows both what was
summed and in which order.
"""

import heapq
import itertools
import random
from collections import deque

from instep.events import Evaluated, Stepped
from instep.plan import Plan, Progress
from instep.sync.control import messages as m
from instep.sync.control.actions import End, Joined, Lost, Received, Save, Send, Tick
from instep.sync.control.driver import Driver
from instep.sync.control.tree import Forest, Node, fold


def pair(left, right):
    return left, right


def whole_tree(start, stop):
    if stop - start == 1:
        return start
    middle = start + 2 ** ((stop - start - 1).bit_length() - 1)
    return whole_tree(start, middle), whole_tree(middle, stop)


class Member:
    def __init__(self, world, name, cost):
        self.world, self.name, self.cost = world, name, cost
        self.orders, self.step = deque(), 0
        self.busy = self.awaiting = False
        self.generation = None
        self.enter(None)

    def enter(self, round_):
        self.round, self.queue, self.running, self.total = round_, [], None, None
        self.forest = round_ and Forest(self.world.plan.micro_batches(*round_.batch), pair)

    def send(self, message):
        self.world.post(self.name, "driver", Received(self.name, message))

    def receive(self, message):
        if isinstance(message, m.Deal | m.Reduce) and message.round != self.round:
            self.enter(message.round)
        match message:
            case m.Deal(numbers=numbers):
                self.queue += [n for n in numbers if not self.forest.holds(n)]
            case m.Recall(numbers=numbers):
                self.queue = [n for n in self.queue if n not in numbers]
                self.running = None if self.running in numbers else self.running
                self.send(m.Recalled(message.round))
            case m.Regroup():
                self.generation, self.peers, self.total = message.generation, message.members, None
            case m.Reduce():
                self.world.exchange(self, message)
            case m.Commit():
                assert self.total is not None, "a commit before this member held the total"
                self.orders.append((message.round, self.total))
                self.enter(None)
            case m.AwaitState():
                self.awaiting = True
            case m.Restore():
                self.step, self.awaiting = message.pieces[0], False
                self.send(m.Restored())
            case m.Export():
                self.orders.append(message)
        self.work()

    def work(self):
        while self.orders and not (self.busy or self.awaiting):
            order = self.orders.popleft()
            if isinstance(order, m.Export):
                self.send(m.Exported(order.request, f"after {self.step}", pieces=[self.step]))
            else:
                self.apply(*order)
        if self.queue and not (self.busy or self.awaiting):
            assert self.round.step == self.step + self.round.trains, "work on stale weights"
            self.busy, self.running = True, self.queue.pop(0)
            seconds, round_, number = self.cost(self.world.now), self.round, self.running
            self.world.computed += 1
            self.world.later(seconds, self.name, lambda: self.finish(round_, number, seconds))

    def finish(self, round_, number, seconds):
        kept = (self.round, self.running) == (round_, number)
        if kept and self.world.fails(self.name, round_.step, number):
            self.queue = []
            self.send(m.Failed(round_, number, "it broke"))
        else:
            if kept:
                self.forest.add(Node(number, number + 1), number)
            self.send(m.Done(round_, number, seconds, kept))
        self.busy, self.running = False, None
        self.work()

    def apply(self, round_, total):
        assert total == whole_tree(0, self.world.plan.micro_batches(*round_.batch))
        assert round_.step <= self.step + round_.trains, "a step was left out"
        record = None
        if round_.step == self.step + round_.trains and round_.kind is not m.Kind.EMBED:
            self.step = round_.step
            record = {"loss": 1.0, "grad_norm": 1.0, "weight": 1.0} | self.world.result(round_)
        self.send(m.Applied(round_, record, {}))


class World:
    def __init__(self, costs, micro_batches, steps, seed=0, saving=None, **changes):
        """`costs` holds each member's seconds per micro-batch, or a function of the time."""
        self.random, self.now, self.computed = random.Random(seed), 0.0, 0
        self.plan = Plan(
            samples=micro_batches,
            batch_size=micro_batches,
            micro_batch_size=1,
            steps=steps,
            eval_samples=changes.pop("eval_samples", 0),
            eval_every=changes.pop("eval_every", None),
        )
        self.latency = 1e-4
        self.fails, self.result = lambda name, step, number: False, lambda round_: {}
        self.members, self.steps, self.evaluations, self.saves, self.end = {}, [], [], [], None
        self._agenda, self._order, self._names = [], itertools.count(), itertools.count()
        self._channels, self._exchanges, self._deadline = {}, {}, None
        gpus = {self._add(cost): None for cost in costs}
        facts = {"two_passes": False, "early_stopping": None, "gradient_bytes": 2**25} | changes
        facts = m.Facts(self.plan, identity={}, arithmetic="", digest="", parameters=1, **facts)
        self.driver = Driver("train", facts, gpus, Progress(), saving, self.now)

    def later(self, seconds, owner, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), owner, action))

    def post(self, source, target, item):
        """Each direction of each link keeps its order."""
        arrival = self.now + self.random.expovariate(1 / self.latency)
        arrival = max(arrival, self._channels.get((source, target), 0) + 1e-9)
        self._channels[source, target] = arrival
        deliver = self.tell if target == "driver" else lambda i: self.members[target].receive(i)
        self.later(arrival - self.now, target, lambda: deliver(item))

    def kill(self, name):
        del self.members[name]
        self.post(name, "driver", Lost(name))

    def join(self, cost):
        name = self._add(cost)
        self.post(name, "driver", Joined(name, None))

    def exchange(self, member, order):
        """Each member's nodes are read when all have arrived, so a late change would show."""
        generation, peers = member.generation, member.peers
        forests = self._exchanges.setdefault((order.round, generation), {})
        forests[member.name] = member.forest
        current = [self.members[p] for p in peers if p in self.members]
        if len(forests) < len(peers) or any(p.generation != generation for p in current):
            return
        values = [(node, forests[peers[rank]].values[node]) for node, rank in order.nodes]
        total = fold(order.nodes[-1][0].stop, values, pair)

        def deliver(peer):
            if peer.generation == generation:
                peer.total = total
                peer.send(m.Reduced(order.round, generation))

        for peer in current:
            self.later(
                self.random.expovariate(1 / self.latency), peer.name, lambda p=peer: deliver(p)
            )

    def tell(self, event):
        for action in self.driver.handle(event, self.now):
            match action:
                case Send(members, message):
                    for name in members:
                        self.post("driver", name, message)
                case Stepped(record):
                    self.steps.append(record)
                case Evaluated(record):
                    self.evaluations.append(record)
                case Save(progress, snapshot):
                    assert snapshot == [progress.step] and len(self.steps) >= progress.step
                    self.saves.append(progress.step)
                case End():
                    self.end = action
        if self.driver.deadline not in (None, self._deadline):
            self._deadline = self.driver.deadline
            self.later(self._deadline - self.now + 1e-6, "driver", lambda: self.tell(Tick()))

    def run(self):
        self.tell(Tick())
        while self.end is None:
            assert self._agenda, "the run is stuck"
            self.now, _, owner, action = heapq.heappop(self._agenda)
            if owner == "driver" or owner in self.members:
                action()
        return self

    def _add(self, cost):
        name = f"w{next(self._names)}"
        self.members[name] = Member(self, name, cost if callable(cost) else lambda now: cost)
        return name
