"""The driver's timers for members that are alive, by their heartbeats, and yet hold up the run."""

from collections.abc import Callable

from instep.sync.control.actions import Action, Send
from instep.sync.control.messages import Ping
from instep.sync.control.roster import Roster

_SLOWEST_NETWORK = 5e6  # Bytes a second, on a network that is trusted.
_DETOUR_TIMEOUTS = 60  # After which the engine gets another try.
EXPORT_TIMEOUTS = 20  # A donor may take this long to pack a large state.


class Watch:
    def __init__(
        self, roster: Roster, timeout: float, gradient_bytes: int, emit: Callable[[Action], None]
    ) -> None:
        self._roster, self._timeout, self._emit = roster, timeout, emit
        self._exchange_seconds = gradient_bytes / _SLOWEST_NETWORK
        self._closing_since: float | None = None
        self._ping_at = 0.0
        self._lagging_since: dict[str, float] = {}
        self._detour_until: float | None = None

    @property
    def closing(self) -> bool:
        """Whether the round lacks only what a member's link thread gives at once."""
        return self._closing_since is not None

    def await_closing(self, now: float) -> float:
        """Ask who is not listening, once per timeout. Returns when to look again."""
        if self._closing_since is None:
            self._closing_since, self._ping_at = now, now + self._timeout
        elif now >= self._ping_at:
            self._ping_at = now + self._timeout
            self._emit(Send(self._roster.names, Ping()))
        return self._ping_at

    def has_waited(self, timeouts: int, now: float) -> bool:
        return (
            self._closing_since is not None
            and now - self._closing_since >= timeouts * self._timeout
        )

    def engine_hangs(self, now: float) -> bool:
        """Members can all reach the driver, and still not each other."""
        roster, since = self._roster, self._closing_since
        if since is None or roster.transport == "link" or not roster.spans_machines:
            return False
        return now - since >= 3 * self._timeout + self._exchange_seconds

    def closed(self, now: float) -> None:
        if self._closing_since is not None:
            self._exchange_seconds = max(
                4 * (now - self._closing_since), self._exchange_seconds / 2
            )
        self.reopened()

    def reopened(self) -> None:
        self._closing_since = None

    def detour_is_over(self, now: float) -> bool:
        if not self._roster.detour:
            return False
        self._detour_until = self._detour_until or now + _DETOUR_TIMEOUTS * self._timeout
        if now < self._detour_until:
            return False
        self._roster.detour, self._detour_until = False, None
        return True

    def limits(self, laggards: list[str], donors: set[str], now: float) -> dict[str, float]:
        """Until when the run waits for each to apply a total. A download has no limit."""
        self._lagging_since = {name: self._lagging_since.get(name, now) for name in laggards}
        return {
            name: since + self._timeout * (EXPORT_TIMEOUTS if name in donors else 1)
            for name, since in self._lagging_since.items()
            if self._roster.members[name].has_state
        }

    def progressed(self, name: str) -> None:
        self._lagging_since.pop(name, None)
