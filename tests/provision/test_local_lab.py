"""One local lab, converged from scenario to scenario."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from ratelab.errors import LabError
from ratelab.lab import faults
from ratelab.provision import lifecycle
from ratelab.scenario import loading
from support.labs import (
    find_restarted,
    get_main_pids,
    get_remaining,
    load_test_scenario,
    send_request,
    use_local_location,
)
from support.limiter import avoid_window_boundary, get_upstream_command
from support.redis_server import get_redis_program
from support.waiting import wait_until


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    with use_local_location(tmp_path_factory.mktemp("home")) as location:
        yield location


def provision_lab(location, *overrides):
    avoid_window_boundary()
    return lifecycle.provision_labs(load_test_scenario(*overrides), location).labs[0]


def test_rule_change_restarts_nothing_and_surplus_proxies_are_removed(location):
    pids = get_main_pids(provision_lab(location, "lab.proxies=3"))
    lab = provision_lab(location, "rules.descriptors.1.rate_limit.requests_per_unit=5000")
    assert send_request(lab, plan="pro").headers["x-ratelimit-limit"].startswith("5000")
    assert not find_restarted(pids, lab)
    assert not psutil.pid_exists(pids["envoy-c"][0])
    assert not (location.directory / "envoy-c.yaml").exists()
    assert set(lab.read_configs()) == {
        *("redis.conf", "ratelimit.env", "envoy-a.yaml", "envoy-b.yaml"),
        *("runtime/config/edge.yaml", "runtime/config/ratelab-probe.yaml"),
    }


@pytest.mark.parametrize("name", ["runtime/config/edge.yaml.bak", "envoy-d.yaml"])
def test_foreign_file_is_neither_deleted_nor_replaced(location, name):
    (path := location.directory / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("# notes")
    with pytest.raises(LabError, match=f"{name} exists, and this lab did not write it"):
        provision_lab(location, "lab.proxies=4")
    assert path.read_text() == "# notes"
    path.unlink()


def test_up_deletes_a_rule_file_that_only_the_manifest_records(location):
    manifest = provision_lab(location).manifest
    scenario = manifest.scenario.replace("\nrules:\n", "\nrules:\n- domain: extra\n")
    (location.directory / ".ratelab/lab.json").write_text(replace(manifest, scenario=scenario).dump_json())
    (path := location.directory / "runtime/config/extra.yaml").write_text("domain: extra\n")
    assert provision_lab(location).manifest == manifest
    assert not path.exists()


def test_up_restarts_a_redis_whose_persistence_was_turned_on(location):
    lab = provision_lab(location)
    client = lab.connect_redis(*lab.get_services("redis"))
    client.config_set("save", "60 1")
    client.set("key", "value")
    client = provision_lab(location).connect_redis(*lab.get_services("redis"))
    assert (client.config_get("save"), client.get("key")) == ({"save": ""}, None)


def test_user_text_stays_literal(location):
    text = "{{ 7 * 7 }} 100%(x)s $HOME `id` 'a' \"b\" \\n ; #c <name> é 🙂"
    actions = [{"generic_key": {"descriptor_key": "y", "descriptor_value": text}}]
    rule = {"key": "y", "value": text, "rate_limit": {"unit": "day", "requests_per_unit": 7}}
    document = {
        "lab": {"key_prefix": text, "timeout": "10s", "redis": {"command_timeout": "8s"}},
        "rules": {"domain": "1e3", "descriptors": [rule]},
        "routes": [{"prefix": "/", "rate_limits": [{"actions": actions}]}],
    }
    scenario = loading.parse_scenario(json.dumps(document, ensure_ascii=False), "quoting.yaml")
    lab = lifecycle.provision_labs(scenario, location).labs[0]
    lab.reset()
    assert get_remaining(lab) == "6"
    (key,) = lab.connect_redis(lab.get_services("redis")[0]).keys()
    assert key.startswith(f"{text}1e3_y_{text}_")


def test_each_region_has_its_own_valkey(location):
    lab = provision_lab(location, "lab.regions=2", "lab.redis.maxmemory=4mb", "lab.redis.server=valkey")
    lab.reset()
    assert [get_remaining(lab, proxy) for proxy in ("envoy-a", "envoy-b", "envoy-a")] == ["99", "99", "98"]
    assert lab.versions["valkey"] == "9.1.0"
    command = [location.directory / ".ratelab/bin/redis-cli", "-p", str(lab.find_primaries()[1].port)]
    assert b"allkeys-lru" in subprocess.check_output([*command, "config", "get", "maxmemory-policy"])


def test_redis_binary_selects_the_users_own_server(location, tmp_path):
    shutil.copytree(get_redis_program("redis-server").parents[1], tmp_path / "own")
    binary = tmp_path / "own/bin/redis-server"
    lab = provision_lab(replace(location, ansible_args=["-e", f"redis_binary={binary}"]))
    assert psutil.Process(get_main_pids(lab)["redis"][0]).exe() == str(binary)


def test_sentinels_replace_a_dead_primary_and_reset_restores_it(location):
    lab = provision_lab(location, "lab.redis.replicas=1")
    lab.reset()
    faults.apply_fault(lab, "kill", "redis")
    wait_until(lambda: lab.find_primaries() == lab.resolve_target("redis-2"), 60)
    wait_until(lambda: get_remaining(lab), 60)
    lab.reset()
    assert (lab.find_primaries(), get_remaining(lab)) == (lab.resolve_target("redis"), "99")


def test_memory_limiters_get_requests_round_robin_and_are_reset(location):
    lab = provision_lab(location, "lab.store=memory", "lab.limiters=2")
    for _ in range(2):
        lab.reset()
        assert [get_remaining(lab) for _ in range(4)] == ["99", "99", "98", "98"]
    assert lab.find_primaries() == []


def test_upstream_runs_in_the_same_lab_and_reset_clears_its_cache(location):
    overrides = ["lab.timeout=10s", "lab.limiter_env={LOCAL_CACHE_SIZE_IN_BYTES: 1000000}"]
    upstream = replace(location, ratelimit=Path(*get_upstream_command()))
    avoid_window_boundary()
    lab = lifecycle.provision_labs(loading.load_scenario("two-envoys", overrides), upstream).labs[0]
    assert lab.engine == "upstream"
    for _ in range(2):
        lab.reset()
        assert [send_request(lab, plan="free").status_code for _ in range(5)] == [200, 200, 200, 429, 429]
