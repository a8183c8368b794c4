import hashlib

import pytest

from ratelab.errors import InputError
from ratelab.rules import Window
from ratelab.rules.duration import parse_duration
from support.rules import build_ruleset, format_hourly_limit


def parse_windows(limit):
    return build_ruleset(f"key: user, rate_limit: {{{limit}}}").rules[0].windows


def test_window_defaults():
    assert parse_windows("unit: Hour, requests_per_unit: 1_000") == (
        Window("", "fixed_window", 3600, 1000, 1000, 0, "hour"),
    )
    assert parse_windows("unlimited: yes") == ()
    assert parse_windows("""windows: {
        fast: {algorithm: token_bucket, window: 1m30s, requests_per_unit: 2, burst: 9},
        even: {algorithm: leaky_bucket, unit: second, requests_per_unit: 5, max_delay: 200ms}}""") == (
        Window("fast", "token_bucket", 90, 2, 9),
        Window("even", "leaky_bucket", 1, 5, 5, 0.2, "second"),
    )


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("unit: hour, requests_per_unit: 010", "octal, so it would mean 8"),
        ("unit: hour, requests_per_unit: 1e3", "whole number"),
        ("unit: hour, requests_per_unit: 4294967296", "whole number"),
        ("unit: hour, requests_per_unit: true", "whole number"),
        ("unit: hour, request_per_unit: 3", "Did you mean requests_per_unit"),
        ("unit: hour, requests_per_unit: 3, shadow_mode: true", "shadow_mode would be ignored in rate_limit"),
        ("unit: hour, requests_per_unit: 3, replaces: [other]", "is text, not a mapping"),
        ("unit: hour, requests_per_unit: 3, replaces: [{}]", "has no name"),
        ("unit: hour, window: 10s, requests_per_unit: 3", "unit and window are given together"),
        ("requests_per_unit: 3", "has no unit"),
        ("window: 10, requests_per_unit: 3", "10 is not a duration"),
        ("window: 0s, requests_per_unit: 3", "whole milliseconds"),
        ("window: 1500us, requests_per_unit: 3", "whole milliseconds"),
        ("unlimited: 'true'", "without quotes"),
        ("unlimited: true, requests_per_unit: 3", "given together"),
        ("algorithm: token-bucket, unit: hour, requests_per_unit: 3", "Did you mean token_bucket"),
        ("algorithm: token_bucket, unit: hour, requests_per_unit: 0", "from 1"),
        ("algorithm: leaky_bucket, unit: hour, requests_per_unit: 3", "needs max_delay"),
        ("unit: hour, requests_per_unit: 3, burst: 5", "burst does not apply to fixed_window"),
        ("windows: {}", "has 0 entries"),
        ("windows: [{unit: hour, requests_per_unit: 3}]", "windows is a list"),
        ("windows: {'a\"b': {unit: hour, requests_per_unit: 3}}", "is not a valid window name"),
        ("unit: hour, windows: {a: {unit: hour, requests_per_unit: 3}}", "given together"),
    ],
)
def test_errors_name_the_line_and_cause(limit, message):
    with pytest.raises(InputError, match=f"rules.yaml:3: .*{message}"):
        parse_windows(limit)


@pytest.mark.parametrize("value", ["1.5", "1e3", ".5", "08", ".inf", "12345678901234567890"])
def test_a_value_that_upstream_parses_as_float_requires_quotes(value):
    with pytest.raises(InputError, match="Quote it"):
        build_ruleset(f"key: v, value: {value}")
    assert build_ruleset(f"key: v, value: '{value}', {format_hourly_limit(1)}").match("edge", [("v", value)])


def test_the_digest_depends_on_semantics_and_not_on_layout():
    digest = build_ruleset(f"key: a, {format_hourly_limit(3)}").digest
    assert build_ruleset("rate_limit: {requests_per_unit: 3,\n unit: HOUR}, key: 'a', shadow_mode: no").digest == digest
    changes = [
        format_hourly_limit(4),
        format_hourly_limit(3, "name: n"),
        format_hourly_limit(3, "algorithm: sliding_log"),
    ]
    changes += [
        f"{format_hourly_limit(3)}, {extra_fields}"
        for extra_fields in ("shadow_mode: true", "metadata: {a: 1}", "descriptors: [{key: b}]")
    ]
    assert len({digest, *(build_ruleset(f"key: a, {change}").digest for change in changes)}) == 1 + len(changes)


@pytest.mark.parametrize(
    ("text", "length"), [("0.1s", 0.1), ("100ms", 0.1), ("1m30s", 90), ("2 Days", 172800), ("0", 0)]
)
def test_parse_duration(text, length):
    assert parse_duration(text) == pytest.approx(length)


def test_the_digest_hashes_a_fixed_serialization():
    rule = '[[["", "fixed_window", 3600000000, "hour", 3, 3, 0]], "", [], false, false, {"x": 1, "y": 2}, []]'
    expected = hashlib.sha256(f'{{"edge": [["a", "", false, 0, {rule}]]}}'.encode()).hexdigest()[:16]
    assert build_ruleset(f"key: a, metadata: {{y: 2, x: 1}}, {format_hourly_limit(3)}").digest == expected
