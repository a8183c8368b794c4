"""Extrapolates the limiter replicas, Redis shards and Redis memory for a goal rate from a measured cost."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel

from ratelab.envoy.capture import capture_traffic
from ratelab.rules import Rule, Window
from ratelab.scenario.model import Scenario

TARGET_UTILIZATION = 0.6  # of one core, for each replica and shard
DEFAULT_JITTER = 300


class MeasuredCost(BaseModel):
    rate: int
    limiter_cpu: float
    """Seconds for each request, like `redis_cpu`, which counts primaries only."""
    redis_cpu: float
    bytes_per_key: float | None


class Sizing(BaseModel):
    basis: Literal["extrapolation"] = "extrapolation"
    goal: float
    measured: MeasuredCost
    replicas: int
    shards: int
    key_count: int
    memory_bytes: int | None
    hot_counter: str | None
    """The rule of a counter that alone would need more than one shard."""


class _CounterLoad(NamedTuple):
    rule: Rule
    client_count: int
    rate: float


def estimate_sizing(scenario: Scenario, cost: MeasuredCost, goal: float) -> Sizing:
    """Assumes the scenario's mix and number of clients, and that the cost of a request does not change."""
    loads = list(_list_counter_loads(scenario, goal))
    jitter = float(scenario.lab.limiter_env.get("EXPIRATION_JITTER_MAX_SECONDS") or DEFAULT_JITTER)
    key_count = math.ceil(sum(_count_keys(load, window, jitter) for load in loads for window in load.rule.windows))
    redis_cores, hit_rate = goal * cost.redis_cpu, sum(load.rate for load in loads)
    hot_loads = (load for load in loads if redis_cores * load.rate / load.client_count / hit_rate > TARGET_UTILIZATION)
    return Sizing(
        goal=goal,
        measured=cost,
        replicas=max(1, math.ceil(goal * cost.limiter_cpu / TARGET_UTILIZATION)),
        shards=max(1, math.ceil(redis_cores / TARGET_UTILIZATION)),
        key_count=key_count,
        memory_bytes=None if cost.bytes_per_key is None else round(key_count * cost.bytes_per_key),
        hot_counter=next((load.rule.label for load in hot_loads), None),
    )


def _list_counter_loads(scenario: Scenario, goal: float) -> Iterator[_CounterLoad]:
    """Classes whose first clients share a counter are taken to share all."""
    capture, mix = capture_traffic(scenario), scenario.traffic.mix
    total_weight = sum(traffic_class.weight for traffic_class in mix.values())
    rates: dict[tuple[Rule, str], float] = {}
    client_counts: Counter[tuple[Rule, str]] = Counter()
    for name, traffic_class in mix.items():
        first, last = (
            capture.trace_client(name, client, scenario.ruleset) for client in (0, traffic_class.clients - 1)
        )
        for match, _ in first.increments:
            rates[match] = rates.get(match, 0) + goal * traffic_class.weight / total_weight
            client_counts[match] = max(client_counts[match], 1 if match in last.matches else traffic_class.clients)
    return (_CounterLoad(match[0], client_counts[match], rate) for match, rate in rates.items())


def _count_keys(load: _CounterLoad, window: Window, jitter: float) -> float:
    """The keys that exist at once. A fixed window has one for each client and window, until its TTL ends."""
    if not window.counts_rejections:
        return min(load.client_count, load.rate * (2 * window.seconds + 1))
    lifetime = window.seconds + min(window.seconds, 60) + jitter / 2
    return min(load.client_count, load.rate * window.seconds) * math.ceil(lifetime / window.seconds)
