import re
from pathlib import Path

import pytest

from ratelab.report import analyze_and_report, terminal
from ratelab.storage.result import OutcomeCounts
from ratelab.storage.run_directory import StepResult
from support.sample_runs import MARKUP, load_result, write_run


@pytest.fixture
def render(capsys):
    def render_result(result):
        terminal.print_result(result, Path("report.html"))
        output = capsys.readouterr().out
        assert max(map(len, output.splitlines())) <= terminal.MAX_WIDTH
        return output

    return render_result


def split_cells(output):
    return [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]


def join_lines(output):
    return " ".join(output.split())


def test_lab_run_shows_each_class_at_each_proxy_and_the_fault_cost(lab_run):
    run_directory, output = lab_run
    rows = split_cells(output)
    index = rows.index(["local", "2 per 600s, local", "150", "4", "0", "146", "0"])
    assert rows[index + 1 : index + 3] == [[proxy, "75", "2", "0", "73", "0"] for proxy in ("envoy-a", "envoy-b")]
    assert "from the start to the end: 150 failed open and 145 were admitted beyond quota. Latency was" in join_lines(
        output
    )
    assert f"145 of class {MARKUP} (rule edge.user)" in join_lines(output)
    assert f"{load_result(run_directory).command} --ratelimit BINARY" in output.splitlines()
    assert output.splitlines()[-2:] == [
        "PASS  1 of 2 limits verified, but 145 requests were admitted beyond quota.",
        "Report: run/report.html",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("small", "Of 30 requests to 2 proxies in 2.9 s, 10 were allowed and 20 were rate limited."),
        ("small", "PASS 1 of 1 limits verified. Report"),
        ("empty", "inconclusive load_delivered: the run ended before the load began"),
        ("many_classes", "989 more classes"),
        ("external", "Fault (10 costliest of 30)"),
        ("external", "These outages are inferred from the responses"),
        ("expected_failure", "fail, as expected shared_limit: api_user_ann admitted 20"),
        ("expected_failure", "PASS As the scenario expects, shared_limit and deployed_limit failed; 0 of 1 limits"),
        ("markup", f"fail shared_limit: api_user_{MARKUP} admitted 20"),
        ("fleet", "fail shared_limit in student-02.lab.example.org: api_user_ann admitted 20"),
        ("fleet", "FAIL Of 4 runs, 2 passed, 1 failed and 1 could not be run; 2 of 3 limits verified."),
        ("unreachable", "not run a: ssh: no route"),
        ("rollout", "The activation of new rules, from"),
        ("variants", "PASS Both runs passed; 6 of 6 limits verified."),
    ],
)
def test_result_fits_one_screen(runs, render, name, expected):
    output = render(load_result(runs[name]))
    assert expected in join_lines(output)
    assert len(output.splitlines()) <= 45
    assert "\x1b" not in output


def test_expected_failure_that_passes_is_a_failure(tmp_path, render):
    output = join_lines(render(analyze_and_report(write_run(tmp_path, "expect.checks.shared_limit=fail"))))
    assert "pass, expected fail shared_limit" in output
    assert "FAIL Check expect failed" in output


def test_class_row_counts_only_its_own_counters(tmp_path, render):
    mix = "{many: {clients: 8, headers: {x-user: 'm{client}'}}, few: {clients: 3, headers: {x-user: 'f{client}'}}}"
    output = render(analyze_and_report(write_run(tmp_path, f"traffic.mix={mix}", "traffic.rate=100/s")))
    assert {row[0]: row[1] for row in split_cells(output) if row[0] in ("many", "few")} == {
        "many": "10 per minute in each of 8 counters, global",
        "few": "10 per minute in each of 3 counters, global",
    }


def test_variant_row_shows_excess_that_did_not_fail_open(runs, render):
    result = load_result(runs["variants"])
    result.parts["one"].totals.admitted_beyond_quota = 4545
    output = render(result)
    assert "Failed" not in output
    assert "4,545" in next(row for row in split_cells(output) if row[0] == "one")


def test_overlapping_faults_are_one_incident(tmp_path, render):
    output = join_lines(render(analyze_and_report(write_run(tmp_path, outages=[(1.5, 2.2), (2, 2.5)]))))
    faults = "stop ratelimit from 1.5 s to 2.2 s and stop ratelimit from 2.0 s to 2.5 s"
    assert f"Overlapping faults {faults}: 10 failed open and 10 were admitted beyond quota." in output


def test_api_outage_and_failover_are_described(runs, render):
    result = load_result(runs["fleet"] / "student-01.lab.example.org")
    result.incidents[0].api_errors = 2207
    result.faults[0] = result.faults[0].model_copy(update={"failover": 2.2, "ended": 2.3, "recovery_seconds": 0.1})
    output = join_lines(render(result))
    assert "from 2.0 s to 2.3 s: 5 failed open, 2,207 got an error in place of the API's response" in output
    assert "A replica was promoted at 2.2 s. Recovery took 100 ms after the failover." in output


@pytest.mark.parametrize(
    ("figure", "caveat"),
    [("decided_by_fallback", "decided in fallback"), ("admitted_early", "admitted early because of clock skew")],
)
def test_headline_of_a_pass_states_its_caveat(runs, render, figure, caveat):
    result = load_result(runs["small"]).model_copy(update={"figures": {figure: 7}})
    assert f"PASS  1 of 1 limits verified, but 7 requests were {caveat}." in render(result)


def test_steps_are_listed_only_when_they_fail(runs, render):
    result = load_result(runs["small"])
    result.steps = [StepResult(number=4, title="A step", observed="a=99", expected="a=99", ok=True)]
    assert "the eight steps" in join_lines(render(result))
    result.steps[0] = result.steps[0].model_copy(update={"observed": "a=97", "ok": False})
    output = join_lines(render(result))
    assert "fail step 4: expected a=99, observed a=97" in output
    assert "the eight steps" not in output


def test_forty_hosts_have_one_row_each_and_share_messages(runs, render):
    fleet = load_result(runs["fleet"])
    host = next(iter(fleet.parts.values())).model_copy(update={"findings": ["A common finding."]})
    fleet.parts = {f"host-{index}": host for index in range(40)}
    output = render(fleet)
    assert [row[:4] for row in split_cells(output) if row[0].startswith("host-")] == [
        [name, "pass", "1 of 1", "30"] for name in fleet.parts
    ]
    assert output.count("A common finding.") == 1


@pytest.mark.parametrize("width", [60, 100])
def test_numbers_are_never_truncated(runs, render, monkeypatch, width):
    monkeypatch.setattr(terminal, "MAX_WIDTH", width)
    result = load_result(runs["small"])
    counts = {name: 10_000_001 + index for index, name in enumerate(OutcomeCounts.model_fields)}
    result.classes = {"a-class-with-a-rather-long-name": OutcomeCounts(**counts)}
    result.proxies, result.limits = {"envoy-a": result.classes}, []
    assert {f"{count:,}" for count in counts.values()} <= set(render(result).split())
