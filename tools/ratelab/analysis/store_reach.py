"""Which counters a fault of one shard, or of the per-second Redis, can reach."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from redis.crc import key_slot

from ratelab.analysis.increments import IncrementIndex, Increments
from ratelab.analysis.timeline import SECOND, Timeline
from ratelab.rules import Window, build_redis_key
from ratelab.services import SLOT_COUNT
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import ClientIndex, CounterSpec


class KeySpace(NamedTuple):
    """A part of all counters."""

    is_per_second: bool
    """Those of the per-second Redis, or else those of the other Redis."""
    slots: tuple[tuple[int, int], ...] = ((0, SLOT_COUNT - 1),)


class StoreReach:
    def __init__(
        self, clients: ClientIndex, timeline: Timeline, index: IncrementIndex, proxy_count: int, clock: tuple[int, int]
    ) -> None:
        """`clock` has the lowest and the highest offset of the limiters' clocks."""
        self._clients, self._timeline, self._index = clients, timeline, index
        self._lab, self._proxy_count, self._clock = clients.scenario.lab, proxy_count, clock
        self.select_rows = lru_cache(maxsize=4)(self._select_rows)

    def select_increments(self, key_space: KeySpace, spec: CounterSpec, increments: Increments) -> BoolArray:
        """Whether the key of each increment may be in `key_space`."""
        window, is_reached = spec.window, np.ones(len(increments), np.bool_)
        if not spec.rule:
            return is_reached
        if key_space.is_per_second != self.is_per_second(spec):
            return ~is_reached
        if key_space == KeySpace(key_space.is_per_second):
            return is_reached
        is_held = np.zeros(SLOT_COUNT, np.bool_)
        for first, last in key_space.slots:
            is_held[first : last + 1] = True
        earliest = self._timeline.sent[increments.row] + self._clock[0]
        latest = self._timeline.answered[increments.row] + self._clock[1]
        first_slots, last_slots = (self._get_slots(spec, increments, times) for times in (earliest, latest))
        return np.asarray(is_held[first_slots] | is_held[last_slots] | (latest - earliest > window.micros))

    def is_per_second(self, spec: CounterSpec) -> bool:
        return self._lab.redis.per_second and bool(spec.rule and spec.rule.is_per_second)

    def get_slot(self, key_stem: str, window: Window, time: int) -> int:
        return key_slot(build_redis_key(self._lab.redis_prefix, key_stem, window, time / SECOND).encode())

    def _select_rows(self, key_space: KeySpace) -> BoolArray:
        """The requests that may have needed a key in `key_space`."""
        all_rows, is_reached = np.ones(self._timeline.size, np.bool_), np.zeros(self._timeline.size, np.bool_)
        for spec in (spec for spec in self._clients.specs.values() if spec.role not in ("local", "pool")):
            for increments in self._index.iterate(spec, all_rows):
                is_reached[increments.row[self.select_increments(key_space, spec, increments)]] = True
        return is_reached

    def _get_slots(self, spec: CounterSpec, increments: Increments, times: IntArray) -> IntArray:
        """The key of a fixed window holds its start, so a counter moves to another slot with each window."""
        key_stems, length = list(spec.counters), spec.window.micros
        ids = times // length * len(key_stems) + increments.counter // self._proxy_count
        _, firsts, indexes = np.unique(ids, return_index=True, return_inverse=True)
        pairs = zip(ids[firsts].tolist(), times[firsts].tolist(), strict=True)
        slots = [self.get_slot(key_stems[key_id % len(key_stems)], spec.window, time) for key_id, time in pairs]
        return np.array(slots, np.int64)[indexes]
