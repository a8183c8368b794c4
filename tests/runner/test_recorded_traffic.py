"""The Python API, a replayed log and a user's locustfile, on one shared lab."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pytest

from ratelab.api import AppliedLimit, InputError
from ratelab.pytest_plugin import RatelabFixture
from ratelab.runner.plan import RunPlan
from ratelab.scenario.loading import parse_scenario
from support.access_logs import write_log
from support.command import read_result, run_ratelab
from support.plans_config import LINE_FORMAT, RULES, write_setup
from support.waiting import GENEROUS_TIMEOUTS

# No test crosses the boundary of a year, so none waits for one.
SETUP = {"rules": "rules.yaml", "envoy": "envoy.yaml", "overrides": GENEROUS_TIMEOUTS}
YEARLY_RULES = RULES.replace("minute", "year").replace("day", "year")
FREE_USER = {"x-plan": "free", "x-user": "alice-secret"}
LOCUSTFILE = """
from itertools import count

from locust import FastHttpUser, HttpUser, LoadTestShape, SequentialTaskSet, constant, task

from credentials import build_headers

numbers = count()


class Browse(SequentialTaskSet):
    @task
    def send_requests(self):
        for _ in range(5):
            self.client.get(f"/items/{next(numbers)}?token=query-secret", headers=build_headers(self.user))
        self.client.post("/health", json={})
        self.user.environment.runner.send_message("finished")


class SlowUser(HttpUser):
    tasks, wait_time, fixed_count = [Browse], constant(600), 1


class FastUser(FastHttpUser):
    tasks, wait_time, fixed_count = [Browse], constant(600), 1


class UntilFinished(LoadTestShape):
    finished = None

    def tick(self):
        if self.finished is None:
            self.finished = []
            self.runner.register_message("finished", lambda **_: self.finished.append(True))
        return (2, 100) if len(self.finished) < 2 else None
"""
BUSY_LOCUSTFILE = """
from locust import FastHttpUser, constant, events, task

events.test_stopping.add_listener(lambda **_: sum(range(5_000_000)))  # Every user's wait ends meanwhile.


class BusyUser(FastHttpUser):
    wait_time = constant(0.03)

    @task
    def send_request(self):
        self.client.get("/search")
