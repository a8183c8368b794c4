"""The locustfiles, and the example in the manual, under plain `locust -f`."""

import json
import re
import subprocess
import sys
import time

import psutil
import pytest
import requests

from ratelab.paths import DATA
from support.envoy import build_direct_route, build_listener, start_envoy

PRO = {"prefix": "/", "headers": [{"name": "x-plan", "string_match": {"exact": "pro"}}]}
ROUTES = [build_direct_route("/local", 503), build_direct_route(match=PRO), build_direct_route(status=429)]
LOCUST = [sys.executable, "-m", "locust"]


@pytest.fixture
def proxy():
    with start_envoy(build_listener(ROUTES), build_listener(ROUTES)) as running:
        yield running


def get_counts(stats):
    return {entry["name"]: (entry["num_requests"], entry["num_failures"]) for entry in stats}


def run_in_web_ui(locustfile, proxy, users, names):
    """Swarm until the web UI has shown these entries, and return its statistics."""
    command = [*LOCUST, "-f", locustfile, "--web-host", "127.0.0.1", "--web-port", "0", "--stop-timeout", "10"]
    with psutil.Popen([*command, "--listeners", ",".join(proxy.urls)], stdin=subprocess.DEVNULL) as locust:
        try:
            while not (
                listening := [connection for connection in locust.net_connections() if connection.status == "LISTEN"]
            ):
                assert locust.poll() is None
                time.sleep(0.05)
            ui = f"http://127.0.0.1:{listening[0].laddr.port}"
            requests.post(f"{ui}/swarm", data={"user_count": users, "spawn_rate": users}).raise_for_status()
            deadline = time.monotonic() + 60
            while not names <= (entries := get_counts(requests.get(f"{ui}/stats/requests").json()["stats"])).keys():
                assert time.monotonic() < deadline, entries
                time.sleep(0.1)
            return entries
        finally:
            locust.kill()


def test_plans_appear_in_the_web_ui_and_a_429_is_not_a_failure(proxy):
    entries = run_in_web_ui(DATA / "locustfiles/plans.py", proxy, 10, {"free (429)", "pro (200)", "local (503)"})
    assert len(entries) == 4
    assert entries["free (429)"][1] == entries["pro (200)"][1] == 0
    assert entries["Aggregated"][1] == entries["local (503)"][0]


def test_the_documented_custom_user_runs(proxy, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (DATA / "docs/reference/load.md").read_text(), re.DOTALL)
    (tmp_path / "searcher.py").write_text(example)
    assert run_in_web_ui(tmp_path / "searcher.py", proxy, 1, {"search (200)"})["Aggregated"][1] == 0


def test_the_scheduled_user_counts_each_request_once(proxy, tmp_path):
    scenario = tmp_path / "short.yaml"
    scenario.write_text(
        (DATA / "scenarios/two-envoys.yaml").read_text().split("traffic:")[0]
        + """
traffic:
  rate: 200/s
  duration: 1s
  mix: {free: {weight: 3, headers: {x-plan: free}}, pro: {headers: {x-plan: pro}}}
"""
    )
    options = ["--headless", "--json", "--scenario", scenario, "--listeners", ",".join(proxy.urls)]
    process = subprocess.run(
        [*LOCUST, "-f", DATA / "locustfiles/scheduled.py", *options], capture_output=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    assert get_counts(json.loads(process.stdout)) == {"free (429)": (150, 0), "pro (200)": (50, 0)}
    assert proxy.get_stat("http.edge.downstream_rq_total") == 200


def test_an_unknown_scenario_exits_with_an_input_error():
    command = [*LOCUST, "-f", DATA / "locustfiles/scheduled.py", "--headless", "--scenario", "missing"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 2
    assert "missing" in process.stderr
    assert "Traceback" not in process.stderr


def test_every_shipped_locustfile_has_a_test_here():
    assert {path.name for path in (DATA / "locustfiles").glob("*.py")} == {"plans.py", "scheduled.py"}
