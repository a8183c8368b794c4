"""The validation before a scenario runs on an engine, shared by `check`, `run` and `up`."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ratelab.errors import InputError
from ratelab.rules import Feature, Finding, RuleSet, find_bundled_features
from ratelab.scenario.expect_validation import validate_expectations
from ratelab.scenario.fault_validation import require_services, validate_faults
from ratelab.scenario.lab_services import DEFAULT_PROXY_COUNT, PlannedService, list_possible_services
from ratelab.scenario.load_plan import validate_spread
from ratelab.scenario.model import Scenario
from ratelab.scenario.random_faults import expand_random_faults
from ratelab.services import PROBE_DOMAIN, match_target

Engine = Literal["bundled", "upstream"]


class SizeLimit(NamedTuple):
    maximum: int
    unit: str
    get_size: Callable[[Scenario], float | None]


# The largest lab fits in the 300 ports of a local lab.
SIZE_LIMITS = {
    "lab.proxies": SizeLimit(50, "proxies", lambda scenario: scenario.lab.proxies),
    "lab.limiters": SizeLimit(25, "limiters", lambda scenario: scenario.lab.limiters),
    "traffic.workers": SizeLimit(64, "workers", lambda scenario: scenario.traffic.workers),
    "traffic.duration": SizeLimit(86_400, "seconds", lambda scenario: scenario.traffic.seconds),
    "traffic.requests": SizeLimit(100_000_000, "requests", lambda scenario: scenario.traffic.total),
    "faults": SizeLimit(200, "faults", lambda scenario: sum(fault.count for fault in scenario.faults)),
    "variants": SizeLimit(100, "variants", lambda scenario: len(scenario.variants)),
}

# A pasted production environment must not move the lab's ports, or connect it to a Redis that it did not start.
_RESERVED_VARIABLE_PREFIXES = (
    *("HOST", "PORT", "GRPC_HOST", "GRPC_PORT", "GRPC_UDS", "GRPC_SERVER_", "DEBUG_HOST", "DEBUG_PORT"),
    *("REDIS_URL", "REDIS_TYPE", "REDIS_SOCKET_TYPE", "REDIS_AUTH", "REDIS_SENTINEL_", "REDIS_TLS", "REDIS_PERSECOND"),
    *("PROMETHEUS_ADDR", "RUNTIME_", "CONFIG_", "BACKEND_TYPE", "MEMCACHE_"),
)


def validate_scenario(scenario: Scenario, engine: Engine, is_local: bool = False, is_lab: bool = True) -> None:
    """Without `is_local`, an inventory decides the counts that `lab` leaves unset. `is_lab` is False for `--target`."""
    validate_scenario_size(scenario, *SIZE_LIMITS)
    _validate_lab(scenario)
    for location, feature in find_bundled_only_features(scenario) if engine == "upstream" else ():
        fix = "Remove it, or run the bundled limiter: no --ratelimit, and no ratelimit_binary."
        raise InputError(location, f"envoyproxy/ratelimit has no {feature}", fix)
    for ruleset in scenario.rulesets:
        validate_ruleset(ruleset, scenario.lab.timeout)
    proxy_count = scenario.lab.proxies or (is_local and max(DEFAULT_PROXY_COUNT, scenario.lab.regions))
    if is_lab and proxy_count:
        validate_spread(scenario.traffic, proxy_count, scenario.locate_setting("traffic", "spread"))
    _validate_times(scenario)
    services = list_possible_services(scenario.lab, is_local)
    _validate_clock_targets(scenario, services)
    scenario = expand_random_faults(scenario)
    validate_faults(scenario, services, is_lab)
    validate_expectations(scenario, is_local, is_lab)


def validate_scenario_size(scenario: Scenario, *dotted_keys: str) -> None:
    for key in dotted_keys:
        maximum, unit, get_size = SIZE_LIMITS[key]
        if (size := get_size(scenario) or 0) > maximum:
            location = scenario.locate_setting(*key.split("."))
            raise InputError(location, f"{key}: {size:,.0f} {unit}; expected at most {maximum:,}")


def validate_ruleset(ruleset: RuleSet, timeout: float) -> None:
    """Reject rules that no engine can serve behind a filter with this `timeout`."""
    if reserved := ruleset.domains.get(PROBE_DOMAIN):
        raise InputError(reserved.where, f"the domain {PROBE_DOMAIN} is reserved for the lab", "Choose another name.")
    for finding in find_excessive_delays(ruleset, timeout):
        raise InputError(finding.where, finding.cause, finding.fix)


def find_excessive_delays(ruleset: RuleSet, timeout: float) -> Iterator[Finding]:
    for rule in ruleset.rules:
        if (delay := max((window.max_delay for window in rule.windows), default=0)) >= timeout:
            cause = f"max_delay is {delay:g}s, but Envoy times out after {timeout:g}s"
            yield Finding(
                "delay-beyond-timeout",
                rule.where,
                cause,
                "Lower max_delay, or raise the filter's timeout (lab.timeout).",
            )


def find_bundled_only_features(scenario: Scenario) -> Iterator[Feature]:
    for ruleset in scenario.rulesets:
        yield from find_bundled_features(ruleset)
    lab = scenario.lab
    settings = {
        ("store", "memory store"): lab.store == "memory",
        ("fallback", "fallback"): lab.fallback,
        ("clock_ahead", "clock_ahead"): lab.clock_ahead,
        ("redis.command_timeout", "command_timeout"): lab.redis.command_timeout,
        ("redis.max_in_flight", "max_in_flight"): lab.redis.max_in_flight,
    }
    for (key, feature), is_used in settings.items():
        if is_used:
            yield Feature(scenario.locate_setting("lab", *key.split(".")), feature)


def _validate_lab(scenario: Scenario) -> None:
    lab = scenario.lab
    for name in lab.limiter_env:
        if name.startswith(_RESERVED_VARIABLE_PREFIXES):
            location = scenario.locate_setting("lab", "limiter_env", name)
            raise InputError(location, f"lab.limiter_env: {name} would change how the lab is wired", "Remove it.")
    if lab.memory_entries and lab.store != "memory" and not lab.fallback:
        cause = f"lab.memory_entries is {lab.memory_entries}, but no limiter counts in memory"
        location = scenario.locate_setting("lab", "memory_entries")
        raise InputError(location, cause, "Set store: memory or fallback: true, or remove it.")
    if lab.redis.maxmemory and lab.store == "memory":
        cause = f"lab.redis.maxmemory is {lab.redis.maxmemory}, but a lab with store: memory has no Redis"
        raise InputError(scenario.locate_setting("lab", "redis", "maxmemory"), cause, "Use lab.memory_entries.")


def _validate_times(scenario: Scenario) -> None:
    traffic = scenario.traffic
    start_times: dict[tuple[str | int, ...], float]
    start_times = {("faults", index): fault.at for index, fault in enumerate(scenario.faults)}
    if scenario.activate:
        start_times["activate",] = scenario.activate.at
    for keys, start in start_times.items():
        if start >= (traffic.seconds or math.inf):
            cause = f"{'.'.join(map(str, keys))}.at is {start:g}s, but the load ends after {traffic.seconds:g}s"
            raise InputError(scenario.locate_setting(*keys), cause, "Lower at, or raise traffic.duration.")
    shortest = min((window.seconds for rule in scenario.ruleset.rules for window in rule.windows), default=0)
    if traffic.before_edge is not None and traffic.before_edge >= shortest:
        cause = (
            f"traffic.before_edge is {traffic.before_edge:g}s; expected less than the shortest window, {shortest:g}s"
        )
        raise InputError(scenario.locate_setting("traffic", "before_edge"), cause)


def _validate_clock_targets(scenario: Scenario, services: list[PlannedService]) -> None:
    limiters = match_target("ratelimit", services)
    for target in scenario.lab.clock_ahead:
        require_services(target, limiters, scenario, "lab", "clock_ahead")
