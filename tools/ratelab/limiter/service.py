"""The rate limit service of one worker: maps a serialized request to a serialized response.

It uses callbacks, because a task and a future for each request would cost as much as the rest of a decision.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from ratelab.algorithms.decision import CounterState, LimitRequest, StoreError
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.limiter import requests, responses
from ratelab.limiter.local_cache import LocalCache
from ratelab.limiter.logs import DecisionLog
from ratelab.limiter.metrics import LatencyHistogram, RuleMetrics, RuleMetricsRegistry, build_detailed_label
from ratelab.limiter.redis_counters import RedisCounter
from ratelab.limiter.redis_store import RedisStore, consume_counters
from ratelab.limiter.rule_loader import RuleLoader
from ratelab.limiter.settings import Settings

MAX_CACHED_REQUESTS = 32768
MAX_CACHED_MESSAGE_BYTES = 1024
EXPIRY_INTERVAL = 0.1

ResponseCallback: TypeAlias = Callable[[bytes | Exception], None]
"""Called exactly once, with the serialized response, a BadRequestError or a StoreError."""


class PreparedRequest(LimitRequest):
    """A request with everything that depends only on its bytes and the rules. Cached for repeated requests."""

    __slots__ = ("counters", "has_extensions", "has_optional_fields", "message", "metrics", "unmatched_reasons")
    message: bytes
    counters: list[RedisCounter]  # one for each increment, if the store is Redis
    has_extensions: bool  # matches a rule that upstream does not support
    has_optional_fields: bool  # the response has headers or dynamic metadata
    metrics: list[RuleMetrics]  # one for each increment
    unmatched_reasons: list[str]  # one for each descriptor without an increment


class RateLimitService:
    def __init__(self, settings: Settings, rule_loader: RuleLoader) -> None:
        self.settings, self.rule_loader = settings, rule_loader
        self.backend = "redis" if settings.redis else "memory"
        self.redis = settings.redis and RedisStore(settings.redis, settings.per_second_redis, settings.expiry_jitter)
        self.memory = MemoryStore(settings.memory_entries)
        self.memory_full_at: float | None = None
        self.is_draining = False
        self.decision_log = DecisionLog() if settings.decision_log else None
        self.rule_metrics = RuleMetricsRegistry(settings.near_limit_ratio)
        self.error_counts = Counter(redis_error=0, service_error=0)
        self.unmatched_counts = Counter(unknown_domain=0, no_limit=0)
        self.global_shadow_count = self.in_flight = 0
        self.response_time = LatencyHistogram()
        cache_bytes = settings.local_cache_bytes
        self._local_cache = LocalCache(cache_bytes, self.redis) if cache_bytes and self.redis else None
        self._prepared: dict[bytes, PreparedRequest] = {}
        self._seen_hashes: set[int] = set()
        self._clock_offset_nanos = round(settings.clock_offset * 1e9)

    @property
    def request_count(self) -> int:
        """The gRPC requests that have been answered."""
        return sum(self.response_time.counts)

    def get_time(self) -> float:
        return time.time() + self.settings.clock_offset

    async def run_background_tasks(self) -> None:
        tasks = [self.rule_loader.watch_rules(on_change=self._prepared.clear)]
        if self.redis:
            tasks.append(self.redis.maintain_connections())
        if self.settings.uses_memory:
            tasks.append(self._expire_counters())
        await asyncio.gather(*tasks)

    async def _expire_counters(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_INTERVAL)
            self.memory.remove_expired(self.get_time())

    def handle_request(self, message: bytes, respond: ResponseCallback) -> None:
        try:
            request = self._prepared.get(message) or self._prepare_request(message)
        except (requests.BadRequestError, StoreError) as error:
            self.error_counts["service_error"] += 1
            return respond(error)
        if not (self.redis and (counters := request.counters)):
            return self._decide_in_memory(request, request.metrics, respond)
        if self.in_flight >= self.settings.max_in_flight:
            error_detail = f"{self.in_flight} requests are already waiting for Redis"
            return self._fail_request(request, request.metrics, StoreError("overloaded", error_detail), respond)
        self.in_flight += 1
        now, on_result = (time.time_ns() + self._clock_offset_nanos) // 1000, partial(self._finish, request, respond)
        if self._local_cache:
            return self._local_cache.consume(request, now, on_result)
        if len(counters) == 1:
            return counters[0].consume(now, on_result)
        if request.modes.stop_when_over:
            return self.redis.consume_unless_over(request.increments, now, on_result)
        return consume_counters(counters, now, on_result)

    def _finish(
        self,
        request: PreparedRequest,
        respond: ResponseCallback,
        result: CounterState | list[CounterState] | StoreError,
    ) -> None:
        """Handle the result from Redis."""
        self.in_flight -= 1
        if not isinstance(result, StoreError):
            self._send_decision(request, [result] if isinstance(result, tuple) else result, request.metrics, respond)
        elif result.is_unavailable and self.settings.uses_memory:
            metrics = [self.rule_metrics.get_metrics(primary.label, "fallback") for primary in request.metrics]
            self._decide_in_memory(request, metrics, respond)
        else:
            self._fail_request(request, request.metrics, result, respond)

    def _decide_in_memory(
        self, request: PreparedRequest, metrics: list[RuleMetrics], respond: ResponseCallback
    ) -> None:
        try:
            states = self.memory.consume(request, self.get_time())
        except StoreError as error:
            self.memory_full_at = time.monotonic()
            self._fail_request(request, metrics, error, respond)
        else:
            self._send_decision(request, states, metrics, respond)

    def _fail_request(
        self, request: LimitRequest, metrics: list[RuleMetrics], error: StoreError, respond: ResponseCallback
    ) -> None:
        if self.redis:
            self.redis.record_denial(error)
        self.error_counts["redis_error"] += 1
        for rule_metrics, (_, _, cost) in zip(metrics, request.increments, strict=True):
            rule_metrics.record_error(cost, error.reason)
        respond(error)

    def _send_decision(
        self,
        request: PreparedRequest,
        states: list[CounterState],
        metrics: list[RuleMetrics],
        respond: ResponseCallback,
    ) -> None:
        is_rejected = request.is_over_limit(states)
        if is_rejected and request.modes.shadow:
            self.global_shadow_count += 1
            is_rejected = False
        for index, rule_metrics in enumerate(metrics):
            rule_metrics.record_decision(request.increments[index], states[index], is_rejected)
        for reason in request.unmatched_reasons:
            self.unmatched_counts[reason] += 1
        if self.decision_log:
            store = metrics[0].store if metrics else ""
            self.decision_log.write_decision(request, states, is_rejected, store, self.get_time())
        response = responses.encode_decision(request, states, is_rejected)
        if request.has_optional_fields:
            response += self._encode_optional_fields(request, states)
        if request.has_extensions:
            if is_rejected:
                response += responses.encode_retry_after(request, states)
            elif delay := request.get_delay(states):
                asyncio.get_running_loop().call_later(delay, respond, response)
                return
        respond(response)

    def _encode_optional_fields(self, request: PreparedRequest, states: Sequence[CounterState]) -> bytes:
        encoded = responses.encode_policy_headers(request, states)
        if self.settings.limit_headers:
            encoded += responses.encode_limit_headers(self.settings.limit_headers, request, states)
        if self.settings.dynamic_metadata:
            encoded += responses.encode_dynamic_metadata(requests.parse_request(request.message), request, states)
        return encoded

    def _prepare_request(self, message: bytes) -> PreparedRequest:
        if not self.rule_loader.success_count:
            raise StoreError("error", "no rules are loaded yet")
        ruleset, settings, parsed = self.rule_loader.ruleset, self.settings, requests.parse_request(message)
        domain, descriptors, matches, costs = parsed.domain, parsed.descriptors[:], [], []
        for descriptor in descriptors:
            matches.append(requests.match_descriptor(ruleset, domain, descriptor))
            costs.append(requests.get_cost(parsed, descriptor))
        request = PreparedRequest(matches, costs, settings.modes)
        request.message, request.has_extensions = message, False
        request.has_optional_fields = settings.dynamic_metadata or bool(settings.limit_headers)
        request.counters, request.metrics, request.unmatched_reasons = [], [], []
        for index, match in enumerate(request.matches):
            if not (match and (rule := match[0]).windows):
                request.unmatched_reasons.append("no_limit" if domain in ruleset.domains else "unknown_domain")
                continue
            if self.redis:
                request.counters.append(self.redis.create_counter(rule, match[1], costs[index]))
            label = rule.label
            if rule.metric_levels:
                label = build_detailed_label(rule, requests.get_entries(descriptors[index]))
            overflow_label = rule.label if rule.where else "(override)"
            request.metrics.append(self.rule_metrics.get_metrics(label, self.backend, overflow_label))
            if not rule.is_upstream_compatible:
                request.has_extensions = True
                request.has_optional_fields |= responses.needs_policy_header(rule)
        self._cache_request(request)
        return request

    def _cache_request(self, request: PreparedRequest) -> None:
        """Only from its second use, because retaining requests that never repeat would make each of them slower."""
        if (message_hash := hash(request.message)) not in self._seen_hashes:
            if len(self._seen_hashes) >= 2 * MAX_CACHED_REQUESTS:
                self._seen_hashes.clear()
            self._seen_hashes.add(message_hash)
        elif len(request.message) <= MAX_CACHED_MESSAGE_BYTES:
            if len(self._prepared) >= MAX_CACHED_REQUESTS:
                self._prepared.clear()
            self._prepared[request.message] = request
