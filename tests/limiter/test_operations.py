"""Startup, shutdown, rule reloads, logs and metrics."""

import json
import re
import shutil
import socket
import subprocess
import time
from importlib.metadata import version

import psutil
import pytest

from ratelab import rules
from ratelab.algorithms.counters import COUNTERS
from ratelab.errors import InputError
from ratelab.limiter.metrics import MAX_LABEL_SETS, RuleMetricsRegistry
from ratelab.limiter.requests import MAX_MESSAGE_BYTES
from ratelab.limiter.settings import Settings
from support.limiter import BUNDLED, Limiter, build_limit_request
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import wait_until

RULES = format_rule_file(f"key: user, {format_hourly_limit(1)}")


@pytest.fixture
def create_limiter(tmp_path):
    return lambda rules=RULES, **environment: Limiter(tmp_path, rules, BACKEND_TYPE="memory", **environment)


@pytest.mark.parametrize(
    "setting",
    [
        "BACKEND_TYPE=memcache",
        "REDIS_TYPE=ring",
        "CONFIG_TYPE=GRPC_XDS_DELTA",
        "EXTRA_TAGS=s3cret",
        "SHADOW_MODE=maybe",
        "PORT=http",
        "REDIS_COMMAND_TIMEOUT=100",
        "REDIS_URL=127.0.0.1:6379",
        "REDIS_URL=redis://:s3cret@host:6379/two",
        "REDIS_URL=:s3cret@host:6379",
        "WORKERS=2 FALLBACK_TO_MEMORY=true",
    ],
)
def test_an_unsupported_setting_is_rejected_by_name(setting):
    with pytest.raises(InputError, match=f"^{setting.partition('=')[0]}: ") as raised:
        Settings(dict(pair.split("=") for pair in setting.split()))
    assert "s3cret" not in str(raised.value)


def test_listens_on_loopback_warns_of_ignored_settings_and_exits_on_sigterm(create_limiter):
    with create_limiter(HOST="", GRPC_HOST="", DEBUG_HOST="", REDIS_POOL_SIZE=4, LOG_FORMAT="json") as limiter:
        sockets = psutil.Process(limiter.process.pid).net_connections()
        assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
        limiter.process.terminate()
        assert limiter.process.wait(30) == 0
    warnings = [line for line in map(json.loads, limiter.stderr.read_text().splitlines()) if "@message" in line]
    assert [line["@message"] for line in warnings] == ["REDIS_POOL_SIZE has no effect on this limiter"]


@pytest.mark.parametrize(("files", "message"), [({}, "holds no rule file"), ("domian: a", "rules.yaml:1: domian")])
def test_invalid_or_missing_rules_fail_startup_and_check(create_limiter, files, message):
    limiter = create_limiter(files)
    check = subprocess.run([*BUNDLED, "--check", limiter.config], capture_output=True, text=True)
    assert limiter.spawn().wait(30) == check.returncode == 2
    assert message in check.stderr
    assert check.stderr == limiter.stderr.read_text()


def test_a_port_in_use_fails_startup(create_limiter):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as occupied:
        limiter = create_limiter(GRPC_PORT=occupied.getsockname()[1])
        assert limiter.spawn().wait(30) == 2
    assert "GRPC_PORT: cannot listen: Address already in use" in limiter.stderr.read_text()


