"""Each check, on histories that are correct or wrong in one known way."""

import numpy as np
import polars as pl
import pytest

from ratelab.analysis.analyzer import analyze_run
from ratelab.load.record import Failure, ResponseMarker
from ratelab.scenario.loading import parse_scenario
from ratelab.storage.history import write_violations
from ratelab.storage.run_directory import ApiCounts, EnvoyCounts, RedisCounts, RunDirectory, Snapshot
from ratelab.storage.stored_run import open_run
from support.histories import (
    HOURLY,
    SCENARIO,
    TEAM,
    TEAM_LIMIT,
    USER_LIMIT,
    analyze_history,
    build_fault_events,
    build_scenario,
    build_span,
    get_details,
    remove_decisions,
)
from support.recorded import START, simulate_responses

QUOTAS = [TEAM, "rules.descriptors.0.quota_mode=true", "rules.descriptors.1.quota_mode=true"]
SHADOW = "rules.descriptors.0.shadow_mode=true"
DESIGNS = {
    "fixed_window": [],
    **{name: [f"{USER_LIMIT}.algorithm={name}"] for name in ("sliding_log", "sliding_window", "token_bucket")},
    "leaky_bucket": [f"{USER_LIMIT}.algorithm=leaky_bucket", f"{USER_LIMIT}.max_delay=200ms"],
    "cost": ["routes.0.rate_limits.0.hits_addend.number=5"],
}
TWO_WINDOWS = (
    USER_LIMIT + "={windows: {a: {unit: second, requests_per_unit: 8}, b: {unit: hour, requests_per_unit: 30}}}"
)
BUCKET = "routes.0={prefix: /, token_bucket: {max_tokens: 5, fill_interval: 1h}}"


@pytest.mark.parametrize("max_latency", [0.001, 1.5])
@pytest.mark.parametrize("overrides", [*DESIGNS.values(), [TEAM], QUOTAS, [SHADOW], [TWO_WINDOWS]])
def test_a_correct_history_never_fails_however_slow_the_responses(tmp_path, overrides, max_latency):
    scenario = build_scenario("traffic.arrivals=poisson", *overrides)
    result = analyze_history(tmp_path, scenario, simulate_responses(scenario, max_latency))
    assert (get_details(result), result.totals.admitted_beyond_quota) == ({}, 0)
    assert result.verdict == "pass" or overrides in ([TEAM], [TWO_WINDOWS])  # One limit may mask the other.


@pytest.mark.parametrize(("deployed", "check"), [(15, "shared_limit"), (9, "no_false_refusal")])
@pytest.mark.parametrize("design", DESIGNS)
def test_a_different_limit_fails_under_every_algorithm(tmp_path, design, deployed, check):
    rows = simulate_responses(build_scenario(*DESIGNS[design], f"{USER_LIMIT}.requests_per_unit={deployed}"))
    result = analyze_history(tmp_path, build_scenario(*DESIGNS[design]), rows)
    failures = get_details(result)
    assert list(failures) == [check, "deployed_limit"]
    assert "api_user_u" in failures[check]
    assert "row " in failures[check]
    assert [(limit.name, limit.verdict) for limit in result.coverage] == [("api.user", "fail"), ("api.team", "skipped")]


def test_a_deployed_limit_that_the_traffic_never_reaches_fails_by_its_headers(tmp_path):
    rows = simulate_responses(build_scenario(f"{USER_LIMIT}.requests_per_unit=6000"))
    result = analyze_history(tmp_path, build_scenario(f"{USER_LIMIT}.requests_per_unit=600"), rows)
    assert get_details(result) == {"deployed_limit": "the deployed limit of api.user is 6,000, not 600 per second"}


def test_every_violating_request_is_listed(tmp_path):
    rows = simulate_responses(build_scenario(*HOURLY, f"{USER_LIMIT}.requests_per_unit=110"))
    result = analyze_history(tmp_path, build_scenario(*HOURLY), rows)
    assert "and 7 more in violations.csv" in get_details(result)["shared_limit"]
    assert result.totals.admitted_beyond_quota == 40
    write_violations(RunDirectory(tmp_path), result.checks)
    listed = pl.read_csv(tmp_path / "violations.csv").filter(check="shared_limit")
    assert (len(listed), listed["client"].n_unique(), set(listed["status"])) == (10, 1, {200})


