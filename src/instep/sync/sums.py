"""The sums that a member holds in the open round, and the one that it is about to hold."""

from collections.abc import Iterable

from instep.compute.preview import Preview
from instep.compute.replica import Replica
from instep.compute.tally import Tally
from instep.tree import Forest, Node


class Sums:
    def __init__(self, size: int, replica: Replica) -> None:
        self.forest: Forest[Tally] = Forest(size, Tally.absorb)
        self._replica = replica
        self._previews: dict[int, Preview] = {}  # By micro-batch. Any `add` outdates them all.

    def preview(self, number: int) -> Preview:
        """Of the node that this micro-batch completes, if it is the next to be added."""
        if number not in self._previews:
            siblings = self.forest.siblings(Node(number, number + 1))
            self._previews[number] = Preview(self._replica.layout, self._replica.device, siblings)
        return self._previews[number]

    def add(self, number: int, tally: Tally, watched_by: Preview | None) -> None:
        if watched_by is not None:
            watched_by.settle(tally)
        node = self.forest.add(Node(number, number + 1), tally)
        if (preview := self._previews.pop(number, None)) is not None:
            preview.end(node)
        self.drop_previews()

    def drop_previews(self) -> None:
        """An exchange that waits for one then fails."""
        while self._previews:
            self._previews.popitem()[1].close()

    def of(self, nodes: Iterable[Node], last: int | None) -> dict[Node, Tally | Preview] | None:
        """A node that is not held yet lacks only `last`. None if that has failed."""
        found: dict[Node, Tally | Preview] = {}
        for node in nodes:
            if node in self.forest.values:
                found[node] = self.forest.values[node]
            elif last is not None and node.start <= last < node.stop:
                found[node] = self.preview(last)
            else:
                return None
        return found
