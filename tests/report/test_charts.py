import numpy as np
import pytest

from ratelab.report import analyze_and_report
from ratelab.report.charts import ChartBuilder, build_comparison_charts
from support.sample_runs import DOUBLED_LIMIT, LIMIT, load_result, write_run

PER_SECOND = (f"{LIMIT}.unit=second", "traffic.rate=200/s")


def count_requests(chart):
    if not chart["unit"]:
        return {outcome: values[-1] for outcome, values in chart["rates"].items()}
    return {outcome: round(np.diff(chart["times"]) @ values[:-1]) for outcome, values in chart["rates"].items()}


def build_limit_chart(path, start_offset=0):
    """`start_offset` moves the start of the load relative to the window boundaries."""
    result = analyze_and_report(path)
    result.started -= start_offset
    result.seconds += start_offset
    return ChartBuilder(result, path).build_limit_chart(result.limits[0])


@pytest.mark.parametrize("name", ["small", "many_classes", "external", "faults", "killed"])
def test_traffic_chart_has_every_request_and_fault(runs, name):
    result = load_result(runs[name])
    chart = ChartBuilder(result, runs[name]).build_traffic_chart()
    totals = result.totals.model_dump(exclude={"planned", "admitted_beyond_quota"}, exclude_defaults=True)
    assert count_requests(chart) == totals
    assert len(chart["times"]) < 200
    assert {band["from"] for band in chart["faults"]} >= {fault.began for fault in result.faults}


def test_long_window_is_cumulative_up_to_its_quota(lab_run):
    result = load_result(lab_run[0])
    charts = {limit.scope: ChartBuilder(result, lab_run[0]).build_limit_chart(limit) for limit in result.limits}
    assert {scope: (chart["limit"]["label"], set(chart["limit"]["rate"])) for scope, chart in charts.items()} == {
        "per_proxy": ("limit 4", {4}),
        "shared": ("limit 5", {5}),
    }
    assert count_requests(charts["per_proxy"]) == {"allowed": 4, "limited": 146}


@pytest.mark.parametrize(("deployed", "allowed_rate"), [([], 10), (DOUBLED_LIMIT, 20)])
def test_rate_is_drawn_for_complete_windows_only(tmp_path, deployed, allowed_rate):
    chart = build_limit_chart(write_run(tmp_path, *PER_SECOND, "traffic.duration=3.5s", deployed=deployed), 0.4)
    assert chart["times"] == pytest.approx([0.4, 1.4, 2.4, 3.4], abs=1e-3)
    assert chart["rates"] == {"allowed": [allowed_rate] * 4, "limited": [200 - allowed_rate] * 4}
    assert (chart["limit"], chart["ceiling"]) == ({"label": "limit 10/s", "rate": [10] * 4}, 30)


@pytest.mark.parametrize(
    ("algorithm", "label", "boundaries"),
    [
        ("fixed_window", "limit 10 per window", [2]),
        ("sliding_log", "limit 10 per window", []),
        ("sliding_window", "limit 10 plus refill", [2]),
        ("token_bucket", "limit 10 plus refill", []),
    ],
)
def test_cumulative_line_bounds_a_correct_limiter_across_a_boundary(tmp_path, algorithm, label, boundaries):
    limit = f"{LIMIT}={{window: 2s, requests_per_unit: 10, algorithm: {algorithm}}}"
    chart = build_limit_chart(write_run(tmp_path, limit, "traffic.rate=20/s"))
    headroom = np.array(chart["limit"]["rate"]) - chart["rates"]["allowed"]
    assert (headroom.min(), chart["limit"]["label"], chart["boundaries"]) == (0, label, boundaries)
    assert chart["rates"]["allowed"][-1] > 10


def test_compared_runs_share_the_y_axis(tmp_path):
    rates = {"slow": 20, "fast": 80}
    overrides = (PER_SECOND[0], "traffic.duration=4s")
    paths = [write_run(tmp_path / name, *overrides, f"traffic.rate={rate}/s") for name, rate in rates.items()]
    charts = build_comparison_charts({path.name: analyze_and_report(path) for path in paths}, tmp_path)
    assert [chart["ceiling"] for name in rates for chart in charts[name]] == [84, 84]


def test_fault_band_ends_with_the_failover(runs):
    result = load_result(runs["faults"])
    result.faults = [result.faults[0].model_copy(update={"repaired": None, "failover": 2.0, "ended": 2.25})]
    bands = ChartBuilder(result, runs["faults"]).build_traffic_chart()["faults"]
    assert (bands[0]["to"], bands[1]) == (2.25, {"label": "failover", "from": 2.0, "to": 2.0})


def test_constant_arrivals_give_a_constant_rate_for_the_whole_load(runs):
    result = load_result(runs["small"])
    result.seconds, result.api_arrivals = 60, [(round(tick / 10 - 0.037, 3), 2) for tick in range(601)]
    chart = ChartBuilder(result, runs["small"]).build_api_chart()
    assert set(chart["rates"]["allowed"]) == {20}
    assert chart["times"][0] < 0.1
    assert chart["times"][-1] > 59.5
