"""The state of a limiter, for health checks, /admin/runtime and Prometheus."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from ratelab.limiter.metrics import Sample
from ratelab.limiter.service import RateLimitService

UNHEALTHY_REASONS = (
    *("unreachable", "timeout", "loading", "busy"),
    *("auth", "tls", "read_only", "out_of_memory", "error", "full"),
)
_FULL_STATUS_SECONDS = 5  # how long the memory store is reported as full after it fails a request


class StoreStatus(NamedTuple):
    kind: str
    mode: str  # redis, memory or fallback
    healthy: bool = True
    reason: str | None = None
    detail: str | None = None


class Health(NamedTuple):
    is_serving: bool  # true for a degraded limiter, which must stay in rotation
    description: str


def get_store_status(service: RateLimitService) -> StoreStatus:
    if service.redis and (failure := service.redis.failure):
        mode = "fallback" if failure.is_unavailable and service.settings.uses_memory else "redis"
        return StoreStatus("redis", mode, False, failure.reason, str(failure))
    full_at = service.memory_full_at
    if not service.redis and full_at and time.monotonic() - full_at < _FULL_STATUS_SECONDS:
        return StoreStatus("memory", "memory", False, "full", "new clients get no decision")
    return StoreStatus(service.backend, service.backend)


def get_health(service: RateLimitService) -> Health:
    store, loader, settings = get_store_status(service), service.rule_loader, service.settings
    if service.is_draining:
        return Health(False, "UNHEALTHY: draining")
    # As upstream, which does not listen until it has connected, and then checks Redis only on request.
    redis = service.redis if store.mode == "redis" else None
    if redis and (not redis.has_connected or (settings.redis_affects_health and redis.is_down)):
        return Health(False, f"UNHEALTHY: redis: {store.reason}")
    is_waiting_for_rules = not (loader.success_count or settings.rules.are_optional)
    if is_waiting_for_rules or (settings.rules.affect_health and not loader.ruleset.domains):
        return Health(False, "UNHEALTHY: rules: none are loaded")
    problems = [] if store.healthy else [f"{store.mode}: {store.reason}"]
    if loader.error:
        problems.append(f"rules: {'the xDS resources' if settings.rules.xds else 'the files on disk'} were refused")
    return Health(True, f"DEGRADED: {'; '.join(problems)}" if problems else "OK")


def get_runtime_status(service: RateLimitService) -> dict[str, object]:
    loader, settings = service.rule_loader, service.settings
    memory = {"entries": len(service.memory), "max_entries": settings.memory_entries} if settings.uses_memory else {}
    return {
        "rules": {
            "digest": loader.digest,
            "listing": loader.ruleset.listing,
            "error": loader.error,
            "loaded_at": loader.loaded_at,
        },
        "store": get_store_status(service)._asdict() | memory,
        "health": get_health(service).description,
        "workers": settings.workers,
        "time": service.get_time(),
    }


def collect_samples(service: RateLimitService) -> Iterator[Sample]:
    loader, store, method = service.rule_loader, get_store_status(service), {"grpc_method": "ShouldRateLimit"}
    yield from service.rule_metrics.collect_samples()
    yield from service.response_time.collect_samples("ratelimit_service_response_time_seconds", **method)
    yield "ratelimit_service_total_requests", method, service.request_count
    yield "ratelimit_service_global_shadow_mode", {}, service.global_shadow_count
    yield "ratelimit_service_config_load_success", {}, loader.success_count
    yield "ratelimit_service_config_load_error", {}, loader.error_count
    yield "ratelab_rules_stale", {}, loader.error is not None
    yield "ratelab_rules_info", {"digest": loader.digest}, 1
    yield "ratelab_fallback_active", {}, store.mode == "fallback"
    for error_type, count in service.error_counts.items():
        yield "ratelimit_service_should_rate_limit_error", {"err_type": error_type}, count
    for reason, count in service.unmatched_counts.items():
        yield "ratelab_unmatched_total", {"reason": reason}, count
    for reason in UNHEALTHY_REASONS:
        yield "ratelab_store_unhealthy", {"reason": reason}, reason == store.reason
    if service.redis:
        yield from service.redis.latency.collect_samples("ratelab_redis_latency_seconds")
        yield "ratelab_calls_in_flight", {}, service.in_flight
    if service.settings.uses_memory:
        yield "ratelab_memory_entries", {}, len(service.memory)
        yield "ratelab_memory_max_entries", {}, service.memory.max_entries