@pytest.mark.parametrize(
    ("declared", "deployed", "check"),
    [
        ([SHADOW], [], "no_false_refusal"),
        ([], [SHADOW], "shared_limit"),
        (QUOTAS, [TEAM], "no_false_refusal"),
        (QUOTAS, [*QUOTAS, f"{TEAM_LIMIT}.requests_per_unit=900"], "shared_limit"),
    ],
)
def test_shadow_and_quota_rules_are_held_to_their_semantics(tmp_path, declared, deployed, check):
    rows = simulate_responses(build_scenario(*deployed))
    assert check in get_details(analyze_history(tmp_path, build_scenario(*declared), rows))


def test_lost_counters_fail_unless_a_fault_explains_them(tmp_path):
    scenario = build_scenario(f"{USER_LIMIT}.unit=hour", "faults=[{kill: redis, at: 2s, for: 1ms}]")
    rows = simulate_responses(scenario, reset_time=2.002)
    assert set(get_details(analyze_history(tmp_path / "silent", scenario, rows))) == {"shared_limit", "one_counter"}
    result = analyze_history(tmp_path / "declared", scenario, rows, build_fault_events("redis", 2.002, 2.003))
    assert (result.verdict, result.faults[0].granted_again, result.faults[0].admitted_beyond_quota) == ("pass", 40, 40)


@pytest.mark.parametrize(
    ("admitted_count", "failures"), [(5, []), (6, ["per_proxy_limit"]), (4, ["no_false_refusal", "per_proxy_limit"])]
)
def test_each_proxy_admits_exactly_its_bucket(tmp_path, admitted_count, failures):
    scenario = build_scenario(BUCKET)
    rows = simulate_responses(scenario)
    remove_decisions(rows, (2 * admitted_count - 0.5) / 200, 9, 429, ResponseMarker.LOCAL)
    assert list(get_details(analyze_history(tmp_path, scenario, rows))) == failures


@pytest.mark.parametrize(
    ("mode", "status", "flags", "outcome", "is_correct"),
    [
        ("closed", 503, ResponseMarker.EMPTY, "failed_closed", True),
        ("closed", 200, ResponseMarker.EMPTY | ResponseMarker.GRPC_ERROR, "failed_closed", True),
        ("open", 503, ResponseMarker.EMPTY, "failed_closed", False),
        ("open", 503, 0, "failed_open", True),  # The 503 of a dead API has a body.
        ("closed", 503, 0, "failed_open", False),
    ],
)
def test_requests_without_a_decision_follow_the_failure_mode(tmp_path, mode, status, flags, outcome, is_correct):
    scenario = build_scenario(f"lab.on_failure={mode}", "faults=[{stop: ratelimit, at: 1s, for: 1s}]")
    rows = simulate_responses(scenario)
    undecided_count = remove_decisions(rows, 1, 2, status, flags)
    result = analyze_history(tmp_path, scenario, rows, build_fault_events("ratelimit", 1, 2))
    assert getattr(result.totals, outcome) == undecided_count
    assert ("failure_posture" in get_details(result, "pass"), "failure_posture" in get_details(result)) == (
        is_correct,
        not is_correct,
    )


@pytest.mark.parametrize(("overrides", "verdict"), [([], "inconclusive"), (["expect.failed_closed={min: 1}"], "pass")])
def test_failing_closed_outside_a_fault_passes_only_if_it_is_expected(tmp_path, overrides, verdict):
    scenario = build_scenario("lab.on_failure=closed", *overrides)
    rows = simulate_responses(scenario)
    remove_decisions(rows, 1, 2, 503, ResponseMarker.EMPTY)
    assert analyze_history(tmp_path, scenario, rows).verdict == verdict


