"""`ratelab rules activate` on real labs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from ansible_collections.ratelab.stack.plugins.module_utils.directory import RULES_DIRECTORY
from ratelab.lab import faults, rollout
from ratelab.lab.counters import read_envoy_counts
from ratelab.lab.status import fetch_rule_listing, get_lab_status
from ratelab.provision import lifecycle
from ratelab.scenario.candidate import read_candidate
from support.labs import send_request
from support.waiting import wait_until

on_both_engines = pytest.mark.parametrize("fleet", ["bundled", "upstream"], indirect=True)
RAISED_LIMIT = """
domain: edge
descriptors:
  - {key: plan, rate_limit: {unit: year, requests_per_unit: 1000000000}}
"""


@pytest.fixture
def candidate(tmp_path):
    (path := tmp_path / "candidate.yaml").write_text(RAISED_LIMIT)
    return path


@pytest.fixture
def activate(ratelab, lab, candidate):
    def activate_text(text=RAISED_LIMIT, *flags):
        candidate.write_text(text)
        return ratelab("rules", "activate", candidate, *flags)

    return activate_text


def read_active_rules(lab):
    return [sorted(fetch_rule_listing(lab, limiter)) for limiter in lab.get_services("ratelimit")], lab.read_configs()


def reattach_lab(fleet):
    return lifecycle.attach_labs(fleet.location).labs[0]


@on_both_engines
def test_reaches_every_replica_under_load_with_no_restart_and_no_failure(lab, fleet, activate):
    admin_url, stop_event, statuses = lab.get_url(lab.get_services("envoy")[0], "admin"), Event(), []
    pids, before = list(map(lab.get_pids, lab.services)), read_envoy_counts(admin_url, 30)

    def send_load():
        while not stop_event.wait(0.005):
            statuses.append(send_request(lab, plan="shut").status_code)

    with ThreadPoolExecutor(1) as pool:
        load_future = pool.submit(send_load)
        try:
            wait_until(lambda: statuses)
            exit_code, output = activate()
        finally:
            stop_event.set()
        load_future.result()
    statuses += [send_request(lab, plan="shut").status_code for _ in range(4)]

    assert exit_code == 0, output
    assert (statuses[0], statuses[-4:], set(statuses)) == (429, [200] * 4, {200, 429})
    after = read_envoy_counts(admin_url, 30)
    assert (after.requests - before.requests, after.error) == (len(statuses), before.error)
    assert list(map(lab.get_pids, lab.services)) == pids
    assert list(reattach_lab(fleet).scenario.ruleset.domains) == ["edge", "other"]
    assert get_lab_status(reattach_lab(fleet)).problems == []


@on_both_engines
def test_activate_rules_replaces_all_domains(lab, candidate):
    candidate.write_text(RAISED_LIMIT.replace("edge", "new"))
    rollout.activate_rules(lab, read_candidate([candidate]))
    rollout.activate_rules(lab, read_candidate([candidate]))  # Nothing to load, so nothing to wait for.

    for lines in read_active_rules(lab)[0]:
        assert [line.partition(".")[0] for line in lines] == ["new", "ratelab-probe"]
    assert {route.domain for route in lab.scenario.routes} == {"edge"}  # as the proxies still send


@on_both_engines
def test_rejected_rules_are_rolled_back(lab, fleet, activate):
    new = "domain: new\ndescriptors: [{key: a, rate_limit: {unit: hour, requests_per_unit: 1}}]\n"
    foreign_path = Path(fleet.location.directory, RULES_DIRECTORY, "manual.yaml")
    (temporary_path := foreign_path.with_name(".temporary_path")).write_text(new)
    temporary_path.rename(foreign_path)
    try:
        wait_until(lambda: all(lines[2].startswith("new.a") for lines in read_active_rules(lab)[0]))
        before = read_active_rules(lab)
        exit_code, output = activate(new.replace("hour", "day"))
        assert exit_code == 4, output
        assert read_active_rules(lab) == before
    finally:
        foreign_path.unlink()
    assert "ratelimit rejected the rules" in output
    assert "already defined" in output or "duplicate domain" in output
    assert "Rolled back: every limiter runs the previous rules" in output
    assert "new" not in reattach_lab(fleet).scenario.ruleset.domains
    wait_until(lambda: not get_lab_status(lab).problems)


def test_a_limit_is_removed_only_after_confirmation(lab, activate):
    before, removal = read_active_rules(lab), "{domain: edge, descriptors: []}"
    for flags, expected_code in (["--dry-run"], 0), ([], 2):
        exit_code, output = activate(removal, *flags)
        assert (exit_code, read_active_rules(lab)) == (expected_code, before)
        assert "removed  edge.plan_shut: 0 per year -> none" in output
        assert "the descriptor (plan) matches no rule" in output
    assert activate(removal, "--yes")[0] == 0
    assert send_request(lab, plan="shut").status_code == 200


@on_both_engines
def test_a_limit_in_shadow_under_a_second_descriptor_leaves_the_old_one_enforced(lab, activate):
    old_rule = "{key: plan, rate_limit: {unit: year, requests_per_unit: 3}}"
    new_rule = "{key: plan, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}"
    trial = (
        f"{{domain: edge, descriptors: [{old_rule}, {{key: generic_key, value: trial, descriptors: [{new_rule}]}}]}}"
    )
    assert "lifts" not in activate(trial)[1]
    responses = [send_request(lab, path="/trial", plan="new") for _ in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert responses[0].headers["x-ratelimit-remaining"] == "0"  # The shadow limit counts too.
    assert (
        "lifts the enforced limit of 3 per year"
        in activate(f"{{domain: edge, descriptors: [{new_rule}]}}", "--dry-run")[1]
    )


def test_ctrl_c_rolls_back(lab, fleet, candidate):
    def interrupt(_):
        assert read_active_rules(lab)[0][0] != before[0][0]
        raise KeyboardInterrupt

    before = read_active_rules(lab)
    with pytest.raises(KeyboardInterrupt):
        rollout.activate_rules(lab, read_candidate([candidate]), interrupt)
    wait_until(lambda: read_active_rules(lab) == before)
    assert reattach_lab(fleet).manifest == lab.manifest


def test_foreign_rule_file_is_not_replaced(lab, fleet, candidate):
    path = fleet.location.directory / RULES_DIRECTORY / "new.yaml"
    path.write_text("domain: foreign")
    candidate.write_text(RAISED_LIMIT.replace("edge", "new"))
    try:
        wait_until(lambda: sum("other rules" in problem for problem in get_lab_status(lab).problems) == 2)
        with pytest.raises(rollout.ActivationError, match="this lab did not write it") as failure:
            rollout.activate_rules(lab, read_candidate([candidate]))
        assert failure.value.rules_unchanged
        assert path.read_text() == "domain: foreign"
    finally:
        path.unlink()
    wait_until(lambda: not get_lab_status(lab).problems)


def test_nothing_changes_while_a_replica_is_down(lab, activate):
    before = lab.read_configs()
    faults.apply_fault(lab, "kill", "ratelimit-2")
    try:
        exit_code, output = activate()
    finally:
        faults.repair_fault(lab, "ratelimit-2")
    assert (exit_code, lab.read_configs()) == (4, before)
    assert "ratelimit-2 does not respond" in output
    wait_until(lambda: not get_lab_status(lab).problems)


@pytest.mark.parametrize(
    ("fleet", "old", "new", "cause"),
    [
        ("upstream", "year", "year, algorithm: sliding_log", "envoyproxy/ratelimit, which has no"),
        ("bundled", "year", "year, algorithm: leaky_bucket, max_delay: 5s", "times out after 5s"),
        ("bundled", "edge", "ratelab-probe", "is reserved for the lab"),
        ("bundled", "year", "fortnight", "fortnight"),
    ],
    indirect=["fleet"],
)
def test_rules_that_the_lab_cannot_run_change_nothing(lab, activate, old, new, cause):
    before = read_active_rules(lab)
    exit_code, output = activate(RAISED_LIMIT.replace(old, new))
    assert (exit_code, read_active_rules(lab)) == (2, before)
    assert "candidate.yaml:" in output
    assert cause in output
