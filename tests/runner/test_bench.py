"""`ratelab bench`, against real limiters."""

import json
import select
import socket

import pytest

from support.command import run_ratelab
from support.limiter import Limiter, avoid_window_boundary
from support.rules import format_hourly_limit, format_rule_file

RULES = format_rule_file(
    f"key: user, {format_hourly_limit(3)}",
    f"key: plan, value: free, {format_hourly_limit(50)}",
    "key: team, " + format_hourly_limit(3, "algorithm: token_bucket"),
)
QUICK = ("--max-rate", "100/s", "--p99", "5s", "--counters", "20")


@pytest.fixture
def rule_file(tmp_path):
    (path := tmp_path / "rules.yaml").write_text(RULES)
    return path


def test_a_lab_reports_rate_cost_and_memory(rule_file, tmp_path):
    avoid_window_boundary(margin=60)
    options = ["--set", "lab.redis.command_timeout=8s", "--out", tmp_path / "out"]
    process = run_ratelab("bench", "--rules", rule_file, *QUICK, *options)
    (result,) = json.loads((tmp_path / "out" / "bench.json").read_text())
    assert result["bytes_per_counter"] > 50
    assert not any(trial["miscounts"] for trial in result["trials"])
    trial = next(trial for trial in result["trials"] if trial["rate"] == result["rate"])
    assert (process.returncode, trial["decisions"]) == (0, 3 * result["rate"])
    assert trial["limiter_cpu"] > 0
    assert "Redis memory for a counter" in process.stdout


def test_replicas_with_private_counters_are_reported(rule_file, tmp_path):
    with (
        Limiter(tmp_path, RULES, BACKEND_TYPE="memory") as first,
        Limiter(tmp_path, RULES, BACKEND_TYPE="memory") as second,
    ):
        addresses = [f"--limiter=127.0.0.1:{limiter.grpc_port}" for limiter in (first, second)]
        options = ["--max-rate=10/s", "--counters=2", "--out", tmp_path / "out"]
        process = run_ratelab("bench", "--rules", rule_file, *addresses, *options)
    assert process.returncode == 1
    assert "of edge.user lost hits" in process.stdout
    assert "of edge.team admitted more than the limit" in process.stdout


def test_an_address_beyond_loopback_needs_confirmation(rule_file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_ratelab("bench", "--rules", rule_file, f"--limiter=0.0.0.0:{listener.getsockname()[1]}")
        assert select.select([listener], [], [], 0)[0] == []
    assert (process.returncode, "--yes" in process.stderr) == (2, True)
    assert "real quota of edge.plan_free" in process.stdout


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--compare", "--ratelimit BINARY"),
        ("--limiter 127.0.0.1", "is not HOST:PORT"),
        ("--max-rate 1/s", "expected 10/s to 1,000,000/s"),
    ],
)
def test_invalid_options_are_rejected(rule_file, options, error):
    process = run_ratelab("bench", "--rules", rule_file, *options.split())
    assert (process.returncode, error in process.stderr) == (2, True)
