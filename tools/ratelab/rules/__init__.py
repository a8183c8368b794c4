"""The rule parser, matcher and linter, shared by the limiter, the analysis and `ratelab check`."""

from ratelab.rules.files import load_rules, read_rule_documents
from ratelab.rules.findings import Finding
from ratelab.rules.grammar import parse_domain
from ratelab.rules.linter import Feature, Mismatch, explain_mismatch, find_bundled_features, lint_rules
from ratelab.rules.model import Algorithm, Entries, Match, Rule, Window, apply_replaces, build_redis_key
from ratelab.rules.tree import Domain, RuleSet

__all__ = [
    "Algorithm",
    "Domain",
    "Entries",
    "Feature",
    "Finding",
    "Match",
    "Mismatch",
    "Rule",
    "RuleSet",
    "Window",
    "apply_replaces",
    "build_redis_key",
    "explain_mismatch",
    "find_bundled_features",
    "lint_rules",
    "load_rules",
    "parse_domain",
    "read_rule_documents",
]
