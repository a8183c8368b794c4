"""`--baseline`: what counts as a regression."""

import pytest

from ratelab.analysis.analyzer import analyze_run
from ratelab.errors import InputError
from ratelab.runner.baseline import load_baseline
from ratelab.storage.run_directory import RunDirectory
from ratelab.storage.stored_run import open_run
from support.histories import HOURLY, build_fault_events, build_scenario, remove_decisions
from support.recorded import simulate_responses, write_recorded_run

FAULT = "faults=[{stop: ratelimit, at: 3s, for: 500ms}]"


def record_run(path, *overrides, repaired=3.55, recovered=3.55, latency=0):
    scenario = build_scenario(*HOURLY, FAULT, *overrides)
    remove_decisions(rows := simulate_responses(scenario), 2.999, recovered)
    rows["answered"] += latency
    return write_recorded_run(path, scenario, [rows], build_fault_events("ratelimit", 2.998, repaired))


@pytest.fixture(scope="module")
def baseline_path(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("baseline"))


@pytest.mark.parametrize(
    ("overrides", "changes", "detail"),
    [
        ([], {"repaired": 3.6, "recovered": 3.6, "latency": 0.0005}, "measurements are no worse"),
        ([], {"recovered": 4.5}, "recovery from stop ratelimit rose by 9"),
        ([], {"recovered": 4.5}, "failed open rose by 190 from 110 to 300"),
        ([], {"latency": 0.01}, "median latency rose by 10"),
        (
            ["rules.descriptors.0.rate_limit.requests_per_unit=80"],
            {},
            "allowed in class users fell by 80 from 400 to 320",
        ),
    ],
)
def test_only_a_change_beyond_the_noise_fails(tmp_path, baseline_path, overrides, changes, detail):
    RunDirectory(record_run(tmp_path, *overrides, **changes)).write_baseline(
        load_baseline([baseline_path], build_scenario())
    )
    result = analyze_run(open_run(tmp_path))
    assert detail in result.checks[-1].detail
    assert result.verdict == ("pass" if "no worse" in detail else "fail")


def test_a_baseline_with_other_traffic_is_rejected(baseline_path):
    with pytest.raises(InputError, match="has 1,000 requests of users, and this run 500 requests of users"):
        load_baseline([baseline_path], build_scenario("traffic.rate=100/s"))
