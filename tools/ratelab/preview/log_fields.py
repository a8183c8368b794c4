"""Descriptors without an Envoy config: each key of a rule is read from the log field of that name."""

from collections.abc import Collection

import polars as pl

from ratelab.envoy.trace import Descriptor
from ratelab.formatting import format_list
from ratelab.logs.fields import ADDRESS, normalize_name, resolve_field
from ratelab.preview.matching import Descriptors
from ratelab.rules import Rule, RuleSet

_GENERATED_KEYS = ("generic_key", "header_match", "query_match", "masked_remote_address", "destination_cluster")


class FieldDescriptors:
    """Every request sends one descriptor for each sequence of keys in the rules, if it has all their values."""

    def __init__(self, ruleset: RuleSet, available_fields: Collection[str]) -> None:
        keys = dict.fromkeys(key for rule in ruleset.rules for key, _ in rule.path)
        self._fields = {key: field for key in keys if (field := _find_field(key, available_fields))}
        shapes = dict.fromkeys(
            Descriptor(rule.domain, tuple((key, "") for key, _ in rule.path)) for rule in ruleset.rules
        )
        self.shapes = [shape for shape in shapes if all(key in self._fields for key, _ in shape.entries)]
        self.fields = set(self._fields.values())
        self.notes: list[str] = []

    def build_descriptors(self, requests: pl.DataFrame) -> list[Descriptors]:
        groups = []
        for position, shape in enumerate(self.shapes):
            values = {f"value_{depth}": pl.col(self._fields[key]) for depth, (key, _) in enumerate(shape.entries)}
            groups.append(Descriptors(shape, requests.select("row", position=position, cost=1, **values).drop_nulls()))
        return groups

    def explain_missing_input(self, rule: Rule) -> str | None:
        if not (keys := [key for key, _ in rule.path if key not in self._fields]):
            return None
        if generated := [key for key in keys if key in _GENERATED_KEYS]:
            return f"Envoy generates the key {format_list(generated)}. Add --envoy FILE"
        if (field := resolve_field(keys[0])) == ADDRESS:
            return "the log has no client address. Name its field with --field NAME=remote_address"
        header = field if field.startswith((":", "x-")) else f"x-{field}"
        return (
            f"the log has no field for the key {format_list(keys)}. Log the header {header}, "
            f"name its field with --field NAME={header}, or add --envoy FILE"
        )


def _find_field(key: str, available_fields: Collection[str]) -> str | None:
    """`x-KEY` is the header that `ratelab run --rules` uses."""
    candidates = (resolve_field(key), f"x-{normalize_name(key)}")
    return next((field for field in candidates if field in available_fields), None)