def test_a_reload_keeps_counts_and_an_invalid_file_keeps_the_rules(create_limiter):
    with create_limiter() as limiter:
        assert limiter.send_requests(2, user="a") == [200, 429]
        limiter.write(format_rule_file(f"key: user, {format_hourly_limit(3)}"))
        digest = rules.load_rules([limiter.config]).digest
        wait_until(lambda: limiter.get_runtime()["rules"]["digest"] == digest)
        assert limiter.send_requests(2, user="a") == [200, 429]
        assert digest in subprocess.check_output([*BUNDLED, "--check", limiter.config / "rules.yaml"], text=True)

        limiter.write("domain: [")
        assert "YAML syntax" in wait_until(lambda: limiter.get_runtime()["rules"]["error"])
        assert limiter.get_health() == (200, "DEGRADED: rules: the files on disk were refused")
        metrics = limiter.get_metrics()
        assert metrics["ratelimit_service_config_load_error"] == metrics["ratelab_rules_stale"] == 1
        assert limiter.send_requests(4, user="b") == [200, 200, 200, 429]

        shutil.rmtree(limiter.config)
        wait_until(lambda: "cannot be read" in limiter.get_runtime()["rules"]["error"])
        limiter.config.mkdir()
        limiter.write(RULES)
        limiter.wait_healthy()


def test_a_key_created_by_a_shorter_window_is_renewed(tmp_path, redis):
    key = f"edge_user_a_{int(time.time()) // 3600 * 3600}"
    redis.client.set(key, 1, ex=60)
    with Limiter(tmp_path, RULES, EXPIRATION_JITTER_MAX_SECONDS=0, **redis.environment) as limiter:
        limiter.wait_healthy()
        assert limiter.send_requests(1, user="a") == [429]
    assert 3500 < redis.client.ttl(key) <= 3660


def test_a_key_outlives_its_window_for_delayed_requests(tmp_path, redis):
    rules = format_rule_file("key: user, rate_limit: {unit: minute, requests_per_unit: 1}")
    with Limiter(tmp_path, rules, EXPIRATION_JITTER_MAX_SECONDS=0, **redis.environment) as limiter:
        limiter.wait_healthy()
        limiter.send_requests(1, user="a")
    (key,) = redis.client.keys()
    window_end = int(key.rpartition("_")[2]) + 60
    assert redis.client.pexpiretime(key) >= (window_end + 60) * 1000 - 1


def test_clock_offset_shifts_the_clock_and_the_windows(tmp_path, redis):
    with Limiter(tmp_path, RULES, CLOCK_OFFSET="-2h", **redis.environment) as limiter:
        limiter.wait_healthy()
        before = time.time()
        assert before <= limiter.get_runtime()["time"] + 7200 <= time.time()
        limiter.send_requests(1, user="a")
    assert redis.client.keys("*") == [f"edge_user_a_{int(before) // 3600 * 3600 - 7200}"]


def test_the_decision_log_has_one_line_per_decision_and_no_descriptor_values(create_limiter):
    with create_limiter(DECISION_LOG=True) as limiter:
        limiter.send_requests(2, user="s3cret")
        limiter.send_requests(1, other="s3cret")
        wait_until(lambda: limiter.stdout.read_text().count("\n") == 3)
    allow, deny, unlimited = limiter.stdout.read_text().splitlines()
    details = r'time=[\d.]+ rule="edge.user" counter=[0-9a-f]{6} remaining=0 reset=[\d.]+s store=memory'
    assert re.fullmatch(f"ALLOW {details}", allow)
    assert re.fullmatch(f"DENY {details}", deny)
    assert re.fullmatch(r"ALLOW time=[\d.]+", unlimited)


def test_labels_contain_descriptor_values_only_with_detailed_metric(create_limiter):
    with create_limiter(
        format_rule_file(
            f"key: user, shadow_mode: true, {format_hourly_limit(1)}",
            f"key: team, detailed_metric: true, {format_hourly_limit(1)}",
        )
    ) as limiter:
        limiter.send_requests(3, user="s3cret", team='a"\n')
        limiter.send_requests(1, domain="s3cret", user="a")
        override = {"entries": [{"key": "user", "value": "s3cret"}], "limit": {"unit": "DAY"}}
        limiter.post_json({"domain": "edge", "descriptors": [override]})
        metrics, page = limiter.get_metrics(), limiter.get(limiter.metrics_port, "/metrics").text
    assert "s3cret" not in page
    assert (
        metrics['ratelab_decisions_total{decision="would_deny",reason="over_limit",rule="edge.user",store="memory"}']
        == 2
    )
    assert metrics['ratelimit_service_rate_limit_over_limit{domain="edge",key1="team_a"\n"}'] == 2
    assert metrics['ratelab_unmatched_total{reason="unknown_domain"}'] == 1


