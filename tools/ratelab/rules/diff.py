"""Compares the limits of two rule sets."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ratelab.rules.model import Rule, Window
from ratelab.rules.tree import RuleSet

ChangeKind = Literal["removed", "no longer enforced", "loosened", "changed", "tightened", "enforced", "added"]

_ANY_VALUE = "\0"
"""A value that no rule names."""


class RuleChange(NamedTuple):
    kind: ChangeKind
    rule: Rule
    """The new rule at this path, or the old one if there is none."""
    before: Rule | None
    """The rule that applied to its descriptors. That is a less specific one if the path is new."""
    after: Rule | None
    detail: str = ""

    @property
    def limits(self) -> tuple[str, str]:
        return format_limit(self.before), format_limit(self.after)

    @property
    def removes_limit(self) -> bool:
        return bool(self.before and self.before.windows) and not (self.after and self.after.windows)

    @property
    def lifts_limit_by_shadow(self) -> bool:
        return self.kind == "no longer enforced" and not self.removes_limit


def diff_rules(old: RuleSet, new: RuleSet) -> list[RuleChange]:
    """The changes in file order, with the paths that only `old` has last."""
    old_rules, new_rules = ({(rule.domain, rule.path): rule for rule in ruleset.rules} for ruleset in (old, new))
    changes = []
    for path, rule in (new_rules | {path: rule for path, rule in old_rules.items() if path not in new_rules}).items():
        before, after = old_rules.get(path) or _find_rule(old, rule), new_rules.get(path) or _find_rule(new, rule)
        details = list(_describe_details(rule, old, new, before, after))
        if kind := _classify_change(before, after) or ("changed" if details else None):
            details += [f"was under {before.label}"] if before and path not in old_rules else []
            details += [f"now under {after.label}"] if after and path not in new_rules else []
            changes.append(RuleChange(kind, rule, before, after, "; ".join(details)))
    return changes


def format_limit(rule: Rule | None) -> str:
    if rule is None:
        return "none"
    return (", ".join(map(_format_window, rule.windows)) or "unlimited") + (" in shadow" if rule.shadow else "")


def _format_window(window: Window) -> str:
    burst = f" with burst {window.burst}" if window.burst != window.limit else ""
    return f"{window}{burst}" + (f" with max_delay {window.max_delay:g}s" if window.max_delay else "")


def _list_example_entries(rule: Rule) -> list[tuple[str, str]]:
    return [(key, value.replace("*", _ANY_VALUE) or _ANY_VALUE) for key, value in rule.path]


def _find_rule(ruleset: RuleSet, other: Rule) -> Rule | None:
    match = ruleset.match(other.domain, _list_example_entries(other))
    return match.rule if match else None


def _classify_change(before: Rule | None, after: Rule | None) -> ChangeKind | None:
    if after is None:
        return "removed"
    if before is None:
        return "added"
    was_enforced, is_enforced = (bool(rule.windows) and not rule.shadow for rule in (before, after))
    if was_enforced != is_enforced:
        return "no longer enforced" if was_enforced else "enforced"
    if set(before.windows) == set(after.windows):
        return None
    return _compare_windows(before.windows, after.windows)


def _compare_windows(before: tuple[Window, ...], after: tuple[Window, ...]) -> ChangeKind:
    """Single windows of different lengths compare by rate, then by burst. Others compare length by length."""
    if len(before) == len(after) == 1 and before[0].seconds != after[0].seconds:
        old, new = ((window.limit / window.seconds, window.burst) for window in (*before, *after))
        return "changed" if new == old else "tightened" if new < old else "loosened"
    old_sizes, new_sizes = _measure_windows(before), _measure_windows(after)
    unlimited = float("inf")
    pairs = [(old_sizes.get(key, unlimited), new_sizes.get(key, unlimited)) for key in old_sizes | new_sizes]
    is_tighter, is_looser = any(new < old for old, new in pairs), any(new > old for old, new in pairs)
    return "changed" if is_tighter == is_looser else "tightened" if is_tighter else "loosened"


def _measure_windows(windows: tuple[Window, ...]) -> dict[tuple[float, str], float]:
    return {
        (window.seconds, name): getattr(window, name) for window in windows for name in ("limit", "burst", "max_delay")
    }


def _describe_details(rule: Rule, old: RuleSet, new: RuleSet, before: Rule | None, after: Rule | None) -> Iterator[str]:
    """The changes that affect a decision without changing a window."""
    old_replaces, new_replaces = (set(side.replaces if side else ()) for side in (before, after))
    yield from (f"replaces {name}" for name in sorted(new_replaces - old_replaces))
    if not (before and after):
        return
    yield from (f"no longer replaces {name}" for name in sorted(old_replaces - new_replaces))
    if before.quota != after.quota:
        yield f"quota_mode is {str(after.quota).lower()}"
    if before.name != after.name and any({before.name, after.name} & set(other.replaces) for other in new.rules):
        yield "its name changes, which `replaces` refers to"
    old_match, new_match = (ruleset.match(rule.domain, _list_example_entries(rule)) for ruleset in (old, new))
    if not (old_match and new_match):
        return
    if old_match.key_stem != new_match.key_stem:
        yield "share_threshold changes which values share a counter"
    if before.path == after.path and (old_match.rule is before) != (new_match.rule is after):
        yield "an overlapping wildcard takes precedence differently"
