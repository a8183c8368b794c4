"""Real labs that differ from their scenario, or have faults. Each verdict must have the right cause."""

from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

from ratelab.analysis.analyzer import analyze_run
from ratelab.lab.faults import apply_fault, repair_fault
from ratelab.lab.location import LabLocation
from ratelab.lab.rollout import activate_rules
from ratelab.preview.runs import preview_run
from ratelab.progress import ignore_progress
from ratelab.provision.lifecycle import provision_for_run
from ratelab.runner.experiment import run_on_lab
from ratelab.scenario.loading import parse_scenario
from ratelab.storage.stored_run import open_run
from support.histories import get_details

SCENARIO = """
lab:
  limiters: 2
  timeout: 10s
  redis: {command_timeout: 8s}
rules:
  domain: edge
  descriptors:
    - {key: plan, value: free, rate_limit: {unit: day, requests_per_unit: 10}}
    - {key: plan, rate_limit: {unit: day, requests_per_unit: 1000}}
traffic:
  requests: 80
  timeout: 30s
  mix:
    free: {weight: 3, headers: {x-plan: free}}
    local: {weight: 1, path: /local}
"""
FREE_LIMIT = "rules.descriptors.0.rate_limit.requests_per_unit"


def build_scenario(*overrides):
    return parse_scenario(SCENARIO, "test", overrides)


@pytest.fixture(scope="module")
def lab():
    # The limiters have a relay only in a lab whose scenario slows them.
    with provision_for_run(build_scenario("faults=[{slow: ratelimit, by: 1ms}]"), LabLocation()) as fleet:
        yield fleet.labs[0]


@contextmanager
def edit_configs(lab, pattern, old, new, restart="envoy-a"):
    originals = {path: path.read_text() for path in Path(lab.load_hosts[0].lab_directory).glob(pattern)}
    assert originals
    assert all(old in text for text in originals.values())
    try:
        for path, text in originals.items():
            path.write_text(text.replace(old, new))
        apply_fault(lab, "kill", restart)  # A run begins with a reset, which starts it again.
        yield
    finally:
        for path, text in originals.items():
            path.write_text(text)
        apply_fault(lab, "kill", restart)
        repair_fault(lab, restart)


def run_scenario(lab, path, *overrides, report_progress=ignore_progress, on_rows=ignore_progress):
    run_on_lab(lab, build_scenario(*overrides), path, "ratelab run", report_progress, on_rows)
    result = analyze_run(open_run(path))
    return result, get_details(result)


def test_a_healthy_lab_passes_and_its_replay_agrees(lab, tmp_path):
    result, _ = run_scenario(lab, tmp_path)
    assert (result.verdict, result.findings) == ("pass", [])
    assert (result.classes["free"].allowed, result.classes["local"].allowed) == (10, 4)
    details = pl.read_parquet(tmp_path / "history.parquet").drop_nulls("response_code_details")
    assert set(details.select("outcome", "response_flags", "response_code_details").rows()) == {
        ("allowed", "-", "via_upstream"),
        ("limited", "RL", "request_rate_limited"),
        ("limited", "RL", "local_rate_limited"),
    }
    preview = preview_run(open_run(tmp_path), build_scenario(f"{FREE_LIMIT}=4"))
    assert (preview.classes[0].limited, len(preview.notes)) == ((50, 56), 1)


def test_replicas_with_different_key_prefixes(lab, tmp_path):
    with edit_configs(lab, "ratelimit-2.env", "USE_STATSD", "CACHE_KEY_PREFIX=other_\nUSE_STATSD", "ratelimit-2"):
        result, failures = run_scenario(lab, tmp_path)
    assert set(failures) == {"shared_limit", "one_counter", "books_balance"}
    assert "edge_plan_free admitted 20" in failures["shared_limit"]
    assert result.totals.admitted_beyond_quota == 10
    assert "other_edge_plan_free_" in result.findings[0]


@pytest.mark.parametrize(("deployed", "check"), [(11, "shared_limit"), (9, "no_false_refusal")])
def test_a_deployed_limit_that_is_off_by_one(lab, tmp_path, deployed, check):
    activate_rules(lab, build_scenario(f"{FREE_LIMIT}={deployed}"))
    try:
        _, failures = run_scenario(lab, tmp_path)
    finally:
        activate_rules(lab, build_scenario())
    assert list(failures) == [check, "deployed_limit"]
    assert f"deployed limit of edge.plan_free is {deployed}" in failures["deployed_limit"]


def test_a_local_filter_that_is_not_enforced(lab, tmp_path):
    with edit_configs(lab, "envoy-?.yaml", "filter_enforced:", "filter_enabled:"):
        result, failures = run_scenario(lab, tmp_path)
    assert list(failures) == ["per_proxy_limit"]
    assert "the bucket of /local in envoy-a admitted 10" in failures["per_proxy_limit"]
    assert "filter_enforced" in result.findings[0]


