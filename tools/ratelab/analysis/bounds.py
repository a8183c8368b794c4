"""What each algorithm allows, for decisions that are only known to lie within an interval.

Times are microseconds. Every function takes many counters at once, and none loops over requests.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ratelab.rules import Window
from ratelab.storage.arrays import BoolArray, FloatArray, IntArray

EPSILON = 1e-6  # Envoy's buckets hold their tokens in floating point.


class Hits(NamedTuple):
    """Increments of counters, each decided between `earliest` and `latest`."""

    counter: IntArray
    earliest: IntArray
    latest: IntArray
    cost: IntArray

    def select(self, mask: BoolArray) -> "Hits":
        return Hits(*(column[mask] for column in self))


class CumulativeCost:
    """Prefix sums of cost, over each counter's hits in order of time."""

    def __init__(self, counter: IntArray, time: IntArray, cost: IntArray) -> None:
        # One sorted array serves all counters: each has its own segment of the key space.
        self._origin = int(time.min()) - 1 if len(time) else 0
        self._segment_length = int(time.max()) - self._origin + 2 if len(time) else 1
        self._keys = self._build_keys(counter, time)
        if len(cost) and cost.min() != cost.max():
            cost = cost[np.argsort(self._keys)]
        self._keys.sort()
        self._totals = np.zeros(len(cost) + 1, np.int64)
        np.cumsum(cost, out=self._totals[1:])
        self._last_full_index: dict[float, IntArray] = {}

    def sum_before(self, counter: IntArray, time: IntArray) -> IntArray:
        """The sum includes all lower counters, so only differences are meaningful."""
        return self._totals[np.searchsorted(self._keys, self._build_keys(counter, time))]

    def find_last_full(self, counter: IntArray, until: IntArray, refill_rate: float) -> IntArray:
        """When a bucket was last full: the time from which the hits exceed the refill by the largest amount."""
        if not len(self._keys):
            return until
        if refill_rate not in self._last_full_index:
            owner, time = np.divmod(self._keys, self._segment_length)
            # Complex numbers compare by their real part first, which restarts the minimum for each counter.
            surplus = -owner + 1j * (self._totals[:-1] - refill_rate * time)
            is_minimum = surplus == np.minimum.accumulate(surplus)
            self._last_full_index[refill_rate] = np.maximum.accumulate(np.where(is_minimum, np.arange(len(owner)), 0))
        last = np.searchsorted(self._keys, self._build_keys(counter, until), "right") - 1
        owner, time = np.divmod(self._keys[self._last_full_index[refill_rate][last]], self._segment_length)
        return np.where((last >= 0) & (owner == counter), time + self._origin, until)

    def _build_keys(self, counter: IntArray, time: IntArray) -> IntArray:
        keys = np.asarray(time - self._origin)
        keys.clip(0, self._segment_length - 1, out=keys)
        keys += counter * np.int64(self._segment_length)
        return keys


class Usage:
    """Bounds on the cost that hits added to a counter between two times, both inclusive."""

    def __init__(self, hits: Hits) -> None:
        self.starts = CumulativeCost(hits.counter, hits.earliest, hits.cost)
        self.ends = CumulativeCost(hits.counter, hits.latest, hits.cost)

    def get_lower_bound(self, counter: IntArray, since: IntArray, until: IntArray) -> IntArray:
        return (self.ends.sum_before(counter, until + 1) - self.starts.sum_before(counter, since)).clip(0)

    def get_upper_bound(self, counter: IntArray, since: IntArray, until: IntArray) -> IntArray:
        return self.starts.sum_before(counter, until + 1) - self.ends.sum_before(counter, since)


class PeakUsage(NamedTuple):
    """For each admission, the interval up to it in which its counter came closest to the limit, or passed it."""

    since: IntArray
    until: IntArray
    used: IntArray
    allowed: FloatArray

    @property
    def excess(self) -> IntArray:
        return np.asarray(np.ceil(self.used - self.allowed - EPSILON).clip(0), np.int64)


