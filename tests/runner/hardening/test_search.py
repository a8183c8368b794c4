"""The choice among trials, and `ratelab harden` on a user's config."""

import json
from pathlib import Path

import pytest

from ratelab.report.hardening import find_pareto_front
from ratelab.runner.hardening import search, selection
from ratelab.storage.hardening import Goal, Impact, Trial
from support.deployment import ratelab  # noqa: F401

DATA = Path(__file__).parents[2] / "importer/data"
ORDER = ["retries", "health checks", "fallback", "fail closed"]


def build_trial(names, *failed_open, false_rejections=0, problem=None):
    def build_impact(count):
        return Impact(
            admitted_beyond_quota=0, failed_open=count, false_rejections=false_rejections, added_p99=0, recovery=0
        )

    faults = list(map(build_impact, failed_open))
    return Trial(mitigations=names, directory="", total=build_impact(sum(failed_open)), faults=faults, problem=problem)


TRIALS = [
    build_trial([], 600, 400),
    build_trial(["retries"], 2, 400),
    build_trial(["health checks"], 40, 400),
    build_trial(["fallback"], 600, 0),
    build_trial(["fail closed"], 0, 0, false_rejections=90),
]


@pytest.mark.parametrize(
    ("limits", "recommended"),
    [
        ((1000, 0), []),
        ((450, 0), ["retries"]),
        ((0, 100), ["fail closed"]),
        ((0, 0), None),
        ((None, None), ["retries"]),
    ],
)
def test_the_smallest_change_that_meets_the_goal_comes_first(limits, recommended):
    ranked = selection.rank_trials(TRIALS, selection.choose_goal(TRIALS, *limits), ORDER)
    assert (ranked[0].mitigations if ranked else None) == recommended


def test_a_trial_with_a_problem_is_not_recommended():
    trials = [TRIALS[0], build_trial(["retries"], 0, 0, problem="9 requests were not sent")]
    assert selection.rank_trials(trials, Goal(max_failed_open=0, max_false_rejections=0), ORDER) == []


def test_mitigations_for_different_faults_are_combined_once():
    goal = Goal(max_failed_open=10, max_false_rejections=0)
    assert selection.propose_combination(TRIALS, goal, ORDER) == ["retries", "fallback"]
    assert selection.propose_combination([*TRIALS, build_trial(["retries", "fallback"], 2, 0)], goal, ORDER) is None


def test_the_trade_off_omits_dominated_trials():
    assert [trial.name for trial in find_pareto_front(TRIALS)] == ["fail closed", "retries"]


def test_harden_verifies_its_patch_to_the_users_config(ratelab, monkeypatch):  # noqa: F811
    def list_retries(*arguments, list_mitigations=search.list_mitigations):
        return [mitigation for mitigation in list_mitigations(*arguments) if mitigation.name == "retries"]

    monkeypatch.setattr(search, "list_mitigations", list_retries)
    Path("envoy.yaml").write_text(original := (DATA / "envoy.yaml").read_text().replace("deny: true", "deny: false"))
    overrides = ["lab.limiters=2", "lab.redis.command_timeout=8s", "traffic.duration=1s", "traffic.rate=50/s"]
    flags = [f"--set={override}" for override in [*overrides, "faults=[{kill: ratelimit-2}]"]]
    goal = ["--max-failed-open=0", "--max-false-rejections=0"]
    command = ratelab("harden", "--envoy=envoy.yaml", f"--rules={DATA / 'rules.yaml'}", *flags, *goal, "--out=run")
    assert command.code == 0, command.text
    report = json.loads(Path("run/harden.json").read_text())
    assert report["recommendation"] == ["retries"]
    assert report["trials"][0]["total"]["failed_open"] > report["verifications"][0]["total"]["failed_open"] == 0
    assert "{cluster_name: limiter}, retry_policy: {" in Path("run/harden.patch").read_text()
    assert "Recommended: retries." in Path("run/report.html").read_text()
    assert Path("envoy.yaml").read_text() == original
