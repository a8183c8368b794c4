"""Faults, repairs, resets and logs on a local lab."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import pytest
import redis

from ratelab.errors import InputError, LabError
from ratelab.lab import faults
from ratelab.lab.counters import take_snapshot
from ratelab.lab.faults.execution import execute_steps, generate_steps
from ratelab.lab.http import fetch_url
from ratelab.provision import lifecycle
from ratelab.scenario.faults import Fault
from support.command import run_ratelab
from support.labs import (
    find_restarted,
    get_main_pids,
    get_remaining,
    load_test_scenario,
    send_request,
    use_local_location,
)
from support.limiter import avoid_window_boundary
from support.redis_server import RedisServer
from support.waiting import wait_until

OVERRIDES = [
    "lab.limiters=2",
    "faults=[{partition: ratelimit-2, from: envoy-a}, {partition: redis, from: ratelimit-2}]",
]


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    with use_local_location(tmp_path_factory.mktemp("home")) as location:
        yield location


@pytest.fixture(scope="module")
def shared_lab(location):
    return lifecycle.provision_labs(load_test_scenario(*OVERRIDES), location).labs[0]


@pytest.fixture
def lab(shared_lab):
    avoid_window_boundary()
    shared_lab.reset()
    return shared_lab


def read_cluster_stats(lab):
    text = fetch_url(lab.get_url(lab.get_services("envoy")[0], "admin") + "/stats", 30).text
    return {name: int(value) for name, value in re.findall(r"(?m)^cluster\.(\S+): (\d+)$", text)}


def test_proxies_share_a_counter_that_the_probe_does_not_consume(lab):
    assert send_request(lab, path="/.ratelab/probe").status_code == 429
    assert [get_remaining(lab, proxy) for proxy in ("envoy-a", "envoy-b")] == ["99", "98"]
    assert lab.scenario.rule_files == load_test_scenario().rule_files
    assert (lab.versions["envoy"], lab.versions["redis"]) == ("1.40.2", "7.4.7")


@pytest.mark.parametrize("target", ["redis", "ratelimit-2", "envoy-b", "echo"])
@pytest.mark.parametrize(("action", "state"), [("stop", "stopped"), ("kill", "stopped"), ("freeze", "frozen")])
def test_fault_affects_only_its_target_until_repaired(lab, target, action, state):
    start_time = time.time()
    earliest, latest = faults.apply_fault(lab, action, target)
    assert start_time <= earliest <= latest <= time.time()
    states = {service.name: lab.get_state(service) for service in lab.services}
    assert states == dict.fromkeys(states, "running") | {target: state}
    faults.repair_fault(lab, target)
    pids = get_main_pids(lab)
    faults.repair_fault(lab, target)
    assert not find_restarted(pids, lab)
    wait_until(lambda: get_remaining(lab, "envoy-b"))


@pytest.mark.parametrize(("target", "undelayed_count"), [("ratelimit-2", 1), ("redis", 0)])
def test_slow_delays_requests_until_repaired(lab, target, undelayed_count):
    def count_limiter_requests():
        stats = read_cluster_stats(lab)
        return stats["ratelimit.upstream_rq_total"], stats["ratelimit.upstream_rq_active"]

    initial_total, _ = count_limiter_requests()
    faults.apply_fault(lab, "slow", target, 3600)
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(get_remaining, lab) for _ in range(2)]
        wait_until(lambda: count_limiter_requests() == (initial_total + 2, 2 - undelayed_count))
        assert lab.connect_redis(lab.get_services("redis")[0]).dbsize() == undelayed_count
        faults.repair_fault(lab, target)
        assert {future.result() for future in futures} == {"99", "98"}


def test_slow_needs_a_relay(lab):
    with pytest.raises(InputError, match="slow ratelimit: needs a relay in front of ratelimit"):
        faults.apply_fault(lab, "slow", "ratelimit", 0.01)


@pytest.mark.parametrize(("target", "peer"), [("ratelimit-2", "envoy-a"), ("ratelimit-2", "redis")])
def test_a_partition_holds_only_the_requests_of_its_link(lab, target, peer):
    fault = Fault.model_validate({"partition": target, "from": peer})
    faults.inject_fault(lab, fault)
    assert lab.get_state(*lab.resolve_target(target)) == "partitioned"
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(get_remaining, lab, proxy) for proxy in ("envoy-a", "envoy-b") * 2]
        # Each proxy alternates between the limiters.
        passed_count = 3 if peer == "envoy-a" else 2
        wait_until(lambda: sum(future.done() for future in futures) == passed_count)
        lab.read_cpu_usage()  # Gives a held request time to leak.
        assert sum(future.done() for future in futures) == passed_count
        faults.undo_fault(lab, fault)
        assert {future.result() for future in futures} == {"99", "98", "97", "96"}


def test_flush_loses_the_counters_and_fill_rejects_writes_until_repaired(lab):
    get_remaining(lab)
    faults.apply_fault(lab, "flush", "redis")
    assert get_remaining(lab) == "99"
    faults.apply_fault(lab, "fill", "redis")
    assert (lab.get_state(*lab.get_services("redis")), get_remaining(lab)) == ("full", None)
    faults.repair_fault(lab, "redis")
    assert int(wait_until(lambda: get_remaining(lab))) < 99
    assert lab.execute_redis(*lab.get_services("redis"), "KEYS", "*ballast*") == []


def test_a_rolling_restart_stops_one_proxy_at_a_time_and_refills_its_bucket(lab):
    assert [send_request(lab, path="/local").status_code for _ in range(3)] == [200, 200, 429]
    stopped_names = []

    def undo_step(step):
        stopped_names.append([proxy.name for proxy in lab.get_services("envoy") if not lab.get_pids(proxy)])
        faults.undo_fault(lab, step)

    steps = generate_steps(lab, Fault(restart="envoy", rolling=True, every=0.05))
    execute_steps(steps, partial(faults.inject_fault, lab), undo_step, Event().wait)
    assert stopped_names == [["envoy-a"], ["envoy-b"]]
    assert send_request(lab, path="/local").status_code == 200


def test_flap_kills_repeatedly_and_ends_with_a_start(lab):
    pids, stopping = [], Event()

    def kill_service(step):
        pids.append(get_main_pids(lab)["redis"][0])
        faults.inject_fault(lab, step)
        if len(pids) == 3:
            stopping.set()

    execute_steps(
        generate_steps(lab, Fault(flap="redis", every=0.05)),
        kill_service,
        partial(faults.undo_fault, lab),
        stopping.wait,
    )
    assert len({*pids, *get_main_pids(lab)["redis"]}) == 4


def test_failure_mode_switches_without_a_restart(lab):
    pids = get_main_pids(lab)
    faults.apply_fault(lab, "stop", "ratelimit")
    assert send_request(lab, plan="free").status_code == 200
    lab.set_failure_mode("closed")
    assert send_request(lab, plan="free").status_code == 503
    assert find_restarted(pids, lab) == {"ratelimit", "ratelimit-2"}


def test_hand_edit_of_failure_mode_deny_applies_and_the_switch_overrides_it(lab, location):
    path = location.directory / "envoy-a.yaml"
    original = path.read_text()
    path.write_text(original.replace("failure_mode_deny: false", "failure_mode_deny: true"))
    try:
        lab.reset()
    finally:
        path.write_text(original)
    faults.apply_fault(lab, "stop", "ratelimit")
    assert [send_request(lab, proxy, plan="free").status_code for proxy in ("envoy-a", "envoy-b")] == [503, 200]
    lab.set_failure_mode("open")
    assert send_request(lab, plan="free").status_code == 200


def test_reset_clears_counters_and_refills_buckets(lab):
    get_remaining(lab)
    assert [send_request(lab, path="/local").status_code for _ in range(3)] == [200, 200, 429]
    faults.apply_fault(lab, "freeze", "redis")
    lab.reset()
    assert (get_remaining(lab), send_request(lab, path="/local").status_code) == ("99", 200)


def test_reset_opens_upstream_connections_without_counted_requests(lab):
    api_count = take_snapshot(lab, 30).apis["echo"].requests
    lab.reset()
    stats = read_cluster_stats(lab)
    assert stats["ratelimit.upstream_cx_active"] == 2
    assert stats["echo.upstream_cx_active"] >= 1
    assert take_snapshot(lab, 30).apis["echo"].requests == api_count


def test_access_log_has_only_identified_requests_and_outlives_the_proxy(lab):
    proxy = lab.get_services("envoy")[0]
    send_request(lab)
    send_request(lab, ratelab_id="1")
    send_request(lab, path="/.ratelab/probe", ratelab_id="2")
    expected = b"1 - via_upstream\n2 RL request_rate_limited\n"
    wait_until(lambda: lab.read_access_log(proxy, 0) == expected)
    faults.apply_fault(lab, "kill", proxy.name)
    assert lab.read_access_log(proxy, 5) == expected[5:]
    lab.reset()
    assert lab.read_access_log(proxy, 0) == b""


def test_cpu_usage_is_zero_only_for_a_stopped_service(lab):
    faults.apply_fault(lab, "kill", "echo")
    usage = lab.read_cpu_usage()
    assert usage["echo"] == (0, 0)
    assert usage["ratelimit"][0] > 0


def test_foreign_redis_on_the_port_of_a_stopped_one_is_not_touched(lab, tmp_path):
    (service,) = lab.get_services("redis")
    faults.apply_fault(lab, "kill", "redis")
    with RedisServer(tmp_path, port=service.port) as foreign:
        foreign.client.set("key", "value")
        with pytest.raises(redis.ConnectionError):
            lab.connect_redis(service).keys()
        with pytest.raises(LabError, match=f"another process listens on its port {service.port}"):
            lab.reset()
        assert foreign.client.get("key") == "value"


def test_commands_work_from_another_process(lab):
    assert run_ratelab("fault", "freeze", "redis").stdout == "local: redis is frozen\n"
    assert run_ratelab("fault", "repair", "redis").stdout == "local: redis is running\n"
    assert run_ratelab("fault", "slow", "redis", "--by", "5ms").stdout == "local: redis is slow\n"
    assert "takes no by" in run_ratelab("fault", "flush", "redis", "--by", "5ms").stderr
    assert "Ready to accept connections" in run_ratelab("logs", "redis").stdout
    assert run_ratelab("fault", "kill", "envoy-z").returncode == 2


def test_up_repairs_remaining_faults(lab, location):
    pids = get_main_pids(lab)
    faults.apply_fault(lab, "freeze", "envoy-a")
    faults.apply_fault(lab, "kill", "echo")
    faults.apply_fault(lab, "slow", "redis", 0.01)
    lifecycle.provision_labs(load_test_scenario(*OVERRIDES), location)
    assert {lab.get_state(service) for service in lab.services} == {"running"}
    assert find_restarted(pids, lab) == {"echo", "relay-redis"}
