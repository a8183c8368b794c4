"""Each warning names a mistake whose effect a real Envoy shows, and it disappears with the fix that it gives."""

from typing import NamedTuple

import pytest
import requests

from support.envoy import build_direct_route, build_listener
from support.envoy_config import (
    ON,
    build_bucket,
    build_generic_key,
    build_global_filter,
    build_global_override,
    build_header_action,
    build_local_filter,
    build_rate_limit,
    build_route,
    build_rule,
    get_virtual_hosts,
    write_config,
)

REQUEST_COUNT, LIMIT = 12, 4
ALL, PAGE = build_generic_key("all"), build_header_action("x-page", "page")
SELECTED = {"header_value_match": {"descriptor_value": "all", "headers": [{"name": "x-page"}]}}


class Stack(NamedTuple):
    listener: dict
    rule: dict | None = None


def build_global_stack(*actions, key="generic_key", value="all", filter_count=1, **fields):
    route = build_route("/", build_rate_limit(*actions or [ALL], **fields))
    return Stack(build_listener([route], [build_global_filter("edge")] * filter_count), build_rule(key, value, LIMIT))


def build_cost_stack(cost):
    override = build_global_override(rate_limits=[build_rate_limit(ALL, hits_addend={"number": cost})])
    listener = build_listener([build_route("/", per_filter=override)], [build_global_filter("edge")])
    return build_global_stack()._replace(listener=listener)


def build_host_stack(route):
    listener = build_listener([route], [build_global_filter("edge")])
    get_virtual_hosts(listener)[0]["rate_limits"] = [build_rate_limit(ALL)]
    return build_global_stack()._replace(listener=listener)


def build_local_stack(*actions, value="/api/a", default_tokens=100, **fields):
    descriptor = {"entries": [{"key": "page", "value": value}], "token_bucket": build_bucket(LIMIT)}
    local_filter = build_local_filter(
        token_bucket=build_bucket(default_tokens),
        descriptors=[descriptor],
        rate_limits=[build_rate_limit(*actions)],
        **ON,
        **fields,
    )
    return Stack(build_listener([build_route()], [local_filter]))


# The warning id, the stack with the mistake, what it admits, and the corrected stack, which admits LIMIT.
CASES = [
    ("duplicate-filter", build_global_stack(filter_count=2), LIMIT // 2, build_global_stack()),
    ("stage-without-filter", build_global_stack(stage=1), REQUEST_COUNT, build_global_stack(stage=0)),
    ("cost-above-limit", build_cost_stack(LIMIT + 1), 0, build_cost_stack(1)),
    ("direct-response", build_host_stack(build_direct_route()), REQUEST_COUNT, build_host_stack(build_route())),
    (
        "header-match-key",
        build_global_stack(SELECTED, key="header_value_match"),
        REQUEST_COUNT,
        build_global_stack(SELECTED, key="header_match"),
    ),
    (
        "pattern-as-value",
        build_global_stack(PAGE, key="page", value="^/api/.*$"),
        REQUEST_COUNT,
        build_global_stack(PAGE, key="page", value="/api/*"),
    ),
    ("pattern-as-value", build_local_stack(PAGE, value="/api/*"), REQUEST_COUNT, build_local_stack(PAGE)),
    ("unreachable-local-descriptor", build_local_stack(PAGE, ALL), REQUEST_COUNT, build_local_stack(PAGE)),
    (
        "default-bucket-caps-descriptor",
        build_local_stack(PAGE, default_tokens=1),
        1,
        build_local_stack(PAGE, default_tokens=1, always_consume_default_token_bucket=False),
    ),
]


def count_admitted(deployment, stack, key_prefix):
    rules = {"domain": "edge", "descriptors": [stack.rule] if stack.rule else []}
    proxy = deployment.start_envoy(
        stack.listener, deployment.start_limiter(rules, CACHE_KEY_PREFIX=key_prefix).grpc_port
    )
    return sum(requests.get(proxy.urls[0], headers={"x-page": "/api/a"}).ok for _ in range(REQUEST_COUNT))


def check_stack(ratelab, stack):
    rule_files = [write_config("rules.yaml", {"domain": "edge", "descriptors": [stack.rule]})] if stack.rule else []
    output = ratelab("check", write_config("envoy.json", stack.listener), *rule_files)
    assert output.code == 0
    return output.text


@pytest.mark.parametrize(("warning_id", "wrong", "admitted_count", "correct"), CASES, ids=[case[0] for case in CASES])
def test_warning_agrees_with_envoy(deployment, ratelab, warning_id, wrong, admitted_count, correct):
    assert f"[{warning_id}]" in check_stack(ratelab, wrong)
    assert count_admitted(deployment, wrong, "wrong") == admitted_count
    assert f"[{warning_id}]" not in check_stack(ratelab, correct)
    assert count_admitted(deployment, correct, "correct") == LIMIT


@pytest.mark.parametrize(
    "stack",
    [build_global_stack(stage=1), build_host_stack(build_direct_route())],
)
def test_a_rule_behind_an_ineffective_limit_is_not_called_unreachable(ratelab, stack):
    assert "[unreachable-rule]" not in check_stack(ratelab, stack)


def test_a_rule_that_envoy_never_sends_is_not_checked(ratelab):
    stack = build_global_stack()
    get_virtual_hosts(stack.listener)[0]["routes"].insert(0, build_route() | {"match": {"safe_regex": {"regex": ".*"}}})
    assert "edge.generic_key_all, 4 per day. No generated request reaches it" in check_stack(ratelab, stack)


def test_repeated_fields_are_coerced_as_in_envoy(deployment, ratelab):
    stack = build_global_stack()
    (host,) = get_virtual_hosts(stack.listener)
    host["domains"], host["routes"][0]["route"]["rate_limits"] = [["*"]], {"actions": ALL}
    assert count_admitted(deployment, stack, "") == LIMIT
    assert "with no warnings" in check_stack(ratelab, stack)
    assert ratelab("init", "rules.yaml", "--envoy", "envoy.json").code == 0
    assert "edge.generic_key_all" in ratelab("explain", "scenario.yaml", "--path", "/").text


@pytest.mark.parametrize(
    ("regex", "path"),
    [
        (r"/users/[[:digit:]]+", "/users/42"),
        (r"/users/[[:digit:]]+", "/users/d]"),
        (r"/\pL+\z", "/abc"),
        (r"/api/([a-z0-9]+-?)+/items", f"/api/{'a' * 64}/orders"),
    ],
)
def test_a_regex_matches_as_in_envoy(deployment, ratelab, regex, path):
    stack = build_global_stack()
    get_virtual_hosts(stack.listener)[0]["routes"][0]["match"] = {"safe_regex": {"regex": regex}}
    proxy = deployment.start_envoy(stack.listener, deployment.start_limiter({"domain": "edge"}).grpc_port)
    check_stack(ratelab, stack)
    scenario = {"routes": [{"safe_regex": {"regex": regex}}], "traffic": {"requests": 1}}
    explanation = ratelab("explain", write_config("scenario.yaml", scenario), "--path", path).text
    assert ("no route matches" in explanation) == (requests.get(proxy.urls[0] + path).status_code == 404)
