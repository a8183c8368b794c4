"""`ratelab run --target`, against Envoys configured by hand on loopback."""

import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
import requests

from support.envoy import build_direct_route, build_listener, start_envoy
from support.envoy_config import (
    HEADERS,
    ON,
    build_bucket,
    build_global_filter,
    build_header_action,
    build_local_filter,
    build_local_override,
    build_rate_limit,
    build_route,
    build_rule,
    get_connection_manager,
    get_virtual_hosts,
    write_config,
)
from support.limiter import build_limit_request
from support.waiting import reserve_ports, wait_until

DATA = Path(__file__).parents[1] / "importer/data"
PLAN = build_rate_limit(build_header_action("x-plan", "plan"))
RULES = {"domain": "edge", "descriptors": [build_rule("plan", "free", 5)]}
SCENARIO = {
    "rules": RULES,
    "routes": [{"prefix": "/local", "token_bucket": build_bucket(2)}, {"prefix": "/", "rate_limits": [PLAN]}],
    "traffic": {
        "requests": 24,
        "timeout": "60s",
        "mix": {"free": {"headers": {"x-plan": "free"}}, "local": {"path": "/local"}},
    },
}
ROUTES = [
    build_route("/local", per_filter=build_local_override(token_bucket=build_bucket(2), **ON)),
    build_route("/", PLAN),
]
REMOTE = "http://192.0.2.1:8080"  # Nothing is sent to it: each test ends at an error or a dry run.


def build_edge(routes=ROUTES, tls=None, **settings):
    return build_listener(routes, (build_local_filter(), build_global_filter("edge", **settings)), tls)


def run_target(ratelab, proxies, *flags, admin=True, scenario=SCENARIO):
    addresses = [word for proxy in proxies for word in ("--target", proxy.urls[0], *["--admin", proxy.admin] * admin)]
    return ratelab("run", write_config("scenario.yaml", scenario), *addresses, *flags, "--out", "run")


def suppress_envoy_headers(listener):
    get_connection_manager(listener)["http_filters"][-1]["typed_config"]["suppress_envoy_headers"] = True


def use_quota(proxy, count):
    for _ in range(count):
        requests.get(proxy.urls[0], headers={"x-plan": "free"}, timeout=60)


def test_two_envoys_pass_with_quota_already_spent_in_part(deployment, ratelab):
    limiter = deployment.start_limiter(RULES)
    proxies = [deployment.start_envoy(build_edge(**HEADERS), limiter.grpc_port) for _ in "ab"]
    use_quota(proxies[0], 2)
    command = run_target(ratelab, proxies)
    assert command.code == 0, command.text
    assert {name: counts["allowed"] for name, counts in command.result["classes"].items()} == {"free": 3, "local": 4}
    assert [name for name, verdict in command.checks.items() if verdict != "pass"] == [
        "failure_posture",
        "events_applied",
        "expect",
    ]
    assert (command.result["engine"], command.result["faults"], command.findings) == ("external", [], "")
    assert deployment.redis.client.mget(deployment.redis.client.keys()) == ["14"]


def test_without_any_of_envoys_headers_outcomes_follow_from_the_status(deployment, ratelab):
    listener = build_edge(disable_x_envoy_ratelimited_header=True)
    suppress_envoy_headers(listener)
    proxy = deployment.start_envoy(listener, deployment.start_limiter(RULES).grpc_port)
    command = run_target(ratelab, [proxy], admin=False)
    assert command.code == 0, command.text
    assert (command.result["totals"]["allowed"], command.result["totals"]["limited"]) == (7, 17)
    skipped = {check["name"]: check["detail"] for check in command.result["checks"] if check["verdict"] == "skipped"}
    assert "enable_x_ratelimit_headers" in skipped["one_counter"]
    assert "--admin" in skipped["no_silent_fail_open"]
    assert "--admin" in skipped["books_balance"]
    assert command.checks["shared_limit"] == "pass"


