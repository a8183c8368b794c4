"""Describes the limits that apply to a request."""

from collections.abc import Iterator

from ratelab.envoy.capture import Capture
from ratelab.envoy.trace import Descriptor
from ratelab.formatting import format_list
from ratelab.rules import Match, build_redis_key, explain_mismatch
from ratelab.scenario.model import Scenario

Explanation = tuple[str, str]
"""A label and its text."""


def explain_class(scenario: Scenario, capture: Capture, name: str, now: float) -> Iterator[Explanation]:
    """For its first client."""
    trace, routes = capture.trace_client(name, 0, scenario.ruleset), scenario.config.routes
    request, hosts = trace.request, [route.hosts[0] for route in routes if route.hosts]
    if hosts and "host" not in scenario.traffic.mix[name].headers:
        yield "no host", f"so routes with hosts are skipped. Give one, as in -H 'Host: {hosts[0]}'."
    if request.route is None:
        labels = format_list([route.label for route in routes] or ["none"], 20)
        yield "no route", f"no route matches, so Envoy responds with {request.rejection}. The routes are {labels}."
    else:
        yield "route", f"{request.route} ({request.where})"
    for bucket in request.buckets:
        limit = capture.local_limits[bucket.limit]
        size = f"{limit.max_tokens} in each {'connection' if limit.is_per_connection else 'proxy'}"
        refill = f"refilled by {limit.tokens_per_fill} per {limit.fill_interval:g}s"
        yield "local bucket", f"{capture.format_bucket(bucket)}: {size}, {refill}{_format_share(limit.enabled)}"
    yield from (("no descriptor", cause) for cause in request.missing)
    for descriptor, match in zip(request.descriptors, trace.matches, strict=True):
        cost = f", with cost {descriptor.cost}" if descriptor.cost != 1 else ""
        timing = ", after the response" if descriptor.is_deferred else ""
        yield (
            "descriptor",
            f"{descriptor} in the domain {descriptor.domain}{cost}{timing}{_format_share(descriptor.enabled)}",
        )
        yield from _explain_match(scenario, match, now) if match else [_explain_no_match(scenario, descriptor)]
    if request.route and request.rejection and not request.missing:
        yield "rejected", f"Envoy responds with {request.rejection}"
    if not request.buckets and not trace.increments:
        yield (
            "not limited",
            "no counter applies"
            if request.descriptors or request.missing or request.rejection
            else "the route has no limit",
        )


def _format_share(enabled: float) -> str:
    return f", for {enabled:.0%} of requests" if enabled < 1 else ""


def _explain_match(scenario: Scenario, match: Match, now: float) -> Iterator[Explanation]:
    rule, lab = match.rule, scenario.lab
    quota = " and ".join(map(str, rule.windows)) or "unlimited"
    shadow = ", in shadow mode, so it never rejects" if rule.shadow or lab.modes.shadow else ""
    quota_mode = ", in quota mode" if rule.quota or lab.modes.quota else ""
    yield "rule", f"{rule.label}: {quota}{shadow}{quota_mode} ({rule.where or 'a limit override'})"
    for window in rule.windows:
        key = build_redis_key(lab.redis_prefix, match.key_stem, window, now)
        yield ("Redis key", key) if lab.store == "redis" else ("counter", f"{key}, in each limiter's memory")


def _explain_no_match(scenario: Scenario, descriptor: Descriptor) -> Explanation:
    if replaced := scenario.ruleset.match(descriptor.domain, descriptor.entries):
        return "no rule", f"{replaced.rule.label} matches, but another rule of this request replaces it."
    mismatch = explain_mismatch(scenario.ruleset, descriptor.domain, descriptor.entries)
    return "no rule", mismatch.reason if mismatch and descriptor.entries else "Every action was skipped."