def test_a_request_that_timed_out_may_have_used_quota(tmp_path):
    scenario = build_scenario("expect.error=4")
    rows = simulate_responses(scenario)
    rows["status"][:4], rows["failure"][:4] = 0, Failure.TIMEOUT
    assert analyze_history(tmp_path / "timeout", scenario, rows).verdict == "pass"
    assert list(get_details(analyze_history(tmp_path / "unexpected", build_scenario(), rows), "inconclusive")) == [
        "load_delivered"
    ]
    rows["failure"][:4] = Failure.UNREACHABLE
    assert list(get_details(analyze_history(tmp_path / "unreachable", scenario, rows))) == ["no_false_refusal"]


@pytest.mark.parametrize(
    ("overrides", "verdict"), [([], "inconclusive"), (["expect.limited=0"], "pass"), (["expect.limited=1"], "fail")]
)
def test_a_run_that_exercises_no_limit_is_inconclusive_unless_it_has_expectations(tmp_path, overrides, verdict):
    assert analyze_history(tmp_path, build_scenario("traffic.rate=10/s", *overrides)).verdict == verdict


def test_an_expected_failure_passes_only_if_that_check_fails(tmp_path):
    scenario = build_scenario("expect.checks={shared_limit: fail, deployed_limit: fail}")
    verdicts = {
        limit: analyze_history(
            tmp_path / str(limit),
            scenario,
            simulate_responses(build_scenario(f"{USER_LIMIT}.requests_per_unit={limit}")),
        ).verdict
        for limit in (9, 10, 11)
    }
    assert verdicts == {9: "fail", 10: "fail", 11: "pass"}


def test_a_masked_limit_is_not_verified(tmp_path):
    result = analyze_history(tmp_path, build_scenario(TEAM, "traffic.mix.users.clients=1"))
    assert [(limit.name, limit.verdict) for limit in result.coverage] == [
        ("api.user", "pass"),
        ("api.team", "inconclusive"),
    ]
    assert result.verdict == "inconclusive"
    assert "api.team not verified: another limit masked it" in get_details(result, "inconclusive")["limit_exercised"]


@pytest.mark.parametrize(
    ("name", "verdict"), [("api.team", "inconclusive"), ("a Lua limit", "inconclusive"), ("api.user", "pass")]
)
def test_a_limit_that_was_left_out_is_not_verified(tmp_path, name, verdict):
    result = analyze_history(tmp_path, build_scenario(f"left_out={{{name}: too high}}"))
    assert (result.verdict, {limit.name: limit.verdict for limit in result.coverage}[name]) == (verdict, verdict)


def test_traffic_that_matches_no_rule_fails(tmp_path):
    result = analyze_history(
        tmp_path, build_scenario("routes.0.rate_limits.0.actions.0.request_headers.descriptor_key=usr")
    )
    assert list(get_details(result)) == ["limit_exercised"]


def test_a_dead_worker_leaves_a_complete_history_with_a_stable_result(tmp_path):
    scenario = build_scenario("expect.allowed=200")
    result = analyze_history(tmp_path, scenario, simulate_responses(scenario)[:400], worker_died=True)
    assert (result.verdict, result.totals.planned, result.totals.dropped) == ("inconclusive", 1000, 600)
    assert "died" in get_details(result, "inconclusive")["load_delivered"]
    history = pl.read_parquet(tmp_path / "history.parquet")
    assert dict(history["outcome"].value_counts().rows()) == {"allowed": 80, "limited": 320, "dropped": 600}
    assert analyze_run(open_run(tmp_path)) == result


def test_the_result_does_not_depend_on_the_batch_size(tmp_path, monkeypatch):
    crowd = [TEAM, "traffic.mix.users.clients=40", "traffic.rate=900/s"]
    rows = simulate_responses(build_scenario(*crowd, f"{TEAM_LIMIT}.requests_per_unit=20"))
    result = analyze_history(tmp_path, build_scenario(*crowd), rows)
    for module in ("storage.arrays", "analysis.timeline", "analysis.increments"):
        monkeypatch.setattr(f"ratelab.{module}.BATCH_SIZE", 200)
    assert (analyze_run(open_run(tmp_path)), "no_false_refusal" in get_details(result)) == (result, True)


def test_a_limit_states_its_cost_and_the_counters_of_each_class(tmp_path):
    scenario = build_scenario(*DESIGNS["cost"], 'traffic.mix.bots={clients: 3, headers: {x-user: "b{client}"}}')
    (limit,) = analyze_history(tmp_path, scenario).limits
    assert (limit.cost, limit.counters, limit.class_counters) == (5, 7, {"users": 4, "bots": 3})


