"""The responses that a client of a real Envoy receives."""

import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPResponse

import pytest
import requests

from support.envoy import build_cluster, build_direct_route, build_listener, build_typed_config, start_envoy
from support.limiter import BUNDLED, Limiter, get_upstream_command
from support.rules import format_hourly_limit, format_rule_file


@contextmanager
def start_proxy(*limiters, extra_actions=()):
    """Yield a fail-closed URL for each limiter. The headers a, b and c each produce a descriptor with that key."""
    actions = [{"request_headers": {"header_name": key, "descriptor_key": key}} for key in "abc"]
    rate_limits = [{"actions": [action]} for action in (*actions, *extra_actions)]
    route = {"match": {"prefix": "/"}, "route": {"cluster": "api", "rate_limits": rate_limits}}

    def build_limited_listener(name):
        service = {"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": name}}}
        options = {"timeout": "20s", "failure_mode_deny": True, "enable_x_ratelimit_headers": "DRAFT_VERSION_03"}
        config = build_typed_config(
            "filters.http.ratelimit.v3.RateLimit", domain="edge", rate_limit_service=service, **options
        )
        return build_listener([route], ({"name": "ratelimit", "typed_config": config},))

    clusters = [build_cluster(str(entry.port), entry.grpc_port, http2_protocol_options={}) for entry in limiters]
    with (
        start_envoy(build_listener([build_direct_route()])) as api,
        start_envoy(
            *(build_limited_listener(entry["name"]) for entry in clusters),
            clusters=(*clusters, build_cluster("api", api.ports[0])),
        ) as edge,
    ):
        yield edge.urls


def test_limit_headers_are_accurate_and_a_leaky_bucket_delays_requests(tmp_path, redis):
    windows = "windows: {burst: {unit: hour, requests_per_unit: 1}, sustained: {unit: day, requests_per_unit: 9}}"
    log = "windows: {odd: {algorithm: sliding_log, window: 1000s, requests_per_unit: 1}}"
    queue = "algorithm: leaky_bucket, unit: second, requests_per_unit: 10, max_delay: 5s"
    rules = format_rule_file(
        *(f"key: {key}, rate_limit: {{{limit}}}" for key, limit in zip("abc", (windows, log, queue), strict=True))
    )
    with Limiter(tmp_path, rules, **redis.environment) as limiter, start_proxy(limiter) as (url,):
        limiter.wait_healthy()
        start_time = time.monotonic()
        admitted, rejected, _, custom = (requests.get(url, headers={key: "x"}) for key in "aabb")
        assert (admitted.status_code, rejected.status_code, custom.status_code) == (200, 429, 429)
        assert "retry-after" not in admitted.headers
        assert rejected.headers["x-ratelimit-limit"] == '1, 1;w=3600;name="burst"'
        assert rejected.headers["retry-after"] == rejected.headers["x-ratelimit-reset"]
        assert (custom.headers["x-ratelimit-limit"], custom.headers["x-ratelimit-policy"]) == (
            "1",
            '1;w=1000;name="odd"',
        )
        assert 1000 - (time.monotonic() - start_time) <= int(custom.headers["retry-after"]) <= 1000

        start_time = time.monotonic()
        assert all(requests.get(url, headers={"c": "x"}).ok for _ in range(5))
        assert time.monotonic() - start_time > 0.39  # a busy machine can only make it longer


@pytest.mark.parametrize("get_command", [lambda: BUNDLED, get_upstream_command], ids=["bundled", "upstream"])
def test_two_replicas_enforce_one_exact_limit(get_command, tmp_path, redis):
    rules = format_rule_file(f"key: a, {format_hourly_limit(100)}")
    with (
        Limiter(tmp_path, rules, get_command(), **redis.environment) as first,
        Limiter(tmp_path, rules, **redis.environment) as second,
        start_proxy(first, second) as urls,
        ThreadPoolExecutor(16) as pool,
    ):
        first.wait_healthy()
        second.wait_healthy()
        responses = list(pool.map(lambda url: requests.get(url, headers={"a": "x"}), urls * 100))
    assert Counter(response.status_code for response in responses) == {200: 100, 429: 100}
    assert sorted(int(response.headers["x-ratelimit-remaining"]) for response in responses if response.ok) == list(
        range(100)
    )


def send_raw_request(url, header_value):
    """Send the bytes of header `a` unvalidated, and return the status."""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30) as client:
        client.sendall(b"GET / HTTP/1.1\r\nhost: test\r\na: %s\r\n\r\n" % header_value)
        with HTTPResponse(client) as response:
            response.begin()
            return response.status


def build_header_actions(count):
    return [{"request_headers": {"header_name": "a", "descriptor_key": f"copy{index}"}} for index in range(count)]


ENFORCED = [200, 200, 200, 429, 429, 429]
LIMIT_OF_THREE = format_rule_file(f"key: a, detailed_metric: true, {format_hourly_limit(3)}")
BUNDLED_SETTINGS = {
    "redis": {},
    "memory": {"BACKEND_TYPE": "memory"},
    "all_options": {"LOCAL_CACHE_SIZE_IN_BYTES": 10**6, "RESPONSE_DYNAMIC_METADATA": True, "DECISION_LOG": True},
}


@pytest.mark.parametrize("variant", [*BUNDLED_SETTINGS, "upstream"])
def test_no_header_value_or_descriptor_count_bypasses_a_limit(variant, tmp_path, redis):
    command = get_upstream_command() if variant == "upstream" else BUNDLED
    # With 301 descriptors, the last two values make a message of nearly 4 MiB, and differ only at the end.
    values = [b'\t"\\%s{}', "zoë".encode(), b"x" * 13_500 + b"1", b"x" * 13_500 + b"2"]
    if variant != "upstream":  # upstream cannot parse these, and Envoy applies its failure mode
        values += [b"\xff\xfe", b"\xff\xfd", b"\xed\xa0\x80"]
    with (
        Limiter(tmp_path, LIMIT_OF_THREE, command, **redis.environment, **BUNDLED_SETTINGS.get(variant, {})) as limiter,
        start_proxy(limiter, extra_actions=build_header_actions(300)) as (url,),
    ):
        limiter.wait_healthy()
        for value in values:
            assert [send_raw_request(url, value) for _ in ENFORCED] == ENFORCED, value[:20]
        assert send_raw_request(url, b"nul\0") == 400  # Envoy rejects it before the filter
        if variant != "upstream":
            assert max(map(len, limiter.get_metrics())) < 500


@pytest.mark.parametrize(
    ("name", "expected"),
    [(r"free plan\n", "free plan"), (r"a\r\nx-injected: 1", "a%0D%0Ax-injected: 1"), (r"\"\0\\", "%22%00%5C")],
)
def test_a_rule_name_cannot_corrupt_the_response_headers(name, expected, tmp_path):
    rules = format_rule_file("key: a, " + format_hourly_limit(1, f'name: "{name}"'))
    with Limiter(tmp_path, rules, BACKEND_TYPE="memory") as limiter, start_proxy(limiter) as (url,):
        responses = [requests.get(url, headers={"a": "x"}) for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 429]
    assert {response.headers["x-ratelimit-limit"] for response in responses} == {f'1, 1;w=3600;name="{expected}"'}
