"""Conversions between the page's forms and scenarios. No lab is needed."""

from typing import get_args

import pytest
from pydantic import ValidationError

from ratelab.errors import InputError
from ratelab.rules import Algorithm, find_bundled_features
from ratelab.scenario import loading
from ratelab.scenario.expect import Expect
from ratelab.ui.guided_labs import GUIDED_LABS, list_expectations, load_guided_lab
from ratelab.ui.policy import LimitForm, PolicyForm
from ratelab.ui.server import open_listener
from ratelab.ui.session import FREE_PLAY
from ratelab.ui.traffic import ClassSummary, TrafficForm
from support.command import run_ratelab
from support.live_page import PRO_RULE


def load_resolved_scenario(source):
    """As a lab stores it."""
    return loading.parse_scenario(loading.load_scenario(source).dump_resolved(), "lab")


def build_policy(store="redis", **limit):
    return PolicyForm(limits={PRO_RULE: LimitForm(**limit)}, store=store, failure_mode="open")


@pytest.mark.parametrize("name", loading.list_bundled_scenarios())
def test_unedited_form_changes_nothing(name):
    scenario = load_resolved_scenario(name)
    policy = PolicyForm.model_validate_json(PolicyForm.from_scenario(scenario, "open").model_dump_json())
    applied = policy.apply_to_scenario(scenario)
    assert (applied.ruleset.digest, applied.lab) == (scenario.ruleset.digest, scenario.lab)


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_algorithm_change_affects_one_rule_and_is_reversible(algorithm):
    scenario = load_resolved_scenario(FREE_PLAY)
    edited = build_policy(algorithm=algorithm, requests=7, window="10 seconds", burst=3).apply_to_scenario(scenario)
    free, pro = (rule.windows[0] for rule in edited.ruleset.rules)
    assert free == scenario.ruleset.rules[0].windows[0]
    assert (pro.algorithm, pro.limit, pro.seconds) == (algorithm, 7, 10)
    assert pro.burst == (3 if algorithm == "token_bucket" else 7)
    assert pro.max_delay < scenario.lab.timeout

    reverted = build_policy(algorithm="fixed_window", requests=100, window="1s").apply_to_scenario(edited)
    assert reverted.ruleset.digest == scenario.ruleset.digest
    assert not find_bundled_features(reverted.ruleset)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("requests", "0"),
        ("requests", "1.5"),
        ("requests", ""),
        ("requests", 2**32),
        ("window", "0"),
        ("window", "400d"),
    ],
)
def test_invalid_value_is_attributed_to_its_field(field, value):
    with pytest.raises(ValidationError) as error:
        LimitForm(**{"algorithm": "token_bucket", "requests": 1, "window": "1s", field: value})
    assert [detail["loc"] for detail in error.value.errors()] == [(field,)]


def test_unknown_rule_and_class_are_rejected():
    scenario = load_resolved_scenario("two-envoys")
    with pytest.raises(InputError, match="no editable rule"):
        build_policy(algorithm="fixed_window", requests=1, window="1s").apply_to_scenario(scenario)
    with pytest.raises(InputError, match="Did you mean free"):
        TrafficForm(shape="sequential", traffic_class="fre").apply_to_scenario(scenario)


@pytest.mark.parametrize(
    "change", [{"requests": 5}, {"window": "1h"}, {"algorithm": "sliding_log"}, {"store": "memory"}]
)
def test_notice_needs_raised_limit_on_same_counters(change):
    settings = {"algorithm": "fixed_window", "requests": 20, "window": "1m"}
    previous = build_policy(**settings | {"requests": 10})
    assert build_policy(**settings).explain_raised_limit(previous).expiry_time % 60 == 0
    assert build_policy(**settings | change).explain_raised_limit(previous) is None


def test_burst_sends_all_requests_together():
    form = TrafficForm(shape="burst", requests=30, clients=3)
    traffic = form.apply_to_scenario(load_resolved_scenario(FREE_PLAY)).traffic
    assert (traffic.total, traffic.burst) == (30, 30)
    assert [traffic_class.clients for traffic_class in traffic.mix.values()] == [3, 3, 3]


def test_class_summary_hides_secrets(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    mix = loading.load_scenario(FREE_PLAY, ["traffic.mix.local.headers.authorization={env: TOKEN}"]).traffic.mix
    summary = ClassSummary.from_class(mix["local"])
    assert (summary.request, summary.has_distinct_clients) == ("GET /local · authorization: $TOKEN", False)
    assert ClassSummary.from_class(mix["free"]).has_distinct_clients


def test_card_lists_every_expect_key():
    sections = {
        "classes": {"free": {"admitted_beyond_quota": 0}},
        "reasons": {"local": 1},
        "figures": {"limiter_calls": 1},
        "checks": {"shared_limit": "fail"},
    }
    expect = Expect.model_validate(dict.fromkeys(Expect.model_fields, 1) | sections)
    scenario = loading.load_scenario(FREE_PLAY).model_copy(update={"expect": expect})
    assert len(dict(list_expectations(scenario))) == len(Expect.model_fields)
    assert all(list(list_expectations(load_guided_lab(name))) for name in GUIDED_LABS)


def test_used_port_is_rejected_before_provisioning():
    with open_listener(0) as listener:
        process = run_ratelab("ui", "--port", listener.getsockname()[1])
    assert process.returncode == 2
    assert process.stderr.startswith("ratelab: --port: ")