def test_a_shadow_rule_counts_the_requests_that_another_rule_rejected(tmp_path):
    scenario = build_scenario(
        TEAM, "rules.descriptors.1.shadow_mode=true", "traffic.duration=1s", f"{TEAM_LIMIT}.unit=hour"
    )
    rows = simulate_responses(scenario)
    admitted_over_team_limit = int((rows["status"][25:] == 200).sum())
    assert analyze_history(tmp_path, scenario, rows).figures["would_refuse"] == admitted_over_team_limit > 0


def test_a_limit_that_only_some_clients_of_a_class_match_is_partial(tmp_path):
    exception = "    - {key: user, value: u1, rate_limit: {unit: day, requests_per_unit: 1}}\nroutes:"
    result = analyze_history(tmp_path, parse_scenario(SCENARIO.replace("routes:", exception), "test", [TEAM]))
    assert {limit.name: limit.partial for limit in result.limits} == {
        "api.user": True,
        "api.user_u1": True,
        "api.team": False,
    }


def build_snapshots(keys, envoy_errors=(), api_count=400):
    """The correct counts for the `HOURLY` scenario, with `envoy_errors` added to those of envoy-a."""
    counts = dict.fromkeys(["envoy-a", "envoy-b"], EnvoyCounts())
    redis = RedisCounts(region=1, used_memory=1, evicted_keys=0, counters=keys, complete=True)
    rows = simulate_responses(build_scenario(*HOURLY))
    ok_count = int(np.sum((rows["status"] == 200) & (rows["proxy"] == 0)))
    final = {"requests": 500, "ok": ok_count, "over_limit": 500 - ok_count}
    final |= {name: final.get(name, 0) + error for name, error in dict(envoy_errors).items()}
    return [
        Snapshot(span=build_span(-1), envoys=counts, apis={"echo": ApiCounts(requests=0)}),
        Snapshot(
            span=build_span(6),
            envoys={"envoy-a": EnvoyCounts(**final)},
            apis={"echo": ApiCounts(requests=api_count)},
            stores={"redis": redis},
        ),
    ]


KEYS = {f"api_user_u{client}_{START:.0f}": 250 for client in range(4)}
FIRST_KEY = next(iter(KEYS))


@pytest.mark.parametrize(
    ("snapshots", "verdict", "detail"),
    [
        ({"keys": KEYS}, "pass", "Envoy's statistics, the API's count and Redis"),
        ({"keys": KEYS | {FIRST_KEY: 251}}, "fail", f"Redis holds 251 in {FIRST_KEY}, but the history has 250"),
        ({"keys": KEYS | {FIRST_KEY: 249}}, "fail", "Redis holds 249"),
        ({"keys": dict(list(KEYS.items())[1:])}, "fail", "Redis holds 0"),
        ({"keys": KEYS | {"other_1": 1}}, "inconclusive", "Redis holds other_1"),
        ({"keys": KEYS, "api_count": 399}, "fail", "the API received 399"),
        ({"keys": KEYS, "api_count": 401}, "fail", "the API received 401"),
        ({"keys": KEYS, "envoy_errors": {"ok": -1}}, "fail", "for ok"),
        ({"keys": KEYS, "envoy_errors": {"failed_open": 1}}, "fail", "envoy-a counted 1 for failed_open"),
    ],
)
def test_the_history_is_reconciled_with_every_counter(tmp_path, snapshots, verdict, detail):
    result = analyze_history(tmp_path, build_scenario(*HOURLY), records=build_snapshots(**snapshots))
    assert detail in get_details(result, verdict)["books_balance"]


