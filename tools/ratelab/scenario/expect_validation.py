"""Rejects expectations that cannot fail, or that name a value which the scenario never produces."""

import math
from collections.abc import Collection, Iterator

from ratelab.errors import InputError
from ratelab.outcomes import Reason
from ratelab.scenario.expect import Outcomes, Range
from ratelab.scenario.model import Scenario

KeyPath = tuple[str, ...]


def validate_expectations(scenario: Scenario, is_local: bool, is_lab: bool) -> None:
    """`is_lab` is False under `--target`, where the deployment may differ from the scenario."""
    _validate_names(scenario, "classes", scenario.expect.classes, scenario.traffic.mix)
    _validate_names(scenario, "reasons", scenario.expect.reasons, _list_reasons(scenario))
    requirements = _find_unmet_requirements(scenario, is_local, is_lab)
    for keys, expected, upper_bound in _list_ranges(scenario):
        location, name = scenario.locate_setting("expect", *keys), ".".join(("expect", *keys))
        if requirement := requirements.get(keys):
            raise InputError(location, f"{name} needs {requirement}", "Remove the expectation, or change the scenario.")
        if expected.contains(0) and expected.contains(upper_bound):
            max_hint = (
                f", or a max below the {upper_bound:,} planned requests" if upper_bound < math.inf else ", or a max"
            )
            raise InputError(location, f"{name} is {expected}, which cannot fail", f"Set a min above 0{max_hint}.")


def _validate_names(scenario: Scenario, section: str, names: Collection[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            cause = f'expect.{section}: unknown name "{name}"; expected one of {", ".join(valid_names)}'
            raise InputError(scenario.locate_setting("expect", section, name), cause)


def _list_reasons(scenario: Scenario) -> list[str]:
    rules = [rule for ruleset in scenario.rulesets for rule in ruleset.rules]
    names = dict.fromkeys(window.name or rule.name for rule in rules for window in rule.windows)
    return [reason.name.lower() for reason in Reason] + [f"global: {name}" for name in names if name]


def _list_ranges(scenario: Scenario) -> Iterator[tuple[KeyPath, Range, float]]:
    """Each expected range, with an upper bound on the observed value."""
    expect, total = scenario.expect, scenario.traffic.total or math.inf  # A locustfile plans no total.
    sections: dict[KeyPath, Outcomes] = {("classes", name): outcomes for name, outcomes in expect.classes.items()}
    for prefix, section in ({(): expect} | sections).items():
        for key, value in section:
            if isinstance(value, Range):
                yield (*prefix, key), value, total if key in Outcomes.model_fields else math.inf
    for reason, expected in expect.reasons.items():
        yield ("reasons", reason), expected, total
    for figure, expected in expect.figures.items():
        yield ("figures", figure), expected, math.inf if figure == "api_peak_rate" else total


def _find_unmet_requirements(scenario: Scenario, is_local: bool, is_lab: bool) -> dict[KeyPath, str]:
    """What the scenario lacks in order to produce each value."""
    lab, faults, routes = scenario.lab, scenario.faults, scenario.routes
    has_shadow_rule = lab.modes.shadow or any(rule.shadow for rules in scenario.rulesets for rule in rules.rules)
    has_global_limit = not is_lab or any(route.rate_limits for route in routes)
    has_local_limit = not is_lab or any(route.token_bucket for route in routes)
    load_end = scenario.traffic.seconds or math.inf
    has_repair = not is_lab or any(fault.end < load_end for fault in faults)
    requirements: dict[KeyPath, tuple[object, str]] = {
        ("figures", "would_refuse"): (has_shadow_rule, "a rule in shadow mode"),
        ("figures", "admitted_early"): (lab.clock_ahead or (is_lab and not is_local), "a lab with lab.clock_ahead"),
        ("figures", "decided_by_fallback"): (is_lab and lab.fallback, "a lab with lab.fallback"),
        ("figures", "granted_again"): (faults or lab.redis.maxmemory or not is_lab, "a fault"),
        ("figures", "api_peak_rate"): (is_lab, "a lab's echo API"),
        ("figures", "limiter_calls"): (has_global_limit, "a route with rate_limits"),
        ("figures", "limiter_errors"): (has_global_limit, "a route with rate_limits"),
        ("reasons", "global"): (has_global_limit, "a route with rate_limits"),
        ("reasons", "local"): (has_local_limit, "a route with a token_bucket"),
        ("recovery",): (has_repair, "a fault that is repaired during the load"),
    }
    return {keys: requirement for keys, (is_met, requirement) in requirements.items() if not is_met}
