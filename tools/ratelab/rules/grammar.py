"""Parses a YAML document into a domain. Rejects input that envoyproxy/ratelimit cannot load or would misread."""

from dataclasses import dataclass, replace
from typing import TypeAlias, cast, get_args

from ratelab.errors import InputError
from ratelab.rules import values
from ratelab.rules.model import DAY, UNITS, Algorithm, Rule, Window
from ratelab.rules.tree import DescriptorLevel, DescriptorNode, Domain
from ratelab.yaml_document import Map, Node, Text, suggest_alternative

MAX_WINDOWS = 8
MAX_DELAY = 60

_Fields: TypeAlias = dict[str, Node]
_MODES = ("shadow_mode", "quota_mode")
_METRIC_FLAGS = ("detailed_metric", "value_to_metric")
_WINDOW_KEYS = ("unit", "window", "requests_per_unit", "algorithm", "burst", "max_delay")
_EXTENSIONS = ("algorithm", "window", "windows")
_SECTION_KEYS = {
    "a descriptor": (
        "key",
        "value",
        "rate_limit",
        "descriptors",
        "share_threshold",
        "metadata",
        *_MODES,
        *_METRIC_FLAGS,
    ),
    "rate_limit": (*_WINDOW_KEYS, "windows", "unlimited", "name", "replaces"),
    "a window": _WINDOW_KEYS,
    "an item of replaces": ("name",),
    "the top level": ("domain", "descriptors", "name"),  # Envoy Gateway writes a name, which upstream ignores.
}
_BURST_FIX = "Remove it. Only the bundled limiter has bursts: set algorithm: token_bucket and burst in rate_limit."
_NO_CHILDREN = DescriptorLevel()


@dataclass(frozen=True, slots=True)
class _PathSegment:
    """One descriptor on the path from the root to a rule."""

    key: str
    value: str
    share_threshold: bool
    value_to_metric: bool


_Path: TypeAlias = tuple[_PathSegment, ...]


def parse_domain(node: Node, calendar_months: bool = False) -> Domain:
    """`calendar_months` is USE_CALENDAR_MONTH_RATE_LIMIT."""
    fields = _read_fields(node, "the top level")
    if not (name := values.get_text(fields, "domain")):
        raise InputError(node.where, "there is no domain", "Name one, as in domain: edge")
    domain = Domain(name, _NO_CHILDREN, node.where, calendar_months)
    return replace(domain, descriptors=_parse_level(fields, domain, ()))


def _read_fields(node: Node, section: str) -> _Fields:
    """Return the non-null fields. A key of another section is an error, because upstream would ignore it."""
    mapping, valid_keys = values.require_mapping(node, section), _SECTION_KEYS[section]
    for key in mapping:
        if key not in valid_keys:
            where = cast(Text, key).where
            if valid_section := next((other for other, keys in _SECTION_KEYS.items() if key in keys), None):
                fix = f"Indent it as a key of {valid_section}."
                raise InputError(where, f"{key} would be ignored in {section}", fix)
            fix = _BURST_FIX if "burst" in key.lower() else suggest_alternative(key, valid_keys)
            raise InputError(where, f"{key} is not a key of {section}", fix)
    return {key: value for key, value in mapping.items() if not (isinstance(value, Text) and value.null)}


def _parse_level(parent: _Fields, domain: Domain, path: _Path) -> DescriptorLevel:
    nodes = values.get_list(parent, "descriptors")
    return DescriptorLevel(_parse_descriptor(node, domain, path) for node in nodes) if nodes else _NO_CHILDREN


def _parse_descriptor(node: Node, domain: Domain, parents: _Path) -> DescriptorNode:
    fields = _read_fields(node, "a descriptor")
    key, value = values.get_text(fields, "key"), values.get_text(fields, "value")
    if not key:
        raise InputError(node.where, "the descriptor has no key", "Add the descriptor_key that Envoy sends as key.")
    share_threshold = values.get_flag(fields, "share_threshold")
    if share_threshold and "*" not in key + value:
        fix = 'To share one counter among all values, add value: "*"'
        raise InputError(node.where, "share_threshold needs a * in the value", fix)
    path = (*parents, _PathSegment(key, value, share_threshold, values.get_flag(fields, "value_to_metric")))
    flags = tuple(flag for flag in (*_MODES, "detailed_metric") if values.get_flag(fields, flag))
    metadata = values.require_mapping(fields.get("metadata", Map()), "metadata")
    rule = None
    if "rate_limit" in fields:
        rule = _parse_rule(fields["rate_limit"], domain, path, flags, metadata, node.where)
    children = _parse_level(fields, domain, path)
    return DescriptorNode(key, value, rule, children, share_threshold, node.where, () if rule else flags)


