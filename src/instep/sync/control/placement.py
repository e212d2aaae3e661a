"""Which members hold each shard of a sharded optimizer, and the handovers that keep it so.

After each update the members' weights are stale but for the shards that they hold, so no work is
dealt until a `Handover` is committed. The same round moves shards and gathers checkpoints.
"""

from collections.abc import Iterable

from instep.sync.control.messages import Handover, Round, Want
from instep.sync.control.roster import Roster


class Placement:
    def __init__(self, sizes: list[int], replicas: int, roster: Roster) -> None:
        self._sizes, self._copies, self._roster = sizes, replicas + 1, roster
        self.holders: list[list[str]] = [[] for _ in sizes]
        self.stale = True
        self.leaving: set[str] = set()
        self.sources: list[str] = []  # Of the open handover.
        self._collectors: set[str] = set()
        self._keepers: list[str] = []  # Those among whom the shards are spread.
        self._planned: tuple[list[str], list[list[str]], set[str], set[str]] | None = None
        self._released: set[str] = set()
        self._closed = self.over = False  # The last checkpoint is asked for, and is gathered.

    @property
    def whole(self) -> bool:
        return all(self.holders) or self.over

    @property
    def due(self) -> bool:
        return not self.over and (self.stale or bool(self._collectors) or self.awaited)

    @property
    def awaited(self) -> bool:
        """By a member that is leaving."""
        return bool(self.leaving - self._released)

    def add(self, name: str, shards: Iterable[int]) -> None:
        """A new member. Those of its weights that are not of its `shards` may be a step old."""
        for shard in shards:
            self.holders[shard].append(name)
        self.stale = True

    def remove(self, name: str) -> None:
        self.holders = [[holder for holder in names if holder != name] for names in self.holders]
        for names in (self._collectors, self.leaving, self._released):
            names.discard(name)
        if name in self._keepers:
            self._keepers = []

    def want(self, name: str, wish: Want) -> None:
        if wish.checkpoint and not self._closed:
            self._collectors.add(name)
        if wish.leaving:
            self.leaving.add(name)

    def close(self) -> None:
        """Each host gets the run's last checkpoint."""
        if not self._closed:
            members = self._roster.members
            ready = sorted(self._roster.with_state(), key=lambda name: -members[name].backlog)
            self._collectors |= set({members[name].host: name for name in ready}.values())
            self._closed = True

    def could_do_without(self, late: Iterable[str]) -> bool:
        """Whether a new handover would take one of their shards from a member that is ahead."""
        late = set(late)
        return any(
            old in late and new not in late
            for old, new in zip(self.sources, self._choose_sources(), strict=True)
        )

    def plan(self, round_: Round) -> Handover:
        members, ranks = self._roster.members, {n: r for r, n in enumerate(self._roster.names)}
        keepers = [
            name
            for name in self._roster.with_state()
            if name not in self.leaving and (name in self._keepers or members[name].backlog <= 2)
        ]
        after = self._spread(keepers) if keepers and keepers != self._keepers else self.holders
        self.sources = self._choose_sources()
        self._planned = keepers, after, set(self._collectors), self.leaving - self._released
        pairs = enumerate(zip(self.holders, after, strict=True))
        return Handover(
            round_,
            sources=[ranks[name] for name in self.sources],
            moves=[(n, ranks[name]) for n, (old, new) in pairs for name in new if name not in old],
            holders=None if after is self.holders else [[ranks[n] for n in new] for new in after],
            collectors=sorted(ranks[name] for name in self._collectors),
        )

    def committed(self) -> list[str]:
        """Returns those that may now leave."""
        assert self._planned is not None
        self._keepers, self.holders, collected, released = self._planned
        self._collectors -= collected
        self._released |= released
        self.stale, self.over = False, self._closed
        return sorted(released)

    def _choose_sources(self) -> list[str]:
        members = self._roster.members
        return [min(names, key=lambda name: members[name].backlog) for names in self.holders]

    def _spread(self, keepers: list[str]) -> list[list[str]]:
        """Even loads, a shard's copies on different hosts, and few moves."""
        hosts = {name: self._roster.members[name].host for name in keepers}
        loads, count = dict.fromkeys(keepers, 0), len(set(hosts.values()))
        after: list[list[str]] = [[] for _ in self._sizes]
        largest_first = sorted(range(len(after)), key=lambda shard: -self._sizes[shard])

        def candidates(shard: int, names: Iterable[str]) -> list[str]:
            taken = {hosts[name] for name in after[shard]}
            free = (name for name in names if name in loads and name not in after[shard])
            return [name for name in free if hosts[name] not in taken or len(taken) == count]

        for copy in range(min(self._copies, len(keepers))):
            quota = sum(self._sizes) * (copy + 1) / len(keepers)
            for staying in (True, False):
                for shard in (shard for shard in largest_first if len(after[shard]) == copy):
                    size = self._sizes[shard]
                    names = candidates(shard, self.holders[shard] if staying else keepers)
                    if names := [n for n in names if not staying or loads[n] + size / 2 <= quota]:
                        after[shard].append(chosen := min(names, key=loads.__getitem__))
                        loads[chosen] += size
        return after