@pytest.mark.parametrize("settings", [{}, HEADERS])
def test_a_local_buckets_own_limit_headers_are_not_taken_for_the_limiters(settings, deployment, ratelab):
    routes = [build_route("/", PLAN, per_filter=build_local_override(token_bucket=build_bucket(100), **ON, **HEADERS))]
    limiter = deployment.start_limiter(RULES)
    proxies = [deployment.start_envoy(build_edge(routes, **settings), limiter.grpc_port) for _ in "ab"]
    both = [{"prefix": "/", "rate_limits": [PLAN], "token_bucket": build_bucket(100)}]
    command = run_target(ratelab, proxies, "--set", "traffic.mix.local=", scenario=SCENARIO | {"routes": both})
    assert (command.code, command.result["totals"]["allowed"], command.findings) == (0, 5, ""), command.text


def test_other_clients_of_the_same_counter_do_not_fail_it(deployment, ratelab):
    rules = {"domain": "edge", "descriptors": [build_rule("plan", "free", 10_000)]}
    limiter = deployment.start_limiter(rules)
    proxy = deployment.start_envoy(build_edge(**HEADERS), limiter.grpc_port)

    def exhaust_quota():
        wait_until(lambda: proxy.get_stat("cluster.echo.ratelimit.ok"), timeout=120)
        limiter.post_json(build_limit_request(plan="free") | {"hitsAddend": 10_000})

    with ThreadPoolExecutor() as pool:
        pool.submit(exhaust_quota)
        command = run_target(
            ratelab, [proxy], "--set", "traffic.requests=1500", admin=False, scenario=SCENARIO | {"rules": rules}
        )
    assert (command.code, command.checks["no_false_refusal"]) == (3, "inconclusive"), command.text


def test_limiters_that_do_not_share_a_counter_fail(deployment, ratelab):
    limiters = [deployment.start_limiter(RULES, CACHE_KEY_PREFIX=prefix) for prefix in "ab"]
    command = run_target(
        ratelab, [deployment.start_envoy(build_edge(**HEADERS), limiter.grpc_port) for limiter in limiters]
    )
    assert (command.code, command.checks["shared_limit"], command.checks["one_counter"]) == (1, "fail", "fail")
    assert "key prefix" in command.findings


@pytest.mark.parametrize("replies", [{}, {"body_format": {"json_format": {"status": "%RESPONSE_CODE%"}}}])
def test_a_proxy_that_fails_closed_is_distinguished_from_one_that_fails_open_and_proves_no_limit(
    replies, deployment, ratelab
):
    closed = build_edge(failure_mode_deny=True)
    get_connection_manager(closed)["local_reply_config"] = replies
    command = run_target(ratelab, [deployment.start_envoy(closed, *reserve_ports(1))], "--set", "lab.on_failure=closed")
    assert (command.result["classes"]["free"]["failed_closed"], command.checks["failure_posture"]) == (12, "pass")
    assert (command.code, command.checks["limit_exercised"]) == (3, "inconclusive")


def test_a_deployed_limit_that_differs_from_the_rules_fails(deployment, ratelab):
    rules = {"domain": "edge", "descriptors": [build_rule("plan", "free", 600, "hour")]}
    proxy = deployment.start_envoy(build_edge(**HEADERS), deployment.start_limiter(rules).grpc_port)
    for number, (limit, unit) in enumerate([(60, "hour"), (600, "day")]):
        declared = {"domain": "edge", "descriptors": [build_rule("plan", "free", limit, unit)]}
        command = run_target(ratelab, [proxy], scenario=SCENARIO | {"rules": declared})
        assert (command.code, command.checks["deployed_limit"]) == (1, "fail"), command.text
        Path("run").rename(f"run-{number}")


