"""Writes the scenario and the inventory of `ratelab init`."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

import jinja2
import yaml

from ratelab.errors import InputError, require_writable
from ratelab.importer.builder import ScenarioBuilder
from ratelab.paths import DATA
from ratelab.rules.files import list_rule_files
from ratelab.yaml_document import dump_yaml

TEMPLATES = DATA / "templates" / "init"
SCENARIO, INVENTORY = "scenario.yaml", "inventory.ini"


def write_project_files(
    builder: ScenarioBuilder,
    rule_paths: Sequence[Path],
    directory: Path,
    envoy_path: Path | None = None,
    drop_filters: Sequence[str] = (),
) -> list[Path]:
    """Returns the files that were created. An existing inventory is kept."""
    if os.path.lexists(directory / SCENARIO):
        raise InputError(directory / SCENARIO, "already exists", "Move it, or name another directory with --out.")

    def make_relative(path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, directory.resolve())

    sources: dict[str, object] = {
        "rule_paths": [make_relative(file) for path in rule_paths for file in list_rule_files(path)],
        "envoy_path": envoy_path and make_relative(envoy_path),
        "drop_filters": list(drop_filters),
    }
    contents = {directory / SCENARIO: _render_scenario(builder, sources)}
    if not os.path.lexists(directory / INVENTORY):
        contents[directory / INVENTORY] = (TEMPLATES / INVENTORY).read_text()
    with require_writable():
        directory.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(content)
    return list(contents)


def _render_scenario(builder: ScenarioBuilder, sources: dict[str, object]) -> str:
    scenario = builder.build_scenario()
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"block": _format_block, "flow": _format_flow, "comment": _format_comment}
    return environment.from_string((TEMPLATES / f"{SCENARIO}.j2").read_text()).render(
        builder=builder,
        scenario=scenario.model_dump(mode="json", exclude={"routes", "envoy"}),
        **sources,
        rules="" if sources["rule_paths"] else dump_yaml(scenario.rules).rstrip(),
        routes=[json.loads(route.model_dump_json(exclude_defaults=True)) for route in scenario.routes],
    )


def _format_block(value: object, flow_style: bool | None = None) -> str:
    return yaml.dump(
        value, Dumper=yaml.CSafeDumper, default_flow_style=flow_style, sort_keys=False, allow_unicode=True, width=120
    ).rstrip()


def _format_flow(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)[1:-2]


def _format_comment(value: object) -> str:
    """A line break in a user's value must not end the comment."""
    return "".join(character if character.isprintable() else " " for character in str(value))
