"""From scenarios and inventories to what each host runs, with no lab."""

import pytest

from ratelab.errors import InputError
from ratelab.lab.service import resolve_target
from ratelab.provision import plan
from ratelab.provision.layout import plan_services
from ratelab.provision.topology import Topology
from ratelab.scenario import loading

SPREAD = {"redis": ["r"], "ratelimit": ["l1", "l2"], "echo": ["e1"], "envoy": ["e1", "e2"]}
ADDRESSES = {"r": "10.0.0.1", "l1": "10.0.0.2", "l2": "10.0.0.3", "e1": "10.0.0.4", "e2": "10.0.0.5"}


def plan_single_host(*overrides):
    return plan_services(loading.load_scenario("two-envoys", overrides), Topology.for_single_host("h"))


def build_plans(groups, **variables):
    hosts = {host for members in groups.values() for host in members}
    return plan.build_host_plans(
        groups, {host: {"ansible_host": ADDRESSES.get(host, host), **variables} for host in hosts}
    )


def test_the_default_lab_has_the_documented_ports():
    assert {service.name: list(service.ports.values()) for service in plan_single_host("lab.limiters=2")} == {
        "redis": [6379],
        "ratelimit": [8181, 8180, 6070, 8182],
        "ratelimit-2": [8191, 8190, 6080, 8192],
        "echo": [8092],
        "envoy-a": [10083, 9983],
        "envoy-b": [10084, 9984],
    }


def test_proxies_past_z_have_names_of_their_own():
    names = [service.name for service in plan_single_host("lab.proxies=256") if service.kind == "envoy"]
    assert len(set(names)) == 256
    assert names[25:28] == ["envoy-z", "envoy-aa", "envoy-ab"]


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("ratelimit", ["ratelimit", "ratelimit-2"]),
        ("ratelimit-1", ["ratelimit"]),
        (" Redis", ["redis"]),
        ("redis-2", ["redis-2"]),
    ],
)
def test_resolve_target(target, names):
    assert [service.name for service in resolve_target(plan_single_host("lab.regions=2"), target)] == names


def test_fault_on_an_unknown_service_is_rejected():
    with pytest.raises(
        InputError, match=r"unknown service .envoy-c.; expected one of redis, ratelimit, echo, envoy-a, envoy-b"
    ):
        plan_single_host("faults=[{kill: envoy-c}]")


def test_only_a_slowed_service_gets_a_relay():
    host_plan = build_plans({"labs": ["h"]}, ratelab_set=["lab.limiters=2", "faults=[{slow: ratelimit-2, by: 5ms}]"])[
        "h"
    ]
    (relay,) = host_plan["relays"]
    assert relay["to"] == 8191
    assert [limiter["port"] for limiter in host_plan["proxies"][0]["limiters"]] == [8181, relay["ports"]["relay"]]
    assert build_plans({"labs": ["h"]})["h"]["relays"] == []


def test_counts_are_totals_and_default_to_one_a_host():
    def list_proxies(**variables):
        return {
            host: [proxy["name"] for proxy in host_plan["proxies"]]
            for host, host_plan in build_plans(SPREAD, **variables).items()
        }

    assert list_proxies().items() >= {"e1": ["envoy-a"], "e2": ["envoy-b"]}.items()
    assert (
        list_proxies(ratelab_set="lab.proxies=3").items() >= {"e1": ["envoy-a", "envoy-c"], "e2": ["envoy-b"]}.items()
    )


def test_only_what_must_cross_hosts_leaves_loopback():
    plans = build_plans(SPREAD)
    protected = {host: [rule["name"] for rule in host_plan["firewall"]] for host, host_plan in plans.items()}
    assert protected == {"r": ["redis"], "l1": ["ratelimit"], "l2": ["ratelimit-2"], "e1": ["echo"], "e2": ["envoy-b"]}
    assert plans["e1"]["proxies"][0]["address"] == "127.0.0.1"  # Its only client is the load on the same host.
    assert [host for host, host_plan in plans.items() if host_plan["is_load_host"]] == ["e1"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({}, r"no \[labs\] group"),
        ({"labs": []}, r"\[labs\] is empty"),
        ({"lab": ["h"]}, r"Did you mean \[labs\]"),
        ({"Labs": ["h"]}, r"Did you mean \[labs\]"),
        (SPREAD | {"laod": ["r"]}, r"Did you mean \[load\]"),
        (SPREAD | {"labs": ["h"]}, r"both \[labs\] and \[redis\]"),
        ({"redis": ["r"], "envoy": ["e1"]}, r"no \[ratelimit\] group"),
    ],
)
def test_invalid_groups(groups, message):
    with pytest.raises(InputError, match=message):
        build_plans(groups)


def test_other_groups_are_ignored():
    assert list(build_plans({"labs": ["h"], "database": ["d"], "lead": ["d"], "web": ["w"]})) == ["h"]


@pytest.mark.parametrize(
    ("value", "failure_mode"),
    [("false", "open"), ("no", "open"), (False, "open"), ("False", "open"), ("yes", "closed"), (True, "closed")],
)
def test_booleans_from_an_ini_file(value, failure_mode):
    assert build_plans({"labs": ["h"]}, envoy_failure_mode_deny=value)["h"]["settings"]["on_failure"] == failure_mode


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"envoy_failure_mode_deny": "maybe"}, "is maybe; expected true or false"),
        ({"redis_port": "80"}, "redis_port is 80"),
        ({"envoy_concurrency": "many"}, "envoy_concurrency is many; expected a positive integer"),
        ({"redis_binary_on_host": "maybe"}, "redis_binary_on_host is maybe"),
        ({"ratelab_open_to": "all; flush ruleset"}, "expected IPv4 networks"),
        ({"ratelimit_binary": "/no/such/file"}, "not an executable file"),
        ({"ratelab_set": ["lab.limiter_env={REDIS_URL: 'production:6379'}"]}, "REDIS_URL would change how"),
    ],
)
def test_invalid_variables(variables, message):
    with pytest.raises(InputError, match=message):
        build_plans({"labs": ["h"]}, **variables)


@pytest.mark.parametrize(
    ("override", "feature"),
    [
        ("lab.store=memory", "memory store"),
        ("lab.fallback=true", "fallback"),
        ("lab.clock_ahead={ratelimit: 1s}", "clock_ahead"),
        ("lab.redis.command_timeout=1s", "command_timeout"),
        ("lab.redis.max_in_flight=5", "max_in_flight"),
        ("rules={domain: edge, descriptors: [{key: k, rate_limit: {window: 10s, requests_per_unit: 1}}]}", "window"),
    ],
)
def test_feature_that_upstream_lacks_is_rejected(override, feature):
    build_plans({"labs": ["h"]}, ratelab_set=[override])
    with pytest.raises(InputError, match=f"envoyproxy/ratelimit has no {feature}"):
        build_plans({"labs": ["h"]}, ratelab_set=[override], ratelimit_binary="/bin/x", ratelimit_binary_on_host="yes")
