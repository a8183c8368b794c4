"""Converts the JSON form of xDS's RateLimitConfig, which Envoy Gateway serves, to a rule document."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ratelab.rules.model import UNITS_BY_NUMBER
from ratelab.yaml_document import Map, Node, Seq, Text

TYPE_URL = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig"


def find_xds_configs(nodes: Iterable[Node], is_nested: bool = False) -> Iterator[Map]:
    """Yield each RateLimitConfig in `nodes`, at any depth. At the top level, a rule file must not pass for one."""
    for node in nodes:
        if isinstance(node, Seq):
            yield from find_xds_configs(node, True)
        elif isinstance(node, Map) and "domain" not in node:
            yield from find_xds_configs(node.values(), True)
        elif isinstance(node, Map):
            is_named = "name" in node and (is_nested or _has_camel_case_limit(node))
            if is_named or node.get("@type") == TYPE_URL:
                yield node


def _has_camel_case_limit(node: Node) -> bool:
    if not isinstance(node, Map):
        return False
    children = node.get("descriptors")
    return "rateLimit" in node or (isinstance(children, Seq) and any(map(_has_camel_case_limit, children)))


def convert_xds_config(config: Mapping[str, Any], source: str) -> Map:
    """Field names may be camelCase or snake_case. A node keeps its file and line; other values get `source`."""
    where, document = getattr(config, "where", source), Map()
    document.where = where
    for name, value in config.items():
        key = _create_text(re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name), name, where)
        if key != "@type":
            document[key] = _convert_value(value, where, is_message=key != "metadata")
    if isinstance(policy := document.get("rate_limit"), Map):
        _apply_defaults(policy)
    return document


def _apply_defaults(policy: Map) -> None:
    """Protobuf's JSON omits or prints zero values, and may give an enum as its number."""
    where, unit = policy.where, str(policy.pop("unit", "0"))
    count = policy.pop("requests_per_unit", 0)
    if unit not in ("0", "UNKNOWN"):
        name = UNITS_BY_NUMBER.get(int(unit), unit) if unit.isdecimal() else unit
        policy[_create_text("unit", None, where)] = _create_text(name.lower(), None, where)
    if policy.get("unlimited") != "true":
        policy[_create_text("requests_per_unit", None, where)] = _create_text(str(count), count, where, is_plain=True)


def _convert_value(value: Any, where: str, is_message: bool) -> Node:
    where = getattr(value, "where", where)
    node: Node
    if isinstance(value, Mapping):
        if is_message:
            return convert_xds_config(value, where)
        node = Map({_create_text(key, key, where): _convert_value(item, where, False) for key, item in value.items()})
    elif isinstance(value, list):
        node = Seq(_convert_value(item, where, is_message) for item in value)
    elif isinstance(value, str):
        return value if isinstance(value, Text) else _create_text(value, value, where)
    else:
        return _create_text(json.dumps(value), value, where, is_plain=True)
    node.where = where
    return node


def _create_text(content: str, original: object, where: str, is_plain: bool = False) -> Text:
    text = Text(content)
    text.plain, text.where = is_plain, getattr(original, "where", where)
    return text
