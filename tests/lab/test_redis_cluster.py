"""Faults on a Redis Cluster with replicas, beside a per-second Redis."""

import pytest

from ratelab.lab import faults
from ratelab.lab.counters import take_snapshot
from ratelab.provision import lifecycle
from ratelab.scenario.faults import Fault
from support.labs import get_remaining, load_test_scenario, send_request, use_local_location
from support.limiter import avoid_window_boundary
from support.waiting import wait_until


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    overrides = ["lab.redis.shards=3", "lab.redis.replicas=1", "lab.redis.per_second=true", "lab.redis.server=valkey"]
    scenario = load_test_scenario(*overrides, "rules.descriptors.0.rate_limit.unit=second")
    with use_local_location(tmp_path_factory.mktemp("home")) as location:
        # A stall of the test machine must not start a failover.
        location = type(location)(ansible_args=["-e", "redis_cluster_node_timeout_ms=60000"])
        yield lifecycle.provision_labs(scenario, location).labs[0]


def find_counter_primary(lab):
    (primary,) = (server for server in lab.find_primaries() if lab.execute_redis(server, "KEYS", "edge_plan_pro*"))
    return primary


def test_a_counter_survives_a_reshard_and_a_failover_until_its_shard_is_flushed(lab):
    avoid_window_boundary(margin=120)
    assert get_remaining(lab) == "99"
    source = find_counter_primary(lab)
    faults.inject_fault(lab, Fault(reshard=source.store, share=0.001))
    destination = find_counter_primary(lab)
    assert (destination.store != source.store, get_remaining(lab)) == (True, "98")

    faults.apply_fault(lab, "failover", destination.store)
    promoted = find_counter_primary(lab)
    assert (promoted.store, promoted == destination) == (destination.store, False)
    assert wait_until(lambda: get_remaining(lab)) == "97"

    faults.apply_fault(lab, "flush", source.store)
    assert get_remaining(lab) == "96"
    (counters,) = filter(None, (store.counters for store in take_snapshot(lab, 30, with_keys=True).stores.values()))
    assert [count for key, count in counters.items() if "pro" in key] == [4]
    faults.apply_fault(lab, "flush", destination.store)
    assert get_remaining(lab) == "99"

    faults.apply_fault(lab, "kill", promoted.name)
    faults.repair_fault(lab, promoted.name)
    assert lab.find_primary(promoted) == promoted
    wait_until(lambda: get_remaining(lab))

    lab.reset()
    assert [server.name for server in lab.find_primaries()] == ["redis", "redis-2", "redis-3", "redis-per-second"]
    assert (get_remaining(lab), find_counter_primary(lab)) == ("99", source)
    faults.apply_fault(lab, "flush", "redis")


def test_only_per_second_limits_depend_on_the_per_second_redis(lab):
    assert get_remaining(lab, plan="free") == "2"
    faults.apply_fault(lab, "kill", "redis-per-second")
    try:
        assert "x-ratelimit-remaining" not in send_request(lab, plan="free").headers
        assert get_remaining(lab)
    finally:
        faults.repair_fault(lab, "redis-per-second")
        faults.apply_fault(lab, "flush", "redis")
    wait_until(lambda: get_remaining(lab, plan="free"))
