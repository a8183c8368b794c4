"""Chooses the clients, the number of requests and the seed with which a request exceeds one limit before any other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ratelab.envoy.seeds import can_seed
from ratelab.envoy.trace import LocalLimit, Trace
from ratelab.importer.targets import Limit
from ratelab.rules import Rule
from ratelab.scenario.lab_services import DEFAULT_PROXY_COUNT

LOAD_SECONDS = 5
MIN_REQUESTS = 4
MAX_UNSEEDED_REQUESTS = 1000
REQUESTS_AFTER_SEED = 10


class Increment(NamedTuple):
    counter: object
    cost: int
    share: float
    """Of the requests that the limit applies to."""


class ClassSize(NamedTuple):
    clients: int
    weight: int
    """The number of requests."""
    seed: dict[str, int]


class ClassSizer:
    def __init__(self, target: Limit, traces: Sequence[Trace], local_limits: Sequence[LocalLimit]) -> None:
        """`traces` are those of two clients."""
        self._target = target
        self._first, self._second = (_list_increments(trace, local_limits) for trace in traces)
        self.reaches_target = target in self._first

    def find_masking_limit(self) -> Limit | None:
        """A limit that rejects requests before the target does. Envoy usually evaluates the local buckets first."""
        target_count = self._count_admitted(self._target)
        rivals = self._list_rivals()
        return next(
            (rival for rival in rivals if self._count_admitted(rival) < target_count + isinstance(rival, LocalLimit)),
            None,
        )

    def compute_size(self, may_seed: bool) -> ClassSize | None:
        """None if another limit masks the target."""
        target, increment = self._target, self._first[self._target]
        capacity, seed, is_masked = estimate_capacity(target), {}, self.find_masking_limit() is not None
        is_too_high = 2 * capacity / increment.cost > MAX_UNSEEDED_REQUESTS
        if may_seed and isinstance(target, Rule) and can_seed(target) and (is_masked or is_too_high):
            remaining = (
                min([REQUESTS_AFTER_SEED, *map(self._count_safe_requests, self._list_rivals())]) * increment.cost
            )
            if 0 < remaining < _get_burst(target):
                capacity, seed = remaining, {target.label: _get_burst(target) - remaining}
        if is_masked and not seed:
            return None
        # Twice the capacity exceeds one window even if the load spans two.
        requests = math.ceil(2 * capacity / increment.cost / increment.share**2) + MIN_REQUESTS
        if not self._is_shared(target):
            return ClassSize(2, 2 * requests, seed)
        return ClassSize(1 if self._first == self._second else min(requests, MAX_UNSEEDED_REQUESTS), requests, seed)

    def _is_shared(self, limit: Limit) -> bool:
        """Whether the clients have one counter of it."""
        return self._first[limit] == self._second.get(limit)

    def _list_rivals(self) -> list[Limit]:
        """The other limits that can reject, except those whose counters more clients would spread the requests over."""
        return [
            limit
            for limit in self._first
            if limit != self._target and (self._is_shared(limit) or not self._is_shared(self._target))
            if isinstance(limit, LocalLimit)
            or (isinstance(self._target, Rule) and limit.windows and not (limit.shadow or limit.quota))
        ]

    def _count_admitted(self, limit: Limit) -> float:
        """For a class of two clients."""
        _, cost, share = self._first[limit]
        return estimate_capacity(limit) / cost / share * (1 if self._is_shared(limit) else 2)

    def _count_safe_requests(self, rival: Limit) -> int:
        """For each client: half of what fills it."""
        client_count = 2 if self._is_shared(rival) and not self._is_shared(self._target) else 1
        return _get_burst(rival) // self._first[rival].cost // client_count // 2


def estimate_capacity(limit: Limit) -> float:
    """The cost that one counter admits during the load. 0 for an unlimited rule, which needs no excess."""
    if isinstance(limit, LocalLimit):
        return DEFAULT_PROXY_COUNT * (limit.max_tokens + limit.tokens_per_fill / limit.fill_interval * LOAD_SECONDS)
    capacities = (
        window.burst + window.limit * (LOAD_SECONDS + window.max_delay) / window.seconds for window in limit.windows
    )
    return min(capacities, default=0)


def _get_burst(limit: Limit) -> int:
    return limit.max_tokens if isinstance(limit, LocalLimit) else min(window.burst for window in limit.windows)


def _list_increments(trace: Trace, local_limits: Sequence[LocalLimit]) -> dict[Limit, Increment]:
    increments: dict[Limit, Increment] = {}
    for bucket in trace.buckets:
        limit = local_limits[bucket.limit]
        # The load opens a few connections to each proxy, and each has its own bucket.
        share = limit.enabled * limit.enforced / (2 if limit.is_per_connection else 1)
        increments[limit] = Increment(bucket, max(bucket.cost, 1), share)
    for match, descriptor in zip(trace.matches, trace.descriptors, strict=True):
        if match and descriptor.cost:
            share = descriptor.enabled * (descriptor.enforced or 1)
            increments[match.rule] = Increment(match.key_stem, descriptor.cost, share)
    return increments
