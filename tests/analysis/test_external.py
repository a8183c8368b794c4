"""Histories of a deployment that ratelab did not build, whose counters may be in use before the run."""

import numpy as np
import pytest

from ratelab.analysis.analyzer import analyze_run
from ratelab.load.record import ABSENT, ResponseMarker
from ratelab.storage.run_directory import EnvoyCounts, RunDirectory, Snapshot
from ratelab.storage.stored_run import open_run
from support.histories import HOURLY, USER_LIMIT, build_scenario, build_span, get_details, remove_decisions
from support.recorded import simulate_responses, write_recorded_run


def analyze_external(path, scenario, rows, records=()):
    directory = RunDirectory(write_recorded_run(path, scenario, [rows], records, service_names=["envoy-a", "envoy-b"]))
    directory.write_manifest(directory.read_manifest().model_copy(update={"engine": "external"}))
    return analyze_run(open_run(path))


def build_envoy_snapshots(**counts):
    return [
        Snapshot(span=build_span(time), envoys={"admin": value})
        for time, value in ((-1, EnvoyCounts()), (6, EnvoyCounts(**counts)))
    ]


def remove_limit_headers(rows):
    rows["limit"] = rows["remaining"] = ABSENT
    return rows


def reject_rows(rows, selection):
    rows["status"][selection], rows["flags"][selection], rows["remaining"][selection] = (
        429,
        ResponseMarker.RATELIMITED,
        0,
    )


@pytest.mark.parametrize(("admitted_count", "verdict"), [(60, "pass"), (59, "inconclusive"), (0, "pass")])
def test_the_headers_show_how_much_was_used_before_the_run(tmp_path, admitted_count, verdict):
    scenario = build_scenario(*HOURLY, "traffic.mix.users.clients=1")
    rows = simulate_responses(scenario)
    rows["remaining"] -= 40
    reject_rows(rows, slice(admitted_count, None))
    assert "no_false_refusal" in get_details(analyze_external(tmp_path, scenario, rows), verdict)


@pytest.mark.parametrize("algorithm", ["sliding_log", "sliding_window", "token_bucket"])
@pytest.mark.parametrize(("rejected_row", "verdict"), [(0, "pass"), (20, "inconclusive")])
def test_earlier_traffic_explains_only_early_rejections(tmp_path, algorithm, rejected_row, verdict):
    scenario = build_scenario(f"{USER_LIMIT}.algorithm={algorithm}", "traffic.rate=5/s", "traffic.mix.users.clients=1")
    rows = simulate_responses(scenario)
    reject_rows(rows, rejected_row)
    assert "no_false_refusal" in get_details(analyze_external(tmp_path, scenario, rows), verdict)


@pytest.mark.parametrize(("other_requests", "verdict"), [(0, "fail"), (1, "inconclusive")])
def test_a_false_rejection_fails_if_envoy_had_no_other_clients(tmp_path, other_requests, verdict):
    scenario = build_scenario("traffic.rate=5/s")
    rows = simulate_responses(scenario)
    reject_rows(rows, 20)
    snapshots = build_envoy_snapshots(requests=len(rows) + other_requests)
    assert "no_false_refusal" in get_details(analyze_external(tmp_path, scenario, rows, snapshots), verdict)


@pytest.mark.parametrize(("second_start", "outage_count"), [(2.2, 1), (3.1, 2)])
def test_failures_less_than_a_second_apart_are_one_outage(tmp_path, second_start, outage_count):
    scenario = build_scenario()
    rows = simulate_responses(scenario)
    remove_decisions(rows, 1, 2)
    remove_decisions(rows, second_start, second_start + 0.5)
    assert len(analyze_external(tmp_path, scenario, rows).faults) == outage_count


@pytest.mark.parametrize(("tokens_per_fill", "verdict"), [(20, "pass"), (40, "fail")])
@pytest.mark.parametrize("timer_phase", [0.02, 0.5, 0.98])
def test_an_external_bucket_may_refill_on_a_timer(tmp_path, timer_phase, tokens_per_fill, verdict):
    """Older Envoys add `tokens_per_fill` at once, every `fill_interval`."""
    scenario = build_scenario(
        "routes.0={prefix: /, token_bucket: {max_tokens: 20, tokens_per_fill: 20, fill_interval: 1s}}"
    )
    rows = simulate_responses(scenario)
    fill_numbers = np.floor(rows["planned"] - timer_phase)
    positions = np.arange(len(rows)) - np.searchsorted(fill_numbers, fill_numbers)
    is_rejected = positions >= 2 * tokens_per_fill
    rows["status"][is_rejected], rows["flags"][is_rejected] = 429, ResponseMarker.LOCAL
    assert analyze_external(tmp_path, scenario, rows).verdict == verdict


@pytest.mark.parametrize(("has_admin", "verdict"), [(True, "pass"), (False, "skipped")])
def test_without_limit_headers_only_the_statistics_show_a_fail_open(tmp_path, has_admin, verdict):
    scenario = build_scenario()
    rows = remove_limit_headers(simulate_responses(scenario))
    snapshots = build_envoy_snapshots(requests=len(rows)) if has_admin else []
    assert "no_silent_fail_open" in get_details(analyze_external(tmp_path, scenario, rows, snapshots), verdict)


@pytest.mark.parametrize(("failed_open", "verdict"), [(4, "fail"), (5, "inconclusive")])
def test_unidentified_fail_opens_explain_an_excess_of_their_size(tmp_path, failed_open, verdict):
    overrides = [*HOURLY, "traffic.mix.users.clients=1"]
    rows = remove_limit_headers(simulate_responses(build_scenario(*overrides, f"{USER_LIMIT}.requests_per_unit=105")))
    snapshots = build_envoy_snapshots(requests=len(rows), failed_open=failed_open)
    assert "shared_limit" in get_details(
        analyze_external(tmp_path, build_scenario(*overrides), rows, snapshots), verdict
    )