def _parse_rule(node: Node, domain: Domain, path: _Path, flags: tuple[str, ...], metadata: Map, where: str) -> Rule:
    fields = _read_fields(node, "rate_limit")
    name = values.get_text(fields, "name")
    detailed = "detailed_metric" in flags
    windows = _parse_windows(fields, node.where)
    if domain.has_calendar_months:
        windows = tuple(
            replace(window, is_calendar_month=window.unit == "month" and window.algorithm == "fixed_window")
            for window in windows
        )
    return Rule(
        domain=domain.name,
        path=tuple((segment.key, segment.value) for segment in path),
        windows=windows,
        name=name,
        replaces=tuple(_parse_replaced_name(item, name) for item in values.get_list(fields, "replaces")),
        shadow="shadow_mode" in flags,
        quota="quota_mode" in flags,
        metadata={str(key): values.resolve_node(value) for key, value in metadata.items()},
        metric_levels=tuple(
            depth
            for depth, segment in enumerate(path)
            if (detailed or segment.value_to_metric) and not segment.share_threshold
        ),
        where=where,
        extensions=tuple(key for key in _EXTENSIONS if key in fields),
    )


def _parse_replaced_name(node: Node, own_name: str) -> str:
    name = values.get_text(_read_fields(node, "an item of replaces"), "name")
    if not name or name == own_name:
        cause = f"the rule {name} replaces itself" if name else "an item of replaces has no name"
        raise InputError(node.where, cause, "Name another rule.")
    return name


def _parse_windows(fields: _Fields, where: str) -> tuple[Window, ...]:
    if values.get_flag(fields, "unlimited"):
        _check_exclusive("unlimited", fields, (*_WINDOW_KEYS, "windows"))
        return ()
    if "windows" not in fields:
        return (_parse_window("", fields, where),)
    _check_exclusive("windows", fields, _WINDOW_KEYS)
    window_nodes = values.require_mapping(fields["windows"], "windows")
    if not 1 <= len(window_nodes) <= MAX_WINDOWS:
        raise InputError(window_nodes.where, f"windows has {len(window_nodes)} entries", f"Define 1 to {MAX_WINDOWS}.")
    for name, node in window_nodes.items():
        if not (name.isascii() and name.replace("_", "").replace("-", "").isalnum()):
            raise InputError(
                node.where, f"{str(name)!r} is not a valid window name", "Use letters, digits, - and _ only."
            )
    return tuple(
        _parse_window(str(name), _read_fields(node, "a window"), node.where) for name, node in window_nodes.items()
    )


def _check_exclusive(key: str, fields: _Fields, others: tuple[str, ...]) -> None:
    if other := next((other for other in others if other in fields), None):
        raise InputError(fields[other].where, f"{key} and {other} are given together", "Remove one of them.")


def _parse_window(name: str, fields: _Fields, where: str) -> Window:
    algorithm = cast(Algorithm, _get_choice(fields, "algorithm", get_args(Algorithm)) or "fixed_window")
    unit = _get_choice(fields, "unit", tuple(UNITS))
    if unit:
        _check_exclusive("unit", fields, ("window",))
    elif "window" not in fields:
        raise InputError(where, "the limit has no unit", "Add one, as in unit: minute")
    if "requests_per_unit" not in fields:
        raise InputError(where, "without requests_per_unit, every request would be rejected", "Add it; 0 blocks all.")
    for key, owner in (("burst", "token_bucket"), ("max_delay", "leaky_bucket")):
        if key in fields and algorithm != owner:
            raise InputError(fields[key].where, f"{key} does not apply to {algorithm}", f"Set algorithm: {owner}")
    if algorithm == "leaky_bucket" and "max_delay" not in fields:
        raise InputError(where, "a leaky bucket needs max_delay", "Add one below Envoy's timeout: max_delay: 200ms")
    limit = values.get_count(fields, "requests_per_unit", minimum=1 if algorithm.endswith("bucket") else 0)
    return Window(
        name=name,
        algorithm=algorithm,
        seconds=float(UNITS[unit]) if unit else values.get_duration(fields, "window", 0.001, 366 * DAY),
        limit=limit,
        burst=values.get_count(fields, "burst", minimum=1) if "burst" in fields else limit,
        max_delay=values.get_duration(fields, "max_delay", 0, MAX_DELAY) if "max_delay" in fields else 0,
        unit=unit,
    )


def _get_choice(fields: _Fields, key: str, choices: tuple[str, ...]) -> str:
    value = values.get_text(fields, key)
    if value and value.lower() not in choices:
        raise InputError(fields[key].where, f"{value} is not a known {key}", suggest_alternative(value, choices))
    return value.lower()