@pytest.mark.parametrize(("plan", "codes"), [("free", [0, 3]), ("free-{run}", [0, 0])])
def test_a_quota_that_was_spent_before_the_run_is_inconclusive(plan, codes, deployment, ratelab):
    rules = {"domain": "edge", "descriptors": [build_rule("plan", "free*", 5)]}
    proxy = deployment.start_envoy(build_edge(**HEADERS), deployment.start_limiter(rules).grpc_port)
    traffic = SCENARIO["traffic"] | {"mix": {"free": {"headers": {"x-plan": plan}}}}
    for number, code in enumerate(codes):
        command = run_target(ratelab, [proxy], scenario=SCENARIO | {"rules": rules, "traffic": traffic})
        assert (command.code, "spent before the run" in " ".join(command.text.split())) == (code, code == 3), (
            command.text
        )
        Path("run").rename(f"run-{number}")


@pytest.mark.parametrize("is_described", [True, False])
def test_another_rate_limited_status_without_its_header(is_described, deployment, ratelab):
    listener = build_edge(rate_limited_status={"code": 503}, disable_x_envoy_ratelimited_header=True, **HEADERS)
    proxy = deployment.start_envoy(listener, deployment.start_limiter(RULES).grpc_port)
    target = {
        "rate_limited_status": 503,
        "disable_x_envoy_ratelimited_header": True,
        "enable_x_ratelimit_headers": True,
    }
    command = run_target(ratelab, [proxy], scenario=SCENARIO | ({"target": target} if is_described else {}))
    reasons = command.result["reasons"]
    assert (command.code, reasons["unknown_limit" if is_described else "unknown"]) == (0 if is_described else 3, 7), (
        command.text
    )


@pytest.mark.parametrize("is_described", [True, False])
@pytest.mark.parametrize("settings", [{}, HEADERS])
@pytest.mark.parametrize("status", [429, 500])
def test_the_apis_own_errors_behind_suppressed_headers(status, settings, is_described, deployment, ratelab):
    listener = build_edge(**settings)
    suppress_envoy_headers(listener)
    with start_envoy(
        build_listener([{"match": {"prefix": "/"}, "direct_response": {"status": status}}])
    ) as failing_api:
        deployment.api = failing_api.urls[0]
        proxy = deployment.start_envoy(listener, deployment.start_limiter(RULES).grpc_port)
        target = {"suppress_envoy_headers": True, "enable_x_ratelimit_headers": bool(settings)}
        command = run_target(ratelab, [proxy], scenario=SCENARIO | ({"target": target} if is_described else {}))
    is_ambiguous = status == 500 and not settings and not is_described
    assert (command.code, command.result["classes"]["free"]["limited"]) == (3 if is_ambiguous else 0, 7), command.text


@pytest.mark.parametrize("is_described", [True, False])
def test_a_route_whose_limit_headers_are_off(is_described, deployment, ratelab):
    rules = {"domain": "edge", "descriptors": [build_rule("plan", "free", 5), build_rule("plan", "pro", 5)]}
    unmarked = PLAN | {"x_ratelimit_option": "OFF"}
    listener = build_edge([build_route("/off", unmarked), build_route("/", PLAN)], **HEADERS)
    proxy = deployment.start_envoy(listener, deployment.start_limiter(rules).grpc_port)
    routes = [
        {"prefix": "/off", "rate_limits": [unmarked if is_described else PLAN]},
        {"prefix": "/", "rate_limits": [PLAN]},
    ]
    mix = {"free": {"headers": {"x-plan": "free"}}, "pro": {"path": "/off", "headers": {"x-plan": "pro"}}}
    scenario = {"rules": rules, "routes": routes, "traffic": SCENARIO["traffic"] | {"mix": mix}}
    scenario |= {"target": {"enable_x_ratelimit_headers": True}} if is_described else {}
    command = run_target(ratelab, [proxy], scenario=scenario, admin=not is_described)
    assert (command.code, command.result["reasons"]) == (0, {"within_limit": 5, "unmarked": 5, "global": 14}), (
        command.text
    )


