"""The limiter's behavior when Redis is down, frozen, full, demoted or replaced."""

import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.limiter import Limiter, build_limit_request
from support.redis_server import RedisServer
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import reserve_ports, wait_until

RULES = format_rule_file(f"key: user, {format_hourly_limit(3)}")
ENFORCED = [200, 200, 200, 429]
NO_DECISION = 400


@pytest.fixture
def create_limiter(tmp_path, redis):
    return lambda **environment: Limiter(tmp_path, RULES, **redis.environment | environment)


def get_store_reason(limiter):
    return limiter.get_runtime()["store"]["reason"]


def test_starts_without_redis_and_enforces_once_connected(create_limiter, redis):
    redis.kill()
    with create_limiter() as limiter:
        assert limiter.get_health() == (500, "UNHEALTHY: redis: unreachable")
        assert limiter.send_requests(1, user="a") == [NO_DECISION]
        assert limiter.send_requests(1, unlimited="a") == [200]
        for _ in range(2):  # the second Redis has lost the script
            redis.start()
            limiter.wait_healthy()
            assert limiter.send_requests(4, user="a") == ENFORCED
            redis.kill()
            wait_until(lambda: get_store_reason(limiter) == "unreachable")
        assert limiter.get_metrics()['ratelimit_service_should_rate_limit_error{err_type="redis_error"}'] == 1


def test_a_timed_out_request_is_not_retried(create_limiter, redis):
    with create_limiter(REDIS_COMMAND_TIMEOUT="0.5s") as limiter:
        limiter.wait_healthy()
        redis.freeze()
        assert limiter.send_requests(20, user="a") == [NO_DECISION] * 20
        assert get_store_reason(limiter) == "timeout"
        assert limiter.get_metrics()["ratelab_calls_in_flight"] == 0
        redis.resume()
        limiter.wait_healthy()
        assert limiter.post_json(build_limit_request(user="a")).json()["statuses"][0]["limitRemaining"] in (1, 2)


def test_pausing_the_limiter_causes_no_redis_timeout(create_limiter, redis):
    with create_limiter(REDIS_COMMAND_TIMEOUT="1s") as limiter, ThreadPoolExecutor() as pool:
        limiter.wait_healthy()
        redis.freeze()
        future = pool.submit(requests.post, f"http://127.0.0.1:{limiter.port}/json", json=build_limit_request(user="a"))
        wait_until(lambda: limiter.get_metrics()["ratelab_calls_in_flight"])
        limiter.process.send_signal(signal.SIGSTOP)
        redis.resume()
        time.sleep(1.2)
        limiter.process.send_signal(signal.SIGCONT)
        assert future.result().status_code == 200


def test_requests_in_flight_are_bounded(create_limiter, redis):
    with create_limiter(MAX_CALLS_IN_FLIGHT=2) as limiter, ThreadPoolExecutor(2) as pool:
        limiter.wait_healthy()
        redis.freeze()
        url = f"http://127.0.0.1:{limiter.port}/json"
        futures = [pool.submit(requests.post, url, json=build_limit_request(user="a")) for _ in range(2)]
        wait_until(lambda: limiter.get_metrics()["ratelab_calls_in_flight"] == 2)
        assert "already waiting" in limiter.post_json(build_limit_request(user="a")).text
        redis.resume()
        assert [future.result().status_code for future in futures] == [200, 200]


@pytest.mark.parametrize(
    ("fault", "repair", "expected"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "out_of_memory"),
        ("REPLICAOF 127.0.0.1 {own_port}", "REPLICAOF NO ONE", "read_only"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "error"),
    ],
)
def test_an_error_reply_does_not_trigger_fallback(create_limiter, redis, fault, repair, expected):
    with create_limiter(FALLBACK_TO_MEMORY=True) as limiter:
        limiter.wait_healthy()
        redis.client.execute_command(*fault.format(own_port=redis.port).split())
        assert limiter.send_requests(2, user="a") == [NO_DECISION] * 2
        wait_until(lambda: limiter.get_health() == (500, f"UNHEALTHY: redis: {expected}"))
        assert limiter.get_metrics()[f'ratelab_store_unhealthy{{reason="{expected}"}}'] == 1
        redis.client.execute_command(*repair.split())
        limiter.wait_healthy()
        assert limiter.send_requests(4, user="a") == ENFORCED


