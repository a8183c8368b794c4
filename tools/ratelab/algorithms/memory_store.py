"""In-process counters, for the memory backend, the fallback and replay."""

import heapq
import sys

from ratelab.algorithms.base import AlgorithmCounter
from ratelab.algorithms.counters import COUNTERS
from ratelab.algorithms.decision import CounterState, LimitRequest, StoreError
from ratelab.rules import Rule, Window
from ratelab.rules.model import MAX_KEY_LENGTH, shorten_key


class MemoryStore:
    def __init__(self, max_entries: int = sys.maxsize) -> None:
        self.max_entries = max_entries
        self._counters: dict[str, AlgorithmCounter] = {}
        self._expiry_heap: list[tuple[int, str]] = []  # an entry is stale if its counter was renewed since

    def __len__(self) -> int:
        return len(self._counters)

    def consume(self, request: LimitRequest, time: float) -> list[CounterState]:
        """Apply the request's increments, and return a state for each.

        If a new counter does not fit, the stored counters are still charged and may reject the request, so that
        a client cannot evade one limit by filling the store through another. Otherwise raises StoreError.
        """
        now = round(time * 1e6)
        increments, is_full = [], False
        for rule, stem, cost in request.increments:
            counters = []
            for window in rule.windows:
                if (counter := self._get_counter(stem + window.tag, window, now)) is None:
                    counter, is_full = COUNTERS[window.algorithm](), True
                counters.append(counter)
            increments.append((rule, counters, cost))
        if request.modes.stop_when_over:
            increments = _keep_only_exceeded_costs(increments, now)
        states = []
        for rule, counters, cost in increments:
            if cost < 0:
                states.append(_apply_refund(rule, counters, cost, now))
                continue
            state = _evaluate_windows(rule, counters, cost, now)
            if cost and (state[0] >= 0 or rule.counts_rejections):
                for index, counter in enumerate(counters):
                    counter.consume(rule.windows[index], cost, now)
            states.append(state)
        if is_full and not request.is_rejected(states):
            raise StoreError("full", f"all {self.max_entries} counters in memory are in use (MEMORY_MAX_ENTRIES)")
        return states

    def is_over_limit(self, request: LimitRequest, time: float) -> bool:
        """Whether `consume` would find the request over its limits. Nothing is consumed."""
        now, states = round(time * 1e6), []
        for rule, stem, cost in request.increments:
            counters = [
                self._counters.get(shorten_key(stem + window.tag)) or COUNTERS[window.algorithm]()
                for window in rule.windows
            ]
            states.append(_evaluate_windows(rule, counters, cost, now) if cost >= 0 else (0, 0, 0, 0))
        return request.is_over_limit(states)

    def remove_expired(self, time: float, max_count: int = 1000) -> None:
        """Check up to `max_count` of the oldest counters, and remove those that have expired."""
        while max_count and self._expire_oldest(round(time * 1e6)):
            max_count -= 1

    def _get_counter(self, key: str, window: Window, now: int) -> AlgorithmCounter | None:
        """Return the counter, which is created if needed, or None if the store is full."""
        if len(key) > MAX_KEY_LENGTH:
            key = shorten_key(key)
        if (counter := self._counters.get(key)) is None:
            while len(self._counters) >= self.max_entries:
                if not self._expire_oldest(now):
                    return None
            counter = self._counters[key] = COUNTERS[window.algorithm]()
            counter.expires_at = now
            heapq.heappush(self._expiry_heap, (now, key))
        elif counter.expires_at < now:
            counter.expires_at = now  # prevents eviction by another counter of the same request
        return counter

    def _expire_oldest(self, now: int) -> bool:
        """Remove or requeue the first heap entry. Returns False if no entry is due."""
        if not self._expiry_heap or self._expiry_heap[0][0] >= now:
            return False
        _, key = heapq.heappop(self._expiry_heap)
        if (expires_at := self._counters[key].expires_at) >= now:
            heapq.heappush(self._expiry_heap, (expires_at, key))
        else:
            del self._counters[key]
        return True


_Increments = list[tuple[Rule, list[AlgorithmCounter], int]]


def _keep_only_exceeded_costs(increments: _Increments, now: int) -> _Increments:
    """If any limit is exceeded, set the cost of the others to 0."""
    exceeded = [
        cost >= 0 and _evaluate_windows(rule, counters, cost, now)[0] < 0 for rule, counters, cost in increments
    ]
    if not any(exceeded):
        return increments
    return [
        (rule, counters, cost if exceeded[index] else min(cost, 0))
        for index, (rule, counters, cost) in enumerate(increments)
    ]


def _apply_refund(rule: Rule, counters: list[AlgorithmCounter], cost: int, now: int) -> CounterState:
    """A refund is never over the limit."""
    _evaluate_windows(rule, counters, 0, now)  # discards expired state
    for window, counter in zip(rule.windows, counters, strict=True):
        counter.consume(window, cost, now)
    remaining, reset, delay, window_index = _evaluate_windows(rule, counters, 0, now)
    return max(remaining, 0), reset, delay, window_index


def _evaluate_windows(rule: Rule, counters: list[AlgorithmCounter], cost: int, now: int) -> CounterState:
    """Report the window that rejects for longest, or else the one with the least quota remaining."""
    remaining, reset, delay = counters[0].evaluate(rule.windows[0], cost, now)
    window_index = 0
    for index in range(1, len(counters)):
        other_remaining, other_reset, other_delay = counters[index].evaluate(rule.windows[index], cost, now)
        delay = max(delay, other_delay)
        both_reject = other_remaining < 0 and remaining < 0
        if other_reset > reset if both_reject else other_remaining < remaining:
            remaining, reset, window_index = other_remaining, other_reset, index
    return remaining, reset, delay if remaining >= 0 else 0, window_index
