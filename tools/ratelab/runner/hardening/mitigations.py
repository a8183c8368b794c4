"""The candidate mitigations for a scenario."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ratelab.envoy_config.routes import ConfigRoute
from ratelab.errors import InputError
from ratelab.formatting import format_list
from ratelab.scenario.model import Scenario
from ratelab.storage.result import Result

REPLICAS = "replicas"
SENSITIVE_ROUTE = re.compile(r"log-?in|sign-?(in|up|on)|auth(?!or\b|ors)|password|token|otp|session", re.IGNORECASE)
_LONG_TIMEOUT, _SHORT_TIMEOUT = 0.25, 0.05
_MIN_RETRY_TIMEOUT = 0.1
_PREVIOUS_HOSTS = "type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate"
HEALTH_CHECK = {
    "grpc_health_check": {},
    "interval": "0.25s",
    "no_traffic_interval": "0.25s",
    "timeout": "0.25s",
    "unhealthy_threshold": 1,
    "healthy_threshold": 1,
}
_OUTLIER_DETECTION = {"consecutive_5xx": 3, "interval": "0.5s", "base_ejection_time": "1s", "max_ejection_percent": 50}
# By default Envoy allows 3 retries at a time.
_RETRY_BUDGET = {"max_retries": 1024}


@dataclass(frozen=True)
class Mitigation:
    name: str
    description: str
    lab: dict[str, Any] = field(default_factory=dict)
    """Keys of the scenario's `lab`."""
    backstops: dict[int, dict[str, Any]] = field(default_factory=dict)
    """A token bucket, by index in the config's routes."""
    closed_routes: Sequence[int] = ()
    needs_replicas: bool = False


def list_mitigations(
    scenario: Scenario, result: Result, classes_by_route: dict[int, list[str]], closed_routes: Sequence[int]
) -> Iterator[Mitigation]:
    """The least invasive first. `result` is that of the config as it is."""
    lab = scenario.lab
    delay = max(((fault.by or 0) + (fault.jitter or 0) for fault in scenario.faults), default=0)
    timeout = max(_LONG_TIMEOUT, 2 * delay)
    timeout = timeout if timeout > lab.timeout else _SHORT_TIMEOUT
    yield Mitigation("timeout", f"Set the filter's timeout to {timeout:g}s.", {"timeout": f"{timeout:g}s"})
    yield _build_retries(scenario)
    for name, description, cluster in (
        ("health checks", "Check each limiter's gRPC health every 0.25s.", {"health_checks": [HEALTH_CHECK]}),
        ("outlier detection", "Eject a limiter after 3 failed calls.", {"outlier_detection": _OUTLIER_DETECTION}),
    ):
        yield Mitigation(name, description, {"limiter_cluster": cluster}, needs_replicas=True)
    if backstops := dict(_size_backstops(scenario, result, classes_by_route)):
        description = "Give each proxy a local limit, as large as the global quota of the route's clients."
        yield Mitigation("local backstop", description, backstops=backstops)
    if result.engine == "bundled" and lab.store == "redis" and not lab.fallback:
        description = "Count in memory while Redis is unreachable: FALLBACK_TO_MEMORY=true, in the bundled limiter."
        yield Mitigation("memory fallback", description, {"fallback": True})
    limiter_count = sum(service.kind == "ratelimit" for service in result.services) + lab.regions
    yield Mitigation(
        REPLICAS, f"Run {limiter_count} limiters, each an endpoint of Envoy's cluster.", {"limiters": limiter_count}
    )
    if lab.on_failure == "closed":
        yield Mitigation("fail open", "Admit a request that gets no decision.", {"on_failure": "open"})
        return
    if closed_routes:
        labels = format_list(dict.fromkeys(scenario.config.routes[index].label for index in closed_routes), 3)
        yield Mitigation(
            f"fail closed on {labels}",
            f"Reject a request to {labels} that gets no decision.",
            closed_routes=closed_routes,
        )
    yield Mitigation("fail closed", "Reject a request that gets no decision.", {"on_failure": "closed"})


