"""Compares a candidate with the rules of a stored run, in which each credential is a hash."""

from collections import Counter, defaultdict

from ratelab.rules import Rule, RuleSet
from ratelab.rules.diff import RuleChange, diff_rules, format_limit
from ratelab.scenario.credentials import find_credential_keys
from ratelab.scenario.model import Scenario


def diff_stored_rules(scenario: Scenario, proposed: RuleSet) -> list[RuleChange]:
    """Rules that differ only in a credential count as unchanged if both sides have the same limits for them."""
    credential_keys = find_credential_keys(scenario)

    def mask_path(rule: Rule) -> tuple[object, ...]:
        entries = (
            (key, None if key in credential_keys and value and "*" not in value else value) for key, value in rule.path
        )
        return rule.domain, *entries

    old, new = (defaultdict[tuple[object, ...], Counter[str]](Counter) for _ in range(2))
    for limits, ruleset in ((old, scenario.ruleset), (new, proposed)):
        for rule in ruleset.rules:
            limits[mask_path(rule)][format_limit(rule)] += 1
    return [
        change
        for change in diff_rules(scenario.ruleset, proposed)
        if (path := mask_path(change.rule))[1:] == change.rule.path or old[path] != new[path]
    ]
