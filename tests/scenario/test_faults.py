"""The `faults` section: its validation, and random schedules."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.errors import InputError
from ratelab.scenario.engine import validate_scenario
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.random_faults import expand_random_faults
from ratelab.services import FAULT_TYPES

LABS = ["{}", "{limiters: 3}", "{redis: {replicas: 1}, limiters: 2}", "{store: memory}", "{regions: 2}"]
CLUSTER = "{redis: {shards: 3, replicas: 1, per_second: true}}"


def load_valid_scenario(faults, lab="{}"):
    scenario = parse_scenario(f"lab: {lab}\nfaults: [{faults}]\ntraffic: {{duration: 120s}}", "s.yaml")
    validate_scenario(scenario, "bundled", is_local=True)
    return scenario


@pytest.mark.parametrize(
    ("faults", "lab", "message"),
    [
        ("{flap: redis}", "{}", "flap needs every"),
        ("{flush: redis, for: 1s}", "{}", "flush takes no for"),
        ("{kill: redis, from: ratelimit}", "{}", "kill takes no from"),
        ("{reset: redis, for: 1s}", "{}", "happens once"),
        ("{slow: redis, by: 5ms, share: 0.1}", "{}", "0.1 is not a share"),
        ("{slow: redis, by: 5ms, share: 101%}", "{}", "101% is not a share"),
        ("{flush: ratelimit}", "{}", "expected a service of redis"),
        ("{failover: redis}", "{}", "no replica"),
        ("{failover: shard-2}", "{redis: {shards: 3}}", "no replica"),
        ("{reshard: redis}", "{redis: {replicas: 1}}", "no Redis Cluster"),
        ("{kill: shard-4}", CLUSTER, 'unknown service "shard-4"'),
        ("{partition: redis, from: envoy-a}", "{}", "redis has no link to envoy-a"),
        ("{partition: redis, from: sentinel}", "{}", 'unknown service "sentinel"'),
        ("{partition: redis, from: ratelimit-2}", "{limiters: 2, redis: {replicas: 1}}", "no link of its own"),
        ("{kill: redis-2, at: 1s}, {reshard: redis, at: 2s}", CLUSTER, "another fault at that time"),
        ("{run: kubectl delete pod}", "{}", "expected a list of arguments"),
        ("{run: [kubectl]}", "{}", "run is for your own deployment"),
        ("{random: {count: 10}, for: 2s}", "{}", "10 random faults need 5s"),
        ("", "{redis: {shards: 2}}", "no majority"),
        ("", "{regions: 2, redis: {per_second: true}}", "Set only one"),
    ],
)
def test_an_impossible_fault_is_rejected_with_its_line(faults, lab, message):
    with pytest.raises(InputError, match=r"^s\.yaml:[12]: ") as error:
        load_valid_scenario(faults, lab)
    assert message in str(error.value)


def test_faults_on_different_links_of_one_service_may_overlap():
    load_valid_scenario("{partition: ratelimit, from: envoy-a}, {partition: ratelimit, from: redis}, {kill: ratelimit}")


@settings(max_examples=25)
@given(st.sampled_from([*LABS, CLUSTER]), st.integers(1, 30), st.integers(0, 2**32))
def test_a_random_schedule_is_valid_reproducible_and_survives_storage(lab, count, seed):
    scenario = load_valid_scenario(f"{{random: {{count: {count}, seed: {seed}}}}}", lab)
    expanded = expand_random_faults(scenario)
    assert len(expanded.faults) == count
    assert all(fault.end < 120 for fault in expanded.faults)
    assert (
        expanded.faults == expand_random_faults(scenario).faults == parse_scenario(expanded.dump_resolved(), "s").faults
    )


def test_random_draws_every_fault_type():
    faults = expand_random_faults(load_valid_scenario("{random: {count: 150, seed: 7}}", CLUSTER)).faults
    assert {fault.action for fault in faults} == set(FAULT_TYPES)
