"""The files that `ratelab report` writes, other than the HTML page."""

import re
import shutil
from typing import get_args
from xml.etree import ElementTree

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ratelab.cli import main
from ratelab.formatting import format_duration, sanitize_text
from ratelab.outcomes import Reason
from ratelab.paths import DATA
from ratelab.report import analyze_and_report
from ratelab.report.junit import render_junit
from ratelab.report.rendering import render_markdown
from ratelab.report.tables import FIGURE_LABELS
from ratelab.scenario.expect import Figure
from ratelab.storage import result as schema
from support.sample_runs import DOUBLED_LIMIT, MARKUP, load_result, write_parent, write_run

REPORT_FILES = ["junit.xml", "report.html", "result.json", "summary.md"]
MARKDOWN_PARSER = MarkdownIt().enable(["table", "strikethrough"])
SYNTAX_FRAGMENTS = [*"\\`*_[]()<>|~&#!-+=.:; \n\x00\x1b1aé", "&amp;", "<b>", "1. ", "---", "]]>"]


def parse_markdown(text):
    """The types of the tokens other than text, and the content of all tokens."""
    tokens = [child for token in MARKDOWN_PARSER.parse(text) for child in token.children or [token]]
    return [token.type for token in tokens if token.type != "text"], [token.content for token in tokens]


def read_junit_cases(run_directory):
    return {case.get("name"): case[0] for case in ElementTree.parse(run_directory / "junit.xml").iter("testcase")}


def test_each_variant_and_host_gets_all_reports(tmp_path):
    variant = write_parent(tmp_path / "open", [write_run(tmp_path / "open" / "a")], {"b": "ssh: no route"})
    assert analyze_and_report(write_parent(tmp_path, [variant])).verdict == "inconclusive"
    assert all((path / name).exists() for path in (tmp_path, variant, variant / "a") for name in REPORT_FILES)
    suites = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert {suite.get("name"): suite.get("errors") for suite in suites} == {"small.open/a": "0", "small.open/b": "1"}


def test_moved_run_gives_identical_reports(lab_run, tmp_path):
    copy = shutil.copytree(lab_run[0], tmp_path / "copy", ignore=lambda *_: REPORT_FILES)
    assert main(["report", str(copy)]) == 0
    assert [name for name in REPORT_FILES if (copy / name).read_text() != (lab_run[0] / name).read_text()] == []


def test_reports_are_not_written_through_links(tmp_path):
    (user_file := tmp_path / "notes.txt").write_text("notes")
    run_directory = write_run(tmp_path / "run", deployed=DOUBLED_LIMIT)
    for name in (*REPORT_FILES, "violations.csv"):
        (run_directory / name).symlink_to(user_file)
    analyze_and_report(run_directory)
    assert (user_file.read_text(), load_result(run_directory).verdict) == ("notes", "fail")


def test_every_figure_has_a_label():
    assert set(FIGURE_LABELS) == set(get_args(Figure))


def test_reference_names_every_file_column_and_field(lab_run):
    documented = set(re.findall(r"`([\w.]+)/?`", (DATA / "docs/reference/reports.md").read_text()))
    files, columns = (
        [path.name for path in lab_run[0].iterdir()],
        pl.read_parquet_schema(lab_run[0] / "history.parquet"),
    )
    models = [model for model in vars(schema).values() if getattr(model, "__module__", "") == schema.__name__]
    fields = [name for model in models for name in getattr(model, "model_fields", ()) if name != "rows"]
    assert {
        *files,
        *columns,
        *fields,
        *FIGURE_LABELS,
        *(reason.name.lower() for reason in Reason),
    } - documented == set()


def test_junit_totals_agree_with_the_verdict(runs):
    for path in runs.values():
        root = ElementTree.parse(path / "junit.xml").getroot()
        verdict = "fail" if int(root.get("failures")) else "inconclusive" if int(root.get("errors")) else "pass"
        assert verdict == load_result(path).verdict, path.name


def test_junit_has_a_case_for_each_check_and_limit(runs):
    cases, limit_name = read_junit_cases(runs["markup"]), "limit api.user: 10 per minute"
    assert list(cases) == [*(check.name for check in load_result(runs["markup"]).checks), limit_name]
    assert [cases[name].tag for name in ("shared_limit", "per_proxy_limit", limit_name)] == [
        "failure",
        "skipped",
        "failure",
    ]
    assert read_junit_cases(runs["expected_failure"])[limit_name].text.startswith("fail, as expected")


@pytest.mark.parametrize("name", ["markup", "killed", "empty"])
def test_every_format_states_the_cause_of_the_verdict(runs, name, capsys):
    main(["report", str(runs[name])])
    result = load_result(runs[name])
    check = next(check for check in result.checks if check.verdict == result.verdict != "pass")
    outputs = [
        capsys.readouterr().out,
        " ".join(parse_markdown((runs[name] / "summary.md").read_text())[1]),
        " ".join([(case := read_junit_cases(runs[name])[check.name]).get("message"), case.text]),
    ]
    for output in ("".join(output.split()) for output in outputs):
        assert "".join(check.detail.split()) in output
        assert "".join(check.description.split()) in output


def test_markdown_has_the_verdict_and_a_row_for_each_host(runs):
    _, texts = parse_markdown((runs["fleet"] / "summary.md").read_text())
    row = texts.index("student-02.lab.example.org")
    assert "FAIL: small" in texts
    assert texts[row + 3 : row + 24 : 3] == ["fail", "0 of 1", "30", "20", "5", "5", "15"]


@given(st.lists(st.sampled_from(SYNTAX_FRAGMENTS), min_size=1, max_size=8).map("".join).filter(str.strip))
@example(MARKUP[:40])
@settings(max_examples=150)
def test_any_name_stays_text_in_markdown_and_xml(runs, name):
    def build_result(text):
        result = load_result(runs["small"])
        result.scenario, result.command, result.findings, result.limits = text, text, [text], []
        result.classes = {text: result.totals}
        result.proxies = {"envoy-a": result.classes}
        return result

    token_types, texts = parse_markdown(render_markdown(build_result(name)))
    assert token_types == parse_markdown(render_markdown(build_result("plain")))[0]
    assert {sanitize_text(name), f"PASS: {sanitize_text(name)}"} <= set(texts)
    assert ElementTree.fromstring(render_junit(build_result(name))).get("name") == sanitize_text(name)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0, "0 ms"), (0.00124, "1.2 ms"), (0.00999, "10 ms"), (0.25, "250 ms"), (0.9999, "1.0 s"), (3600, "3,600.0 s")],
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected
