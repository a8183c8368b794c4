"""Candidate rules: proposed replacements for the active rules."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ratelab.errors import InputError
from ratelab.rules import Finding, RuleSet, parse_domain, read_rule_documents
from ratelab.rules.files import list_rule_files
from ratelab.scenario.model import RuleSource, Scenario
from ratelab.scenario.reach import is_limit_matched
from ratelab.scenario.review import find_unreachable_rules


def read_candidate(paths: Iterable[Path]) -> RuleSource:
    """`paths` are rule files, directories of rule files, or manifests that contain them."""
    documents = []
    for path in paths:
        if not (files := list_rule_files(path)):
            raise InputError(path, "contains no rule file", "Name the files or their directory.")
        documents += [domain for file in files for domain in read_rule_documents(file)]
    RuleSet(map(parse_domain, documents))  # Validates them.
    return RuleSource.model_construct(rules=documents)


def overlay_rules(current: RuleSource, candidate: RuleSource) -> RuleSource:
    """The candidate replaces only the domains that it defines."""
    by_domain = {str(domain["domain"]): domain for domain in [*current.rules, *candidate.rules]}
    return RuleSource.model_construct(rules=list(by_domain.values()))


def lint_candidate(scenario: Scenario, candidate: RuleSource) -> Iterator[Finding]:
    """The candidate's rules that no route reaches, and the routes' descriptors that it leaves without a rule."""
    yield from find_unreachable_rules(scenario, candidate.ruleset)
    ruleset = overlay_rules(scenario, candidate).ruleset
    for limit in (limit for route in scenario.config.routes for limit in route.global_limits):
        if is_limit_matched(scenario.ruleset, limit) and not is_limit_matched(ruleset, limit):
            keys = ", ".join(action.key for action in limit.actions)
            cause = f"with the candidate, the descriptor ({keys}) matches no rule, so it limits nothing"
            yield Finding("unmatched-descriptor", limit.message.where, cause, "Keep its rule in the candidate.")
