"""Faults that are the user's own commands, on a `--target`."""

import signal
import subprocess
from pathlib import Path

import pytest

from support.command import RATELAB
from support.envoy import build_listener
from support.envoy_config import (
    HEADERS,
    build_global_filter,
    build_header_action,
    build_rate_limit,
    build_route,
    build_rule,
    write_config,
)
from support.waiting import wait_until

PLAN = build_rate_limit(build_header_action("x-plan", "plan"))
RULES = {"domain": "edge", "descriptors": [build_rule("plan", "free", 5)]}
TOUCH = {"run": ["touch", "a b; $(c)"], "repair": ["touch", "repaired"]}


def write_scenario(fault, duration="2s"):
    traffic = {"rate": "20/s", "duration": duration, "timeout": "60s", "mix": {"free": {"headers": {"x-plan": "free"}}}}
    routes = [{"prefix": "/", "rate_limits": [PLAN]}]
    return write_config("scenario.yaml", {"rules": RULES, "routes": routes, "traffic": traffic, "faults": [fault]})


@pytest.fixture
def target(deployment):
    limiter = deployment.start_limiter(RULES)
    listener = build_listener([build_route("/", PLAN)], (build_global_filter("edge", **HEADERS),))
    return f"--target={deployment.start_envoy(listener, limiter.grpc_port).urls[0]}"


@pytest.mark.parametrize(
    ("fault", "flags", "code", "message"),
    [
        (TOUCH, [], 2, '["touch", "a b; $(c)"]'),
        (TOUCH, ["--allow-commands", "--dry-run"], 0, '["touch", "repaired"]'),
        (TOUCH | {"repair": ["no-such-program"]}, ["--allow-commands"], 2, "no-such-program is not an executable"),
        ({"kill": "redis"}, ["--allow-commands"], 2, "--target cannot kill a service"),
    ],
)
def test_nothing_runs_unless_it_is_shown_allowed_and_repairable(ratelab, fault, flags, code, message):
    command = ratelab("run", write_scenario(fault), "--target=http://127.0.0.1:1", *flags)
    assert (command.code, message in command.text) == (code, True), command.text
    assert [path.name for path in Path().iterdir()] == ["scenario.yaml"]


def test_a_command_has_the_cost_of_a_lab_fault(ratelab, deployment, target):
    redis_cli = ["redis-cli", "-p", str(deployment.redis.port), "config", "set", "maxmemory"]
    fault = {"run": [*redis_cli, "1"], "repair": [*redis_cli, "0"], "at": "500ms"}
    Path("wait.sh").write_text('"$@" && exec sleep 600')  # A command may keep running as the fault.
    command = ratelab(
        "run",
        write_scenario(fault | {"run": ["sh", "wait.sh", *fault["run"]]}, "4s"),
        target,
        "--allow-commands",
        "--out=run",
    )
    (cost,) = command.result["faults"]
    assert (cost["action"], command.checks["events_applied"]) == ("run", "pass"), command.text
    assert cost["failed_open"] == command.result["totals"]["failed_open"] > 0
    assert deployment.redis.client.config_get("maxmemory") == {"maxmemory": "0"}


@pytest.mark.usefixtures("ratelab")
def test_the_repair_runs_after_ctrl_c_and_its_failure_is_reported(target):
    fault = TOUCH | {"repair": ["sh", "-c", "touch repaired; echo denied; exit 7"], "at": "100ms"}
    argv = [*RATELAB, "run", write_scenario(fault, "50s"), target, "--allow-commands"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        wait_until(Path("a b; $(c)").exists, 120)
        process.send_signal(signal.SIGINT)
        output = " ".join(process.communicate()[0].split())
    assert Path("repaired").exists()
    assert "sh exited with status 7: denied. The fault may still be in effect" in output
