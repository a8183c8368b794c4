"""`ratelab run`, from the command line, on real local labs."""

import os
import shutil
import signal
import subprocess

import polars as pl
import pytest

from ratelab.lab.location import LabLocation
from ratelab.runner.flow import create_run_directory
from ratelab.runner.plan import RunPlan
from ratelab.scenario.loading import parse_scenario
from support.command import RATELAB, TIMEOUT_FLAGS, find_processes, read_result, run_ratelab
from support.waiting import wait_until

ARTIFACTS = {
    "01-redis.txt": "PONG\nsave\n\n",
    "04-remaining.txt": "a=99\nb=98\n",
    "05-global.txt": "a1=200\nb1=200\na2=200\nb2=429\na3=429\nb3=429\na4=429\nb4=429\n",
    "06-local.txt": "a1=200\nb1=200\na2=200\nb2=200\na3=429\nb3=429\na4=429\nb4=429\n",
    "07-fail.txt": "down_code=200\nerror=1\nallowed=1\n",
}


@pytest.mark.parametrize("engine", ["bundled", "upstream"])
def test_default_scenario_results(tmp_path, engine):
    if engine == "upstream" and not os.environ.get("RATELIMIT_BINARY"):
        pytest.skip("set RATELIMIT_BINARY to compare with envoyproxy/ratelimit")
    flags = (
        TIMEOUT_FLAGS if engine == "bundled" else [*TIMEOUT_FLAGS[:1], "--ratelimit", os.environ["RATELIMIT_BINARY"]]
    )
    process = run_ratelab("run", *flags, "--set", "traffic.rate=250/s", cwd=tmp_path)
    run_directory = tmp_path / "runs/two-envoys/latest"
    assert process.returncode == 0, process.stdout + process.stderr
    result = read_result(run_directory)
    assert {name: (run_directory / "artifacts" / name).read_text() for name in ARTIFACTS} == ARTIFACTS
    assert {name: counts["allowed"] for name, counts in result["classes"].items()} == {
        "free": 3,
        "pro": 100,
        "local": 4,
    }
    assert [proxy["local"]["allowed"] for proxy in result["proxies"].values()] == [2, 2]
    assert (result["format"], result["engine"], result["totals"]["planned"]) == (1, engine, 3000)
    assert result["faults"][0]["failed_open"] == result["totals"]["failed_open"] > 0
    assert len(pl.read_parquet(run_directory / "history.parquet")) == 3000

    moved = shutil.copytree(run_directory, tmp_path / "elsewhere")
    assert run_ratelab("report", moved).returncode == 0
    assert read_result(moved) == result


def test_rules_activated_under_load_lose_no_request(tmp_path):
    limit = "rules.descriptors.0.rate_limit={unit: day, requests_per_unit: 20}"
    overrides = [limit, f"activate.{limit}", "activate.at=1s", "traffic.rate=50/s", "traffic.duration=6s", "expect="]
    process = run_ratelab(
        "run", "shadow-rollout", *TIMEOUT_FLAGS, *(f"--set={override}" for override in overrides), "--out", tmp_path
    )
    result = read_result(tmp_path)
    assert (process.returncode, result["figures"]["limiter_errors"]) == (0, 0)
    assert result["figures"]["would_refuse"] > 0
    assert 0 < result["totals"]["limited"] == 300 - result["totals"]["allowed"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_terminated_run_leaves_no_process_and_keeps_its_record(tmp_path, signal_number):
    home, out = tmp_path / "home", tmp_path / "run"
    environment = os.environ | {"RATELAB_HOME": str(home)}
    arguments = [
        "run",
        "shared-counter",
        *TIMEOUT_FLAGS,
        "--set=traffic.rate=50/s",
        "--set=traffic.duration=10m",
        "--set=expect=",
        "--out",
        out,
    ]
    with subprocess.Popen(
        [*RATELAB, *arguments], env=environment, start_new_session=True, stdout=subprocess.DEVNULL
    ) as run:
        wait_until(
            lambda: (out / "counters.jsonl").exists() and (out / "counters.jsonl").read_text().count("\n") > 2, 120
        )
        os.killpg(run.pid, signal_number)
    if signal_number == signal.SIGKILL:
        wait_until(
            lambda: (
                not any("ratelab.load" in process.info["cmdline"] for process in find_processes("RATELAB_HOME", home))
            ),
            60,
        )
        assert run_ratelab("down", env=environment).returncode == 0
        assert run_ratelab("report", out).returncode == 3
    else:
        assert run.returncode == 3
    assert find_processes("RATELAB_HOME", home) == []
    totals = read_result(out)["totals"]
    assert totals["planned"] == 30_000 > totals["dropped"] > 0
    assert totals["allowed"] >= 10


def test_run_id_is_stored_and_differs_between_runs():
    scenario = parse_scenario("traffic: {mix: {a: {path: '/{run}', headers: {x-a: '{run}'}, body: '{run}'}}}", "s")
    plans = [RunPlan.build_for_lab(scenario, LabLocation(), "") for _ in range(2)]
    first, second = (parse_scenario(plan.scenario.dump_resolved(), "s").traffic.mix["a"] for plan in plans)
    assert first.path[1:] == first.headers["x-a"] == first.body != second.body


def test_latest_link_is_replaced_only_if_it_points_to_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    latest = create_run_directory("a", None).with_name("latest")
    assert create_run_directory("a", None).samefile(latest)
    latest.unlink()
    latest.write_text("notes")
    create_run_directory("a", None)
    assert latest.read_text() == "notes"
    latest.unlink()
    latest.symlink_to("baseline")
    create_run_directory("a", None)
    assert latest.readlink().name == "baseline"
