"""Lints rules, lists the features that need the bundled engine, and explains why a descriptor matches no rule."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ratelab.rules.findings import Finding
from ratelab.rules.model import Entries, Rule
from ratelab.rules.tree import DescriptorLevel, DescriptorNode, RuleSet
from ratelab.yaml_document import suggest_alternative

_REGEX_SYNTAX = re.compile(r"^\^|[*+)\]]\$$|\\[dw.]|\[\^?\w-\w|\[\^/|\.\+|/\.\*")
_INVALID_IN_HEADER = re.compile(r"[\r\n\0]")


class Feature(NamedTuple):
    where: str
    name: str


class Mismatch(NamedTuple):
    reason: str
    deliberate: bool = False  # the entries end at a leaf without a limit, as in an allow-list


def find_bundled_features(ruleset: RuleSet) -> list[Feature]:
    """List the rule keys that envoyproxy/ratelimit rejects, and the names that it would put in a header unescaped."""
    features = [
        Feature(rule.where, f"algorithm: {rule.windows[0].algorithm}" if key == "algorithm" else key)
        for rule in ruleset.rules
        for key in rule.extensions
    ]
    return features + [
        Feature(rule.where, f"escaping for the line break or NUL in the name {rule.name!r}")
        for rule in ruleset.rules
        if _INVALID_IN_HEADER.search(rule.name)
    ]


def lint_rules(ruleset: RuleSet) -> list[Finding]:
    findings = [finding for level, node in ruleset.iterate_nodes() for finding in _lint_node(level, node)]
    return [*findings, *_lint_replaces(ruleset), *_lint_key_collisions(ruleset)]


def identify_pattern(key: str, value: str) -> str:
    """The type of pattern that a descriptor value appears to be, or an empty string."""
    if key == "remote_address" and "/" in value:
        return "an address range"
    return "a regular expression" if _REGEX_SYNTAX.search(value) else ""


def _lint_node(level: DescriptorLevel, node: DescriptorNode) -> Iterator[Finding]:
    key, value, where = node.key, node.value, node.where
    has_limits = node.children or (node.rule and node.rule.windows)
    if key == "header_value_match":
        cause = "the key is header_value_match, but that action sends the key header_match"
        yield Finding(
            "header-match-key", where, cause, "Rename it to header_match, or set the action's descriptor_key."
        )
    if pattern_type := identify_pattern(key, value):
        cause = f"{key}={value} looks like {pattern_type}, but a value is literal text with * as its only wildcard"
        fix = "Use *, or match it in Envoy: header_value_match for a regex, masked_remote_address for a range."
        yield Finding("pattern-as-value", where, cause, fix)
    elif "*" in value:
        if (first := level.find_wildcard(node.name)) and first is not node:
            yield Finding(
                "shadowed-wildcard",
                where,
                f"{first.value} comes first and matches every value that {value} does",
                "Swap them.",
            )
        elif has_limits and not node.share_threshold:
            fix = "Add share_threshold: true if they should share one counter."
            yield Finding("wildcard-counters", where, f"each value that fits {value} gets a counter of its own", fix)
    elif has_limits and value.startswith("/") and not level.find_wildcard(f"{node.name.rstrip('/')}/below"):
        fix = f'To cover them, write value: "{value}*" with share_threshold: true.'
        yield Finding("exact-path", where, f"{key}={value} is exact: it misses sub-paths and query strings", fix)
    for field, text in (("key", key), ("value", value)):
        if _INVALID_IN_HEADER.search(text):
            cause = f"{field} is {text!r}, and an HTTP header cannot contain a line break or NUL"
            yield Finding("invalid-header-text", where, cause, "Write it on one line, or use >- instead of >.")
    for flag in node.ineffective_flags:
        yield Finding(
            "ineffective-flag",
            where,
            f"{flag} has no effect here: children do not inherit it",
            "Set it beside each rate_limit.",
        )
    if node.rule and any(window.unit == "month" and not window.is_calendar_month for window in node.rule.windows):
        cause = "a month is 30 days, counted from 1970, not a calendar month"
        yield Finding("month-length", where, cause, "For calendar months, set USE_CALENDAR_MONTH_RATE_LIMIT.")


def _lint_replaces(ruleset: RuleSet) -> Iterator[Finding]:
    names = {(rule.domain, rule.name) for rule in ruleset.rules}
    for rule in ruleset.rules:
        for name in rule.replaces:
            if (rule.domain, name) not in names:
                cause = f"replaces names {name}, but no rule in {rule.domain} has that name"
                yield Finding(
                    "unknown-replaces", rule.where, cause, f"Add name: {name} to the rate_limit that it should replace."
                )


def _lint_key_collisions(ruleset: RuleSet) -> Iterator[Finding]:
    owners: dict[tuple[str, str], Rule] = {}
    for rule in ruleset.rules:
        stem = "_".join([rule.domain, *(f"{key}_{value or '*'}" for key, value in rule.path)])
        for window in rule.windows:
            owner = owners.setdefault((stem, "" if window.is_upstream_compatible else window.tag), rule)
            if owner is not rule and _get_key_path(owner) != _get_key_path(rule):
                cause = f"{rule.label} and {owner.label} ({owner.where}) share the Redis key {stem}_"
                yield Finding(
                    "key-collision", rule.where, cause, "Names are joined with _, so rename a domain, key or value."
                )
                break


def _get_key_path(rule: Rule) -> list[str]:
    return [rule.domain, *(key for key, _ in rule.path)]


def explain_mismatch(ruleset: RuleSet, domain: str, entries: Entries) -> Mismatch | None:
    """Explain why `entries` match no rule. Returns None if they match one."""
    if domain not in ruleset.domains:
        return Mismatch(f"No rule file has the domain {domain}. {suggest_alternative(domain, ruleset.domains)}".strip())
    path = [node for (node,) in ruleset.select_nodes(domain, entries)]
    label = ".".join([domain, *(node.name for node in path)])
    children = path[-1].children if path else ruleset.domains[domain].descriptors
    if len(path) < len(entries):
        if path and not children:
            depths = f"The descriptor has {len(entries)} entries, but {label} ends at {len(path)}"
            return Mismatch(f"{depths}. Depths must be equal.")
        return Mismatch(_explain_unknown_entry(children, label, *entries[len(path)]))
    if path and path[-1].rule:
        return None
    if children:
        keys = " or ".join(dict.fromkeys(node.key for node in children))
        return Mismatch(f"{label} has no rate_limit of its own. Its rules are deeper, and need an entry for {keys}.")
    return Mismatch(f"{label} has no rate_limit, so it is not limited.", deliberate=True)


def _explain_unknown_entry(level: DescriptorLevel, label: str, key: str, value: str) -> str:
    values = [node.value for node in level if node.key == key]
    if not values:
        return f"{label} has no key {key}. {suggest_alternative(key, (node.key for node in level))}".strip()
    if prefix := next(filter(value.startswith, values), None):
        return f'{key}={prefix} is exact, and misses {value}. For a prefix, write "{prefix}*".'
    return f"{label} does not list the value {value} for the key {key}. {suggest_alternative(value, values)}"
