"""`ratelab rules preview`: on histories whose result can be counted by hand."""

import re

import pytest

from ratelab.preview.runs import Effect, OutcomeChange, preview_run
from ratelab.scenario.candidate import read_candidate
from ratelab.storage.run_directory import RunDirectory, RunManifest
from ratelab.storage.stored_run import open_run
from support.plans_config import write_setup
from support.preview_run import write_run

RULES = "{domain: api, descriptors: [{key: user, rate_limit: {unit: minute, requests_per_unit: 3}}]}"
SCENARIO = f"""
rules: {RULES}
routes:
  - {{prefix: /, rate_limits: [{{actions: [{{request_headers: {{header_name: x-user, descriptor_key: user}}}}]}}]}}
traffic: {{requests: 9, mix: {{users: {{clients: 9, headers: {{x-user: "u{{client}}"}}}}}}}}
"""


def preview_file(path, candidate_path):
    return preview_run(open_run(path), read_candidate([candidate_path]))


@pytest.fixture
def candidate(tmp_path):
    def write_candidate(old="", new=""):
        (path := tmp_path / "candidate.yaml").write_text(RULES.replace(old, new))
        return path

    return write_candidate


@pytest.fixture
def run(tmp_path):
    """u0 sends five requests within a minute, u1 three and u2 one."""
    return write_run(tmp_path / "run", SCENARIO, range(9), client=[0, 0, 0, 0, 0, 1, 1, 1, 2])


def test_a_tighter_limit_names_the_rule_and_the_clients(run, candidate):
    preview = preview_file(run, candidate("3", "2"))
    assert preview.classes == [Effect("users", 9, 2, (2, 4), (0, 0))]
    assert preview.changes == [OutcomeChange("api.user", "users", "allowed", "limited", 2)]
    assert preview.clients == [
        Effect("users: user=u0", 5, 1, (2, 3), (0, 0)),
        Effect("users: user=u1", 3, 1, (0, 1), (0, 0)),
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ("3", "4", [("limited", "allowed", 1)]),
        ("minute", "second", [("limited", "allowed", 2)]),
        ("key: user", "key: team", [("limited", "allowed", 2)]),
        ("3}", "1}, shadow_mode: true", [("allowed", "limited in shadow", 4), ("limited", "limited in shadow", 2)]),
        (
            "3}",
            "30, algorithm: leaky_bucket, max_delay: 3s}",
            [("allowed", "queued", 4), ("limited", "queued", 1)],
        ),
    ],
)
def test_outcomes(run, candidate, old, new, expected):
    changes = preview_file(run, candidate(old, new)).changes
    assert [(change.before, change.after, change.requests) for change in changes] == expected


def test_only_requests_that_reached_the_global_filter_use_quota(tmp_path, candidate):
    reasons = ["local", "not_sent", "unreachable", "within_limit", "unchecked", "timeout"]
    preview = preview_file(write_run(tmp_path / "run", SCENARIO, range(6), reason=reasons), candidate("3", "2"))
    assert preview.classes == [Effect("users", 3, 1, (0, 1), (0, 0))]


@pytest.mark.parametrize(("lab", "limited"), [("{}", 5), ("{regions: 2}", 2), ("{store: memory, limiters: 2}", 2)])
def test_stores_that_are_separate_count_separately(tmp_path, candidate, lab, limited):
    run = write_run(tmp_path / "run", f"{SCENARIO}lab: {lab}", range(8), proxy=["envoy-a", "envoy-b"] * 4)
    assert preview_file(run, candidate()).classes[0].limited == (limited, limited)


def test_each_variant_is_shown_and_a_misspelt_domain_is_reported(ratelab, tmp_path, candidate):
    for name, requests in {"few": 2, "many": 7}.items():
        write_run(tmp_path / "run" / name, SCENARIO, range(requests))
    RunDirectory(tmp_path / "run").write_manifest(
        RunManifest(engine="bundled", command="", parts=["few", "many", "never-run"])
    )
    (tmp_path / "run/scenario.yaml").write_text(SCENARIO)
    exit_code, output, _ = ratelab("rules", "preview", candidate("api", "apj"), tmp_path / "run")
    assert exit_code == 0
    assert re.findall("==> (.*) <==\n1 limit changes: 1 added", output) == ["few", "many"]
    assert "candidate.yaml:1: no route can reach the rules of apj." in output


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", "None of 2 requests would change outcome."),
        ("3", "2", "api.user is not fully tested: its window of 60 s is longer than the 1 s of traffic."),
        ("}}]", "}}, {key: user, value: vip, rate_limit: {unit: second, requests_per_unit: 1}}]", "no request met it"),
    ],
)
def test_a_changed_rule_that_the_run_cannot_test_gets_no_all_clear(ratelab, tmp_path, candidate, old, new, expected):
    output = ratelab("rules", "preview", candidate(old, new), write_run(tmp_path / "run", SCENARIO, [0, 1]))[1]
    assert expected in output
    assert ("Inconclusive" in output, "None of" in output) == (bool(new), not new)


@pytest.mark.parametrize(("limit", "is_changed"), [(9, False), (8, True)])
def test_a_credential_that_the_run_stores_as_a_hash_is_no_change(tmp_path, candidate, limit, is_changed):
    rule = "}}, {key: api_key, value: %s, rate_limit: {unit: hour, requests_per_unit: %d}}]"
    run = write_run(tmp_path / "run", SCENARIO.replace("3}}]", "3" + rule % ("h7a87", 9)), [0])
    assert bool(preview_file(run, candidate("}}]", rule % ("real-key", limit))).rule_changes) == is_changed


def test_a_changed_cost_in_the_envoy_config_is_previewed_for_templated_clients(ratelab, tmp_path):
    rules_path, config_path = write_setup(tmp_path)
    traffic = '{requests: 9, mix: {search: {path: /search, clients: 1000, address: "{address}"}}}'
    scenario = f"{{rules: {rules_path}, envoy: {config_path}, traffic: {traffic}}}"
    run = write_run(tmp_path / "run", scenario, range(5), client=[300, 300, 300, 300, 7])
    config_path.write_text(config_path.read_text().replace("number: 2", "number: 4"))
    output = ratelab("rules", "preview", run, "--envoy", config_path)[1]
    assert "2 of 5 requests would change outcome, for 1 client." in output
    assert "search: remote_address=100.64.1.45" in output


def test_bad_input_gets_a_message(ratelab, tmp_path, run, candidate):
    def get_error(*arguments):
        exit_code, _, errors = ratelab("rules", "preview", *arguments)
        assert exit_code == 2
        return errors

    (empty := tmp_path / "empty").mkdir()
    assert "needs a change and traffic" in get_error(run)
    assert "--current: needs --log" in get_error(candidate(), run, "--current", candidate())
    assert "is not a run directory" in get_error(candidate(), empty)
    assert "contains no rule file" in get_error(empty, run)
    assert "already defined" in get_error(candidate(), candidate(), run)
    assert "reached a proxy" in get_error(candidate(), write_run(tmp_path / "idle", SCENARIO, [0], reason="not_sent"))
    RunDirectory(run).history.write_text("torn")
    assert "is not a valid Parquet file" in get_error(candidate(), run)
