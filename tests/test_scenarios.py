"""Every bundled scenario runs on a real lab."""

import pytest

from ratelab.scenario.loading import list_bundled_scenarios, load_scenario
from support.command import TIMEOUT_FLAGS, read_result, run_ratelab

# These send one request at a time, so their expectations are counts that hold on a busy machine too.
UNCHANGED = [
    "fail-closed",
    "fail-open",
    "fallback",
    "messaging-and-login",
    "one-limiter",
    "per-address",
    "private-counters",
    "shared-counter",
]
BRIEF = ["traffic.rate=300/s", "traffic.duration=2s"]
SUSTAINED_FAULTS = [
    f"faults.{index}.{key}={value}ms" for index in range(8) for key, value in (("at", 500 * index + 1), ("for", 200))
]
# The overrides that shorten each of the others, and the one variant that runs.
SHORTENED = {
    "backend-overload": (["traffic.rate=700/s", "traffic.duration=1s"], "global-limit"),
    "burst-and-sustained": (["traffic.duration=4s"], None),
    "clock-skew": (BRIEF, None),
    "limiter-cost": (BRIEF, "global"),
    "queue": ([], None),
    "redis-cluster": (
        ["traffic.rate=200/s", "traffic.duration=2s", "faults=[{freeze: shard-2, at: 500ms, for: 200ms}]"],
        None,
    ),
    "rolling-restart": (
        ["traffic.rate=100/s", "traffic.duration=3s", "faults=[{restart: ratelimit-2, at: 1ms}]"],
        "health-checks",
    ),
    "redis-failover": (
        [
            "traffic.rate=100/s",
            "traffic.duration=9s",
            "faults.0.at=500ms",
            "rules.descriptors.0.rate_limit.requests_per_unit=100",
        ],
        None,
    ),
    "replica-loss": (["traffic.rate=300/s", "traffic.duration=3s", "faults.0.at=500ms", "faults.0.for=200ms"], None),
    "scale-out": (["traffic.rate=600/s", "traffic.duration=1s"], "3-proxies"),
    "shadow-rollout": (["traffic.rate=200/s", "traffic.duration=4s", "activate.at=1s"], None),
    "slow-limiter": (["traffic.duration=1s", "lab.timeout=20ms"], None),
    "sustained": (["traffic.rate=200/s", "traffic.duration=6s", *SUSTAINED_FAULTS], None),
    "token-bucket": (["traffic.rate=20/s"], None),
    "two-envoys": (["steps=false", *BRIEF, "faults.0.at=1s", "faults.0.for=100ms"], None),
    "two-regions": (BRIEF, "redis-in-each"),
    "two-walls": (["traffic.rate=500/s", "traffic.duration=1s"], "local-then-global"),
    "window-edge": ([], "sliding-log"),
}


def test_every_scenario_is_listed():
    assert sorted([*UNCHANGED, *SHORTENED]) == sorted(list_bundled_scenarios())


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_sequential_scenario_meets_its_expectations(tmp_path, name):
    process = run_ratelab("run", name, *TIMEOUT_FLAGS, "--out", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("name", SHORTENED)
def test_a_timed_scenario_fails_no_check(tmp_path, name):
    """Its expectations depend on timing, so `benchmarks/stability.py scenarios` verifies those."""
    overrides, variant = SHORTENED[name]
    overrides = [
        *overrides,
        "expect=",
        *(f"variants.{other}=" for other in load_scenario(name).variants if other != variant),
    ]
    process = run_ratelab(
        "run", name, *TIMEOUT_FLAGS, *(f"--set={override}" for override in overrides), "--out", tmp_path
    )
    assert process.returncode in (0, 3), process.stdout + process.stderr
    result = read_result(tmp_path / (variant or ""))
    assert result["totals"]["allowed"] + result["totals"]["failed_open"] > 0
    assert len(result["faults"]) == len(load_scenario(name, overrides, variant).faults)
    if name == "redis-failover":
        assert result["faults"][0]["failover"] > result["faults"][0]["began"]
