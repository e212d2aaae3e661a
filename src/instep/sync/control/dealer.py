"""One round's micro-batches: who owes which, who holds which, and when one changes hands.

The round is *complete* when each micro-batch is held by a living member and every recall has been
answered. From then on no member's sums can change, so the exchange can be planned on them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from instep.errors import RunError
from instep.events import Log
from instep.sync.control.actions import Action, Send
from instep.sync.control.messages import Deal, Failed, Kind, Recall, Round
from instep.sync.control.speeds import Speeds, share_out

TRIES = 3
_SLACK = 0.1  # Seconds that a micro-batch may run beyond twice its usual time, and not be late.
_MARGIN = 1.25  # A helper must be sooner by a quarter of a micro-batch: estimates are rough.


class Dealer:
    def __init__(
        self, round_: Round, size: int, speeds: Speeds, emit: Callable[[Action], None]
    ) -> None:
        self.round, self.size = round_, size
        self.held: dict[str, set[int]] = defaultdict(set)
        self._speeds, self._emit = speeds, emit
        self._holders: Counter[int] = Counter()
        self._undealt = set(range(size))
        self._queues: dict[str, dict[int, None]] = {}  # In the order of work. None is empty.
        self._owing: dict[int, set[str]] = defaultdict(set)
        self._since: dict[str, float] = {}  # When the member began the head of its queue.
        self._doubled: set[str] = set()  # Late members whose head someone else has too.
        self._unanswered: Counter[str] = Counter()
        self._failures: dict[int, list[tuple[str, str]]] = defaultdict(list)
        self._failing: set[str] = set()
        self._opened = False

    @property
    def complete(self) -> bool:
        return len(self._holders) == self.size and not any(self._unanswered.values())

    def deal(self, members: Sequence[str], now: float) -> None:
        """Hand out what nobody owes or holds, in consecutive runs: those sum to few nodes."""
        if not self._undealt or not members:
            return
        if self._opened:
            members = [m for m in members if m not in self._failing] or members
            owed = {member: len(queue) for member, queue in self._queues.items()}
            shares = share_out(len(self._undealt), self._speeds.costs(members), owed)
        else:
            shares = self._speeds.first_deal(self.size, members)
        numbers = iter(sorted(self._undealt))
        self._undealt, self._opened = set(), True
        for member, share in shares.items():
            self._give(member, list(islice(numbers, share)), now)

    def relieve(self, free: Sequence[str], now: float) -> float | None:
        """Pass work to those of the `free` members that are idle, where that ends the round sooner.

        Returns when to look again, if no message comes first.
        """
        idle = [m for m in free if m not in self._queues and m not in self._failing]
        if not (idle and self._queues and self._speeds.measured):
            return None
        costs = self._speeds.costs([*idle, *self._queues])
        for helper in sorted(idle, key=costs.__getitem__):
            late_at = {
                member: self._since[member] + 2 * costs[member] + costs[helper] + _SLACK
                for member in self._queues
                if member not in self._doubled
            }
            late = min(late_at, key=late_at.__getitem__, default=None)
            if late is not None and late_at[late] <= now:
                self._double(late, helper, now)
            elif not self._take_over(helper, costs, now):
                return None if late is None else late_at[late]
        return None

    def began(self, member: str, now: float) -> None:
        """The member has only now finished the last round's update."""
        self._since[member] = now

    def done(self, member: str, number: int, now: float) -> None:
        if number not in self.held[member]:
            self.held[member].add(number)
            self._holders[number] += 1
        self._undealt.discard(number)
        self._strike(member, [number])
        self._doubled.discard(member)
        self._since[member] = now
        for other in sorted(self._owing.get(number, ())):
            self._recall(other, [number])
        for failed_on, error in self._failures.pop(number, []):
            note = f"{self._name(number)} failed here, and then succeeded on {member}.\n{error}"
            self._emit(Log("WARNING", note, worker=failed_on))

    def failed(self, member: str, message: Failed) -> None:
        """All that the member owes goes back, so that the retry does not wait at a queue's end."""
        failures = self._failures[message.number]
        failures.append((member, message.error))
        if len(failures) >= TRIES:
            places = ", ".join(sorted({place for place, _ in failures}))
            raise RunError(
                f"{self._name(message.number)} failed {TRIES} times, on {places}.\n{message.error}"
            )
        self._failing.add(member)
        self._recall(member, list(self._queues.get(member, ())))

    def recalled(self, member: str) -> None:
        self._unanswered[member] -= 1

    def lost(self, member: str) -> None:
        self._strike(member, list(self._queues.get(member, ())))
        self._unanswered.pop(member, None)
        self._doubled.clear()  # It may have been the helper.
        if self.round.kind is Kind.PREDICT:
            return  # The driver has its predictions.
        for number in self.held.pop(member, ()):
            self._holders[number] -= 1
            if not self._holders[number]:
                del self._holders[number]
                self._undealt.add(number)

    def _double(self, late: str, helper: str, now: float) -> None:
        """Race the micro-batch that a late member is stuck in, and take those behind it."""
        head, *rest = self._queues[late]
        self._give(helper, [head, *rest], now)
        self._recall(late, rest)
        self._doubled.add(late)

    def _take_over(self, helper: str, costs: dict[str, float], now: float) -> bool:
        """Move the end of the queue that would be last to finish."""
        pace = {
            m: max(costs[m], now - self._since[m]) for m, q in self._queues.items() if len(q) > 1
        }
        left = {m: self._since[m] + len(self._queues[m]) * pace[m] - now for m in pace}
        slowest = max(left, key=left.__getitem__, default=None)
        if slowest is None or left[slowest] < _MARGIN * costs[helper]:
            return False
        even = int(left[slowest] / (pace[slowest] + costs[helper]))
        count = min(max(even, 1), len(self._queues[slowest]) - 1)
        numbers = list(self._queues[slowest])[-count:]
        self._give(helper, numbers, now)
        self._recall(slowest, numbers)
        return True

    def _give(self, member: str, numbers: list[int], now: float) -> None:
        if not numbers:
            return
        if member not in self._queues:
            self._since[member] = now
            self._doubled.discard(member)
        self._queues.setdefault(member, {}).update(dict.fromkeys(numbers))
        for number in numbers:
            self._owing[number].add(member)
        last_try = any(len(self._failures.get(n, ())) == TRIES - 1 for n in numbers)
        self._emit(Send([member], Deal(self.round, numbers, last_try)))

    def _recall(self, member: str, numbers: list[int]) -> None:
        if numbers:
            self._strike(member, numbers)
            self._unanswered[member] += 1
            self._emit(Send([member], Recall(self.round, numbers)))

    def _strike(self, member: str, numbers: Iterable[int]) -> None:
        """The member no longer owes these."""
        queue = self._queues.get(member, {})
        for number in numbers:
            queue.pop(number, None)
            self._owing[number].discard(member)
            if not self._owing[number] and number not in self._holders:
                self._undealt.add(number)
        if not queue:
            self._queues.pop(member, None)

    def _name(self, number: int) -> str:
        whole = f"step {self.round.step}" if self.round.trains else "the evaluation data"
        return f"Micro-batch {number} of {whole}"
