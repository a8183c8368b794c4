"""Lints the descriptors of local buckets."""

from collections.abc import Iterator

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message
from ratelab.envoy_config.routes import Shape
from ratelab.rules.findings import Finding
from ratelab.rules.linter import identify_pattern

DEFAULT_MAX_DYNAMIC_DESCRIPTORS = 20
LocalEntries = tuple[tuple[str, str], ...]
"""Keys and values. An empty value stands for one bucket for each value."""


def read_local_entries(descriptor: Message) -> LocalEntries:
    return tuple((str(entry.get("key")), str(entry.get("value", ""))) for entry in descriptor.get_messages("entries"))


def match_local_shape(entries: LocalEntries, shape: Shape) -> bool:
    return len(shape) == len(entries) and all(
        action.key == key and (not value or action.constant in (None, value))
        for action, (key, value) in zip(shape, entries, strict=True)
    )


def lint_local_descriptors(envoy: EnvoyConfig) -> Iterator[Finding]:
    """A descriptor of an inherited config needs only one route that produces its entries."""
    shapes_by_config: dict[int, tuple[Message, list[Shape]]] = {}
    for route in envoy.routes:
        for _, config in route.local_configs:
            if config.get("descriptors"):
                _, shapes = shapes_by_config.setdefault(id(config), (config, []))
                shapes += (shape for limit in route.get_local_limits(config) for shape in limit.shapes)
    for config, shapes in shapes_by_config.values():
        for descriptor in config.get_messages("descriptors"):
            yield from _lint_descriptor(config, descriptor, shapes)


def find_duplicate_descriptors(envoy: EnvoyConfig) -> Iterator[tuple[str, str]]:
    """The location and the label of each. Envoy's own error names no location."""
    for config in (config for route in envoy.routes for _, config in route.local_configs):
        labels: dict[str, Message] = {}
        for descriptor in config.get_messages("descriptors"):
            if (
                labels.setdefault(label := _format_entries(read_local_entries(descriptor)), descriptor)
                is not descriptor
            ):
                yield descriptor.where, label


def _lint_descriptor(config: Message, descriptor: Message, shapes: list[Shape]) -> Iterator[Finding]:
    entries, location = read_local_entries(descriptor), descriptor.where
    label = _format_entries(entries)
    if not any(match_local_shape(entries, shape) for shape in shapes):
        produced = dict.fromkeys(f"({', '.join(action.key for action in shape)})" for shape in shapes)
        cause = (
            f"no request matches the local descriptor {label}: the actions produce {' or '.join(produced) or 'nothing'}"
        )
        fix = "A local descriptor needs all entries of one rate_limits item, in the same order."
        yield Finding("unreachable-local-descriptor", location, cause, fix)
    for key, value in entries:
        if pattern_type := identify_pattern(key, value) or ("a wildcard" if "*" in value else ""):
            cause = f"{key}={value} looks like {pattern_type}, but Envoy compares it as literal text"
            fix = "Match it in a header_value_match action, or omit value for one bucket for each value."
            yield Finding("pattern-as-value", location, cause, fix)
    default_size, own_size = (
        parent.get_message("token_bucket").get_int("max_tokens") for parent in (config, descriptor)
    )
    if default_size < own_size and config.get_bool("always_consume_default_token_bucket", True):
        cause = f"{label} has {own_size:,} tokens, but its requests also consume the default bucket of {default_size:,}"
        fix = "Set always_consume_default_token_bucket: false, or enlarge the default bucket."
        yield Finding("default-bucket-caps-descriptor", location, cause, fix)
    if not all(value for _, value in entries) and "max_dynamic_descriptors" not in config:
        cause = "Envoy keeps the buckets of only 20 clients, and an evicted client returns with a full bucket"
        yield Finding("evicted-buckets", location, cause, "Set max_dynamic_descriptors beside descriptors.")


def _format_entries(entries: LocalEntries) -> str:
    return f"({', '.join(f'{key}={value}' if value else key for key, value in entries)})"
