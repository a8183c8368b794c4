"""Parses the rule file and the Envoy configs among the artifacts. An invalid one raises `InputError`."""

from collections.abc import Iterator

from ratelab import rules, yaml_document
from ratelab.errors import InputError
from ratelab.tutorial.artifacts import BUCKET_SIZE
from ratelab.yaml_document import Map, Node, Seq

_FILTER_ORDER = ["LocalRateLimit", "RateLimit", "Router"]


def parse_limits(text: str, name: str) -> dict[str, str]:
    """Return each rule's limit, by its label in /rlconfig."""
    ruleset = rules.RuleSet(map(rules.parse_domain, yaml_document.parse_documents(text, name)))
    return {rule.label: ", ".join(map(str, rule.windows)) for rule in ruleset.rules if rule.windows}


def validate_proxy_config(text: str, name: str) -> list[Node]:
    """Validate the settings that the steps depend on. Return the listener addresses."""
    root = Seq(yaml_document.parse_documents(text, name))
    filters = [str(type_url).rpartition(".")[2] for type_url in _find_nested(root, "http_filters", "@type")]
    routes = [
        route for route_list in _find_values(root, "routes") if isinstance(route_list, Seq) for route in route_list
    ]
    local_routes = Seq(route for route in routes if "/local" in _find_nested(route, "match", "prefix"))
    requirements = {
        f"expected http_filters in the order {', '.join(_FILTER_ORDER)}": (
            [name for name in dict.fromkeys(filters) if name in _FILTER_ORDER] == _FILTER_ORDER
        ),
        "expected a filter with domain: edge": "edge" in _find_nested(root, "http_filters", "domain"),
        "expected an action that maps the header x-plan to the descriptor key plan": any(
            (str(action.get("header_name")).lower(), action.get("descriptor_key")) == ("x-plan", "plan")
            for action in _find_nested(root, "routes", "request_headers")
            if isinstance(action, Map)
        ),
        f"expected max_tokens: {BUCKET_SIZE} on the route /local": (
            str(BUCKET_SIZE) in _find_nested(local_routes, "token_bucket", "max_tokens")
        ),
    }
    for message, is_met in requirements.items():
        if not is_met:
            raise InputError(name, message)
    return _find_nested(root, "listeners", "socket_address")


def _find_nested(node: Node, outer_key: str, inner_key: str) -> list[Node]:
    return [value for parent in _find_values(node, outer_key) for value in _find_values(parent, inner_key)]


def _find_values(node: Node, key: str) -> Iterator[Node]:
    """Yield the values of `key` at any depth."""
    if isinstance(node, Map) and key in node:
        yield node[key]
    elif isinstance(node, Map | Seq):
        for child in node.values() if isinstance(node, Map) else node:
            yield from _find_values(child, key)
