"""The vectorized decisions equal those of the limiter's own code, however the requests are split into chunks."""

import json
from collections import Counter

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.algorithms.decision import LimiterModes
from ratelab.analysis.replay import ReplayInput, replay_requests
from ratelab.envoy.trace import CapturedRequest, Descriptor, match_request
from ratelab.preview.bounds import RejectionBounds
from ratelab.preview.decisions import Decider
from ratelab.preview.matching import Descriptors, Policy
from ratelab.rules import RuleSet, parse_domain
from ratelab.yaml_document import parse_documents
from support.access_logs import START

SHAPES = [Descriptor("api", tuple((key, "") for key in keys)) for keys in (["user"], ["plan", "user"], ["plan"])]
ALGORITHMS = [
    {},
    {"algorithm": "sliding_log"},
    {"algorithm": "sliding_window"},
    {"algorithm": "token_bucket", "burst": 5},
    {"algorithm": "leaky_bucket", "max_delay": "700ms"},
]
windows = st.builds(
    lambda limit, algorithm: {"unit": "second", "requests_per_unit": limit} | algorithm,
    st.integers(1, 6),
    st.just({}) | st.sampled_from(ALGORITHMS),
)
limits = (
    windows | st.just({"unlimited": True}) | st.builds(lambda a, b: {"windows": {"a": a, "b": b}}, windows, windows)
)
modes = st.sampled_from([{}, {}, {"shadow_mode": True}, {"quota_mode": True}])
request_rows = st.lists(
    st.tuples(
        st.integers(0, 40),
        st.sampled_from(["a", "ab", "ac", "b", None]),
        st.sampled_from(["free", "pro"]),
        st.integers(0, 3),
        st.integers(0, 1),
    ),
    min_size=15,
    max_size=50,
)


def parse_rules(descriptors):
    return RuleSet(
        [parse_domain(parse_documents(json.dumps({"domain": "api", "descriptors": descriptors}), "rules")[0])]
    )


@st.composite
def rulesets(draw):
    def draw_node(key, extras=None, **fields):
        return {"key": key, "rate_limit": draw(limits) | (extras or {}), **draw(modes), **fields}

    return parse_rules(
        [
            draw_node("user", {"name": "general"}),
            draw_node("user", value="a"),
            draw_node("user", value="a*", share_threshold=draw(st.booleans())),
            draw_node("plan", value="free", descriptors=[draw_node("user", {"replaces": [{"name": "general"}]})]),
        ]
    )


def build_descriptors(requests):
    groups = []
    for position, shape in enumerate(SHAPES):
        values = {f"value_{depth}": key for depth, (key, _) in enumerate(shape.entries)}
        groups.append(Descriptors(shape, requests.select("row", "cost", position=position, **values).drop_nulls()))
    return groups


def build_requests(rows):
    requests = pl.DataFrame(
        rows,
        {"time": pl.Int64, "user": pl.String, "plan": pl.String, "cost": pl.Int64, "store": pl.Int64},
        orient="row",
    )
    return requests.with_columns(time=pl.col("time") * 75_000 + START * 10**6).sort("time", maintain_order=True)


def replay_each_request(ruleset, limiter_modes, requests):
    def trace_request(index):
        row = requests.row(index, named=True)
        entries = (tuple((key, row[key]) for key, _ in shape.entries) for shape in SHAPES)
        descriptors = [Descriptor("api", pairs, row["cost"]) for pairs in entries if all(dict(pairs).values())]
        return match_request(CapturedRequest("/", tuple(descriptors)), ruleset)

    columns = ReplayInput(requests["time"] / 1e6, range(len(requests)), requests["store"], bytes(len(requests)))
    decisions, indexes = replay_requests(trace_request, limiter_modes, columns)
    return [decisions[index] for index in indexes]


@settings(max_examples=40)
@given(
    rulesets(),
    st.just(LimiterModes()) | st.builds(LimiterModes, *[st.booleans()] * 3),
    request_rows,
    st.integers(15, 50),
)
def test_decisions_equal_the_replay(ruleset, limiter_modes, rows, chunk_size):
    requests = build_requests(rows)
    chunks = list(requests.iter_slices(chunk_size))
    decider = Decider(Policy(ruleset, build_descriptors, SHAPES, limiter_modes), chunks)
    decisions = pl.concat(decider.decide_requests(decider.decide_descriptors(chunk), len(chunk)) for chunk in chunks)
    assert decisions.rows() == replay_each_request(ruleset, limiter_modes, requests)


@settings(max_examples=20)
@given(request_rows, st.randoms(use_true_random=False))
def test_bounds_hold_for_any_jitter_within_the_tolerance(rows, random):
    ruleset = parse_rules([{"key": "plan", "rate_limit": {"unit": "second", "requests_per_unit": 2}}])
    requests = build_requests(rows).with_columns(cost=1, store=0)
    decider = Decider(Policy(ruleset, build_descriptors, SHAPES), [])
    bounds = RejectionBounds(decider.fixed_windows, 100_000)
    for chunk in requests.iter_slices(14):
        bounds.add_descriptors(decider.decide_descriptors(chunk))
    lower, upper = bounds.by_rule[0]
    for jitter in (lambda: -100_000, lambda: 100_000, lambda: random.randint(-100_000, 100_000)):
        totals = Counter((plan, (time + jitter()) // 10**6) for time, plan in requests.select("time", "plan").rows())
        assert lower <= sum(max(total - 2, 0) for total in totals.values()) <= upper
