"""`--metrics-port`, `--fail-fast`, interim results and shrinking, on real runs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ratelab.lab.http import fetch_metrics
from ratelab.paths import DATA
from ratelab.runner import observer
from ratelab.scenario.loading import load_scenario
from support.command import TIMEOUT_FLAGS
from support.waiting import reserve_ports, wait_until

SCENARIO = """
lab: {limiters: 2}
routes: [{prefix: /, rate_limits: [{actions: [{generic_key: {descriptor_value: all}}]}]}]
rules: {domain: api, descriptors: [{key: generic_key, rate_limit: {unit: day, requests_per_unit: 100}}]}
traffic: {rate: 50/s, duration: 50s, mix: {everyone: {}}}
"""


def test_a_run_exports_its_metrics_until_a_violation_stops_it(ratelab, monkeypatch):
    monkeypatch.setattr(observer, "INTERIM_INTERVAL", 1)
    Path("s.yaml").write_text(SCENARIO)
    (port,) = reserve_ports(1)

    def scrape_metrics():
        samples = fetch_metrics(f"http://127.0.0.1:{port}", 30)
        return any(sample.labels.get("outcome") == "allowed" and sample.value for sample in samples) and samples

    with ThreadPoolExecutor(1) as pool:
        samples = pool.submit(wait_until, scrape_metrics, 200, 0.2)
        flags = ["--set=lab.store=memory", "--set=lab.timeout=10s", "--fail-fast", f"--metrics-port={port}"]
        command = ratelab("run", "s.yaml", *flags, "--set=faults=[{kill: echo, at: 49s}]", "--out=run")
    assert (command.code, command.checks["shared_limit"]) == (1, "fail"), command.text
    assert "admitted more than 100 per day" in command.text
    assert re.search(r"s after \d+ s: \d+ of 2,500 requests: \d+ allowed", command.text)
    assert command.result["totals"]["dropped"] > 0
    dashboard = json.dumps(json.loads((DATA / "docs/grafana-dashboard.json").read_text()))
    assert set(re.findall(r"ratelab_run_\w+", dashboard)) <= {sample.name for sample in samples.result()}


def test_a_failing_random_schedule_is_shrunk_and_printed(ratelab):
    Path("s.yaml").write_text(SCENARIO)
    overrides = ["traffic.duration=1s", "faults=[{random: {count: 1, seed: 17}}]", "expect.allowed={max: 1}"]
    command = ratelab("run", "s.yaml", *TIMEOUT_FLAGS, *(f"--set={override}" for override in overrides), "--out=run")
    assert command.code == 1, command.text
    assert "Still fails allowed with no fault at all" in command.text
    assert load_scenario("run/shrunk.yaml").faults == []
