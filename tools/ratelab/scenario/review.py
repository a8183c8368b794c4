"""Lints a scenario: settings that are valid, but probably not what the author intended."""

from collections.abc import Iterator

from ratelab.envoy_config.buckets import lint_local_descriptors
from ratelab.envoy_config.linter import find_shadowed_routes, lint_envoy_config
from ratelab.envoy_config.routes import ConfigRoute, RateLimit
from ratelab.formatting import format_list
from ratelab.rules import Finding, RuleSet, lint_rules
from ratelab.scenario.engine import find_excessive_delays
from ratelab.scenario.loading import DEFAULT_SCENARIO, find_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.reach import explain_unreachable, find_reachable_nodes, is_limit_matched

STOP_INCREMENT_VARIABLE = "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT"


def lint_configuration(scenario: Scenario) -> Iterator[Finding]:
    """The findings that do not depend on the traffic."""
    for ruleset in scenario.rulesets:
        yield from lint_rules(ruleset)
    yield from lint_routes(scenario)
    for route in scenario.config.routes:
        for limit in route.global_limits:
            yield from _lint_descriptor(scenario.ruleset, limit)
            yield from _lint_cost(scenario.ruleset, route, limit)
    yield from _lint_slow_faults(scenario)
    yield from find_excessive_delays(scenario.ruleset, scenario.lab.timeout)


def find_rules_unreachable_in_all(*scenarios: Scenario) -> list[Finding]:
    """A rule is in use if any variant or any Envoy reaches it."""
    first, *others = (dict.fromkeys(find_unreachable_rules(scenario, scenario.ruleset)) for scenario in scenarios)
    return [finding for finding in first if all(finding in other for other in others)]


def find_unreachable_rules(scenario: Scenario, rules: RuleSet) -> Iterator[Finding]:
    """The `rules` for which no `rate_limits` item has the keys."""
    default_file = f"{find_scenario(DEFAULT_SCENARIO)}:"
    limits = {
        (limit.domain, id(limit.message)): limit
        for route in scenario.config.routes
        for limit in route.iterate_declared_limits()
    }
    shapes = ((limit.domain, shape) for limit in limits.values() for shape in limit.shapes)
    reachable = {node.rule for domain, shape in shapes for node in find_reachable_nodes(rules, domain, shape)}
    route_domains = dict.fromkeys(domain for domain, _ in limits)
    for name, domain in rules.domains.items():
        if name not in route_domains and domain.descriptors and not domain.where.startswith(default_file):
            fix = f"The routes use {format_list(route_domains)}." if route_domains else "Add rate_limits to a route."
            yield Finding("unreachable-rule", domain.where, f"no route can reach the rules of {name}", fix)
    for rule in rules.rules:
        if rule.domain in route_domains and rule not in reachable and not rule.where.startswith(default_file):
            entries = ", ".join(f"{key}={value}" if value else key for key, value in rule.path)
            yield Finding(
                "unreachable-rule",
                rule.where,
                f"no route can reach {rule.label}",
                f"Add actions that produce ({entries}).",
            )


def lint_routes(scenario: Scenario) -> Iterator[Finding]:
    """The findings that need no rules."""
    yield from lint_envoy_config(scenario.envoy) if scenario.envoy else ()
    yield from lint_local_descriptors(scenario.config)
    yield from find_shadowed_routes(scenario.config)


def _lint_descriptor(rules: RuleSet, limit: RateLimit) -> Iterator[Finding]:
    domain, location, shape = limit.domain, limit.message.where, next(iter(limit.shapes), ())
    ends_with_path = shape and shape[-1].request_input == ("header", ":path")
    if domain not in rules.domains:
        cause = f"Envoy sends the domain {domain}, but the rules have {', '.join(rules.domains)}"
        yield Finding("domain-mismatch", location, cause, "Nothing is limited until they are equal.")
    elif shape and not is_limit_matched(rules, limit) and "limit" not in limit.message:
        cause = f"the descriptor ({', '.join(action.key for action in shape)}) matches no rule, so it limits nothing"
        yield Finding("unmatched-descriptor", location, cause, explain_unreachable(rules, domain, shape))
    elif ends_with_path and any(node.rule and not node.value for node in find_reachable_nodes(rules, domain, shape)):
        cause = ":path includes the query, so each query string has its own counter"
        yield Finding("path-with-query", location, cause, "Identify the route with generic_key instead.")


def _lint_cost(rules: RuleSet, route: ConfigRoute, limit: RateLimit) -> Iterator[Finding]:
    cost = limit.message.get_message("hits_addend").get_int("number")
    nodes = (
        find_reachable_nodes(rules, limit.domain, limit.shapes[0])
        if cost and limit.is_embedded and limit.shapes
        else []
    )
    for rule in (node.rule for node in nodes if node.rule and node.rule.windows):
        if 0 < (capacity := min(window.burst for window in rule.windows)) < cost:
            cause = f"{route.label} costs {cost:,}, but {rule.label} admits {capacity:,} at once"
            fix = "Every such request is rejected. Raise the limit, or lower hits_addend."
            yield Finding("cost-above-limit", rule.where, cause, fix)


def _lint_slow_faults(scenario: Scenario) -> Iterator[Finding]:
    timeout = scenario.lab.timeout
    for index, fault in enumerate(scenario.faults):
        if fault.by and fault.by >= timeout:
            cause = f"by is {fault.by * 1000:g} ms, which exceeds the filter's timeout of {timeout * 1000:g} ms"
            fix = "Those requests get no decision. To keep limiting, raise lab.timeout."
            yield Finding("delay-beyond-timeout", scenario.locate_setting("faults", index), cause, fix)
