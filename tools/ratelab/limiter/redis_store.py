"""Counters in Redis: selects the deployment and the commands of each increment, and collects the results."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from ratelab.algorithms.decision import CounterIncrement, CounterState, StoreError
from ratelab.limiter.metrics import LatencyHistogram
from ratelab.limiter.redis_cluster import RedisCluster
from ratelab.limiter.redis_counters import FixedWindowCounter, RedisCounter, RuleCommands, ScriptCounter, StateCallback
from ratelab.limiter.redis_discovery import SentinelClient
from ratelab.limiter.redis_node import RedisNode
from ratelab.limiter.redis_settings import RedisSettings
from ratelab.rules import Rule

StatesCallback: TypeAlias = Callable[[list[CounterState] | StoreError], None]

DENIAL_STATUS_SECONDS = 5  # how long a command that an ACL denied is reported, since no probe can detect it

log = logging.getLogger(__name__)


class RedisStore:
    def __init__(self, settings: RedisSettings, per_second: RedisSettings | None, jitter: int) -> None:
        self.latency = LatencyHistogram()
        self._key_prefix, self._jitter = settings.key_prefix, jitter
        self._clients = [self._create_client(deployment) for deployment in (settings, per_second) if deployment]
        self._denial: tuple[float, StoreError] | None = None
        self._get_commands = lru_cache(maxsize=16384)(self._create_commands)

    def _create_client(self, settings: RedisSettings) -> RedisNode | RedisCluster:
        if settings.kind == "cluster":
            return RedisCluster(settings, self.latency)
        find_primary = SentinelClient(settings).find_primary if settings.kind == "sentinel" else None
        return RedisNode(settings, self.latency, settings.endpoints[0], find_primary)

    def _create_commands(self, rule: Rule) -> RuleCommands:
        client = self._clients[-1 if rule.is_per_second else 0]
        return RuleCommands(rule, client.send_command, self._key_prefix, self._jitter, self.record_denial)

    @property
    def failure(self) -> StoreError | None:
        """The reason why some or all counters are currently unusable."""
        return next(filter(None, (client.failure for client in self._clients)), None) or self._get_recent_denial()

    @property
    def is_down(self) -> bool:
        """Whether a whole deployment is unusable, as opposed to some of its shards."""
        is_unreachable = any(all(node.failure for node in client.nodes) for client in self._clients)
        return is_unreachable or self._get_recent_denial() is not None

    @property
    def has_connected(self) -> bool:
        return all(any(node.has_connected for node in client.nodes) for client in self._clients)

    def _get_recent_denial(self) -> StoreError | None:
        return self._denial[1] if self._denial and time.monotonic() < self._denial[0] else None

    def record_denial(self, reply: Any) -> None:
        if type(reply) is not int and getattr(reply, "code", "") == "NOPERM":
            if not self._get_recent_denial():
                log.error("Redis denies a command of the limiter: %s", reply)
            self._denial = time.monotonic() + DENIAL_STATUS_SECONDS, reply

    async def maintain_connections(self) -> None:
        await asyncio.gather(*(client.maintain_connections() for client in self._clients))

    def create_counter(self, rule: Rule, stem: str, cost: int) -> RedisCounter:
        counter_class = FixedWindowCounter if rule.counts_rejections and cost >= 0 else ScriptCounter
        return counter_class(self._get_commands(rule), stem, cost)

    def consume_unless_over(self, increments: Sequence[CounterIncrement], now: int, on_states: StatesCallback) -> None:
        """STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT: if any limit would be exceeded, the others are not charged."""
        counters = [self.create_counter(*increment) for increment in increments]

        def consume_exceeded(states: list[CounterState] | StoreError) -> None:
            if isinstance(states, StoreError):
                return on_states(states)
            for index, (rule, stem, cost) in enumerate(increments if min(states)[0] < 0 else ()):
                if states[index][0] >= 0 and cost > 0:
                    counters[index] = self.create_counter(rule, stem, 0)
            return consume_counters(counters, now, on_states)

        collector = _StateCollector(len(counters), consume_exceeded)
        for index, counter in enumerate(counters):
            counter.evaluate(now, collector.create_callback(index))


def consume_counters(counters: Sequence[RedisCounter], now: int, on_states: StatesCallback) -> None:
    collector = _StateCollector(len(counters), on_states)
    for index, counter in enumerate(counters):
        counter.consume(now, collector.create_callback(index))


class _StateCollector:
    """Reports the states of a request when all have arrived, or else an error."""

    __slots__ = ("_error", "_on_states", "_pending_count", "_states")

    def __init__(self, count: int, on_states: StatesCallback) -> None:
        self._states: list[CounterState] = [(0, 0, 0, 0)] * count
        self._pending_count, self._on_states = count, on_states
        self._error: StoreError | None = None

    def create_callback(self, index: int) -> StateCallback:
        return partial(self._set_state, index)

    def _set_state(self, index: int, state: CounterState | StoreError) -> None:
        if isinstance(state, tuple):
            self._states[index] = state
        else:
            self._error = state
        self._pending_count -= 1
        if not self._pending_count:
            self._on_states(self._error or self._states)
