import pytest

from ratelab.errors import InputError
from ratelab.scenario.engine import validate_scenario
from ratelab.scenario.loading import build_variants, parse_scenario

SHADOW_RULES = (
    "{domain: a, descriptors: [{key: plan, shadow_mode: true, rate_limit: {name: n, unit: day, requests_per_unit: 1}}]}"
)
QUEUE_LIMIT = "{algorithm: leaky_bucket, unit: hour, requests_per_unit: 3, max_delay: 9s}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lab: {proxies: 256}", "lab.proxies: 256 proxies; expected at most 50"),
        ("lab: {limiters: 26}", "lab.limiters: 26 limiters"),
        ("traffic: {workers: 256}", "traffic.workers: 256 workers"),
        ("traffic: {rate: 100/s, duration: 1000h}", "traffic.duration: 3,600,000 seconds"),
        ("traffic: {rate: 1/min, requests: 5000}", "traffic.duration: 300,000 seconds"),
        ("traffic: {rate: 1000000/s, duration: 1000s}", "traffic.requests: 1,000,000,000 requests"),
        ("traffic: {before_edge: 300h}", "expected less than the shortest window, 3600s"),
        ("traffic: {spread: [1, 2, 3, 4, 5]}", "5 weights for 2 listeners"),
        (
            "faults:\n- {kill: envoy-d}",
            's.yaml:2: faults.0.kill: unknown service "envoy-d"; the lab has envoy-a, envoy-b',
        ),
        ("faults: [{kill: postgres}]", 'unknown service "postgres"'),
        ("faults: [{kill: redis-2}]", 'unknown service "redis-2"'),
        ("lab: {store: memory}\nfaults: [{kill: redis}]", 'unknown service "redis"'),
        ("lab: {clock_ahead: {redis: 1s}}", 'lab.clock_ahead: unknown service "redis"'),
        ("lab: {memory_entries: 5}", "no limiter counts in memory"),
        ("lab: {limiter_env: {REDIS_URL: elsewhere}}", "REDIS_URL would change how the lab is wired"),
        ("faults: [{kill: redis, at: 1m}]", "faults.0.at is 60s, but the load ends after 12s"),
        ("faults: [{kill: ratelimit, at: 1s, for: 2s}, {freeze: ratelimit-1, at: 2s}]", "another fault at that time"),
        (
            f"rules: {{domain: a, descriptors: [{{key: k, rate_limit: {QUEUE_LIMIT}}}]}}",
            "max_delay is 9s, but Envoy times out after 0.25s",
        ),
        ("expect: {classes: {fre: {allowed: 3}}}", 'unknown name "fre"; expected one of free, pro, local'),
        ("expect: {reasons: {uncheked: 0}}", 'unknown name "uncheked"; expected one of within_limit'),
        ("expect: {reasons: {failed_open: 0}}", 'unknown name "failed_open"'),
        ("expect: {reasons: {'global: nosuch': 0}}", 'unknown name "global: nosuch"'),
        ("expect: {allowed: {min: 0}}", "expect.allowed is at least 0, which cannot fail"),
        ("expect: {error: {max: 12000}}", "a max below the 12,000 planned requests"),
        ("expect: {classes: {free: {admitted_beyond_quota: {min: -1, max: 20000}}}}", "cannot fail"),
        ("expect: {reasons: {local: {max: inf}}}", "cannot fail"),
        ("expect: {figures: {limiter_errors: {max: 12000}}}", "cannot fail"),
        ("expect: {p99: {min: 0s}}", "cannot fail"),
        ("expect: {figures: {would_refuse: 0}}", "needs a rule in shadow mode"),
        ("expect: {figures: {decided_by_fallback: 0}}", "needs a lab with lab.fallback"),
        ("expect: {figures: {admitted_early: 0}}", "needs a lab with lab.clock_ahead"),
        ("expect: {figures: {granted_again: 0}}", "needs a fault"),
        ("routes: [{prefix: /}]\nexpect: {reasons: {local: 0}}", "needs a route with a token_bucket"),
        ("faults: [{kill: redis}]\nexpect: {recovery: 1s}", "needs a fault that is repaired during the load"),
    ],
)
def test_scenario_parses_but_fails_validation(text, message):
    scenario = parse_scenario(text, "s.yaml")  # A stored run may contain it.
    with pytest.raises(InputError) as error:
        validate_scenario(scenario, "bundled", is_local=True)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "is_local"),
    [
        ("lab: {proxies: 50, limiters: 25}\nfaults: [{kill: envoy-d}, {kill: ratelimit-25}]", True),
        ("faults: [{kill: envoy-d}]\ntraffic: {spread: [1, 2, 3, 4]}", False),
        ("expect: {error: {max: 11999}, allowed: {min: 1}, reasons: {unchecked: 0}}", True),
        (f"rules: {SHADOW_RULES}\nexpect: {{figures: {{would_refuse: 5}}, reasons: {{'global: n': 0}}}}", True),
    ],
)
def test_scenario_at_the_boundary_is_valid(text, is_local):
    assert validate_scenario(parse_scenario(text, "s.yaml"), "bundled", is_local) is None


def test_variant_count_is_checked_before_any_variant_is_built():
    variants = "".join(f"  v{index}: {{lab.proxies: 0}}\n" for index in range(5000))
    with pytest.raises(InputError, match="variants: 5,000 variants; expected at most 100"):
        build_variants(parse_scenario(f"variants:\n{variants}", "s.yaml"))
