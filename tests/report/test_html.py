"""`report.html` in Chromium. `open_page` fails on a script error, and on any network request."""

import itertools
import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from playwright.sync_api import expect

from ratelab.report import write_reports
from ratelab.report.summary import describe_run
from ratelab.storage.result import Check, OutcomeCounts
from support import hosts
from support.browser import PHONE, has_horizontal_overflow, launch_chromium, open_page
from support.command import TIMEOUT_FLAGS, run_ratelab
from support.envoy import build_listener
from support.envoy_config import HEADERS, build_global_filter, build_header_action, build_rate_limit, build_route
from support.limiter import avoid_window_boundary, get_upstream_command
from support.sample_runs import MARKUP, load_result, write_run

RULES = {"domain": "edge", "descriptors": [{"key": "user", "rate_limit": {"unit": "day", "requests_per_unit": 5}}]}
RATE_LIMIT = build_rate_limit(build_header_action("x-user", "user"))
SCENARIO = {
    "rules": RULES,
    "routes": [{"prefix": "/", "rate_limits": [RATE_LIMIT]}],
    "traffic": {"requests": 12, "timeout": "60s", "mix": {"users": {"headers": {"x-user": "ann"}}}},
}
A4_CONTENT_SIZE = {"width": 703, "height": 1030}  # In CSS pixels, inside margins of 12 mm.
HAS_COLOR = """() => {
  const canvas = document.querySelector("canvas");
  const rgb = getComputedStyle(canvas).getPropertyValue("--allowed").match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
  const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.some((_, offset) => offset % 4 === 0 && rgb.every((value, i) => Math.abs(data[offset + i] - value) < 3));
}"""
GET_TEXT_BOXES = """(elements) => elements.map((element) => {
  const range = new Range();
  range.selectNodeContents(element);
  return range.getBoundingClientRect().toJSON();
})"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser):
    return lambda path, **options: open_page(browser, get_url(path), **options)


@pytest.fixture
def run_scenario(tmp_path):
    """Runs `SCENARIO` with the real command, and returns its run directory."""

    def run(*flags, exit_code=0, name="run"):
        (tmp_path / "scenario.yaml").write_text(json.dumps(SCENARIO))
        avoid_window_boundary(86400, margin=60)
        process = run_ratelab("run", "scenario.yaml", *flags, "--out", name, cwd=tmp_path)
        assert process.returncode == exit_code, process.stdout + process.stderr
        return tmp_path / name

    return run


def get_url(run_directory):
    return (run_directory / "report.html").as_uri()


def get_texts(page, selector):
    return page.locator(selector).all_inner_texts()


def test_lab_run_has_the_verdict_first_and_then_the_details(open_report, lab_run):
    result = load_result(lab_run[0])
    with open_report(lab_run[0], offline=True) as page:
        verdict, *sections = get_texts(page, "h2")
        assert verdict == "PASS 1 of 2 limits verified, but 145 requests were admitted beyond quota."
        assert sections == ["Traffic", "Limits", "Faults", "Alerts", "Latency", "Redis", "Checks", "Stack", "Command"]
        assert get_texts(page, ".verdict > p") == describe_run(result)
        assert get_texts(page, ".per_proxy b") == ["2", "2"]
        assert get_texts(page, "[aria-label^='Admitted beyond quota'] tbody tr > *") == [MARKUP, "edge.user", "145"]
        assert sorted(get_texts(page, ".coverage .badge")) == ["not exercised", "verified"]
        text = page.locator("main").inner_text()
        check_texts = [text for check in result.checks for text in (check.detail, check.description.replace("`", ""))]
        for expected in (*check_texts, *result.versions.values(), "Granted again: quota", "Counted late: requests"):
            assert expected in text
        assert page.locator("pre").inner_text() == result.command


def test_target_run_passes_and_is_inconclusive_once_the_quota_is_spent(open_report, run_scenario, deployment):
    listener = build_listener([build_route("/", RATE_LIMIT)], [build_global_filter("edge", **HEADERS)])
    proxy = deployment.start_envoy(listener, deployment.start_limiter(RULES).grpc_port)
    with open_report(run_scenario("--target", proxy.urls[0])) as page:
        assert "against an external deployment" in page.locator("header").inner_text()
        assert get_texts(page, ".verdict h2") == ["PASS 1 of 1 limits verified."]
        assert get_texts(page, ".figures dd") == ["12", "5", "7", "0"]
    with open_report(run_scenario("--target", proxy.urls[0], exit_code=3, name="second")) as page:
        assert get_texts(page, ".verdict h2") == [
            "INCONCLUSIVE Check limit_exercised was inconclusive; 0 of 1 limits verified."
        ]
        assert "its quota was spent before the run" in page.locator(".verdict").inner_text()
        assert get_texts(page, ".coverage .badge") == ["not verified"]


def test_upstream_run_names_its_engine(open_report, run_scenario):
    with open_report(run_scenario(TIMEOUT_FLAGS[0], "--ratelimit", *get_upstream_command())) as page:
        assert "against envoyproxy/ratelimit" in page.locator("header").inner_text()
        assert get_texts(page, ".verdict h2") == ["PASS 1 of 1 limits verified."]
        assert get_texts(page, ".figures dd") == ["12", "5", "7", "0"]


@pytest.mark.skipif(bool(hosts.get_skip_reason()), reason=str(hosts.get_skip_reason()))
def test_multi_host_run_has_a_row_and_a_report_for_each_host(open_report, run_scenario, tmp_path):
    with hosts.start_network([hosts.DEBIAN_12] * 2) as network:
        inventory = network.write_inventory(tmp_path / "inventory.ini", {"labs": network.machines})
        run_directory = run_scenario(*TIMEOUT_FLAGS, "-i", inventory)
    with open_report(run_directory) as page:
        assert get_texts(page, ".verdict h2") == ["PASS Both runs passed; 2 of 2 limits verified."]
        rows = [row.split()[:8] for row in get_texts(page, ".verdict tbody tr")]
        assert rows == [[name, "pass", "1", "of", "1", "12", "5", "7"] for name in ("host1", "host2")]
        assert page.get_by_role("link").last.evaluate("link => link.href") == get_url(run_directory / "host2")
    with open_report(run_directory / "host2") as page:
        assert "host2" in page.locator(".tier.envoy").inner_text()


def test_violating_requests_are_listed(open_report, runs):
    rows = pl.read_csv(runs["markup"] / "violations.csv").filter(check="shared_limit")["row"]
    with open_report(runs["markup"]) as page:
        assert sorted(map(int, get_texts(page, "[aria-label$='shared_limit'] tbody th"))) == sorted(rows)
    assert len(rows) > 3


def test_unknown_check_is_rendered_from_its_description(open_report, runs, tmp_path):
    result = load_result(runs["small"])
    result.verdict = "fail"
    result.checks.append(Check(name="new_check", description="The new rule holds.", verdict="fail", detail="it broke"))
    (write_run(tmp_path) / "history.parquet").write_bytes((runs["small"] / "history.parquet").read_bytes())
    write_reports(result, tmp_path)
    with open_report(tmp_path) as page:
        assert get_texts(page, ".verdict dd") == ["new_check: it broke. To pass: The new rule holds."]


def test_overlapping_faults_keep_their_labels(open_report, runs):
    bands = [{"label": f"freeze ratelimit-{index}", "from": index / 2, "to": None} for index in range(6)]
    chart = {"times": [0, 3], "rates": {"allowed": [1, 1]}, "faults": bands}
    with open_report(runs["empty"], viewport=PHONE) as page:
        page.evaluate("(data) => new OutcomeChart(document.querySelector('header')).show(data)", chart)
        expect(labels := page.locator(".fault-labels span")).to_have_text([band["label"] for band in bands])
        boxes = labels.evaluate_all(GET_TEXT_BOXES)
    assert all(box["left"] >= 0 and box["right"] <= PHONE["width"] for box in boxes)
    assert all(first["bottom"] <= second["top"] for first, second in itertools.pairwise(boxes))


def test_rollout_shows_the_activation(open_report, runs):
    with open_report(runs["rollout"]) as page:
        chart_count = page.locator("figure").count()
        expect(page.locator(".fault-labels span")).to_have_text(["new rules activated"] * chart_count)
        assert {"20 per hour until 2.1 s, global", "120 per hour from 2.1 s, global"} <= set(get_texts(page, "h3"))


def test_printed_comparison_fits_a4(open_report, tmp_path, runs):
    shutil.copytree(runs["fleet"], tmp_path, dirs_exist_ok=True)
    result = load_result(tmp_path)
    for run in result.parts.values():
        run.totals = OutcomeCounts(**dict.fromkeys(OutcomeCounts.model_fields, 1_000_000))
    write_reports(result, tmp_path)
    with open_report(tmp_path, viewport=A4_CONTENT_SIZE) as page:
        page.emulate_media(media="print")
        boxes = page.locator("th, td").evaluate_all(GET_TEXT_BOXES)
        assert page.locator(".verdict thead th").count() >= 13
        assert max(box["right"] for box in boxes) <= A4_CONTENT_SIZE["width"]
        assert page.locator("details:not([open])").count() == 0


def test_charts_follow_the_color_scheme(open_report, runs):
    with open_report(runs["small"], color_scheme="light") as page:
        colors = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.wait_for_function(HAS_COLOR)
            colors.add(page.evaluate("getComputedStyle(document.body).getPropertyValue('--allowed')"))
        assert len(colors) == 2


def test_arrow_keys_move_the_chart_cursor(open_report, runs):
    with open_report(runs["small"]) as page:
        for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator(".u-value")).to_have_text(["at 0.04 s", "1", "0", ""])


def test_markup_stays_text(open_report, runs):
    with open_report(runs["markup"]) as page:
        assert page.locator("h1").inner_text() == MARKUP
        assert f"{MARKUP} admitted 20" in page.locator(".verdict").inner_text()
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_every_report_is_small_draws_its_charts_and_fits_a_phone(open_report, runs):
    for name, path in runs.items():
        with open_report(path, viewport=PHONE) as page:
            chart_count = page.locator("[data-chart]").count()
            assert page.locator("canvas").count() == chart_count, name
            assert (chart_count == 0) == (name in ("empty", "unreachable")), name
            assert not has_horizontal_overflow(page), name
        assert (path / "report.html").stat().st_size < 150_000, name


def test_numbers_need_no_script(open_report, runs):
    with open_report(runs["small"], java_script_enabled=False) as page:
        assert get_texts(page, ".figures dd") == ["30", "10", "20", "0"]


def test_comparison_links_to_each_report_and_charts_latency(browser, runs, ratelab):
    assert ratelab("compare", runs["small"], runs["fleet"]).code == 1
    with open_page(browser, Path("comparison.html").absolute().as_uri()) as page:
        assert get_texts(page, ".latency tbody th")[:2] == ["small", "fleet/student-01.lab.example.org"]
        links = page.get_by_role("link").evaluate_all("links => links.map((link) => link.href)")
    assert links[:2] == [get_url(runs["small"]), get_url(runs["fleet"] / "student-01.lab.example.org")]