def test_requests_that_no_virtual_host_takes_are_not_admissions(deployment, ratelab):
    named = build_edge(**HEADERS)
    get_virtual_hosts(named)[0]["domains"] = ["shop.example"]
    command = run_target(ratelab, [deployment.start_envoy(named, deployment.start_limiter(RULES).grpc_port)])
    assert (command.code, command.result["reasons"]) == (3, {"turned_away": 24}), command.text
    assert "24 requests got 404" in command.text


def test_an_outage_that_others_cause_is_found_and_measured(deployment, ratelab):
    limiter = deployment.start_limiter(RULES)
    proxy = deployment.start_envoy(build_edge(**HEADERS), limiter.grpc_port)

    def stop_limiter():
        wait_until(lambda: proxy.get_stat("cluster.echo.ratelimit.over_limit"), timeout=120)
        limiter.process.kill()

    with ThreadPoolExecutor() as pool:
        pool.submit(stop_limiter)
        command = run_target(ratelab, [proxy], "--set", "traffic.requests=1500")
    (outage,) = command.result["faults"]
    assert outage["action"] == "outage"
    assert (
        outage["failed_open"]
        == outage["over_quota"]
        == proxy.get_stat("cluster.echo.ratelimit.failure_mode_allowed")
        > 0
    )
    assert (command.code, command.checks["no_silent_fail_open"], command.checks["shared_limit"]) == (1, "fail", "pass")


@pytest.mark.parametrize(("unit", "settings"), [("second", HEADERS), ("second", {}), ("day", HEADERS)])
def test_a_limiter_whose_clock_is_off_is_not_failed(unit, settings, deployment, ratelab):
    rules, clock_offset = (
        {"domain": "edge", "descriptors": [build_rule("plan", "free", 20, unit)]},
        7.4 if unit == "day" else 0.4,
    )
    proxy = deployment.start_envoy(
        build_edge(**settings), deployment.start_limiter(rules, CLOCK_OFFSET=f"{clock_offset}s").grpc_port
    )
    traffic = {"rate": "100/s", "duration": "2.2s", "timeout": "60s", "mix": {"free": {"headers": {"x-plan": "free"}}}}
    command = run_target(ratelab, [proxy], scenario=SCENARIO | {"rules": rules, "traffic": traffic})
    assert "fail" not in command.checks.values(), command.text
    assert command.checks["shared_limit"] == command.checks["no_false_refusal"] == "pass"
    offset, error = json.loads(Path("run/run.json").read_text())["clocks"]["ratelimit"]
    assert abs(offset - clock_offset) <= error or (unit == "second" and abs(offset + 1 - clock_offset) <= error)


def test_https_carries_the_users_headers_and_the_run_directory_does_not(deployment, ratelab, tmp_path, monkeypatch):
    pair = tmp_path / "certificate.pem", tmp_path / "key.pem"
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    openssl += " -addext subjectAltName=DNS:localhost"
    subprocess.run([*openssl.split(), "-out", pair[0], "-keyout", pair[1]], check=True, capture_output=True)
    expected = {":authority": "hidden.example", "authorization": "Bearer t0p-s3cret", "cookie": "id=c00kie-jar"}
    by_token = build_rate_limit(build_header_action("authorization", "plan"))
    guarded = build_route("/", by_token)
    guarded["match"]["headers"] = [{"name": name, "string_match": {"exact": value}} for name, value in expected.items()]
    rules = {"domain": "edge", "descriptors": [build_rule("plan", "Bearer *", 5)]}
    proxy = deployment.start_envoy(build_edge([guarded], pair, **HEADERS), deployment.start_limiter(rules).grpc_port)
    scenario = {
        "rules": rules,
        "routes": [{"prefix": "/", "rate_limits": [by_token]}],
        "traffic": {"requests": 8, "mix": {"me": {}}},
    }
    arguments = [
        "run",
        write_config("scenario.yaml", scenario),
        "--target",
        f"https://localhost:{proxy.ports[0]}",
        "--out",
        "run",
    ]
    arguments += ["-H", "Host: hidden.example", "-H", "Authorization: Bearer t0p-s3cret"]
    arguments += ["--set", "traffic.mix.me.headers.cookie=id=c00kie-jar", "--set", "traffic.timeout=60s"]

    untrusted = ratelab(*arguments)
    assert (untrusted.code, "SSL_CERT_FILE" in untrusted.text) == (4, True)
    monkeypatch.setenv("SSL_CERT_FILE", str(pair[0]))
    command = ratelab(*arguments)
    assert (command.code, command.result["totals"]["allowed"], command.result["totals"]["limited"]) == (0, 5, 3)
    stored = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file()).decode(errors="replace")
    stored += command.text + pl.read_parquet("run/history.parquet").write_csv()
    assert [secret for secret in ("hidden.example", "t0p-s3cret", "c00kie") if secret in stored] == []
    assert ratelab("report", "run").code == 0


