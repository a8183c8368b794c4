import pytest

from ratelab.rules import explain_mismatch, find_bundled_features, lint_rules
from support.rules import build_ruleset, format_hourly_limit

LIMIT = format_hourly_limit(3)
SHARED = f"share_threshold: true, {LIMIT}"


@pytest.mark.parametrize(
    ("descriptors", "cause"),
    [
        ([f"key: path, value: 'a*', {LIMIT}"], "gets a counter of its own"),
        ([f"key: k, value: 'a*', {SHARED}", f"key: k, value: 'ab*', {SHARED}"], "a* comes first"),
        ([f"key: path, value: /api, {LIMIT}"], "misses sub-paths"),
        ([f"key: k, {format_hourly_limit(3, 'replaces: [{name: gone}]')}"], "no rule in edge has that name"),
        ([rf'key: k, value: "free\n", {LIMIT}'], "cannot contain a line break"),
        (["key: k, rate_limit: {unit: month, requests_per_unit: 3}"], "30 days"),
        ([f"key: a, shadow_mode: true, descriptors: [{{key: b, {LIMIT}}}]"], "children do not inherit"),
        (
            [f"key: a, value: b_c_d, {LIMIT}", f"key: a, value: b, descriptors: [{{key: c, value: d, {LIMIT}}}]"],
            "share the Redis key edge_a_b_c_d_",
        ),
    ],
)
def test_each_finding_is_reported_once_on_its_line(descriptors, cause):
    (finding,) = lint_rules(build_ruleset(*descriptors))
    assert cause in finding.cause
    assert finding.where == f"rules.yaml:{2 + len(descriptors)}"


def test_valid_rules_have_no_findings():
    descriptors = [
        f"key: path, value: /api, {LIMIT}",
        f"key: path, value: '/api/*', {SHARED}",
        "key: ip, value: '10.*'",
    ]
    descriptors += [
        f"key: user, {format_hourly_limit(1, 'name: low')}",
        f"key: team, {format_hourly_limit(2, 'replaces: [{name: low}]')}",
    ]
    assert lint_rules(build_ruleset(*descriptors)) == []


def test_features_that_upstream_lacks_are_listed():
    rules = build_ruleset(
        f"key: a, {LIMIT}", "key: b, rate_limit: {algorithm: sliding_log, window: 10s, requests_per_unit: 1}"
    )
    assert find_bundled_features(rules) == [("rules.yaml:4", "algorithm: sliding_log"), ("rules.yaml:4", "window")]


@pytest.mark.parametrize(
    ("domain", "entries", "reason"),
    [
        ("egde", [("plan", "free")], "No rule file has the domain egde. Did you mean edge?"),
        ("edge", [("plans", "free")], "edge has no key plans. Did you mean plan?"),
        ("edge", [("plan", "Free")], "does not list the value Free for the key plan. Did you mean free?"),
        ("edge", [("plan", "free"), ("user", "u")], "2 entries, but edge.plan_free ends at 1"),
        ("edge", [("plan", "free-tier")], 'For a prefix, write "free*"'),
        ("edge", [("team", "t")], "need an entry for user"),
        ("edge", [("plan", "staff")], "so it is not limited"),
    ],
)
def test_a_mismatch_is_explained(domain, entries, reason):
    nested = f"key: team, descriptors: [{{key: user, {LIMIT}}}]"
    rules = build_ruleset(f"key: plan, value: free, {LIMIT}", "key: plan, value: staff", nested)
    mismatch = explain_mismatch(rules, domain, entries)
    assert reason in mismatch.reason
    assert mismatch.deliberate == (entries == [("plan", "staff")])
    assert explain_mismatch(rules, "edge", [("plan", "free")]) is None


def test_a_line_break_in_a_rule_name_requires_the_bundled_engine():
    (feature,) = find_bundled_features(build_ruleset("key: a, " + format_hourly_limit(3, r'name: "free\n"')))
    assert feature == ("rules.yaml:3", r"escaping for the line break or NUL in the name 'free\n'")
