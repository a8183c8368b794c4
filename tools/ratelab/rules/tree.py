"""The descriptor tree of each domain, and its traversal."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TypeAlias

from ratelab.errors import InputError
from ratelab.rules.model import UNITS, Entries, LimitOverride, Match, Rule, Window, join_entry, shorten_key


@dataclass(frozen=True, slots=True)
class DescriptorNode:
    key: str
    value: str
    rule: Rule | None
    children: "DescriptorLevel"
    share_threshold: bool  # all values that match the wildcard use one counter
    where: str
    ineffective_flags: tuple[str, ...]  # flags that are set on a node without a rule

    @property
    def name(self) -> str:
        return join_entry(self.key, self.value)


# A pattern's index among its siblings, its literal parts between the first and the last `*`, and its node.
_Wildcard: TypeAlias = tuple[int, list[str], DescriptorNode]


class DescriptorLevel:
    """Sibling descriptors, indexed by `key_value` as in envoyproxy/ratelimit."""

    __slots__ = ("_nodes", "_wildcards")

    def __init__(self, nodes: Iterable[DescriptorNode] = ()) -> None:
        self._nodes: dict[str, DescriptorNode] = {}
        # Indexed by the lengths of the literal prefix and suffix, then by their text, so a lookup tests few patterns.
        self._wildcards: dict[tuple[int, int], dict[tuple[str, str], list[_Wildcard]]] = {}
        for index, node in enumerate(nodes):
            name = node.name
            if duplicate := self._nodes.get(name):
                fix = "Remove one. For two limits on one descriptor, list them under rate_limit.windows."
                raise InputError(node.where, f"{name} is already defined at {duplicate.where}", fix)
            self._nodes[name] = node
            if "*" in name:
                prefix, *infixes, suffix = name.split("*")
                by_affixes = self._wildcards.setdefault((len(prefix), len(suffix)), {})
                by_affixes.setdefault((prefix, suffix), []).append((index, infixes, node))

    def __iter__(self) -> Iterator[DescriptorNode]:
        return iter(self._nodes.values())

    def __len__(self) -> int:
        return len(self._nodes)

    def find(self, key: str, value: str) -> DescriptorNode | None:
        """Return the node with the exact value, else the first matching wildcard, else the node without a value."""
        name = f"{key}_{value}"
        return self._nodes.get(name) or (self._wildcards and self.find_wildcard(name)) or self._nodes.get(key)

    def find_wildcard(self, name: str) -> DescriptorNode | None:
        """Return the first wildcard, in file order, that matches `name`."""
        candidates = {}
        for (start, suffix_length), by_affixes in self._wildcards.items():
            end = len(name) - suffix_length
            if end >= start:
                for index, infixes, node in by_affixes.get((name[:start], name[end:]), ()):
                    if _contains_in_order(name[start:end], infixes):
                        candidates[index] = node
                        break
        return candidates[min(candidates)] if candidates else None


@dataclass(frozen=True)
class Domain:
    name: str
    descriptors: DescriptorLevel
    where: str
    has_calendar_months: bool = False


class RuleSet:
    def __init__(self, domains: Iterable[Domain], merge: bool = False) -> None:
        """With `merge`, several documents may define the same domain."""
        self.domains: dict[str, Domain] = {}
        for domain in domains:
            if duplicate := self.domains.get(domain.name):
                if not merge:
                    cause = f"the domain {domain.name} is already defined at {duplicate.where}"
                    raise InputError(domain.where, cause, "Keep each domain in one file.")
                descriptors = DescriptorLevel([*duplicate.descriptors, *domain.descriptors])
                domain = replace(duplicate, descriptors=descriptors)
            self.domains[domain.name] = domain

    def iterate_nodes(self) -> Iterator[tuple[DescriptorLevel, DescriptorNode]]:
        """Yield every node with its siblings, depth first."""
        for domain in self.domains.values():
            yield from _iterate_subtree(domain.descriptors)

    def select_nodes(self, domain: str, entries: Iterable[tuple[str, str | None]]) -> list[list[DescriptorNode]]:
        """Descend the tree, and return the nodes that each entry selects, up to the first entry that selects none.

        An entry with a value selects one node below each parent. The value None selects every node with that key.
        """
        selections: list[list[DescriptorNode]] = []
        levels = [root.descriptors] if (root := self.domains.get(domain)) else []
        for key, value in entries:
            if selections:
                levels = [parent.children for parent in selections[-1]]
            nodes: list[DescriptorNode] = []
            for level in levels:
                if value is None:
                    nodes += _filter_by_key(level, key)
                elif node := level.find(key, value):
                    nodes.append(node)
            if not nodes:
                break
            selections.append(nodes)
        return selections

    def match(self, domain: str, entries: Entries, override: LimitOverride | None = None) -> Match | None:
        """In a known domain, a limit `override` from Envoy replaces the rule lookup."""
        if not (root := self.domains.get(domain)):
            return None
        stem, level, rule = f"{domain}_", root.descriptors, None
        if override:
            label = shorten_key(".".join(key for key, _ in entries))
            rule = _build_override_rule(domain, label, override, root.has_calendar_months)
            return Match(rule, stem + "".join(f"{key}_{value}_" for key, value in entries))
        for key, value in entries:  # not `select_nodes`, whose lists would double the cost of this hot path
            if not (node := level.find(key, value)):
                return None
            stem += f"{key}_{node.name.removeprefix(f'{key}_') if node.share_threshold else value}_"
            level, rule = node.children, node.rule
        return Match(rule, stem) if rule else None

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(node.rule for _, node in self.iterate_nodes() if node.rule)

    @cached_property
    def digest(self) -> str:
        """A hash of the rules' semantics, independent of comments, layout, file names and Python identifiers."""
        # In depth-first order, the child counts determine the shape of the tree.
        canonical = {
            name: [
                (node.key, node.value, node.share_threshold, len(node.children), _serialize_rule(node.rule))
                for _, node in _iterate_subtree(domain.descriptors)
            ]
            for name, domain in self.domains.items()
        }
        return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def listing(self) -> list[str]:
        """The lines of /rlconfig, sorted. A key or value with a line break spans two lines, as it does upstream."""
        return sorted(line for rule in self.rules for line in rule.listing.splitlines())


@lru_cache(maxsize=1024)
def _build_override_rule(domain: str, label: str, override: LimitOverride, has_calendar_months: bool) -> Rule:
    unit, limit = override
    window = Window("", "fixed_window", UNITS[unit], limit, limit, 0, unit, has_calendar_months and unit == "month")
    return Rule(domain, ((label, ""),), (window,))


def _iterate_subtree(level: DescriptorLevel) -> Iterator[tuple[DescriptorLevel, DescriptorNode]]:
    for node in level:
        yield level, node
        yield from _iterate_subtree(node.children)


def _filter_by_key(level: DescriptorLevel, key: str) -> list[DescriptorNode]:
    return [node for node in level if node.key == key]


def _serialize_rule(rule: Rule | None) -> object:
    if rule is None:
        return None
    windows = [
        (window.name, window.algorithm, window.micros, window.unit, window.limit, window.burst, window.max_delay_micros)
        for window in rule.windows
    ]
    return windows, rule.name, rule.replaces, rule.shadow, rule.quota, rule.metadata, rule.metric_levels


def _contains_in_order(text: str, substrings: list[str]) -> bool:
    position = 0
    for substring in substrings:
        if (position := text.find(substring, position)) < 0:
            return False
        position += len(substring)
    return True