def test_two_rules_with_one_redis_key_share_a_counter(tmp_path):
    """`(user, a_team_b)` and `(user, a), (team, b)` both have the key `api_user_a_team_b_`."""
    limit = "rate_limit: {unit: hour, requests_per_unit: 100}"
    actions = [
        f"{{generic_key: {{descriptor_key: {key}, descriptor_value: {value}}}}}"
        for key, value in (("user", "a"), ("team", "b"))
    ]
    scenario = build_scenario(
        f"rules.descriptors.0={{key: user, value: a_team_b, {limit}}}",
        f"rules.descriptors.1={{key: user, value: a, descriptors: [{{key: team, {limit}}}]}}",
        f"routes=[{{prefix: /nested, rate_limits: [{{actions: [{', '.join(actions)}]}}]}},"
        " {prefix: /, rate_limits: [{actions: [{generic_key: {descriptor_key: user, descriptor_value: a_team_b}}]}]}]",
        "traffic.mix={flat: {}, nested: {path: /nested}}",
    )
    redis = RedisCounts(region=1, used_memory=1, evicted_keys=0, counters={f"api_user_a_team_b_{START:.0f}": 1000})
    snapshots = [Snapshot(span=build_span(-1)), Snapshot(span=build_span(6), stores={"redis": redis})]
    rows = simulate_responses(scenario)
    result = analyze_history(tmp_path / "shared", scenario, rows, snapshots)
    assert (result.verdict, result.totals.allowed) == ("pass", 100)
    assert "Redis" in get_details(result, "pass")["books_balance"]
    rows["status"][100:150], rows["flags"][100:150] = 200, ResponseMarker.UPSTREAM
    assert "shared_limit" in get_details(analyze_history(tmp_path / "separate", scenario, rows))


def test_two_admissions_that_report_the_same_remaining_quota_fail(tmp_path):
    scenario = build_scenario(*HOURLY)
    rows = simulate_responses(scenario)
    assert "400 admissions" in get_details(analyze_history(tmp_path / "correct", scenario, rows), "pass")["one_counter"]
    first, second = np.flatnonzero(rows["client"] == 0)[:2]
    rows["remaining"][second] = rows["remaining"][first]
    (check,) = (
        check for check in analyze_history(tmp_path / "wrong", scenario, rows).checks if check.verdict == "fail"
    )
    assert (check.name, sorted(check.rows)) == ("one_counter", [first, second])


def test_an_excess_before_a_counter_reset_still_fails(tmp_path):
    overrides = f"{USER_LIMIT}.unit=hour", "faults=[{kill: redis, at: 4s}]"
    rows = simulate_responses(build_scenario(*overrides, f"{USER_LIMIT}.requests_per_unit=11"))
    result = analyze_history(tmp_path, build_scenario(*overrides), rows, build_fault_events("redis", 4, 6))
    assert "shared_limit" in get_details(result)


@pytest.mark.parametrize("override", ["rules.descriptors.1.shadow_mode=true", "lab.limiter_env.SHADOW_MODE=true"])
def test_an_unmatched_limit_states_its_shadow_mode(tmp_path, override):
    result = analyze_history(tmp_path, build_scenario(override))
    quotas = {limit.name: limit.quota for limit in result.coverage}
    assert quotas["api.team"] == "25 per second, in shadow mode"


def test_each_proxy_is_reconciled_with_its_own_requests(tmp_path):
    scenario = build_scenario(*HOURLY, "traffic.spread=[3, 1]")
    rows = simulate_responses(scenario)
    is_first = rows["proxy"] == 0
    ok_count = int(np.sum(is_first & (rows["status"] == 200)))
    final = EnvoyCounts(requests=750, ok=ok_count, over_limit=750 - ok_count)
    snapshots = [
        Snapshot(span=build_span(time), envoys={"envoy-a": counts})
        for time, counts in ((-1, EnvoyCounts()), (6, final))
    ]
    assert "books_balance" in get_details(analyze_history(tmp_path, scenario, rows, snapshots), "pass")


@pytest.mark.parametrize(("clock_offset", "verdict"), [(0, "inconclusive"), (0.5, "skipped")])
def test_the_limiters_clock_decides_whether_the_traffic_exceeds_a_window(tmp_path, clock_offset, verdict):
    scenario = build_scenario("traffic.rate=15/s", "traffic.duration=1s", "traffic.mix.users.clients=1")
    rows = simulate_responses(scenario)
    remove_decisions(rows, -1, 2)
    result = analyze_history(tmp_path, scenario, rows, clock_offset=clock_offset)
    assert {limit.name: limit.verdict for limit in result.coverage}["api.user"] == verdict