def test_no_request_fails_after_a_script_flush(tmp_path, redis):
    rules = format_rule_file("key: user, " + format_hourly_limit(3, "algorithm: sliding_log"))
    with Limiter(tmp_path, rules, **redis.environment) as limiter:
        limiter.wait_healthy()
        for expected in ENFORCED:
            assert limiter.send_requests(1, user="a") == [expected]
            redis.client.script_flush()


@pytest.mark.parametrize("state", ["busy", "loading"])
def test_a_busy_or_loading_redis_triggers_fallback(create_limiter, redis, state):
    with create_limiter(FALLBACK_TO_MEMORY=True) as limiter, socket.socket() as client:
        limiter.wait_healthy()
        if state == "busy":
            redis.client.config_set("busy-reply-threshold", 1)
            client.connect(("127.0.0.1", redis.port))
            client.sendall(b'EVAL "while true do end" 0\r\n')
        else:
            redis.client.mset({f"key{index}": os.urandom(1024) for index in range(2000)})
            redis.client.save()
            redis.kill()
            slow_load = ["--key-load-delay", "20000", "--loading-process-events-interval-bytes", "1024"]
            redis.process = subprocess.Popen([*redis.command, *slow_load])
        wait_until(lambda: limiter.get_health() == (200, f"DEGRADED: fallback: {state}"))
        assert limiter.send_requests(4, user="a") == ENFORCED


@pytest.mark.parametrize(("fault", "repair"), [("kill", "start"), ("freeze", "resume")])
def test_each_replica_enforces_alone_during_fallback(create_limiter, redis, fault, repair):
    settings = {"FALLBACK_TO_MEMORY": True, "MEMORY_MAX_ENTRIES": 1, "REDIS_COMMAND_TIMEOUT": "500ms"}
    with create_limiter(**settings) as first, create_limiter(**settings) as second:
        first.wait_healthy()
        second.wait_healthy()
        getattr(redis, fault)()
        for limiter in (first, second):
            assert limiter.send_requests(4, user="a") == ENFORCED
            assert limiter.send_requests(1, user="one-too-many") == [NO_DECISION]
            assert limiter.get_health()[0] == 200
            assert limiter.get_health()[1].startswith("DEGRADED: fallback")
            assert limiter.get_runtime()["store"]["mode"] == "fallback"
        metrics = first.get_metrics()
        assert metrics["ratelab_fallback_active"] == metrics["ratelab_memory_entries"] == 1
        assert (
            metrics['ratelab_decisions_total{decision="deny",reason="over_limit",rule="edge.user",store="fallback"}']
            == 1
        )
        assert metrics['ratelab_decisions_total{decision="error",reason="full",rule="edge.user",store="fallback"}'] == 1

        getattr(redis, repair)()
        first.wait_healthy()
        second.wait_healthy()
        assert first.send_requests(2, user="b") + second.send_requests(2, user="b") == ENFORCED


def test_follows_a_sentinel_failover(tmp_path, redis):
    (config := tmp_path / "sentinel.conf").write_text(
        f"requirepass watch\nsentinel monitor main 127.0.0.1 {redis.port} 1\n"
    )
    redis.client.config_set("repl-diskless-sync-delay", 0)
    with RedisServer(tmp_path, "--replicaof", "127.0.0.1", redis.port) as replica:
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        with RedisServer(tmp_path, config, "--sentinel", password="watch") as sentinel:
            url = f"main,127.0.0.1:{reserve_ports(1)[0]},127.0.0.1:{sentinel.port}"
            with Limiter(tmp_path, RULES, REDIS_TYPE="SENTINEL", REDIS_URL=url, REDIS_SENTINEL_AUTH="watch") as limiter:
                limiter.wait_healthy()
                assert limiter.send_requests(2, user="a") == [200, 200]
                wait_until(lambda: [replica.client.get(key) for key in replica.client.keys("*")] == ["2"])
                wait_until(
                    lambda: any(
                        replica_state["master-link-status"] == "ok"
                        for replica_state in sentinel.client.sentinel_slaves("main")
                    )
                )
                sentinel.client.sentinel_failover("main")
                wait_until(lambda: f"Counting in Redis at 127.0.0.1:{replica.port}" in limiter.stderr.read_text())
                wait_until(lambda: limiter.send_requests(1, user="b") == [200] and replica.client.keys("edge_user_b_*"))
                limiter.wait_healthy()
                assert limiter.send_requests(2, user="a") == [200, 429]
