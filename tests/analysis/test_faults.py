"""Which requests a fault explains, what it costs, and what a rule activation changes."""

import json

import numpy as np
import pytest

from ratelab.load.record import ABSENT, Failure, ResponseMarker
from ratelab.storage.run_directory import ApiCounts, Event, RedisCounts, Snapshot
from support.histories import (
    HOURLY,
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
from support.recorded import SERVICE_NAMES, START, simulate_responses

STOP_LIMITER = "faults=[{stop: ratelimit, at: 1s, for: 1s}]"
ONE_CLIENT = [*HOURLY, "traffic.mix.users.clients=1"]


def analyze_outage(path, overrides, events, *outages, **options):
    scenario = build_scenario(*overrides)
    rows = simulate_responses(scenario)
    for outage in outages:
        remove_decisions(rows, *outage)
    return analyze_history(path, scenario, rows, events, **options)


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log"])
def test_a_fault_costs_what_failed_open_until_enforcement_resumed(tmp_path, algorithm):
    overrides = [*HOURLY, f"{USER_LIMIT}.algorithm={algorithm}", "faults=[{freeze: redis, at: 1s, for: 1s}]"]
    result = analyze_outage(tmp_path, overrides, build_fault_events("redis", 0.998, 2), (0.999, 2.499))
    (cost,) = result.faults
    assert (result.verdict, cost.failed_open, cost.recovery_seconds, cost.ended) == ("pass", 300, 0.5, 2.5)
    assert cost.over_quota == cost.admitted_beyond_quota == 100  # Of the 400 that four clients may send, 200 were left.
    assert [excess.model_dump() for excess in result.beyond_quota] == [
        {"traffic_class": "users", "rule": "api.user", "requests": 100}
    ]
    assert result.beyond_quota_bounds[0] == 100 <= result.beyond_quota_bounds[1]


@pytest.mark.parametrize(("threshold", "verdict"), [("{max: 100}", "pass"), ("{max: 99}", "fail")])
def test_admitted_beyond_quota_is_an_expectation(tmp_path, threshold, verdict):
    overrides = [*HOURLY, STOP_LIMITER, f"expect.classes.users.admitted_beyond_quota={threshold}"]
    assert (
        analyze_outage(tmp_path, overrides, build_fault_events("ratelimit", 0.998, 2), (0.999, 2.499)).verdict
        == verdict
    )


def test_a_fail_open_long_after_the_recovery_is_silent(tmp_path):
    result = analyze_outage(tmp_path, [STOP_LIMITER], build_fault_events("ratelimit", 1, 2), (1, 2), (4.001, 4.009))
    assert get_details(result)["no_silent_fail_open"].startswith("1 request failed open outside any fault")


@pytest.mark.parametrize(
    ("expectation", "verdict"),
    [("expect.error=0", "inconclusive"), ("expect.recovery=1s", "fail"), ("expect.recovery=4s", "inconclusive")],
)
def test_enforcement_that_never_resumes_does_not_pass(tmp_path, expectation, verdict):
    result = analyze_outage(tmp_path, [STOP_LIMITER, expectation], build_fault_events("ratelimit", 1, 2), (1, 9))
    assert (result.verdict, result.faults[0].recovery_seconds, result.faults[0].ended) == (verdict, None, None)


@pytest.mark.parametrize(
    ("target", "overrides", "is_explained"),
    [("envoy-a", [], True), ("envoy-b", [], False), ("echo", [], False), ("redis-2", ["lab.redis.replicas=1"], False)],
)
def test_a_fault_explains_only_the_requests_that_depend_on_its_service(tmp_path, target, overrides, is_explained):
    result = analyze_outage(
        tmp_path,
        [*overrides, "traffic.spread=[1, 0]", f"faults=[{{freeze: {target}, at: 1s, for: 1s}}]"],
        build_fault_events(target, 1, 2),
        (1, 2),
        service_names=[*SERVICE_NAMES, "redis-2"],
    )
    assert ("no_silent_fail_open" not in get_details(result), result.faults[0].failed_open > 0) == (is_explained,) * 2


def test_overlapping_faults_are_one_incident_and_no_request_counts_twice(tmp_path):
    faults = "faults=[{freeze: redis, at: 1s, for: 1s}, {stop: ratelimit, at: 1500ms, for: 2s}]"
    events = build_fault_events("redis", 0.999, 1.999) + build_fault_events("ratelimit", 1.499, 3.499, index=1)
    result = analyze_outage(tmp_path, [faults, "expect.recovery=1s"], events, (0.999, 3.509))
    assert [(fault.failed_open, fault.recovery_seconds) for fault in result.faults] == [(100, None), (402, 0.011)]
    assert [(incident.faults, incident.failed_open) for incident in result.incidents] == [([0, 1], 502)]
    assert (result.verdict, result.totals.failed_open) == ("pass", 502)


def test_a_proxy_with_only_local_limits_recovers(tmp_path):
    bucket = "routes.0={prefix: /, token_bucket: {max_tokens: 1000, fill_interval: 1s}}"
    scenario = build_scenario(bucket, "faults=[{kill: envoy-a, at: 1s, for: 1s}]", "expect.recovery=1s")
    rows = simulate_responses(scenario)
    remove_decisions(rows, 0.999, 2.099, status=0, proxy=0)
    rows["failure"][rows["status"] == 0] = Failure.UNREACHABLE
    result = analyze_history(tmp_path, scenario, rows, build_fault_events("envoy-a", 0.999, 2))
    assert (result.verdict, result.faults[0].errors, result.faults[0].recovery_seconds) == ("pass", 110, 0.1)


def test_an_api_outage_costs_its_errors_and_keeps_earlier_arrivals(tmp_path):
    scenario = build_scenario("faults=[{stop: echo, at: 1s, for: 1s}]")
    rows = simulate_responses(scenario)
    is_failed = (rows["planned"] >= 1) & (rows["planned"] < 2) & (rows["status"] == 200)
    rows["status"][is_failed], rows["flags"][is_failed] = 503, 0
    snapshots = [
        Snapshot(span=build_span(time), apis={"echo": ApiCounts(requests=count, arrivals=[(START + tick, count)])})
        for time, tick, count in ((0.9, 0, 40), (6, 2, 30))
    ]
    result = analyze_history(tmp_path, scenario, rows, [*build_fault_events("echo", 0.99, 1.99), *snapshots])
    assert (result.faults[0].api_errors, result.api_arrivals) == (40, [(0, 40), (2, 30)])


def test_a_failover_ends_the_outage_of_a_primary_that_stays_dead(tmp_path):
    events = [*build_fault_events("redis", 1, 6), Event(type="failover", fault=0, span=build_span(1.9, 1.95))]
    result = analyze_outage(tmp_path, ["lab.redis.replicas=1", "faults=[{kill: redis, at: 1s}]"], events, (1, 1.999))
    (cost,) = result.faults
    assert (cost.failover, cost.recovery_seconds, cost.ended) == (1.95, 0.05, 2)


def test_late_counts_are_attributed_to_the_fault(tmp_path):
    redis = RedisCounts(region=1, used_memory=1, evicted_keys=0, counters={f"api_user_u0_{START:.0f}": 830})
    snapshots = [Snapshot(span=build_span(-1)), Snapshot(span=build_span(6), stores={"redis": redis})]
    events = [*build_fault_events("redis", 0.999, 1.999), *snapshots]
    result = analyze_outage(
        tmp_path, [*ONE_CLIENT, "faults=[{freeze: redis, at: 1s, for: 1s}]"], events, (0.999, 1.999)
    )
    assert (result.verdict, result.faults[0].failed_open, result.faults[0].counted_late) == ("pass", 200, 30)


@pytest.mark.parametrize(
    ("wait", "latency", "outage_length", "verdict"),
    [(0.3, 0.25, 0.1, "inconclusive"), (0.01, 0.25, 0.01, "fail"), (0.3, 0.001, 0.1, "fail"), (0.3, 0.25, 0.7, "fail")],
)
def test_only_timeouts_in_proportion_to_cpu_starvation_are_inconclusive(
    tmp_path, wait, latency, outage_length, verdict
):
    scenario = build_scenario()
    rows = simulate_responses(scenario)
    remove_decisions(rows, 2.001, 2.001 + outage_length)
    is_undecided = rows["limit"] == ABSENT
    rows["answered"][is_undecided] = rows["sent"][is_undecided] + latency
    snapshots = [
        Snapshot(span=build_span(time), cpu_wait_seconds={"ratelimit": wait * (time > 2)}) for time in range(6)
    ]
    assert "no_silent_fail_open" in get_details(analyze_history(tmp_path, scenario, rows, snapshots), verdict)


def test_the_replay_uses_the_limiters_settings(tmp_path):
    """With STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT, a noisy client does not use up the quota of the team."""
    overrides = [
        "lab.limiter_env.STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT=true",
        *(f"{USER_LIMIT}={{unit: hour, requests_per_unit: 3}}", f"{TEAM_LIMIT}={{unit: hour, requests_per_unit: 200}}"),
        *(
            TEAM,
            "traffic.mix.users.clients=100",
            "traffic.mix.noisy={weight: 9, headers: {x-user: noisy, x-team: red}}",
        ),
        "faults=[{kill: ratelimit}]",
    ]
    rejected_count = int(np.sum(simulate_responses(build_scenario(*overrides))["status"] == 429))
    result = analyze_outage(tmp_path, overrides, build_fault_events("ratelimit", -1, 6), (-1, 9))
    assert result.faults[0].over_quota == rejected_count == 897


def activate_limit(limit):
    rule = {"key": "user", "rate_limit": {"unit": "hour", "requests_per_unit": limit}}
    return "activate=" + json.dumps({"at": "2s", "rules": {"domain": "api", "descriptors": [rule]}})


def simulate_activation(scenario, deployed_limit):
    """The responses of one client whose limit changes at 2 s, on a counter that runs on."""
    rows, later_rows = (
        simulate_responses(scenario),
        simulate_responses(build_scenario(*ONE_CLIENT, f"{USER_LIMIT}.requests_per_unit={deployed_limit}")),
    )
    rows[400:] = later_rows[400:]
    return rows


ACTIVATED = Event(type="activated", span=build_span(1.9, 1.999))


@pytest.mark.parametrize(("limit", "allowed_count"), [(50, 100), (450, 150), (5000, 700)])
def test_a_counter_runs_on_across_an_activation(tmp_path, limit, allowed_count):
    scenario = build_scenario(*ONE_CLIENT, activate_limit(limit))
    result = analyze_history(tmp_path, scenario, simulate_activation(scenario, limit), [ACTIVATED])
    assert (result.verdict, result.totals.allowed) == ("pass", allowed_count)
    assert [(limit.since, limit.until) for limit in result.limits] == [(None, 1.999), (1.999, None)]


def test_rejections_after_a_raised_limit_are_false(tmp_path):
    scenario = build_scenario(*ONE_CLIENT, activate_limit(5000), "lab.limiter_env.LOCAL_CACHE_SIZE_IN_BYTES=1000")
    rows = simulate_responses(scenario)
    rows["limit"][400:] = 5000
    result = analyze_history(tmp_path, scenario, rows, [ACTIVATED])
    assert list(get_details(result)) == ["no_false_refusal"]
    assert "LOCAL_CACHE_SIZE_IN_BYTES" in result.findings[0]


def test_a_counter_that_restarts_at_an_activation_fails(tmp_path):
    scenario = build_scenario(*ONE_CLIENT, activate_limit(120))
    rows = simulate_activation(scenario, 120)
    rows["status"][400:430], rows["flags"][400:430] = 200, ResponseMarker.UPSTREAM
    assert "shared_limit" in get_details(analyze_history(tmp_path, scenario, rows, [ACTIVATED]))


def test_over_quota_includes_the_counts_from_before_an_activation(tmp_path):
    scenario = build_scenario(*ONE_CLIENT, activate_limit(390), "faults=[{stop: ratelimit, at: 3s}]")
    rows = simulate_activation(scenario, 390)
    remove_decisions(rows, 2.999, 9)
    result = analyze_history(tmp_path, scenario, rows, [ACTIVATED, *build_fault_events("ratelimit", 2.999, 6)])
    assert (result.faults[0].failed_open, result.faults[0].over_quota, result.beyond_quota_bounds) == (
        400,
        400,
        (400, 400),
    )


@pytest.mark.parametrize(
    ("activation_events", "detail"),
    [
        ([], "the rule activation did not happen"),
        ([ACTIVATED.model_copy(update={"error": "no limiter responds", "rolled_back": True})], "failed: no limiter"),
        ([Event(type="activated", span=build_span(2, 9))], "only after the last response"),
    ],
)
def test_a_failed_activation_is_inconclusive_and_the_old_rules_apply(tmp_path, activation_events, detail):
    overrides = [*ONE_CLIENT, activate_limit(5000), "faults=[{kill: ratelimit, at: 1s, for: 2s}]", "expect.allowed=700"]
    result = analyze_outage(
        tmp_path, overrides, [*build_fault_events("ratelimit", 0.999, 2.999), *activation_events], (0.999, 2.999)
    )
    assert (result.verdict, result.faults[0].over_quota) == ("inconclusive", 400)
    assert detail in get_details(result, "inconclusive")["events_applied"]


@pytest.mark.parametrize("failed_index", [None, 0, 1])
def test_a_fault_or_repair_that_did_not_happen_is_inconclusive(tmp_path, failed_index):
    events = [] if failed_index is None else build_fault_events("ratelimit", 1, 2)
    if events:
        events[failed_index].error = "the connection was lost"
    assert list(get_details(analyze_outage(tmp_path, [STOP_LIMITER], events), "inconclusive")) == ["events_applied"]


def test_a_request_that_timed_out_may_be_counted_long_after_its_fault(tmp_path):
    scenario = build_scenario("traffic.mix.users.clients=1", "faults=[{freeze: envoy-a, at: 100ms, for: 100ms}]")
    rows = simulate_responses(scenario)
    rows["status"][30], rows["failure"][30] = 0, Failure.TIMEOUT
    redis = RedisCounts(region=1, used_memory=1, evicted_keys=0, counters={f"api_user_u0_{START + 4:.0f}": 201})
    snapshots = [Snapshot(span=build_span(-1)), Snapshot(span=build_span(6), stores={"redis": redis})]
    assert (
        analyze_history(tmp_path, scenario, rows, [*build_fault_events("envoy-a", 0.1, 0.2), *snapshots]).verdict
        == "pass"
    )


@pytest.mark.parametrize(("client_timeout", "verdict"), [("200ms", "pass"), ("5s", "inconclusive")])
def test_a_limiter_fault_explains_timeouts_only_if_the_client_gives_up_before_envoy(tmp_path, client_timeout, verdict):
    scenario = build_scenario(STOP_LIMITER, f"traffic.timeout={client_timeout}")
    rows = simulate_responses(scenario)
    rows["status"][300], rows["failure"][300] = 0, Failure.TIMEOUT
    assert analyze_history(tmp_path, scenario, rows, build_fault_events("ratelimit", 1, 2)).verdict == verdict


def test_an_unfinished_recovery_states_the_time_since_the_repair(tmp_path):
    result = analyze_outage(tmp_path, [STOP_LIMITER], build_fault_events("ratelimit", 1, 2), (1, 9))
    assert get_details(result, "inconclusive")["no_silent_fail_open"].startswith("the load ended 3.0 s after")


@pytest.mark.parametrize(("delay", "costs"), [("1s", [199, 0]), ("100ms", [0, 199])])
def test_a_slow_limiter_is_an_outage_only_beyond_envoys_timeout(tmp_path, delay, costs):
    faults = f"faults=[{{slow: ratelimit, by: {delay}, at: 1s, for: 1s}}, {{freeze: redis, at: 1s, for: 1s}}]"
    events = build_fault_events("ratelimit", 0.999, 2) + build_fault_events("redis", 0.999, 2, index=1)
    result = analyze_outage(tmp_path, ["lab.timeout=1s", "lab.redis.command_timeout=50ms", faults], events, (1, 2))
    assert [fault.failed_open for fault in result.faults] == costs


@pytest.mark.parametrize(("admitted_count", "verdict"), [(200, "pass"), (201, "fail")])
def test_a_fallback_admits_one_quota_for_each_limiter_and_one_for_redis(tmp_path, admitted_count, verdict):
    overrides = [*ONE_CLIENT, "lab.fallback=true", "faults=[{kill: redis, at: 0s}]"]
    rows = simulate_responses(build_scenario(*overrides, f"{USER_LIMIT}.requests_per_unit={admitted_count}"))
    result = analyze_history(tmp_path, build_scenario(*overrides), rows, build_fault_events("redis", -0.1, 6))
    assert "shared_limit" in get_details(result, verdict)


@pytest.mark.parametrize(
    ("fault_time", "stored_count", "verdict"),
    [(None, 0, "fail"), (1.5, 0, "fail"), (4.5, 0, "pass"), (None, 50, "pass")],
)
@pytest.mark.parametrize("clock_offset", [0, 1])
def test_only_a_fault_in_its_window_excuses_a_missing_key(tmp_path, fault_time, stored_count, verdict, clock_offset):
    """The last window is from 4 s to 5 s, and its key outlives it."""
    faults = [f"faults=[{{freeze: redis, at: {fault_time}s, for: 100ms}}]"] if fault_time else []
    events = build_fault_events("redis", fault_time, fault_time + 0.1) if fault_time else []
    keys = {f"api_user_u{client}_{START + 4 + clock_offset:.0f}": 50 if client else stored_count for client in range(4)}
    redis = RedisCounts(region=1, used_memory=1, evicted_keys=0, counters=keys, complete=True)
    snapshots = [Snapshot(span=build_span(-1)), Snapshot(span=build_span(5.01), stores={"redis": redis})]
    result = analyze_history(
        tmp_path, build_scenario(*faults), records=[*events, *snapshots], clock_offset=clock_offset
    )
    assert "books_balance" in get_details(result, verdict)