"""
HELPER_MODULE = 'build_headers = lambda user: {"X-Plan": "free", "X-User": f"{type(user).__name__}-secret"}'


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    write_setup(path := tmp_path_factory.mktemp("setup"), YEARLY_RULES)
    (path / "mine.py").write_text(LOCUSTFILE)
    (path / "credentials.py").write_text(HELPER_MODULE)
    return path


@pytest.fixture(scope="module")
def ratelab(directory):
    with ExitStack() as cleanup:
        yield RatelabFixture(directory, cleanup)


@pytest.fixture(scope="module")
def lab(ratelab):
    return ratelab.start_lab(**SETUP)


def read_stored_text(run_directory):
    paths = [path for path in run_directory.rglob("*") if path.is_file() and path.suffix != ".parquet"]
    return (
        "".join(path.read_text(errors="replace") for path in paths)
        + pl.read_parquet(run_directory / "history.parquet").write_csv()
    )


def test_the_limits_of_a_request_need_no_lab(ratelab):
    inspector = ratelab.inspect_limits(**SETUP)
    assert inspector.find_limits("/items", headers=FREE_USER) == [AppliedLimit("api.plan_free.user", 3, 365 * 86400, 1)]
    assert [limit.cost for limit in inspector.find_limits("/search", address="203.0.113.1")] == [2]
    assert inspector.find_limits("/health") == []
    with pytest.raises(InputError, match="header"):
        inspector.find_limits(header=FREE_USER)


def test_the_inspector_works_inside_an_event_loop(ratelab):
    async def find_limits():
        return ratelab.inspect_limits(**SETUP).find_limits("/items", headers=FREE_USER)

    assert [limit.requests for limit in asyncio.run(find_limits())] == [3]


def test_a_free_user_gets_three_requests_unless_the_limiter_is_down(ratelab, lab):
    assert ratelab.start_lab(**SETUP) is lab
    assert [response.status_code for response in lab.send_requests(4, headers=FREE_USER)] == [200, 200, 200, 429]
    with lab.inject_fault("kill", "ratelimit"):
        assert lab.send_requests(headers=FREE_USER)[0].status_code == 200


def test_a_replay_lies_within_the_bounds_of_the_preview_and_stores_no_client(lab, directory, tmp_path):
    users = ["alice-secret"] * 6 + ["bob-secret"] * 2 + ["-"] * 8
    paths = ["/items?token=query-secret"] * 8 + ["/search"] * 7 + ["/health"]
    seconds = [100 + (index * 7 % 16) / 20 for index in range(16)]
    log_path = write_log(
        tmp_path / "access.log", LINE_FORMAT, seconds, user=users, path=paths, plan="free", method=["GET", "POST"] * 8
    )
    result = lab.run_traffic({"replay": str(log_path)}, tmp_path / "run")
    flags = [
        "--rules",
        directory / "rules.yaml",
        "--envoy",
        directory / "envoy.yaml",
        "--json",
        "--out",
        tmp_path / "preview",
    ]
    rules = json.loads(run_ratelab("rules", "preview", "--log", log_path, *flags).stdout)["rules"]
    lower, upper = map(sum, zip(*(rule["limited_requests_bounds"] for rule in rules), strict=True))
    assert (result.verdict, lower, result.totals.limited, upper) == ("pass", 5, 5, 5)
    history = pl.read_parquet(tmp_path / "run/history.parquet").sort("planned")
    offsets = (history["planned"] - history["planned"][0]).dt.total_microseconds() / 1e6
    assert offsets.to_list() == pytest.approx([index / 20 for index in range(16)], abs=1e-3)
    text = read_stored_text(tmp_path / "run")
    assert [value for value in ("-secret", "203.0.113.7") if value in text] == []


def test_a_target_gets_only_safe_methods_unless_others_are_named(tmp_path):
    log_path = write_log(tmp_path / "access.log", "combined", [0, 10, 20], method=["GET", "HEAD", "DELETE"])

    def plan_traffic(*overrides):
        scenario = parse_scenario(f"traffic: {{replay: {log_path}, speed: 10x}}", "scenario", overrides)
        return RunPlan.build_for_target(scenario, 1, {}, "").scenario.traffic

    assert [(offset, index) for offset, index, _ in plan_traffic().recorded_load.schedule] == [(0.05, 0), (1.05, 1)]
    assert [traffic_class.method for traffic_class in plan_traffic("traffic.methods=delete").mix.values()] == ["DELETE"]


def test_a_locustfile_gets_a_verdict_over_two_workers(lab, directory, tmp_path):
    result = lab.run_traffic({"locustfile": str(directory / "mine.py"), "workers": 2}, tmp_path / "run")
    assert (result.verdict, result.totals.allowed, result.totals.limited) == ("pass", 8, 4)
    history = pl.read_parquet(tmp_path / "run/history.parquet")
    assert (set(history["class"]), history["proxy"].n_unique()) == ({"GET /", "POST /health"}, 2)
    assert "-secret" not in read_stored_text(tmp_path / "run")


def test_a_fault_fires_under_a_locustfile_and_no_request_is_lost_at_the_end(lab, tmp_path):
    (path := tmp_path / "busy.py").write_text(BUSY_LOCUSTFILE)
    traffic = {"locustfile": str(path), "users": 20, "duration": "1s"}
    result = lab.run_traffic(traffic, tmp_path / "run", faults=[{"kill": "envoy-b", "at": "0s"}])
    verdicts = {check.name: check.verdict for check in result.checks}
    assert (verdicts["books_balance"], verdicts["events_applied"]) == ("pass", "pass")
    assert result.totals.error > 0


def test_plain_locust_writes_a_run_and_sets_the_exit_code(lab, directory, tmp_path, monkeypatch):
    (directory / "plain.py").write_text(f"import ratelab.locust\n{LOCUSTFILE}")
    (scenario := tmp_path / "wrong.yaml").write_text(f"envoy: {directory}/envoy.yaml\nrules: rules.yaml")
    (tmp_path / "rules.yaml").write_text(YEARLY_RULES.replace("3}", "2}"))
    lab.reset()
    command = [Path(sys.executable).with_name("locust"), "-f", directory / "plain.py", "--headless", "--only-summary"]
    command += ["--host", lab.listeners[0], "--ratelab-scenario", scenario, "--ratelab-out", tmp_path / "run"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL)
    assert process.returncode == 1, process.stderr
    result = read_result(tmp_path / "run")
    assert (result["verdict"], result["totals"]["limited"]) == ("fail", 4)
    assert "ratelab: fail" in process.stderr
    assert re.search(r"outcome +rate limited +4 ", process.stderr)
