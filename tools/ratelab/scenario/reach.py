"""Which rules a list of actions can reach, for any request."""

from ratelab.envoy_config.routes import RateLimit, Shape
from ratelab.rules import RuleSet, explain_mismatch
from ratelab.rules.tree import DescriptorNode


def find_reachable_nodes(rules: RuleSet, domain: str, shape: Shape) -> list[DescriptorNode]:
    """The nodes at which a descriptor of this `shape` can end: rules, and values that are listed without a limit."""
    return [node for node in _find_nodes(rules, domain, shape) if node.rule or not node.children]


def is_limit_matched(rules: RuleSet, limit: RateLimit) -> bool:
    return any(find_reachable_nodes(rules, limit.domain, shape) for shape in limit.shapes)


def explain_unreachable(rules: RuleSet, domain: str, shape: Shape) -> str:
    """Values that depend on the request are taken from the rules, so that the reason is not about them."""
    entries = []
    for depth, action in enumerate(shape):
        listed_values = (node.value for node in _find_nodes(rules, domain, shape[: depth + 1]))
        entries.append((action.key, action.constant or next(listed_values, "") or "any"))
    mismatch = explain_mismatch(rules, domain, entries)
    return mismatch.reason if mismatch else ""


def _find_nodes(rules: RuleSet, domain: str, shape: Shape) -> list[DescriptorNode]:
    selections = rules.select_nodes(domain, [(action.key, action.constant) for action in shape])
    return selections[-1] if len(selections) == len(shape) else []
