"""Converts YAML nodes to typed values, with the scalar resolution of envoyproxy/ratelimit's YAML library."""

import re
from collections.abc import Mapping

from ratelab.errors import InputError
from ratelab.rules.duration import parse_duration
from ratelab.rules.model import MAX_COUNT
from ratelab.yaml_document import Map, Node, Seq, Text

_BOOLEANS = {
    spelling: value
    for value, spellings in ((True, "y yes true on"), (False, "n no false off"))
    for lowercase in spellings.split()
    for spelling in (lowercase, lowercase.title(), lowercase.upper())
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[oO]?[0-7]{1,22}|0|[1-9][0-9]{0,19})")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


def resolve_node(node: Node) -> object:
    """Convert a node that has no expected type."""
    if isinstance(node, Map):
        return {str(key): resolve_node(value) for key, value in node.items()}
    if isinstance(node, Seq):
        return [resolve_node(item) for item in node]
    if node.null:
        return None
    if node.plain and node[0] in "+-.0123456789":
        return _parse_number(node)
    return _BOOLEANS.get(node, str(node)) if node.plain else str(node)


def _parse_number(text: str) -> int | float | str:
    digits = text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        integer = int(digits, 8 if _OCTAL.fullmatch(digits) else 0)
        return integer if -(2**63) <= integer < 2**63 else float(integer)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(digits) if _FLOAT.fullmatch(digits) else str(text)


def get_text(fields: Mapping[str, Node], key: str) -> str:
    if key not in fields:
        return ""
    node = _get_scalar(fields, key)
    if isinstance(resolve_node(node), float):
        cause = f"{node} parses as a floating-point number, which envoyproxy/ratelimit cannot load"
        raise InputError(node.where, cause, f'Quote it: {key}: "{node}"')
    return str(node)


def get_flag(fields: Mapping[str, Node], key: str) -> bool:
    if key not in fields:
        return False
    node = _get_scalar(fields, key)
    if not isinstance(value := resolve_node(node), bool):
        raise InputError(node.where, f'{key} is the text "{node}"', "Write true or false, without quotes.")
    return value


def get_count(fields: Mapping[str, Node], key: str, minimum: int = 0) -> int:
    node = _get_scalar(fields, key)
    if not node.plain:
        raise InputError(node.where, f"{key} is quoted, which envoyproxy/ratelimit cannot load", "Remove the quotes.")
    value = resolve_node(node)
    if type(value) is not int or not minimum <= value <= MAX_COUNT:
        raise InputError(node.where, f"{key} is {node}", f"Write a whole number from {minimum} to {MAX_COUNT}.")
    if _OCTAL.fullmatch(node) and value != int(node):
        raise InputError(node.where, f"{node} is octal, so it would mean {value}", "Remove the leading zero.")
    return value


def get_duration(fields: Mapping[str, Node], key: str, minimum: float, maximum: float) -> float:
    node = _get_scalar(fields, key)
    try:
        seconds = parse_duration(node)
    except ValueError as error:
        raise InputError(node.where, f"{key}: {error}") from None
    if not minimum <= seconds <= maximum or round(seconds * 1e6) % 1000:
        raise InputError(
            node.where, f"{key} is {node}", f"Use whole milliseconds, from {minimum:g}s to {maximum:.0f}s."
        )
    return round(seconds, 3)


def get_list(fields: Mapping[str, Node], key: str) -> list[Node]:
    node = fields.get(key, Seq())
    if not isinstance(node, Seq):
        raise InputError(node.where, f"{key} is not a list", "Start each of its items with a dash.")
    return node


def require_mapping(node: Node, description: str) -> Map:
    if isinstance(node, Seq):
        raise InputError(node.where, f"{description} is a list, not a mapping", "Remove the dash.")
    if isinstance(node, Text):
        fix = "Write key: value, with a space after the colon."
        raise InputError(node.where, f"{description} is text, not a mapping", fix)
    return node


def _get_scalar(fields: Mapping[str, Node], key: str) -> Text:
    node = fields[key]
    if not isinstance(node, Text):
        raise InputError(node.where, f"{key} takes one value", "Quote a value that starts with { or [.")
    return node
