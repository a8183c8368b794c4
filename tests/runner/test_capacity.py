import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelab.runner.capacity import (
    LOAD_GENERATOR,
    MAX_RATE,
    MIN_RATE,
    RESOLUTION,
    CpuUsage,
    find_bottleneck,
    search_rate,
)
from ratelab.runner.sizing import MeasuredCost, estimate_sizing
from ratelab.scenario.loading import parse_scenario
from support.command import run_ratelab


@given(st.integers(1, 2 * MAX_RATE), st.integers(1, MAX_RATE))
def test_search_converges_below_the_capacity(capacity, initial_rate):
    trial_rates = []
    result = search_rate(lambda rate: trial_rates.append(rate) or rate <= capacity, initial_rate)
    assert len(trial_rates) == len(set(trial_rates)) <= 22
    assert result is None if capacity < MIN_RATE else min(capacity, MAX_RATE) / RESOLUTION <= result <= capacity


@pytest.mark.parametrize(
    ("envoy", "generator", "echo", "expected"),
    [
        (0.95, 0.3, 0.1, "envoy-a"),
        (0.4, 0.9, 0.1, LOAD_GENERATOR),
        (0.7, 0.6, 0.5, "the 2 cores of lab, of which envoy-a used the most"),
        (0.4, 0.3, 0.1, None),
    ],
)
def test_bottleneck_is_identified(envoy, generator, echo, expected):
    usages = [
        CpuUsage("envoy-a", "lab", envoy),
        CpuUsage(LOAD_GENERATOR, "lab", generator),
        CpuUsage("echo", "lab", echo),
    ]
    assert find_bottleneck(usages, {"lab": 2}) == expected


def test_unreachable_latency_bound_is_reported(tmp_path):
    process = run_ratelab("capacity", "shared-counter", "--set", "traffic.rate=20/s", "--p99", "1us", "--out", tmp_path)
    result = json.loads((tmp_path / "capacity.json").read_text())
    assert (process.returncode, result["rate"], [trial["rate"] for trial in result["trials"]]) == (1, None, [10, 20])
    assert "did not hold even at 10" in process.stdout
    commands = {json.loads(path.read_text())["command"] for path in tmp_path.rglob("result.json")}
    assert commands == {"ratelab capacity shared-counter --set traffic.rate=20/s --p99 1us"}


def test_search_never_exceeds_the_maximum_rate():
    trial_rates = []
    assert search_rate(lambda rate: trial_rates.append(rate) or True, 1000, max_rate=3000) == 3000
    assert trial_rates == [1000, 2000, 3000]


def test_sizing_scales_the_measured_cost_and_counts_retained_keys():
    scenario = parse_scenario(
        """
        rules:
          domain: edge
          descriptors:
          - {key: user, rate_limit: {unit: second, requests_per_unit: 9}}
          - {key: generic_key, rate_limit: {unit: hour, requests_per_unit: 9}}
        routes:
        - prefix: /
          rate_limits:
          - actions: [{request_headers: {header_name: x-user, descriptor_key: user}}]
          - actions: [{generic_key: {descriptor_value: all}}]
        traffic: {requests: 1, mix: {users: {clients: 1000, headers: {x-user: "u{client}"}}}}
        """,
        "sizing",
    )
    cost = MeasuredCost(rate=1000, limiter_cpu=50e-6, redis_cpu=30e-6, bytes_per_key=100)
    sizing = estimate_sizing(scenario, cost, goal=50_000)
    assert (sizing.replicas, sizing.shards, sizing.hot_counter) == (5, 3, "edge.generic_key")
    assert sizing.memory_bytes == (1000 * 152 + 2) * 100  # a second's key lives for 2 s and half of the jitter
