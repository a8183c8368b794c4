"""The gRPC listener, through grpcio: health checks, invalid requests, cancellation and workers."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import psutil
import pytest
from google.protobuf.json_format import ParseDict

from ratelab.limiter import messages_pb2
from ratelab.limiter.grpc import HEALTH_CHECK, HEALTH_WATCH, SHOULD_RATE_LIMIT
from ratelab.limiter.messages_pb2 import HealthCheckRequest, HealthCheckResponse, RateLimitRequest, RateLimitResponse
from ratelab.limiter.requests import MAX_MESSAGE_BYTES
from support.limiter import Limiter, build_limit_request
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import wait_until

OK = RateLimitResponse.OK
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def encode_request(**fields):
    return ParseDict(build_limit_request(**fields), RateLimitRequest()).SerializeToString()


@pytest.fixture
def limiter(tmp_path, redis):
    with Limiter(tmp_path, format_rule_file(f"key: user, {format_hourly_limit(100)}"), **redis.environment) as running:
        running.wait_healthy()
        yield running


@pytest.fixture
def channel(limiter):
    with grpc.insecure_channel(f"127.0.0.1:{limiter.grpc_port}") as grpc_channel:
        yield grpc_channel


@pytest.fixture
def should_rate_limit(channel):
    return channel.unary_unary(SHOULD_RATE_LIMIT, response_deserializer=RateLimitResponse.FromString)


def test_health_follows_redis(channel, redis):
    codecs = HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
    check = channel.unary_unary(HEALTH_CHECK, *codecs)
    updates = channel.unary_stream(HEALTH_WATCH, *codecs)(HealthCheckRequest(), timeout=30)
    assert check(HealthCheckRequest(service="ratelimit")).status == next(updates).status == SERVING
    redis.kill()
    assert next(updates).status == check(HealthCheckRequest()).status == NOT_SERVING
    assert check.future(HealthCheckRequest(service="other")).code() == grpc.StatusCode.NOT_FOUND


def test_invalid_requests_fail_without_closing_the_connection(limiter, channel, should_rate_limit):
    no_unit = RateLimitRequest(
        domain="edge", descriptors=[{"entries": [{"key": "user"}], "limit": {"requests_per_unit": 1}}]
    )
    for bad in (b"", b"\xff\xff", b"\x0a\x01\xff", no_unit.SerializeToString()):
        assert should_rate_limit.future(bad).code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (
        should_rate_limit.future(encode_request(user="x" * MAX_MESSAGE_BYTES)).code()
        == grpc.StatusCode.INVALID_ARGUMENT
    )
    assert channel.unary_unary("/other/Method").future(b"").code() == grpc.StatusCode.UNIMPLEMENTED
    assert should_rate_limit(encode_request(user="x" * (MAX_MESSAGE_BYTES - 100))).overall_code == OK
    assert "Traceback" not in limiter.stderr.read_text()


def test_cancelled_requests_and_a_key_of_the_wrong_type_affect_no_other_request(limiter, should_rate_limit, redis):
    redis.client.lpush(f"edge_user_wrong_{int(time.time()) // 3600 * 3600}", "x")
    redis.freeze()
    calls = [
        [should_rate_limit.future(encode_request(user=user)) for user in ("good", "wrong", "cancelled")]
        for _ in range(20)
    ]
    good, wrong, cancelled = zip(*calls, strict=True)
    wait_until(lambda: limiter.get_metrics()["ratelab_calls_in_flight"] == 60)
    assert all(call.cancel() for call in cancelled)
    should_rate_limit(encode_request(unlimited="x"))  # by now the cancellations have arrived
    redis.resume()
    assert sorted(call.result().statuses[0].limit_remaining for call in good) == list(range(80, 100))
    assert all("WRONGTYPE" in call.details() for call in wrong)
    assert limiter.get_health() == (200, "OK")
    assert "Traceback" not in limiter.stderr.read_text()


@contextmanager
def suspend_processes(processes):
    try:
        for process in processes:
            process.suspend()
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            process.resume()


def test_workers_share_one_limit_and_their_metrics_are_summed(tmp_path, redis):
    with Limiter(
        tmp_path, format_rule_file(f"key: user, {format_hourly_limit(25)}"), WORKERS=3, **redis.environment
    ) as limiter:
        wait_until(lambda: limiter.get_metrics()['ratelab_store_unhealthy{reason="unreachable"}'] == 0)
        _, *children = processes = [
            psutil.Process(limiter.process.pid),
            *psutil.Process(limiter.process.pid).children(),
        ]
        codes = []
        for serving in processes:
            with (
                suspend_processes([process for process in processes if process is not serving]),
                # The global pool would reuse the last channel's connection, whose process is now suspended.
                grpc.insecure_channel(
                    f"127.0.0.1:{limiter.grpc_port}", options=[("grpc.use_local_subchannel_pool", 1)]
                ) as channel,
            ):
                should_rate_limit = channel.unary_unary(
                    SHOULD_RATE_LIMIT, response_deserializer=RateLimitResponse.FromString
                )
                codes += [should_rate_limit(encode_request(user="a"), timeout=30).overall_code for _ in range(10)]
        assert (len(children), codes.count(OK)) == (2, 25)
        metrics = limiter.get_metrics()
        assert metrics['ratelimit_service_rate_limit_total_hits{domain="edge",key1="user"}'] == 30
        assert metrics['ratelimit_service_total_requests{grpc_method="ShouldRateLimit"}'] == 30

        children[0].kill()
        assert limiter.process.wait(30) == 4
        wait_until(lambda: not children[1].is_running() or children[1].status() == psutil.STATUS_ZOMBIE)


def test_concurrent_large_requests_are_all_decided(limiter, should_rate_limit, redis):
    redis.freeze()
    calls = [should_rate_limit.future(encode_request(user="x" * 600_000)) for _ in range(20)]
    wait_until(lambda: limiter.get_metrics()["ratelab_calls_in_flight"] == 20)
    redis.resume()
    assert sorted(call.result().statuses[0].limit_remaining for call in calls) == list(range(80, 100))


def test_many_descriptors_nul_bytes_and_large_tracing_headers_are_accepted(should_rate_limit):
    request = RateLimitRequest(domain="edge", descriptors=[{"entries": [{"key": "user", "value": "a\0b"}]}] * 5000)
    response = should_rate_limit(request.SerializeToString(), metadata=[("tracestate", "x" * 60_000)])
    assert [status.code for status in response.statuses] == [OK] * 100 + [RateLimitResponse.OVER_LIMIT] * 4900


def test_gzip_requests_are_decided_up_to_the_size_limit(should_rate_limit):
    calls = [
        should_rate_limit.future(encode_request(user="x" * size), compression=grpc.Compression.Gzip)
        for size in (1000, MAX_MESSAGE_BYTES)
    ]
    assert [call.code() for call in calls] == [grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT]


def test_a_large_response_obeys_a_small_flow_control_window(limiter):
    request = RateLimitRequest(domain="edge", descriptors=[{"entries": [{"key": "user"}]}] * 5000)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 100)]
    with grpc.insecure_channel(f"127.0.0.1:{limiter.grpc_port}", options) as channel:
        response = channel.unary_unary(SHOULD_RATE_LIMIT)(request.SerializeToString(), timeout=30)
    assert len(RateLimitResponse.FromString(response).statuses) == 5000


def test_the_generated_protobuf_code_is_current(tmp_path):
    package_directory = Path(messages_pb2.__file__).parent
    options = ["-I.", f"--python_out={tmp_path}", f"--pyi_out={tmp_path}", "ratelab/limiter/messages.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], cwd=package_directory.parents[1], check=True)
    for name in ("messages_pb2.py", "messages_pb2.pyi"):
        assert (package_directory / name).read_text() == (tmp_path / "ratelab/limiter" / name).read_text()
