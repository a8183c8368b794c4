"""Sets one value of a scenario document by its dotted key, for `--set` and variants."""

import json
from typing import Any

from ratelab.errors import InputError
from ratelab.scenario.model import Scenario
from ratelab.scenario.units import Section
from ratelab.yaml_document import Map, Node, Seq, Text, parse_documents

# Setting one of these keys removes the other.
_EXCLUSIVE_KEYS = {"traffic.requests": "duration", "traffic.duration": "requests"}


def parse_override(override: str) -> tuple[str, Node]:
    key, separator, value = override.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set {override}", "is not KEY=VALUE", "Write it as --set traffic.rate=5000/s")
    nodes = parse_documents(value, f"--set {key}")
    return key.strip(), nodes[0] if nodes else build_text("", f"--set {key}")


def apply_override(root: Map, dotted_key: str, value: Node) -> None:
    """An empty value removes the key. Nested containers are copied, because aliases and variants share them."""
    *parent_keys, last_key = keys = dotted_key.split(".")
    _validate_keys(keys, value.where)
    parent: Map | Seq = root
    for key in parent_keys:
        child = parent.get(key) if isinstance(parent, Map) else parent[_parse_index(parent, key, value.where)]
        copy = Seq(child) if isinstance(child, Seq) else Map(child if isinstance(child, Map) else {})
        copy.where = value.where if child is None else child.where
        _set_child(parent, key, copy)
        parent = copy
    _set_child(parent, last_key, value)
    if isinstance(parent, Map):
        parent.pop(last_key if isinstance(value, Text) and value.null else _EXCLUSIVE_KEYS.get(dotted_key, ""), None)


def build_text(value: str, location: str) -> Text:
    node = Text(value)
    node.plain, node.where = not value, location
    return node


def build_node(value: Any, location: str) -> Any:
    """Convert plain values to nodes. A node, or anything else with a location, is kept."""
    if isinstance(value, Text | Seq | Map) or not isinstance(value, dict | list | str | int | float):
        return value
    node: Node
    if isinstance(value, dict):
        node = Map(
            {
                key if isinstance(key, Text) else build_text(key, location): build_node(item, location)
                for key, item in value.items()
            }
        )
    elif isinstance(value, list):
        node = Seq(build_node(item, location) for item in value)
    else:
        node = Text(value if isinstance(value, str) else json.dumps(value))
        node.plain = not isinstance(value, str)
    node.where = location
    return node


def _validate_keys(keys: list[str], location: str) -> None:
    """The schema never sees a removed key, so a misspelled one would be ignored."""
    model: object = Scenario
    for key in keys:
        if isinstance(model, type) and issubclass(model, Section):
            model.validate_key(key, location)
            model = model.model_fields[key].annotation


def _parse_index(items: Seq, key: str, location: str) -> int:
    if not key.isdecimal() or int(key) >= len(items):
        raise InputError(location, f"{key} is not an index of a list of {len(items)}", "Indexes start at 0.")
    return int(key)


def _set_child(parent: Map | Seq, key: str, value: Node) -> None:
    if isinstance(parent, Map):
        parent[build_text(key, value.where)] = value
    else:
        parent[_parse_index(parent, key, value.where)] = value
