"""Grades the artifacts of the eight steps, whether ratelab or a learner produced them."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ratelab.errors import InputError
from ratelab.storage.run_directory import StepResult
from ratelab.tutorial import artifacts as names
from ratelab.tutorial.artifacts import (
    BUCKET_SIZE,
    FREE_LIMIT,
    PRO_LIMIT,
    REQUEST_KEYS,
    Artifacts,
    compute_totals,
    count_admitted,
    parse_values,
)
from ratelab.tutorial.configs import parse_limits, validate_proxy_config

EXPECTED_LIMITS = {"edge.plan_free": f"{FREE_LIMIT} per hour", "edge.plan_pro": f"{PRO_LIMIT} per hour"}
_FIRST_PASS_TOTALS = {"global_ok_total": FREE_LIMIT, "local_ok_total": 2 * BUCKET_SIZE, "fail_open_code": 200}
_MIN_FINDINGS = 4
_MAX_OBSERVED_LENGTH = 200


class Comparison(NamedTuple):
    """A step passes if the two are equal."""

    observed: str
    expected: str


class Step(NamedTuple):
    title: str
    artifact_names: list[str]
    compare: Callable[[Artifacts, bool], Comparison]


def grade_artifacts(artifacts: Artifacts, is_first_pass: bool) -> list[StepResult]:
    """A first pass must show the exact responses of a reset lab. A later pass may start with less quota."""
    artifacts = {name: text.removeprefix("\ufeff") for name, text in artifacts.items()}
    results = []
    for number, step in enumerate(STEPS, 1):
        try:
            if missing := [name for name in step.artifact_names if name not in artifacts]:
                raise InputError(", ".join(missing), "missing")
            observed, expected = step.compare(artifacts, is_first_pass)
        except InputError as error:
            observed, expected = str(error), ""
        printable = "".join(char if char.isprintable() else "?" for char in observed[:_MAX_OBSERVED_LENGTH])
        results.append(
            StepResult(number=number, title=step.title, observed=printable, expected=expected, ok=observed == expected)
        )
    return results


def _compare_values(text: str, expected: Mapping[str, object]) -> Comparison:
    values = parse_values(text)
    return Comparison(
        " ".join(f"{key}={values.get(key) or '?'}" for key in expected),
        " ".join(f"{key}={value}" for key, value in expected.items()),
    )


def _parse_count(text: str, key: str, default: int) -> int:
    match = re.fullmatch(r"[0-9]{1,18}", parse_values(text).get(key, ""))
    return int(match[0]) if match else default


def _compare_redis(artifacts: Artifacts, _: bool) -> Comparison:
    # On a terminal, redis-cli numbers and quotes its output.
    return Comparison(" ".join(re.sub(r'\d\) |"', "", artifacts[names.REDIS]).split()), "PONG save")


def _compare_rules(artifacts: Artifacts, _: bool) -> Comparison:
    limits = parse_limits(artifacts[names.RULES], names.RULES)
    observed = ", ".join(f"{label} {limits.get(label, 'has no limit')}" for label in EXPECTED_LIMITS)
    return Comparison(observed, ", ".join(map(" ".join, EXPECTED_LIMITS.items())))


def _compare_filters(artifacts: Artifacts, _: bool) -> Comparison:
    validate_proxy_config(artifacts[names.ENVOY_A], names.ENVOY_A)
    summary = "local limit, global limit, router"
    return Comparison(summary, summary)


def _compare_remaining(artifacts: Artifacts, is_first_pass: bool) -> Comparison:
    address_a, address_b = (validate_proxy_config(artifacts[name], name) for name in (names.ENVOY_A, names.ENVOY_B))
    if address_a == address_b:
        raise InputError(names.ENVOY_B, f"has the listener address of {names.ENVOY_A}")
    text = artifacts[names.REMAINING]
    remaining = PRO_LIMIT - 1 if is_first_pass else min(PRO_LIMIT - 1, _parse_count(text, "a", PRO_LIMIT))
    return _compare_values(text, {"a": remaining, "b": max(0, remaining - 1)})


def _compare_global_limit(artifacts: Artifacts, is_first_pass: bool) -> Comparison:
    text = artifacts[names.GLOBAL]
    quota = FREE_LIMIT if is_first_pass else min(FREE_LIMIT, count_admitted(text))
    return _compare_values(text, {key: 200 if index < quota else 429 for index, key in enumerate(REQUEST_KEYS)})


def _compare_local_limit(artifacts: Artifacts, is_first_pass: bool) -> Comparison:
    text = artifacts[names.LOCAL]
    tokens = {proxy: BUCKET_SIZE if is_first_pass else min(BUCKET_SIZE, count_admitted(text, proxy)) for proxy in "ab"}
    return _compare_values(text, {key: 200 if int(key[1]) <= tokens[key[0]] else 429 for key in REQUEST_KEYS})


def _compare_outage(artifacts: Artifacts, is_first_pass: bool) -> Comparison:
    text = artifacts[names.OUTAGE]
    # Envoy's stats accumulate until it restarts.
    error_count = 1 if is_first_pass else max(1, _parse_count(text, "error", 1))
    return _compare_values(text, {"down_code": 200, "error": error_count, "allowed": error_count})


def _compare_report(artifacts: Artifacts, is_first_pass: bool) -> Comparison:
    text = artifacts[names.REPORT]
    totals = _FIRST_PASS_TOTALS if is_first_pass else compute_totals(artifacts)
    observed, expected = _compare_values(text, {**totals, "counted_in": "redis"})
    findings = [line for line in names.ASSIGNMENT.sub("", text).splitlines() if re.match(r"[^#]*?\w", line)]
    if len(findings) < _MIN_FINDINGS:
        return Comparison(
            f"{observed}, and {len(findings)} lines of findings", f"{expected}, and at least {_MIN_FINDINGS}"
        )
    return Comparison(observed, expected)


STEPS = [
    Step("Redis responds, and persists nothing", [names.REDIS], _compare_redis),
    Step("The rules are loaded", [names.RULES], _compare_rules),
    Step("Envoy A has both limits", [names.ENVOY_A], _compare_filters),
    Step("Envoy B shares A's counter", [names.ENVOY_A, names.ENVOY_B, names.REMAINING], _compare_remaining),
    Step("The global limit spans both proxies", [names.GLOBAL], _compare_global_limit),
    Step("The local limit applies to each proxy", [names.LOCAL], _compare_local_limit),
    Step("Without the limiter, requests fail open", [names.OUTAGE], _compare_outage),
    Step("The report", [names.GLOBAL, names.LOCAL, names.OUTAGE, names.REPORT], _compare_report),
]
