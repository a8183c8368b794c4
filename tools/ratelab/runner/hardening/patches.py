"""Applies a mitigation to a scenario for a trial, and to the user's files as a patch."""

import json
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message, build_message, to_snake_case
from ratelab.errors import InputError
from ratelab.runner.hardening.envoy_edits import apply_to_config
from ratelab.runner.hardening.mitigations import Mitigation
from ratelab.runner.hardening.yaml_patch import dump_block, format_diff, patch_text
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.model import Scenario
from ratelab.yaml_document import MAX_BYTES, parse_documents

_DEPLOYMENT_STEPS = {
    "limiters": "run {} limiters, so that Envoy's cluster has each as an endpoint.",
    "fallback": "run the bundled limiter with FALLBACK_TO_MEMORY=true.",
}
"""For the keys of `lab` that no Envoy config holds."""


@dataclass(frozen=True)
class FileChange:
    path: Path
    before: str
    after: str

    @property
    def diff(self) -> str:
        return format_diff(str(self.path), self.before, self.after)


def apply_to_scenario(scenario: Scenario, mitigation: Mitigation) -> Scenario:
    if scenario.envoy:
        config = scenario.envoy.copy_deeply()
        apply_to_config(config, mitigation)
        scenario = replace_config(scenario, config)
    document = _change_document({"lab": scenario.lab.model_dump(mode="json", exclude_none=True)}, scenario, mitigation)
    return parse_scenario(
        scenario.dump_resolved(), scenario.name, [f"{key}={json.dumps(value)}" for key, value in document.items()]
    )


def replace_config(scenario: Scenario, config: EnvoyConfig) -> Scenario:
    """Settings that the scenario overrides stay overridden."""
    return scenario.replace_config(config).model_copy(update={"lab": scenario.lab})


def patch_files(
    scenario: Scenario, mitigation: Mitigation, scenario_path: Path | None, envoy_path: Path | None
) -> tuple[list[FileChange], list[str]]:
    """Return the changes to the user's files, and instructions for what those cannot hold."""
    changes = [_patch_scenario_file(scenario_path, scenario, mitigation)] if scenario_path else []
    steps = [
        text.format(mitigation.lab[key])
        for key, text in _DEPLOYMENT_STEPS.items()
        if key in mitigation.lab and not scenario_path
    ]
    config = scenario.config.copy_deeply()
    apply_to_config(config, mitigation)
    if config.bootstrap != scenario.config.bootstrap and (scenario.envoy or not scenario_path):
        if envoy_path and (change := _patch_envoy_file(envoy_path, mitigation)):
            changes.append(change)
        else:
            texts = (dump_block(version.bootstrap) + "\n" for version in (scenario.config, config))
            changes.append(FileChange(Path("effective-envoy-config.yaml"), *texts))
            steps.append("there is no static Envoy config to patch, so make the change shown where yours is generated.")
    if not (scenario_path or scenario.envoy) and "limiter_cluster" in mitigation.lab:
        steps.append(f"add {json.dumps(mitigation.lab['limiter_cluster'])} to the limiters' cluster in Envoy.")
    return [change for change in changes if change.before != change.after], steps


def _patch_scenario_file(path: Path, scenario: Scenario, mitigation: Mitigation) -> FileChange:
    def change_text(text: str) -> str:
        old = yaml.safe_load(text)
        new = _change_document(deepcopy(old), scenario, mitigation)
        return _patch_document(text, old, new, yaml.safe_load, str)

    return _change_file(path, change_text)


def _patch_envoy_file(path: Path, mitigation: Mitigation) -> FileChange | None:
    """For a static bootstrap, alone or in a ConfigMap. A config dump is generated, so it is not patched."""

    def read_bootstrap(text: str) -> Message:
        documents: list[Any] = parse_documents(text, str(path))
        return build_message(documents[0]) if len(documents) == 1 and isinstance(documents[0], dict) else Message()

    def change_text(text: str) -> str:
        if "static_resources" not in (old := read_bootstrap(text)):
            return _change_embedded_text(text, change_text)
        config = EnvoyConfig(old.copy_deeply())
        unnamed = [listener for listener in config.listeners if "name" not in listener]
        for listener in unnamed:
            listener["name"] = ""
        apply_to_config(config, mitigation)
        for listener in unnamed:
            del listener["name"]
        return _patch_document(text, old, config.bootstrap, read_bootstrap, to_snake_case)

    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    change = _change_file(path, change_text)
    return change if change.before != change.after else None


def _change_document(document: dict[str, Any], scenario: Scenario, mitigation: Mitigation) -> dict[str, Any]:
    """With a config of the user's own, `lab` gets only what that cannot hold, and what already overrides it."""
    lab = document.get("lab") or {}
    for key, value in mitigation.lab.items():
        if not scenario.envoy or key in _DEPLOYMENT_STEPS or key in lab:
            lab[key] = (lab.get(key) or {}) | value if key == "limiter_cluster" else value
            document["lab"] = lab
    if not scenario.envoy and (mitigation.backstops or mitigation.closed_routes):
        if len(document.get("routes") or ()) != len(scenario.routes):
            document["routes"] = scenario.model_dump(mode="json", by_alias=True, exclude_defaults=True)["routes"]
        for index, bucket in mitigation.backstops.items():
            document["routes"][index]["token_bucket"] = bucket
        for index in mitigation.closed_routes:
            document["routes"][index]["on_failure"] = "closed"
    return document


def _patch_document(
    text: str, old: Any, new: Any, read_text: Callable[[str], Any], normalize_key: Callable[[str], str]
) -> str:
    """Anchors can make an edit apply in more places than intended. Then the whole document is written again."""
    root: Any = yaml.compose(text)
    patched = patch_text(text, root, old, new, normalize_key)
    with suppress(yaml.YAMLError, InputError):
        if read_text(patched) == new:
            return patched
    return (json.dumps(new, indent=2) if text.lstrip().startswith("{") else dump_block(new)) + "\n"


def _change_embedded_text(text: str, change_text: Callable[[str], str]) -> str:
    """Change the first literal block scalar that holds a bootstrap."""
    events: Iterator[Any] = yaml.parse(text)
    for event in events:
        if hasattr(event, "style") and event.style == "|" and "http_filters" in event.value.replace("httpF", "http_f"):
            start, end = text.index("\n", event.start_mark.index) + 1, len(text[: event.end_mark.index].rstrip())
            first_line = next(line for line in text[start:end].split("\n") if line.strip())
            indent = first_line[: len(first_line) - len(first_line.lstrip())]
            return text[:start] + textwrap.indent(change_text(event.value).rstrip(), indent) + text[end:]
    return text


def _change_file(path: Path, change_text: Callable[[str], str]) -> FileChange:
    """The file keeps its line ends and its byte order mark."""
    before = path.read_bytes().decode()
    mark, line_end = "\ufeff" * before.startswith("\ufeff"), "\r\n" if "\r\n" in before else "\n"
    after = change_text(before.removeprefix(mark).replace(line_end, "\n"))
    return FileChange(path, before, mark + after.replace("\n", line_end))