def test_a_redirect_is_a_response_and_is_not_followed(deployment, ratelab):
    routes = [build_direct_route("/elsewhere"), {"match": {"prefix": "/"}, "redirect": {"path_redirect": "/elsewhere"}}]
    proxy = deployment.start_envoy(build_edge(routes), *reserve_ports(1))
    run_target(ratelab, [proxy], admin=False)
    assert pl.read_parquet("run/history.parquet")["status"].unique().to_list() == [301]
    assert proxy.get_stat("http.edge.downstream_rq_total") == 24


def test_a_dry_run_shows_what_would_be_spent_and_sends_nothing(deployment, ratelab):
    proxy = deployment.start_envoy(build_edge(), *reserve_ports(1))
    command = ratelab(
        "run", "--rules", DATA / "rules.yaml", "--envoy", DATA / "envoy.yaml", "--target", proxy.urls[0], "--dry-run"
    )
    assert command.code == 0
    assert "65 requests, at 13 a second for 5 s" in command.text
    assert "shop_plan_free" in command.text
    assert proxy.get_stat("http.edge.downstream_cx_total") == 0
    assert list(Path().iterdir()) == []


class TerminalInput(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stdin", [io.StringIO("y\n"), TerminalInput("n\n"), TerminalInput("\n"), TerminalInput("")])
def test_remote_listeners_require_confirmation(stdin, ratelab, monkeypatch):
    monkeypatch.setattr("sys.stdin", stdin)
    monkeypatch.setattr("ratelab.runner.flow.run_on_target", lambda *_: pytest.fail("the load would have started"))
    command = ratelab("run", "--target", "http://127.0.0.1:1", "--target", REMOTE)
    assert command.code == 2
    assert "12,000 requests, at 1,000 a second" in command.text
    assert f"{REMOTE}: is not loopback" in command.text
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "localhost:8080"], "not the address of a listener"),
        (["--target", "http://localhost/api"], "not the address of a listener"),
        (["--target", "http://me:s3cret@localhost"], "not the address of a listener"),
        (["--target", "http://[1:2]"], "IPv6"),
        (["--target", REMOTE, "-H", "Bearer s3cret"], "is not NAME: VALUE"),
        (["--target", REMOTE, "-H", "x-a: s3cret\r\nx-b: 1"], "cannot hold a line break"),
        (["--target", REMOTE, "-i", "inventory.ini"], "is for building a lab"),
        (["--target", REMOTE, "--set", "traffic.spread=[1,2]"], "2 weights for 1 listeners"),
        ([], "--dry-run: needs an Envoy config"),
    ],
)
def test_bad_usage_is_refused_without_repeating_a_secret(flags, message, ratelab):
    command = ratelab("run", *flags, "--dry-run")
    assert (command.code, message in command.text, "s3cret" in command.text) == (2, True, False), command.text


def test_an_address_where_nothing_listens_is_named(ratelab):
    closed = f"http://127.0.0.1:{reserve_ports(1)[0]}"
    assert ratelab("run", "--target", closed, "--admin", closed)[0] == 4
    command = ratelab("run", "--target", closed, "--out", "run")
    assert (command.code, f"cannot connect to {closed}" in command.text, list(Path("run").iterdir())) == (4, True, [])
