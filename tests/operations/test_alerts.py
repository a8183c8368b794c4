"""Tests docs/alerts.yml with promtool, on series that are extrapolated from two scrapes of a real lab."""

import re
import subprocess

import pytest
import yaml

from ratelab.lab import faults
from ratelab.lab.http import fetch_url, send_request
from ratelab.lab.status import get_lab_status
from ratelab.paths import DATA
from support.limiter import format_series, parse_samples
from support.waiting import reserve_ports, wait_until

pytestmark = pytest.mark.requires("promtool", "prometheus-redis-exporter")

ALERTS, ON_CALL = DATA / "docs/alerts.yml", DATA / "docs/how-to/on-call.md"
REQUESTS_PER_SCRAPE = 40  # the scrape interval is assumed to be 30 s


@pytest.fixture(scope="module")
def exporter(bundled_fleet):
    (port,), (redis,) = reserve_ports(1), bundled_fleet.labs[0].get_services("redis")
    options = [f"-redis.addr=127.0.0.1:{redis.port}", f"-web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(["prometheus-redis-exporter", *options], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: fetch_url(f"http://127.0.0.1:{port}/metrics", 30))
            yield f"http://127.0.0.1:{port}/metrics"
        finally:
            process.kill()


@pytest.fixture
def scrape(lab, exporter):
    def scrape_metrics():
        urls = {"redis": exporter, "envoy-a": f"{lab.get_url(lab.get_services('envoy')[0], 'admin')}/stats/prometheus"}
        urls |= {
            limiter.name: f"{lab.get_url(limiter, 'metrics')}/metrics"
            for limiter in lab.get_services("ratelimit")
            if lab.get_pids(limiter)
        }
        return {
            format_series(sample.name, sample.labels | {"instance": instance}): sample.value
            for instance, url in urls.items()
            for sample in parse_samples(fetch_url(url, 30).text)
        }

    return scrape_metrics


@pytest.fixture
def measure_series(scrape, lab):
    """Return the initial value and the increase of each series, for a lab that receives one request repeatedly."""

    def measure_request(plan, path="/", between_scrapes=lambda: None):
        before = scrape()
        for _ in range(REQUESTS_PER_SCRAPE):
            send_request("GET", lab.listeners[0] + path, 30, headers={"x-plan": plan})
        between_scrapes()
        return {name: (before.get(name, 0), value - before.get(name, 0)) for name, value in scrape().items()}

    return measure_request


@pytest.fixture
def assert_firing(tmp_path):
    def check_alerts(series, *alerts, minute=10):
        used = set(re.findall(r"\w+", ALERTS.read_text()))
        inputs = [
            {"series": name, "values": f"{first:f}{step:+f}x{minute * 2}"}
            for name, (first, step) in series.items()
            if name.partition("{")[0] in used
        ]
        firing = {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
        }
        test = {"interval": "30s", "input_series": inputs, "promql_expr_test": [firing]}
        (file := tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [test]}))
        process = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    return check_alerts


def test_no_alert_fires_in_a_healthy_lab(measure_series, assert_firing):
    assert_firing(measure_series("open"))


@pytest.mark.parametrize("request_", [("shut", "/"), ("open", "/local")], ids=["global", "local"])
def test_rejections_alert_until_they_become_the_baseline(measure_series, assert_firing, request_):
    series = measure_series(*request_)
    assert_firing(series, "RateLimitUnusual429s")
    assert_firing(series, minute=70)


def test_redis_evictions_alert(lab, measure_series, assert_firing):
    def fill_redis():
        with lab.connect_redis(lab.get_services("redis")[0], timeout=30) as redis:
            for number in range(100):
                redis.set(f"filler-{number}", "x" * 100_000)
            redis.flushall()

    assert_firing(measure_series("open", between_scrapes=fill_redis), "RateLimitRedisEvicting")


def test_failing_closed_and_open_have_separate_alerts(lab, measure_series, assert_firing):
    faults.apply_fault(lab, "kill", "ratelimit")
    try:
        for failure_mode in ("closed", "open", "closed"):  # Envoy has no count of fail-opens until the first.
            lab.set_failure_mode(failure_mode)
            assert_firing(measure_series("open"), f"RateLimitFailing{failure_mode.title()}")
    finally:
        lab.set_failure_mode("open")
        lab.reset()


def test_fallback_alerts(lab, measure_series, assert_firing):
    faults.apply_fault(lab, "kill", "redis")
    try:
        assert_firing(measure_series("open"), "RateLimitFallback")
        assert "ratelimit is DEGRADED: fallback: unreachable" in get_lab_status(lab).problems
    finally:
        faults.repair_fault(lab, "redis")
    wait_until(lambda: not get_lab_status(lab).problems)


def test_each_alert_has_a_runbook_section():
    alerts = [rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"] if "alert" in rule]
    assert re.findall("(?m)^## (.+)", ON_CALL.read_text()) == [rule["alert"] for rule in alerts]
    for rule in alerts:
        assert rule["annotations"]["runbook"] == f"docs/how-to/on-call.md#{rule['alert'].lower()}"


def test_the_documented_metrics_exist(measure_series):
    documented = set(re.findall(r"[`(]((?:envoy|ratelab|ratelimit|redis)_\w+)(?![\w*])", ON_CALL.read_text()))
    exposed = {series.partition("{")[0] for series in measure_series("open")}
    assert len(documented) > 10
    assert documented - exposed <= {"ratelimit_service_should_rate_limit_error"}  # absent until the first error
