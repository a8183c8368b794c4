"""The counts of direct calls: correct decisions pass, and each kind of miscount is found."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.algorithms.counters import COUNTERS
from ratelab.algorithms.decision import LimiterModes, LimitRequest
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.analysis.decision_counts import find_miscounts
from ratelab.rules import Match, Rule, Window
from ratelab.storage.recording import ROW


def build_rule(algorithm, limit=3, shadow=False):
    return Rule("edge", (("user", ""),), (Window("", algorithm, 1, limit, limit, max_delay=0.5),), shadow=shadow)


def decide_calls(rule, times, cost=1, replica_count=1):
    stores, rows = [MemoryStore() for _ in range(replica_count)], np.zeros(len(times), ROW)
    for index, (row, time) in enumerate(zip(rows, times, strict=True)):
        request = LimitRequest([Match(rule, "user_")], [cost], LimiterModes())
        states = stores[index % replica_count].consume(request, time)
        row["sent"], row["answered"], row["status"] = (
            time - 0.01,
            time + 0.01,
            429 if request.is_rejected(states) else 200,
        )
        row["limit"], row["remaining"] = rule.windows[0].limit, max(states[0][0], 0)
    return rows


@settings(max_examples=40)
@given(st.sampled_from(list(COUNTERS)), st.booleans(), st.lists(st.floats(100, 103), min_size=1, max_size=40))
def test_correct_decisions_pass(algorithm, shadow, times):
    rule = build_rule(algorithm, shadow=shadow)
    assert list(find_miscounts(decide_calls(rule, sorted(times)), rule, True, 0)) == []


@pytest.mark.parametrize(
    ("algorithm", "call_count", "options", "expected"),
    [
        ("fixed_window", 2, {"replica_count": 2}, "lost hits"),
        ("fixed_window", 1, {"cost": 2}, "counted more hits than were sent"),
        ("sliding_log", 6, {"replica_count": 2}, "admitted more than the limit"),
        ("token_bucket", 2, {"cost": 2}, "rejected requests within the limit"),
    ],
)
def test_a_miscount_is_found(algorithm, call_count, options, expected):
    rows = decide_calls(rule := build_rule(algorithm), [100.5] * call_count, **options)
    assert list(find_miscounts(rows, rule, True, 0)) == [f"1 counter of edge.user {expected}"]


def test_a_limiter_with_other_rules_is_found():
    rows = decide_calls(build_rule("fixed_window", limit=9), [100.5])
    assert "applies a limit of 9" in next(find_miscounts(rows, build_rule("fixed_window"), True, 0))
