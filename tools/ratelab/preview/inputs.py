"""Reads a log, with the fields that the rules and the Envoy config need."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ratelab.envoy.request_inputs import get_trusted_hops, list_log_formats
from ratelab.envoy_config.sources import load_envoy_config
from ratelab.errors import InputError
from ratelab.logs.fields import ADDRESS
from ratelab.logs.files import LogOptions
from ratelab.logs.reader import Log, LogReader
from ratelab.preview.envoy_descriptors import EnvoyDescriptors
from ratelab.preview.log_fields import FieldDescriptors
from ratelab.preview.logs import LogPolicy
from ratelab.preview.matching import Policy
from ratelab.rules import RuleSet


class PolicyFiles(NamedTuple):
    ruleset: RuleSet
    envoy: Path | None


def load_log_inputs(
    paths: Sequence[Path], log_format: str | None, renames: Mapping[str, str], files: Sequence[PolicyFiles]
) -> tuple[Log, list[LogPolicy]]:
    """`files` are the candidate, and then what is current, if there is a comparison."""
    configs = {path: load_envoy_config(path) for path in {path for _, path in files} if path}
    formats = [text for config in configs.values() for text in list_log_formats(config)]
    hop_count = get_trusted_hops(configs[files[-1].envoy]) if files[-1].envoy else 0
    reader = LogReader(paths, LogOptions(log_format, renames, formats, hop_count))
    captures = {path: EnvoyDescriptors(config, reader.fields) for path, config in configs.items()}
    sources = [captures[path] if path else FieldDescriptors(ruleset, reader.fields) for ruleset, path in files]
    _require_inputs(files[0].ruleset, sources[0])
    log = reader.read_requests({ADDRESS}.union(*(source.fields for source in sources)))
    for capture in captures.values():
        capture.prepare_requests(log.chunks)
    return log, [
        LogPolicy(
            Policy(ruleset, source.build_descriptors, source.shapes), source.explain_missing_input, source.notes, path
        )
        for (ruleset, path), source in zip(files, sources, strict=True)
    ]


def _require_inputs(ruleset: RuleSet, source: EnvoyDescriptors | FieldDescriptors) -> None:
    causes = {rule: source.explain_missing_input(rule) for rule in ruleset.rules if rule.windows}
    if causes and all(causes.values()):
        rule, cause = next(iter(causes.items()))
        raise InputError(rule.where, f"no rule can be previewed. For {rule.label}, {cause}")
