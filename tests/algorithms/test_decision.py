"""How the states of a request's counters combine into one decision."""

import pytest

from ratelab.algorithms.decision import LimiterModes, LimitRequest
from ratelab.rules import Match, Rule, Window

WITHIN, EXCEEDED = (0, 1, 0, 0), (-1, 1, 0, 0)


def build_match(**fields):
    return Match(Rule("edge", (), (Window("", "fixed_window", 1, 1, 1),), **fields), "stem_")


def build_request(*matches, **modes):
    return LimitRequest(matches, [1] * len(matches), LimiterModes(**modes))


ORDINARY, SHADOW, QUOTA = build_match(), build_match(shadow=True), build_match(quota=True)


@pytest.mark.parametrize(
    ("matches", "states", "modes", "expected"),
    [
        ([ORDINARY, ORDINARY], [WITHIN, EXCEEDED], {}, True),
        ([ORDINARY], [EXCEEDED], {"shadow": True}, False),
        ([ORDINARY, SHADOW], [WITHIN, EXCEEDED], {}, False),
        ([QUOTA, QUOTA], [EXCEEDED, WITHIN], {}, False),
        ([QUOTA, QUOTA, ORDINARY], [EXCEEDED, EXCEEDED, WITHIN], {}, True),
        ([QUOTA, None], [EXCEEDED], {}, True),
        ([ORDINARY, ORDINARY], [EXCEEDED, WITHIN], {"quota": True}, False),
        ([ORDINARY, None], [EXCEEDED], {"quota": True}, False),
    ],
)
def test_shadow_and_quota_modes_determine_the_rejection(matches, states, modes, expected):
    assert build_request(*matches, **modes).is_rejected(states) == expected


def test_the_delay_is_the_longest_of_the_enforced_limits():
    states = [(0, 1, delay, 0) for delay in (2_000_000, 1_000_000, 9_000_000)]
    assert build_request(ORDINARY, ORDINARY, SHADOW).get_delay(states) == 2
    assert build_request(ORDINARY, ORDINARY, SHADOW, shadow=True).get_delay(states) == 0


def test_a_replaced_limit_is_not_incremented():
    replacement = build_match(replaces=("low",))
    request = build_request(build_match(name="low"), replacement)
    assert [rule for rule, _, _ in request.increments] == [replacement.rule]