def test_a_descriptor_that_matches_no_rule(lab, tmp_path):
    with edit_configs(lab, "envoy-?.yaml", "descriptor_key: plan", "descriptor_key: tier"):
        result, failures = run_scenario(lab, tmp_path)
    assert set(failures) == {"limit_exercised", "shared_limit"}
    assert (result.totals.failed_open, result.reasons["unmarked"]) == (0, 60)
    assert "matched no rule" in result.findings[0]


def test_a_slow_limiter_is_not_excused_by_the_fault_of_an_idle_proxy(lab, tmp_path):
    def slow_limiters(activity):
        if activity == "starting Locust":
            apply_fault(lab, "slow", "ratelimit", 5)

    overrides = "traffic.rate=100/s", "traffic.spread=[1, 0]", "faults=[{kill: envoy-b}]"
    with edit_configs(lab, "envoy-?.yaml", "timeout: 10", "timeout: 0.50"):
        result, failures = run_scenario(lab, tmp_path, *overrides, report_progress=slow_limiters)
    assert (list(failures), result.totals.failed_open, result.faults[0].failed_open) == (["no_silent_fail_open"], 60, 0)
    assert "timeout" in result.findings[0]


def test_a_counter_that_is_deleted_within_its_window(lab, tmp_path):
    deleted_counts = []

    def delete_exhausted_counter(rows):
        if not deleted_counts and (rows["remaining"] == 0).any():
            with lab.connect_redis(lab.find_primaries()[0]) as client:
                deleted_counts.append(client.delete(*client.keys("edge_*")))

    result, failures = run_scenario(
        lab, tmp_path, "traffic.rate=50/s", "traffic.duration=4s", on_rows=delete_exhausted_counter
    )
    assert (deleted_counts, set(failures)) == ([1], {"shared_limit", "one_counter", "books_balance"})
    assert "deleted" in result.findings[0]


def test_grpc_requests_that_fail_closed_are_not_taken_for_fail_opens(lab, tmp_path):
    grpc = "traffic.mix.free={weight: 3, method: POST, headers: {x-plan: free, content-type: application/grpc}}"

    def fail_closed(activity):
        if activity == "starting Locust":
            lab.set_failure_mode("closed")

    overrides = grpc, "lab.on_failure=closed", "faults=[{kill: ratelimit}]"
    result, _ = run_scenario(lab, tmp_path, *overrides, report_progress=fail_closed)
    assert (result.verdict, result.totals.failed_closed, result.totals.failed_open) == ("pass", 60, 0)


def test_a_failed_activation_is_recorded_and_inconclusive(lab, tmp_path):
    rules = "{domain: edge, descriptors: [{key: plan, value: free, rate_limit: {unit: day, requests_per_unit: 900}}]}"
    overrides = "traffic.rate=40/s", "faults=[{kill: ratelimit}]", f"activate={{at: 100ms, rules: {rules}}}"
    result, _ = run_scenario(lab, tmp_path, *overrides)
    assert (result.verdict, result.faults[0].over_quota) == ("inconclusive", 50)
    assert "the rule activation failed" in get_details(result, "inconclusive")["events_applied"]


def test_every_redis_key_is_reconciled(lab, tmp_path):
    """The keys of 60,000 other clients do not hide the one that the run wrote, however long that is."""

    def add_keys(activity):
        if activity == "starting Locust":
            with lab.connect_redis(lab.find_primaries()[0], 30) as client:
                client.mset({f"other_{number}": 1 for number in range(60_000)})

    result, _ = run_scenario(lab, tmp_path, f"traffic.mix.long.headers.x-plan={'x' * 2000}", report_progress=add_keys)
    assert len(open_run(tmp_path).directory.snapshots[-1].stores["redis"].counters) == 60_002
    assert list(get_details(result, "inconclusive")) == ["books_balance"]
    assert result.verdict == "inconclusive"


def test_each_fault_type_is_measured_and_explained(lab, tmp_path):
    faults = "[{kill: redis, at: 1s, for: 500ms}, {freeze: ratelimit-2, at: 3500ms, for: 500ms},"
    faults += (
        " {slow: ratelimit, by: 50ms, at: 5s, for: 500ms}, {stop: echo, at: 2s, for: 1s}, {kill: envoy-a, at: 6s}]"
    )
    result, failures = run_scenario(lab, tmp_path, "traffic.rate=100/s", "traffic.duration=7s", f"faults={faults}")
    costs = {fault.target: fault for fault in result.faults}
    assert (failures, len(costs)) == ({}, 5)
    assert costs["redis"].failed_open > 0
    assert costs["redis"].granted_again == 10
    assert costs["envoy-a"].errors == result.totals.error > 0
    assert result.api_arrivals[0][0] < costs["echo"].began
    assert {lab.get_state(service) for service in lab.services} == {"running"}