@pytest.mark.requires("promtool")
def test_promtool_objects_only_to_the_names_of_upstream_counters(create_limiter):
    with create_limiter() as limiter:
        limiter.send_requests(2, user="a")
        page = limiter.get(limiter.metrics_port, "/metrics").text
    findings = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True).stderr
    counters = re.findall(r"# TYPE (ratelimit_\w+) counter", page)
    assert len(counters) == 11
    expected = [f'{name} counter metrics should have "_total" suffix' for name in counters]
    assert sorted(findings.splitlines()) == sorted(expected)


def test_the_number_of_label_sets_is_bounded():
    registry = RuleMetricsRegistry(0.8)
    names = {
        registry.get_metrics(f"edge.user_{number}", "redis", overflow_label="edge.user").label
        for number in range(MAX_LABEL_SETS + 100)
    }
    assert len(names) == MAX_LABEL_SETS + 1


def test_json_rejects_invalid_requests(create_limiter):
    with create_limiter() as limiter:
        url = f"http://127.0.0.1:{limiter.port}/json"
        bodies = (b"", b"{", b"[1]", b"\xff", b'{"domian": 1}', b"[" * 50_000, b'{"domain": "\\ud800"}')
        assert {limiter.http.post(url, data=body).status_code for body in bodies} == {400}
        assert limiter.post_json(build_limit_request(user="x" * MAX_MESSAGE_BYTES)).status_code == 413


def test_metadata_of_admitting_rules_is_merged_recursively(create_limiter):
    limits = {"a": 1, "b": 1, "c": 0}
    descriptors = [
        f"key: {key}, metadata: {{m: {{first: {key}, {key}: 1}}}}, {format_hourly_limit(number)}"
        for key, number in limits.items()
    ]
    with create_limiter(format_rule_file(*descriptors), RESPONSE_DYNAMIC_METADATA=True) as limiter:
        response = limiter.post_json(build_limit_request(a="x", b="x", c="x")).json()
    assert response["dynamicMetadata"]["metadata"] == {"m": {"first": "a", "a": 1, "b": 1}}


def test_version_flag_prints_the_package_version():
    assert subprocess.check_output([*BUNDLED, "--version"], text=True) == f"ratelab-limiter {version('ratelab')}\n"


def test_rule_text_cannot_start_a_log_line(create_limiter):
    with create_limiter() as limiter:
        limiter.write('"first\\nsecond": 1')
        wait_until(lambda: "is not a key" in limiter.stderr.read_text())
    assert r"first\nsecond is not a key" in limiter.stderr.read_text()


@pytest.mark.parametrize("backend", ["redis", "memory"])
def test_the_largest_hits_addend_gets_a_decision(backend, tmp_path, redis):
    descriptors = [
        f"key: {algorithm}, rate_limit: {{algorithm: {algorithm}, unit: year, requests_per_unit: 1, "
        + ("max_delay: 1s}" if algorithm == "leaky_bucket" else "}")
        for algorithm in COUNTERS
    ]
    with Limiter(tmp_path, format_rule_file(*descriptors), BACKEND_TYPE=backend, **redis.environment) as limiter:
        limiter.wait_healthy()
        for algorithm in COUNTERS:
            request = build_limit_request(**{algorithm: "a"})
            request["descriptors"][0]["hitsAddend"] = str(2**64 - 1)
            first_status = 200 if algorithm == "leaky_bucket" else 429  # an empty queue admits any cost
            assert [limiter.post_json(request).status_code for _ in range(2)] == [first_status, 429], algorithm