@dataclass(frozen=True)
class Bound:
    window: Window
    store_count: int = 1
    """The number of stores that each enforce the window on their own."""

    @cached_property
    def refill_rate(self) -> float:
        return self.window.limit * self.store_count / self.window.micros

    @cached_property
    def is_bucket(self) -> bool:
        return self.window.algorithm.endswith("_bucket")

    @cached_property
    def horizon(self) -> int:
        """For how long a hit can affect an otherwise idle counter."""
        drain_time = self._get_capacity(np.int64(1)) / self.refill_rate if self.refill_rate else 0
        return min(max(2 * self.window.micros, int(drain_time)), 10**15)

    def get_window_start(self, time: IntArray) -> IntArray:
        return np.asarray(time - time % self.window.micros)

    def get_history_start(self, time: IntArray) -> IntArray:
        """The earliest hit that can affect a decision at `time`. A busy bucket depends on all its history."""
        if self.is_bucket:
            return np.zeros_like(time)
        if self.window.algorithm == "sliding_log":
            return np.asarray(time - self.window.micros)
        return self.get_window_start(time if self.window.algorithm == "fixed_window" else time - self.window.micros)

    def find_peak_usage(self, admitted: Hits) -> PeakUsage:
        """Where `used` exceeds `allowed`, no timing of the decisions satisfies the algorithm."""
        counter, until, length = admitted.counter, admitted.latest, self.window.micros
        limit = np.float64(self.window.limit * self.store_count)
        if self.window.algorithm == "fixed_window":
            # A hit that spans a boundary belongs to one of the two windows, so n consecutive windows admit n limits.
            until = self.get_window_start(until)
            usage = Usage(Hits(counter, self.get_window_start(admitted.earliest), until, admitted.cost))
            since = usage.starts.find_last_full(counter, until, self.refill_rate)
            allowed = limit * ((until - since) // length + 1)
            return PeakUsage(since, until + length, usage.get_lower_bound(counter, since, until), allowed)
        usage = Usage(admitted)
        if self.window.algorithm == "sliding_log":
            since = until - length + 1
            allowed = np.full(len(until), limit)
        elif self.window.algorithm == "sliding_window":
            since = self.get_window_start(until)
            carried = usage.get_lower_bound(counter, since - length, since - 1) * (1 - (until - since) / length)
            allowed = np.maximum(limit - carried, 0)
        else:
            since = usage.starts.find_last_full(counter, until, self.refill_rate)
            allowed = self._get_capacity(admitted.cost.max(initial=0)) + self.refill_rate * (until - since)
        return PeakUsage(since, until, usage.get_lower_bound(counter, since, until), allowed)

    def may_be_full(self, requests: Hits, usage: Usage, extra_cost: IntArray | int) -> BoolArray:
        """Whether each request may have been over the limit. `extra_cost` is what it needed beyond `usage`."""
        counter, earliest, latest, length = requests.counter, requests.earliest, requests.latest, self.window.micros
        used: FloatArray | IntArray
        capacity: FloatArray | int = self.window.limit
        if self.is_bucket:
            since = usage.ends.find_last_full(counter, earliest, self.refill_rate)
            drained = usage.get_upper_bound(counter, since, latest) - self.refill_rate * (earliest - since)
            used = np.maximum(drained, usage.get_upper_bound(counter, earliest, latest))
            capacity = self._get_capacity(requests.cost) - EPSILON
        elif self.window.algorithm == "sliding_window":
            start = self.get_window_start(earliest)
            carried = usage.get_upper_bound(counter, start - length, start - 1) * (1 - (earliest - start) / length)
            used = usage.get_upper_bound(counter, start, latest) + carried
        else:
            used = usage.get_upper_bound(counter, self.get_history_start(earliest), latest)
        return np.asarray(used + extra_cost > capacity)

    def may_still_be_full(self, requests: Hits, usage: Usage, extra_cost: IntArray | int, time: int) -> BoolArray:
        """Like `may_be_full`, if unrecorded traffic had exhausted a sliding window or a bucket at `time`."""
        if self.is_bucket:
            used = usage.get_upper_bound(requests.counter, np.zeros_like(requests.latest), requests.latest)
            return np.asarray(used + extra_cost + EPSILON > self.refill_rate * (requests.earliest - time))
        return (requests.earliest <= time + self.horizon) & (self.window.algorithm != "fixed_window")

    def _get_capacity(self, cost: IntArray | np.int64) -> FloatArray:
        """What a bucket admits at one instant. A leaky bucket admits its queue and the request that is served."""
        if self.window.algorithm == "leaky_bucket":
            return np.asarray(self.window.max_delay * 1e6 * self.refill_rate + cost * self.store_count, np.float64)
        return np.asarray(self.window.burst * self.store_count, np.float64)
