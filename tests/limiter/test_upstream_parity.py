"""Seeded random rules and requests, sent to both engines. Needs RATELIMIT_BINARY."""

import json
import random
import re

import pytest
import yaml

from support.limiter import Limiter, get_upstream_command
from support.redis_server import RedisServer
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import wait_until

KEYS = ["a", "b", "a_b"]
VALUES = ["b", "bc", "c", "b_c", "zoë", "10.0.0.1", "b*", ""]
PATTERNS = [*VALUES, "", "*", "*c", "b*c"]
NAMES = ["one", "two", "three"]
STOP, CACHE = {"STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT": True}, {"LOCAL_CACHE_SIZE_IN_BYTES": 10**7}
HEADERS = {"LIMIT_RESPONSE_HEADERS_ENABLED": True}
SETTINGS = [{}, HEADERS, STOP, CACHE, STOP | CACHE, HEADERS | {"QUOTA_MODE": True}, {"RESPONSE_DYNAMIC_METADATA": True}]


def generate_descriptors(rng, metric_flags, depth=0):
    descriptors = {}
    for _ in range(8):
        key, value, (name, other) = rng.choice(KEYS), rng.choice(PATTERNS), rng.sample(NAMES, 2)
        limit = {"unit": "hour", "requests_per_unit": rng.randrange(30)} if rng.random() < 0.9 else {"unlimited": True}
        limit |= rng.choice([{}, {}, {"name": name}, {"name": name, "replaces": [{"name": other}]}])
        descriptor = {"key": key, "value": value, "share_threshold": "*" in value and rng.random() < 0.5}
        descriptor |= {flag: rng.random() < 0.15 for flag in ("shadow_mode", "quota_mode", *metric_flags)}
        descriptor |= {"metadata": {name: rng.choice([1, 0.5, "x", True, None, [1]])}}
        descriptor |= {"rate_limit": limit} if rng.random() < 0.9 else {}
        if not depth and rng.random() < 0.6:
            descriptor["descriptors"] = generate_descriptors(rng, metric_flags, depth + 1)
        descriptors[f"{key}_{value}" if value else key] = descriptor
    return list(descriptors.values())


def generate_request(rng):
    def generate_descriptor():
        entries = [
            {"key": rng.choice(KEYS), "value": rng.choice(VALUES)} for _ in range(rng.choice([1, 1, 1, 2, 2, 3]))
        ]
        override = {"limit": {"requestsPerUnit": 4, "unit": "HOUR"}}
        return {"entries": entries} | rng.choice([*[{}] * 9, {"hitsAddend": 0}, {"hitsAddend": 7}, override])

    descriptors = [generate_descriptor() for _ in range(rng.randint(1, 3))]
    return {
        "domain": rng.choice([*["edge"] * 20, "other"]),
        "descriptors": descriptors,
        "hitsAddend": rng.randrange(3),
    }


def normalize_response(response):
    """Remove time-dependent fields, and the whitespace that Go's protobuf randomizes."""
    body = re.sub(r'("durationUntilReset":|"RateLimit-Reset","value":)"\w+"', r"\1null", response.text.replace(" ", ""))
    return response.status_code, json.loads(body)


def read_counters(redis):
    return {key: redis.client.get(key) for key in redis.client.keys("*")}


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_both_engines_return_the_same_responses_and_counters(seed, redis, tmp_path):
    rng, settings = random.Random(seed), SETTINGS[seed]
    # Upstream loses a rule's metadata when one of these is set.
    metric_flags = () if "RESPONSE_DYNAMIC_METADATA" in settings else ("detailed_metric", "value_to_metric")
    rules = yaml.safe_dump({"domain": "edge", "descriptors": generate_descriptors(rng, metric_flags)})
    with (
        RedisServer(tmp_path) as other_redis,
        Limiter(tmp_path, rules, get_upstream_command(), **other_redis.environment, **settings) as upstream,
        Limiter(tmp_path, rules, **redis.environment, **settings) as bundled,
    ):
        bundled.wait_healthy()
        for request in (generate_request(rng) for _ in range(150)):
            assert normalize_response(bundled.post_json(request)) == normalize_response(upstream.post_json(request)), (
                request
            )
        assert bundled.get_listing() == upstream.get_listing()
        assert read_counters(redis) == read_counters(other_redis)


def test_upstream_metrics_have_the_same_names_and_values(redis, tmp_path):
    nested = f"key: ip, value: 10.0.0.1, descriptors: [{{key: path, value_to_metric: true, {format_hourly_limit(10)}}}]"
    rules = format_rule_file(f"key: user, shadow_mode: true, {format_hourly_limit(10)}", nested)
    entries = [[{"key": "user", "value": "a"}], [{"key": "ip", "value": "10.0.0.1"}, {"key": "path", "value": "x:y"}]]

    def get_rule_metrics(limiter):
        metrics = limiter.get_metrics().items()
        return {name: value for name, value in metrics if value and name.startswith("ratelimit_service_rate_limit_")}

    with (
        Limiter(tmp_path, rules, get_upstream_command(), STATS_FLUSH_INTERVAL="50ms", **redis.environment) as upstream,
        Limiter(tmp_path, rules, BACKEND_TYPE="memory") as bundled,
    ):
        for limiter in [bundled, upstream] * 5:
            limiter.post_json(
                {
                    "domain": "edge",
                    "hitsAddend": 3,
                    "descriptors": [{"entries": descriptor_entries} for descriptor_entries in entries],
                }
            )
        assert len(get_rule_metrics(bundled)) == 9
        wait_until(lambda: get_rule_metrics(upstream) == get_rule_metrics(bundled))
