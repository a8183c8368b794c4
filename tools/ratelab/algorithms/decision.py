"""Derives a request's counter increments from its matches, and the decision from the counter states."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ratelab.rules import Match, Rule, apply_replaces

# (rule, key stem, cost). A negative cost is a refund.
CounterIncrement: TypeAlias = tuple[Rule, str, int]

# The result of one increment. A plain tuple, because it is built for every descriptor.
#   remaining     the remaining quota; negative if the limit is exceeded
#   reset         microseconds until the quota is renewed or, if the limit is exceeded, until the cost is admissible
#   delay         microseconds that a leaky bucket delays the request
#   window_index  the window that `remaining` and `reset` describe
CounterState: TypeAlias = tuple[int, int, int, int]


class StoreError(Exception):
    """The store returned no decision. `reason` is a metric label value."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason

    @property
    def is_unavailable(self) -> bool:
        """Whether Redis is temporarily out of service, as opposed to rejecting the command."""
        return self.reason in ("unreachable", "timeout", "loading", "busy")


MODE_VARIABLES = ("SHADOW_MODE", "QUOTA_MODE", "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")


class LimiterModes(NamedTuple):
    """The settings that affect every rule, in the order of MODE_VARIABLES."""

    shadow: bool = False
    quota: bool = False
    stop_when_over: bool = False


class LimitRequest:
    """One request to the limiter. Immutable, so identical requests can share an instance."""

    __slots__ = ("increments", "matches", "modes")

    def __init__(self, matches: Sequence[Match | None], costs: Sequence[int], modes: LimiterModes) -> None:
        self.modes = modes
        self.matches = apply_replaces(matches) if len(matches) > 1 else matches
        self.increments: list[CounterIncrement] = []
        for index, match in enumerate(self.matches):
            if match and match[0].windows:
                self.increments.append((match[0], match[1], costs[index]))

    def is_rejected(self, states: Sequence[CounterState]) -> bool:
        return not self.modes.shadow and self.is_over_limit(states)

    def is_over_limit(self, states: Sequence[CounterState]) -> bool:
        """Whether any ordinary limit is exceeded, or every quota-mode limit is."""
        for state in states:
            if state[0] < 0:
                break
        else:
            return False
        # Under QUOTA_MODE, upstream treats an unmatched descriptor as a quota that is not exceeded.
        quotas_exceeded = [False] if self.modes.quota and None in self.matches else []
        for index, (rule, _, _) in enumerate(self.increments):
            is_exceeded = states[index][0] < 0 and not rule.shadow
            if rule.quota or self.modes.quota:
                quotas_exceeded.append(is_exceeded)
            elif is_exceeded:
                return True
        return bool(quotas_exceeded) and all(quotas_exceeded)

    def get_delay(self, states: Sequence[CounterState]) -> float:
        """Return the delay of an admitted request, in seconds. Limits in shadow mode add none."""
        delay = 0
        for index, (rule, _, _) in enumerate(self.increments):
            if states[index][2] > delay and not (rule.shadow or self.modes.shadow):
                delay = states[index][2]
        return delay / 1e6
