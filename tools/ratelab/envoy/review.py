"""Lints a scenario's traffic, by what Envoy did with it."""

from collections.abc import Iterator

from ratelab.envoy.capture import Capture, capture_stand_ins
from ratelab.envoy.trace import Trace
from ratelab.rules import Finding, explain_mismatch
from ratelab.rules.findings import remove_accepted
from ratelab.scenario.model import Scenario
from ratelab.scenario.review import STOP_INCREMENT_VARIABLE, find_rules_unreachable_in_all, lint_configuration


def lint_scenarios(*variants: Scenario) -> list[Finding]:
    captures = list(map(capture_stand_ins, variants))  # First, because Envoy validates what the other lints read.
    findings = [finding for scenario in variants for finding in lint_configuration(scenario)]
    findings += find_rules_unreachable_in_all(*variants)
    # These explain why a class is not limited, so the class needs no warning of its own.
    is_explained = any(finding.id in ("unmatched-descriptor", "domain-mismatch") for finding in findings)
    for scenario, capture in zip(variants, captures, strict=True):
        for name in () if scenario.traffic.is_recorded else scenario.traffic.mix:
            findings += _lint_traffic_class(scenario, capture, name, is_explained)
    return remove_accepted(findings)


def find_wasted_quota(trace: Trace) -> Iterator[Finding]:
    """The rules that count a request even when a lower limit of the same call rejects it."""
    pairs = zip(trace.matches, trace.descriptors, strict=True)
    filters = {match.rule: item.filter for match, item in pairs if match and match.rule.windows and match.rule.where}
    by_limit = sorted(
        (rule for rule in filters if not (rule.shadow or rule.quota)), key=lambda rule: rule.windows[0].limit
    )
    for rule in by_limit[1:]:
        if rule.counts_rejections and filters[rule] == filters[by_limit[0]]:
            cause = f"a request that {by_limit[0].label} rejects still consumes {rule.label}"
            fix = f"To prevent that, set {STOP_INCREMENT_VARIABLE}=true on the limiter."
            yield Finding("wasted-quota", rule.where, cause, fix)


def _lint_traffic_class(scenario: Scenario, capture: Capture, name: str, is_explained: bool) -> Iterator[Finding]:
    location, traffic_class = scenario.locate_setting("traffic", "mix", name), scenario.traffic.mix[name]
    first, last = (capture.trace_client(name, client, scenario.ruleset) for client in (0, traffic_class.clients - 1))
    request = first.request
    if request.route is None and not traffic_class.has_secrets:
        cause = f"no route matches the requests of {name}"
        yield Finding("unlimited-class", location, cause, "Change its path, or add a route.")
    elif request.missing and not (request.descriptors or traffic_class.has_secrets):
        fix = "An action without a value drops the whole descriptor. Add a rate_limits item without that action."
        fix = "Give it the credentials that the filter needs, such as jwt." if request.rejection else fix
        yield Finding("unlimited-class", location, f"{name} is never limited: {request.missing[0]}", fix)
    if not (is_explained or traffic_class.has_secrets or first.increments or last.increments):
        for descriptor in request.descriptors:
            mismatch = explain_mismatch(scenario.ruleset, descriptor.domain, descriptor.entries)
            if mismatch and not mismatch.deliberate:
                yield Finding("unlimited-class", location, f"the requests of {name} match no rule", mismatch.reason)
    for bucket in set(first.buckets) - set(last.buckets):
        if traffic_class.clients > (capacity := capture.local_limits[bucket.limit].max_buckets):
            cause = f"{name} has {traffic_class.clients:,} clients, but max_dynamic_descriptors is {capacity:,}"
            fix = "An evicted client returns with a full bucket. Raise max_dynamic_descriptors."
            yield Finding("evicted-buckets", location, cause, fix)
    if not scenario.lab.modes.stop_when_over:
        yield from find_wasted_quota(first)
