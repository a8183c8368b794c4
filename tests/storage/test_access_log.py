"""In a lab, Envoy's access log outranks what a response looks like."""

import polars as pl

from ratelab.load.record import ResponseMarker
from ratelab.storage.run_directory import RunDirectory
from ratelab.storage.stored_run import open_run
from support.histories import build_scenario, remove_decisions
from support.recorded import simulate_responses, write_recorded_run

LOG = """0 RLSE rate_limiter_error
1 RL request_rate_limited
2 RL local_rate_limited
3 UF upstream_reset_before_response_started{remote_connection_failure}
4 - path_normalization_failed
a line that is not a request
99999999 - via_upstream
5 - via_upstream
6 RL"""


def test_reasons_come_from_the_log_and_otherwise_from_the_response(tmp_path):
    scenario = build_scenario("traffic.requests=8")
    rows = simulate_responses(scenario)
    remove_decisions(rows, -1, 0.024, 200, ResponseMarker.EMPTY)
    directory = RunDirectory(write_recorded_run(tmp_path, scenario, [rows[::-1].copy()]))
    directory.get_access_log_path("envoy-b").write_text(LOG)
    open_run(tmp_path)
    history = pl.read_parquet(directory.history).sort("planned")
    assert history["reason"].to_list() == [
        "no_decision",
        "global",
        "local",
        "unchecked",
        "turned_away",
        *["within_limit"] * 3,
    ]
    assert history["response_flags"].to_list() == ["RLSE", "RL", "RL", "UF", "-", "-", None, None]
    assert [path.name for path in directory.load.iterdir()] == ["load.json"]
