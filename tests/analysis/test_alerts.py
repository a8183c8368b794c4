"""The report's alert times, against Prometheus's own evaluation of docs/alerts.yml."""

import subprocess

import numpy as np
import pytest
import yaml

from ratelab.analysis.alerts import ALERT_RULES, find_states
from ratelab.paths import DATA
from support.histories import HOURLY, analyze_history, build_fault_events, build_scenario, remove_decisions
from support.recorded import simulate_responses

ALERTS = DATA / "docs/alerts.yml"
FAULT_START, LENGTH, SCRAPE_INTERVAL = 100, 520, 5
# For each alert, the counts in each second of its fault, out of 100 calls.
FAULT_RATES = {
    "RateLimitFailingOpen": {"failed_open": 3},
    "RateLimitFailingClosed": {"failed_closed": 50},
    "RateLimitFallback": {"fallback": 1},
    "RateLimitUnusual429s": {"global": 40},
    "RateLimitRedisEvicting": {"evictions": 2},
}


def test_every_shipped_alert_is_evaluated():
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules if "alert" in rule] == [rule.name for rule in ALERT_RULES]


@pytest.mark.requires("promtool")
@pytest.mark.parametrize("rule", ALERT_RULES, ids=lambda rule: rule.name)
def test_an_alert_fires_when_prometheus_fires_it(tmp_path, rule):
    names = ("failed_open", "failed_closed", "fallback", "global", "local", "local_checks", "evictions")
    series = {name: FAULT_RATES[rule.name].get(name, 0) * (np.arange(LENGTH) >= FAULT_START) * 1.0 for name in names}
    series["calls"] = np.full(LENGTH, 100.0)
    firing_time = int(find_states(rule, series)[1].argmax()) + 1
    errors = series["failed_open"] + series["failed_closed"]
    metrics = {
        "envoy_cluster_ratelimit_ok": series["calls"] - errors - series["global"],
        "envoy_cluster_ratelimit_over_limit": series["global"],
        "envoy_cluster_ratelimit_error": errors,
        "envoy_cluster_ratelimit_failure_mode_allowed": series["failed_open"],
        'ratelab_decisions_total{store="fallback"}': series["fallback"],
        "redis_evicted_keys_total": series["evictions"],
    }
    inputs = [
        {"series": name, "values": " ".join(f"{total:.0f}" for total in np.cumsum([0, *counts])[::SCRAPE_INTERVAL])}
        for name, counts in metrics.items()
    ]
    queries = [
        {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{firing_time + 2 * SCRAPE_INTERVAL * sign}s",
            "exp_samples": [{"labels": f'{{alertname="{rule.name}"}}', "value": 1}] if sign > 0 else [],
        }
        for sign in (-1, 1)
    ]
    test = {"interval": f"{SCRAPE_INTERVAL}s", "input_series": inputs, "promql_expr_test": queries}
    settings = {"rule_files": [str(ALERTS)], "evaluation_interval": f"{SCRAPE_INTERVAL}s", "tests": [test]}
    (file := tmp_path / "test.yml").write_text(yaml.dump(settings))
    process = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_short_outage_is_only_pending_and_would_fire_after_two_minutes(tmp_path):
    scenario = build_scenario(*HOURLY, "faults=[{stop: ratelimit, at: 3s, for: 1s}]")
    remove_decisions(rows := simulate_responses(scenario), 2.999, 3.999)
    (incident,) = analyze_history(tmp_path, scenario, rows, build_fault_events("ratelimit", 2.998, 4)).incidents
    outcomes = {alert.name: (alert.pending_at, alert.fires_at, alert.fires_after) for alert in incident.alerts}
    assert outcomes.pop("RateLimitFailingOpen") == (4, None, 121)
    assert set(outcomes.values()) == {(None, None, None)}
