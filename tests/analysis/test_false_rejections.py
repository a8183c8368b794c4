"""Which rejected requests count as valid."""

from ratelab.analysis.false_rejections import find_false_rejections
from ratelab.analysis.run_data import RunData
from ratelab.load.record import ResponseMarker
from ratelab.storage.stored_run import open_run
from support.histories import HOURLY, build_scenario, remove_decisions
from support.recorded import simulate_responses, write_recorded_run


def count_false_rejections(path, scenario, rows):
    return len(find_false_rejections(RunData(open_run(write_recorded_run(path, scenario, [rows])))))


def test_a_working_limiter_rejects_no_valid_request(tmp_path):
    assert count_false_rejections(tmp_path, build_scenario(), simulate_responses(build_scenario(), 0.05)) == 0


def test_failing_closed_counts_only_the_requests_within_quota(tmp_path):
    scenario = build_scenario(*HOURLY, "lab.on_failure=closed")
    assert remove_decisions(rows := simulate_responses(scenario), 0.999, 3.999, 503, ResponseMarker.EMPTY) == 600
    assert count_false_rejections(tmp_path, scenario, rows) == 200


def test_a_rejection_before_the_limit_counts(tmp_path):
    rows = simulate_responses(build_scenario(*HOURLY, "rules.descriptors.0.rate_limit.requests_per_unit=98"))
    assert count_false_rejections(tmp_path, build_scenario(*HOURLY), rows) == 8