def select_closed_routes(routes: list[ConfigRoute], paths: Sequence[str]) -> list[int]:
    """Those with these paths or names. By default, those that look like a login, unless that is all of them."""
    names = {
        index: {route.path_text, route.label, str(route.route.get("name", ""))} - {""}
        for index, route in enumerate(routes)
        if route.global_limits
    }
    for path in (path for path in paths if not any(path in own for own in names.values())):
        known = format_list([routes[index].label for index in names] or ["none"], 10)
        raise InputError("--closed-route", f"{path} is no route with a global limit; expected one of {known}")
    if paths:
        return [index for index, own in names.items() if own.intersection(paths)]
    indexes = [index for index, own in names.items() if any(map(SENSITIVE_ROUTE.search, own))]
    return indexes if len(indexes) < len(names) else []


def merge_mitigations(mitigations: Sequence[Mitigation]) -> Mitigation:
    lab: dict[str, Any] = {}
    for key, value in (item for mitigation in mitigations for item in mitigation.lab.items()):
        lab[key] = lab.get(key, {}) | value if key == "limiter_cluster" else value
    return Mitigation(
        " + ".join(mitigation.name for mitigation in mitigations),
        " ".join(mitigation.description for mitigation in mitigations),
        lab,
        {index: bucket for mitigation in mitigations for index, bucket in mitigation.backstops.items()},
        [index for mitigation in mitigations for index in mitigation.closed_routes],
    )


def build_retry_policy(timeout: float) -> dict[str, Any]:
    """Envoy also uses `max_interval` as the timeout of each attempt, so a call into a black hole is retried too."""
    return {
        "retry_on": "5xx,unavailable",
        "num_retries": 2,
        "retry_back_off": {"base_interval": "0.001s", "max_interval": f"{round(0.4 * timeout, 3):g}s"},
        "retry_host_predicate": [
            {"name": "envoy.retry_host_predicates.previous_hosts", "typed_config": {"@type": _PREVIOUS_HOSTS}}
        ],
        "host_selection_retry_max_attempts": 3,
    }


def _build_retries(scenario: Scenario) -> Mitigation:
    timeout = max(scenario.lab.timeout, _MIN_RETRY_TIMEOUT)
    lab: dict[str, Any] = {"retry_policy": build_retry_policy(timeout)}
    if timeout > scenario.lab.timeout:
        lab["timeout"] = f"{timeout:g}s"
    if scenario.envoy:  # The lab's own cluster already has a large budget.
        lab["limiter_cluster"] = {"circuit_breakers": {"thresholds": [_RETRY_BUDGET]}}
    description = f"Retry a failed or slow call up to twice on another limiter, within a timeout of {timeout:g}s."
    return Mitigation("retries", description, lab, needs_replicas=True)


def _size_backstops(
    scenario: Scenario, result: Result, classes_by_route: dict[int, list[str]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Only for routes without a local limit, on which each class has a global one."""
    limits = [limit for limit in result.limits if limit.scope == "shared" and not limit.shadow and not limit.partial]
    for index, names in classes_by_route.items():
        own_limits = {name: [limit for limit in limits if name in limit.classes] for name in names}
        if all(own_limits.values()) and not scenario.config.routes[index].local_configs:
            tightest = [(min(own, key=lambda limit: limit.rate), name) for name, own in own_limits.items()]
            burst = sum(limit.burst * limit.class_counters[name] for limit, name in tightest)
            rate = sum(limit.rate * limit.class_counters[name] for limit, name in tightest)
            interval = 1 if rate >= 1 else 60
            yield (
                index,
                {
                    "max_tokens": max(burst, 1),
                    "tokens_per_fill": max(math.ceil(rate * interval), 1),
                    "fill_interval": f"{interval}s",
                },
            )
