"""Parses a scenario. Stored runs load through here too, so new restrictions belong in `engine.validate_scenario`."""

from collections.abc import Sequence
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ratelab.envoy_config.sources import MAX_BYTES as MAX_CONFIG_BYTES
from ratelab.errors import InputError
from ratelab.paths import DATA
from ratelab.scenario.engine import SIZE_LIMITS, validate_scenario_size
from ratelab.scenario.envoy_key import complete_traffic, resolve_envoy_key
from ratelab.scenario.model import Scenario, ScenarioSource, locate_node
from ratelab.scenario.overrides import apply_override, build_text, parse_override
from ratelab.scenario.stack import LabSettings
from ratelab.scenario.units import describe_validation_error
from ratelab.yaml_document import Map, Node, Text, parse_documents, read_documents, suggest_alternative

DEFAULT_SCENARIO = "two-envoys"
"""Runs when no scenario is named. Its rules, routes and traffic are the defaults of every scenario."""

_PYDANTIC_LABELS = ("function", "constrained", "Secret", "[key]")  # Parts of an error's `loc` that are not keys.


def list_bundled_scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted((DATA / "scenarios").glob("*.yaml"))}


def find_scenario(source: str | Path) -> Path:
    if Path(source).exists() and not Path(source).is_dir():
        return Path(source)
    bundled = list_bundled_scenarios()
    if path := bundled.get(str(source).lower()):
        return path
    raise InputError(source, "is neither a file nor a bundled scenario", suggest_alternative(str(source), bundled))


def load_scenario(
    source: str | Path = DEFAULT_SCENARIO, overrides: Sequence[str] = (), variant: str | None = None
) -> Scenario:
    """`overrides` are `KEY=VALUE`, and take precedence over the variant's."""
    path = find_scenario(source)
    scenario = build_scenario(read_documents(path, MAX_CONFIG_BYTES), path, overrides)
    return scenario if variant is None else _build_variant(scenario, variant)


def parse_scenario(content: str, source: str, overrides: Sequence[str] = ()) -> Scenario:
    return build_scenario(parse_documents(content, source, max_bytes=MAX_CONFIG_BYTES), Path(source), overrides)


def build_scenario(nodes: list[Node], path: Path, overrides: Sequence[str] = ()) -> Scenario:
    if len(nodes) != 1 or not isinstance(document := nodes[0], Map):
        location = nodes[-1].where if nodes else path
        raise InputError(location, "a scenario is one YAML mapping", "Run `ratelab init` for an example.")
    if document.keys() & {"domain", "descriptors"}:
        fix = f"Run it with `ratelab run --rules {path}`, or derive a scenario with `ratelab init {path}`."
        raise InputError(document.where, "this is a rule file, not a scenario", fix)
    document.setdefault(build_text("name", document.where), build_text(path.stem, document.where))
    return _resolve_document(document, overrides)


def build_variants(scenario: Scenario) -> dict[str, Scenario]:
    validate_scenario_size(scenario, "variants")
    return {name: _build_variant(scenario, name) for name in scenario.variants}


def build_schema() -> dict[str, Any]:
    """The JSON Schema for editors, with the size limits that it can express."""
    schema = Scenario.model_json_schema()
    definitions = schema["$defs"]
    del schema["required"], definitions["Traffic"]["required"]  # `_apply_defaults` provides them.
    sections = {"": schema, "lab": definitions[LabSettings.__name__], "traffic": definitions["Traffic"]}
    for dotted_key, limit in SIZE_LIMITS.items():
        section, _, key = dotted_key.rpartition(".")
        setting = sections[section]["properties"][key]
        setting[{"object": "maxProperties", "array": "maxItems"}.get(setting.get("type"), "maximum")] = limit.maximum
    return schema


def _build_variant(scenario: Scenario, name: str) -> Scenario:
    if not isinstance(variant := scenario.variants[name], Map):
        raise InputError(variant.where, f"variants.{name} is not a mapping", "Write {} or {lab.proxies: 3}.")
    return _resolve_document(scenario._source.document, scenario._source.overrides, variant)


def _resolve_document(document: Map, overrides: Sequence[str], variant: Map | None = None) -> Scenario:
    root = copy(document)
    for key, value in [*(variant or {}).items(), *map(parse_override, overrides)]:
        _apply_defaults(root, [key.partition(".")[0]])
        apply_override(root, key, value)
    resolve_envoy_key(root)
    _apply_defaults(root, ["rules", "traffic"] if "envoy" in root else ["rules", "routes", "traffic"])
    if variant is not None:
        root.pop("variants", None)
    try:
        scenario = Scenario.model_validate(root)
    except ValidationError as error:
        raise _convert_error(error, root) from None
    scenario._source = ScenarioSource(document, overrides, root)
    scenario.rulesets  # noqa: B018  Parses the rules.
    if bool(scenario.envoy) == bool(scenario.routes):
        raise InputError(scenario.locate_setting("routes"), "expected either envoy or at least one item in routes")
    return complete_traffic(scenario)


@cache
def _read_defaults() -> Any:
    return read_documents(list_bundled_scenarios()[DEFAULT_SCENARIO])[0]


def _apply_defaults(root: Map, sections: list[str]) -> None:
    defaults = _read_defaults()
    for section in {"rules", "routes", "traffic"}.intersection(sections):
        if (node := root.get(section)) is None or (isinstance(node, Text) and node.null):
            root[build_text(section, root.where)] = defaults[section]
    if isinstance(traffic := root.get("traffic"), Map):
        root["traffic"] = traffic = copy(traffic)
        for key in ("mix",) if "requests" in traffic else ("mix", "rate", "duration"):
            traffic.setdefault(build_text(key, traffic.where), defaults["traffic"][key])


def _convert_error(error: ValidationError, root: Map) -> InputError:
    # A value that fits no branch of a union has an error for each branch. The deepest is the most specific.
    location = locate_node(root, error.errors()[0]["loc"])
    branches = (detail for detail in error.errors() if locate_node(root, detail["loc"]) == location)
    detail = max(branches, key=lambda detail: (detail["type"] == "value_error", len(detail["loc"])))
    keys = [str(key) for key in detail["loc"] if not str(key).startswith(_PYDANTIC_LABELS)]
    cause = describe_validation_error(detail)
    if detail["type"] in ("model_type", "dict_type"):
        cause = "should be a mapping of keys to values. Check the indentation, and the space after each colon"
    elif detail["type"] == "missing":
        cause = "is missing. Add it"
    elif detail["type"] != "value_error" and isinstance(detail["input"], str):
        cause = f"{cause.partition(', unable')[0]}, not {detail['input']}"
    return InputError(location, f"{'.'.join(keys)}: {cause}")
