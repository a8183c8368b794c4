from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.rules import apply_replaces, build_redis_key
from support.rules import build_ruleset, format_hourly_limit


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("ab*", min_size=1, max_size=5), min_size=1, max_size=8, unique=True), st.text("ab", max_size=6))
def test_the_exact_value_wins_then_the_first_wildcard_then_the_bare_key(patterns, value):
    rules = build_ruleset(
        f"key: k, {format_hourly_limit(1)}",
        *(f"key: k, value: '{pattern}', {format_hourly_limit(1)}" for pattern in patterns),
    )
    expected = (
        value if value in patterns else next((pattern for pattern in patterns if fnmatchcase(value, pattern)), "")
    )
    assert rules.match("edge", [("k", value)]).rule.path == (("k", expected),)


def test_there_is_no_backtracking_and_depths_must_be_equal():
    rules = build_ruleset(
        f"key: a, value: x, {format_hourly_limit(1)}", f"key: a, descriptors: [{{key: b, {format_hourly_limit(2)}}}]"
    )
    assert rules.match("edge", [("a", "y"), ("b", "z")]).key_stem == "edge_a_y_b_z_"
    assert rules.match("edge", [("a", "x"), ("b", "z")]) is None
    assert rules.match("edge", [("a", "y")]) is None
    assert rules.match("edge", []) is None


def test_a_shared_wildcard_has_one_stem():
    rules = build_ruleset(
        f"key: path, value: '/api/*', share_threshold: true, descriptors: [{{key: u, {format_hourly_limit(1)}}}]"
    )
    assert rules.match("edge", [("path", "/api/x"), ("u", "1")]).key_stem == "edge_path_/api/*_u_1_"


def test_replaces_works_within_one_request():
    rules = build_ruleset(
        f"key: a, {format_hourly_limit(1, 'name: low')}", f"key: b, {format_hourly_limit(9, 'replaces: [{name: low}]')}"
    )
    low, high = (rules.match("edge", [(key, "x")]) for key in "ab")
    assert apply_replaces([low, None, high]) == [None, None, high]
    assert apply_replaces([low]) == [low]


def test_keys_name_whatever_is_not_upstreams_fixed_window():
    limits = ["unit: hour", "window: 1h", "window: 250ms", "unit: hour, algorithm: token_bucket"]
    rules = build_ruleset(
        *(f"key: k{index}, rate_limit: {{{limit}, requests_per_unit: 1}}" for index, limit in enumerate(limits))
    )
    assert [build_redis_key("lab:", "edge_k_v_", rule.windows[0], 7200.3) for rule in rules.rules] == [
        "lab:edge_k_v_7200",
        "lab:edge_k_v_fixed_window:3600s:7200000",
        "lab:edge_k_v_fixed_window:250ms:7200250",
        "lab:edge_k_v_token_bucket:3600s",
    ]


def test_select_nodes_follows_every_value_for_none_and_stops_at_an_unknown_key():
    rules = build_ruleset("key: a, value: x, descriptors: [{key: b}]", "key: a, value: z, descriptors: [{key: b}]")
    selections = rules.select_nodes("edge", [("a", None), ("b", "any"), ("c", None)])
    assert [[node.name for node in nodes] for nodes in selections] == [["a_x", "a_z"], ["b", "b"]]
    assert rules.select_nodes("other", [("a", None)]) == []


def test_the_listing_has_the_lines_that_rlconfig_prints():
    first, second = build_ruleset(rf'key: k, value: "a\nz", {format_hourly_limit(1)}').listing
    assert (first, second.partition(":")[0]) == ("edge.k_a", "z")
