"""Draining, connection age and stream resets, behind a real Envoy."""

import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import requests

from ratelab.http2 import frames
from ratelab.http2.headers import encode_headers
from ratelab.limiter.messages_pb2 import RateLimitRequest
from ratelab.limiter.requests import SHOULD_RATE_LIMIT
from support.envoy import build_cluster, build_direct_route, build_listener, build_typed_config, start_envoy
from support.limiter import Limiter
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import wait_until

RULES = format_rule_file(f"key: generic_key, {format_hourly_limit(10**9)}")
HEALTH_CHECK = {"grpc_health_check": {}, "timeout": "20s", "unhealthy_threshold": 1, "healthy_threshold": 1}
HEALTH_CHECK |= {"interval": "0.1s", "no_traffic_interval": "0.1s"}


@contextmanager
def start_proxy(limiters, **cluster_fields):
    """An Envoy that fails closed, with all `limiters` in one cluster."""
    rate_limits = [{"actions": [{"generic_key": {"descriptor_value": "all"}}]}]
    route = {"match": {"prefix": "/"}, "route": {"cluster": "api", "rate_limits": rate_limits}}
    service = {"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}}}
    options = {"domain": "edge", "timeout": "20s", "failure_mode_deny": True, "rate_limit_service": service}
    limit_filter = {
        "name": "limit",
        "typed_config": build_typed_config("filters.http.ratelimit.v3.RateLimit", **options),
    }
    cluster, *others = (
        build_cluster("limiter", limiter.grpc_port, http2_protocol_options={}, **cluster_fields) for limiter in limiters
    )
    cluster["load_assignment"]["endpoints"] += [other["load_assignment"]["endpoints"][0] for other in others]
    with (
        start_envoy(build_listener([build_direct_route()])) as api,
        start_envoy(
            build_listener([route], (limit_filter,)), clusters=(cluster, build_cluster("api", api.ports[0]))
        ) as proxy,
    ):
        yield proxy


@contextmanager
def send_continuously(url):
    """Yield the count of each status, which is complete at exit."""
    statuses, is_done = Counter(), threading.Event()

    def send_requests():
        with requests.Session() as session:
            while not is_done.wait(0.002):
                statuses[session.get(url).status_code] += 1

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_requests)
        try:
            yield statuses
        finally:
            is_done.set()
        future.result()


def count_hits(redis):
    return sum(int(redis.client.get(key)) for key in redis.client.keys("*"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_rolling_restart_behind_health_checks_loses_no_decision(workers, tmp_path, redis):
    limiters = [Limiter(tmp_path, RULES, WORKERS=workers, DRAIN_TIMEOUT="30s", **redis.environment) for _ in range(2)]
    with ExitStack() as stack:
        for limiter in limiters:
            stack.enter_context(limiter).wait_healthy()
        proxy = stack.enter_context(start_proxy(limiters, health_checks=[HEALTH_CHECK]))
        with send_continuously(proxy.urls[0]) as statuses:
            for limiter in limiters:
                wait_until(lambda: statuses and proxy.get_stat("cluster.limiter.membership_healthy") == 2)
                limiter.process.terminate()
                assert limiter.process.wait(60) == 0
                limiter.spawn()
    assert statuses == {200: count_hits(redis)}


def test_old_connections_are_replaced_without_losing_a_decision(tmp_path, redis):
    with Limiter(tmp_path, RULES, GRPC_MAX_CONNECTION_AGE="50ms", **redis.environment) as limiter:
        limiter.wait_healthy()
        with start_proxy([limiter]) as proxy, send_continuously(proxy.urls[0]) as statuses:
            wait_until(lambda: proxy.get_stat("cluster.limiter.upstream_cx_total") > 5)
    assert statuses == {200: count_hits(redis)}


def test_a_request_that_is_cancelled_before_it_is_read_is_not_counted(tmp_path, redis):
    descriptor = {"entries": [{"key": "generic_key", "value": "all"}]}
    message = RateLimitRequest(domain="edge", descriptors=[descriptor]).SerializeToString()
    path = encode_headers([(b":path", SHOULD_RATE_LIMIT.encode())])
    first, second = (
        frames.pack_headers(stream_id, path)
        + frames.pack_frame(frames.DATA, frames.END_STREAM, stream_id, len(message).to_bytes(5) + message)
        for stream_id in (1, 3)
    )
    cancellation = frames.pack_frame(frames.RST_STREAM, 0, 1, frames.CANCEL.to_bytes(4))
    with Limiter(tmp_path, RULES, **redis.environment) as limiter:
        limiter.wait_healthy()
        with socket.create_connection(("127.0.0.1", limiter.grpc_port), 60) as client:
            client.sendall(frames.PREFACE + first + second + cancellation)
            received = b""
            while b"grpc-status" not in received:
                received += client.recv(1024)
    assert count_hits(redis) == 1


def test_a_burst_of_cancelled_requests_does_not_affect_another_client(tmp_path, redis):
    with Limiter(tmp_path, RULES, **redis.environment) as limiter, ThreadPoolExecutor(1) as pool:
        limiter.wait_healthy()
        with start_proxy([limiter]) as proxy:
            redis.freeze()
            response = pool.submit(requests.get, proxy.urls[0])
            with ExitStack() as clients:
                for _ in range(600):
                    client = clients.enter_context(socket.create_connection(("127.0.0.1", proxy.ports[0])))
                    client.sendall(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n")
                wait_until(lambda: limiter.get_metrics()["ratelab_calls_in_flight"] == 601)
            wait_until(lambda: proxy.get_stat("cluster.limiter.upstream_rq_active") == 1)
            redis.resume()
            assert response.result().status_code == 200
            assert proxy.get_stat("cluster.limiter.upstream_cx_total") == 1
