"""Which counters a shard's fault excuses, and what Envoy's retries excuse."""

import numpy as np
import pytest
from redis.crc import key_slot

from ratelab.analysis.analyzer import analyze_run
from ratelab.load.record import ABSENT, ResponseMarker
from ratelab.services import get_initial_slots
from ratelab.storage.run_directory import EnvoyCounts, RunDirectory, ServiceRecord, Snapshot
from ratelab.storage.stored_run import open_run
from support.histories import HOURLY, analyze_history, build_fault_events, build_scenario, build_span, get_details
from support.recorded import START, simulate_responses, write_recorded_run

SLOTS = np.array([key_slot(f"api_user_u{client}_{START:.0f}".encode()) for client in range(4)])
SHARD = next(index for index in range(16) if SLOTS[0] in get_initial_slots(index, 16))
IS_ON_SHARD = np.isin(SLOTS, get_initial_slots(SHARD, 16))


def analyze_shard_fault(path, action, change_rows):
    options = ", for: 1s" * (action == "freeze")
    scenario = build_scenario(
        *HOURLY, "lab.redis.shards=16", f"faults=[{{{action}: shard-{SHARD + 1}, at: 2.5s{options}}}]"
    )
    rows, events = simulate_responses(scenario), build_fault_events("node", 2.498, 3.5 if options else 2.498)
    slots = get_initial_slots(SHARD, 16)
    events[0].slots = [(slots[0], slots[-1])]
    change_rows(rows, simulate_responses(scenario, reset_time=2.498))
    directory = RunDirectory(write_recorded_run(path, scenario, [rows], events))
    manifest = directory.read_manifest()
    manifest.services.append(ServiceRecord(name="node", kind="redis", host="local", port=1, store=f"shard-{SHARD + 1}"))
    directory.write_manifest(manifest)
    return analyze_run(open_run(path))


@pytest.mark.parametrize("is_on_shard", [True, False])
def test_a_flush_excuses_only_the_counters_of_its_shard(tmp_path, is_on_shard):
    def lose_counters(rows, rows_after_loss):
        selected = IS_ON_SHARD[rows["client"]] == is_on_shard
        rows[selected] = rows_after_loss[selected]

    result = analyze_shard_fault(tmp_path, "flush", lose_counters)
    assert ("shared_limit" in get_details(result)) != is_on_shard
    assert result.faults[0].granted_again == (100 * IS_ON_SHARD.sum() if is_on_shard else 0)


@pytest.mark.parametrize("is_on_shard", [True, False])
def test_a_frozen_shard_explains_only_the_fail_opens_of_its_counters(tmp_path, is_on_shard):
    def fail_open(rows, _):
        selected = (IS_ON_SHARD[rows["client"]] == is_on_shard) & (rows["planned"] > 2.5) & (rows["planned"] < 3.5)
        for column, value in {
            "status": 200,
            "flags": ResponseMarker.UPSTREAM,
            "limit": ABSENT,
            "remaining": ABSENT,
        }.items():
            rows[column][selected] = value

    assert ("no_silent_fail_open" in get_details(analyze_shard_fault(tmp_path, "freeze", fail_open))) != is_on_shard


@pytest.mark.parametrize(("retry_count", "verdict"), [(0, "fail"), (10, "pass")])
def test_a_rejection_before_the_limit_is_excused_only_by_retries(tmp_path, retry_count, verdict):
    scenario = build_scenario(*HOURLY, "lab.retry_policy.num_retries=1")
    rows = simulate_responses(build_scenario(*HOURLY, "rules.descriptors.0.rate_limit.requests_per_unit=98"))
    rows["limit"] = 100
    snapshots = [
        Snapshot(
            span=build_span(time),
            envoys={"envoy-a": EnvoyCounts(requests=1000 * share, ok=1000 * share, retries=retry_count * share)},
            limiter_calls={"ratelimit": (1000 + retry_count * 8 // 10) * share},
        )
        for time, share in ((-1, 0), (6, 1))
    ]
    result = analyze_history(tmp_path, scenario, rows, snapshots)
    assert next(check.verdict for check in result.checks if check.name == "no_false_refusal") == verdict
    assert (result.figures["limiter_retries"], result.figures["counted_twice"]) == (retry_count, retry_count * 8 // 10)
