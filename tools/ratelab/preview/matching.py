"""Matches columns of descriptors to rules. The rule tree is asked once for each group of equivalent descriptors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import polars as pl

from ratelab.algorithms.decision import LimiterModes
from ratelab.envoy.trace import Descriptor
from ratelab.logs.fields import ADDRESS
from ratelab.rules import Rule, RuleSet

_SCHEMA = pl.Schema(
    dict.fromkeys(("row", "position", "rule", "filter"), pl.UInt32())
    | dict.fromkeys(("is_deferred", "is_enforced"), pl.Boolean())
    | {"cost": pl.Int64(), "client": pl.String(), "counter": pl.UInt64()}
)
_Levels = tuple[int, ...]
"""The entries for whose every value a rule has a counter."""


class Descriptors(NamedTuple):
    shape: Descriptor
    """What they have in common: all but their values and costs."""
    rows: pl.DataFrame
    """The request's `row`, the descriptor's `position` in that request, its `cost`, and `value_N` for each entry."""


class Policy(NamedTuple):
    """What decides a request."""

    ruleset: RuleSet
    build_descriptors: Callable[[pl.DataFrame], list[Descriptors]]
    """Takes requests with a `row` column."""
    shapes: Sequence[Descriptor]
    """All that `build_descriptors` returns."""
    modes: LimiterModes = LimiterModes()


def get_shape(descriptor: Descriptor) -> Descriptor:
    return Descriptor(descriptor.domain, tuple([(key, "") for key, _ in descriptor.entries]), 1, *descriptor[3:])


class RuleMatcher:
    def __init__(self, policy: Policy) -> None:
        self._policy, ruleset = policy, policy.ruleset
        self._overrides = {shape: rule for shape in policy.shapes if (rule := _build_override(ruleset, shape))}
        self._overrides = {
            shape: next(other for other in self._overrides.values() if other.label == rule.label)
            for shape, rule in self._overrides.items()
        }
        self.rules = (*ruleset.rules, *dict.fromkeys(self._overrides.values()))
        """The policy's, and then one for each limit override of Envoy."""
        self._indexes: dict[Rule | None, int] = {rule: index for index, rule in enumerate(self.rules)}
        self._node_names = {node.name for _, node in ruleset.iterate_nodes()}

    def match_requests(self, requests: pl.DataFrame) -> pl.DataFrame:
        """One row for each descriptor, in order, with the request's `time`. `rule` is an index into `rules`, or null.

        `counter` is a hash. `client` lists the values that the rule counts, or is the address if it has one counter.
        """
        groups = self._policy.build_descriptors(requests.with_row_index("row"))
        frames = [frame for descriptors in groups for frame in self._match_descriptors(descriptors, requests)]
        matches = pl.concat([_SCHEMA.to_frame(), *frames], rechunk=True)
        matches = self._apply_replaces(matches.sort("row", "position") if len(frames) > 1 else matches)
        return matches.with_columns(time=requests["time"].gather(matches["row"]))

    def find_rules(self, predicate: Callable[[Rule], object]) -> list[int]:
        return [index for index, rule in enumerate(self.rules) if predicate(rule)]

    def _match_descriptors(self, descriptors: Descriptors, requests: pl.DataFrame) -> Iterator[pl.DataFrame]:
        shape, rows = descriptors
        values = [(key, pl.col(f"value_{depth}")) for depth, (key, _) in enumerate(shape.entries)]
        features = [feature for key, value in values for feature in self._list_features(key, value)]
        group = pl.struct(map(pl.Expr.alias, features, map(str, count()))).hash() if features else pl.lit(0, pl.UInt64)
        rows = rows.with_columns(group=group)
        # Rules that count the same levels are processed together, because there may be thousands of exact values.
        lookups: dict[_Levels, list[tuple[int, int | None]]] = {}
        examples = (rows.unique("group") if features else rows.head(1)).select("group", *(value for _, value in values))
        for key, *example in examples.iter_rows():
            rule, levels = self._match_example(shape, example)
            lookups.setdefault(levels, []).append((key, self._indexes.get(rule)))
        for levels, lookup in lookups.items():
            rules = pl.DataFrame(lookup, {"group": pl.UInt64, "rule": pl.UInt32}, orient="row")
            matched = rows.join(rules, "group", maintain_order="left")
            parts = [pl.lit(f"{values[depth][0]}=") + values[depth][1] for depth in levels]
            matched = matched.with_columns(
                client=pl.concat_str(parts or [pl.lit("")], separator=", "),
                store=requests["store"].gather(matched["row"]) if "store" in requests else 0,
                filter=shape.filter,
                is_deferred=shape.is_deferred,
                is_enforced=shape.enforced > 0,
            ).with_columns(counter=pl.struct("rule", "store", "client").hash())
            if not parts:
                address = requests[ADDRESS].gather(matched["row"]) if ADDRESS in requests else pl.lit(None, pl.String)
                matched = matched.with_columns(client=(pl.lit("remote_address=") + address).fill_null("all"))
            yield matched.select(_SCHEMA.names()).cast(_SCHEMA)

    def _list_features(self, key: str, value: pl.Expr) -> Iterator[pl.Expr]:
        """Two values select the same nodes if they are equal in every feature. Nodes are named `key_value`."""
        prefix = f"{key}_"
        if exact_values := [name.removeprefix(prefix) for name in self._node_names if name.startswith(prefix)]:
            yield pl.when(value.is_in(exact_values)).then(value)
        for name in self._node_names:
            if "*" in name and (name.startswith(prefix) or prefix.startswith(name.partition("*")[0])):
                regex = ".*".join(map(pl.escape_regex, name.split("*")))
                yield (pl.lit(prefix) + value).str.contains(f"(?s)^{regex}$")

    def _match_example(self, shape: Descriptor, values: list[str]) -> tuple[Rule | None, _Levels]:
        if shape.override:
            return self._overrides.get(shape), tuple(range(len(values)))
        entries = [(key, value) for (key, _), value in zip(shape.entries, values, strict=True)]
        if not (match := self._policy.ruleset.match(shape.domain, entries)):
            return None, ()
        nodes = [node for node, *_ in self._policy.ruleset.select_nodes(shape.domain, entries)]
        return match.rule, tuple(
            depth
            for depth, ((key, _), node) in enumerate(zip(entries, nodes, strict=True))
            if (node.name == key or "*" in node.name) and not node.share_threshold
        )

    def _apply_replaces(self, matches: pl.DataFrame) -> pl.DataFrame:
        def is_replaced(name: str) -> pl.Expr:
            is_replacement = pl.col("rule").is_in(self.find_rules(lambda rule: name in rule.replaces))
            is_named = pl.col("rule").is_in(self.find_rules(lambda rule: rule.name == name and rule.windows))
            return is_named & is_replacement.any().over("row", "filter", "is_deferred")

        if not (names := {name for rule in self.rules for name in rule.replaces}):
            return matches
        return matches.with_columns(rule=pl.when(~pl.any_horizontal(map(is_replaced, names))).then("rule"))


def _build_override(ruleset: RuleSet, shape: Descriptor) -> Rule | None:
    """Its label differs from that of the rule that it overrides."""
    if not (shape.override and (match := ruleset.match(shape.domain, shape.entries, shape.override))):
        return None
    return replace(match.rule, path=((f"{match.rule.path[0][0]} (override: {match.rule.windows[0]})", ""),))
