"""The descriptors of a run's requests, from its capture."""

import re

import polars as pl

from ratelab.envoy.capture import Capture
from ratelab.load.request import FIRST_ADDRESS
from ratelab.preview.descriptor_table import DescriptorTable
from ratelab.preview.matching import Descriptors, Policy
from ratelab.rules import RuleSet
from ratelab.scenario.model import Scenario

_PLACEHOLDER = re.compile(r"\{(client|address|network/\d+)\}")


def build_run_policy(scenario: Scenario, ruleset: RuleSet, capture: Capture) -> Policy:
    table, offsets, sizes = DescriptorTable(_expand_template), dict[str, int](), dict[str, int]()
    for name, (requests, is_template) in capture.classes.items():
        offsets[name], sizes[name] = sum(sizes.values()), len(requests)
        for key, request in enumerate(requests, offsets[name]):
            patterns = [
                tuple([value if is_template else None for _, value in item.entries]) for item in request.descriptors
            ]
            table.add_request(key, request, patterns)
    offset, size = (pl.col("class").replace_strict(values, return_dtype=pl.UInt64) for values in (offsets, sizes))

    def build_descriptors(requests: pl.DataFrame) -> list[Descriptors]:
        return table.build_descriptors(requests.with_columns(key=offset + pl.col("client") % size))

    return Policy(ruleset, build_descriptors, table.shapes, scenario.lab.modes)


def _expand_template(template: str) -> pl.Expr:
    """`templates.expand_template`, for a column of clients."""

    def expand_placeholder(name: str) -> pl.Expr:
        if name == "client":
            return pl.col("client").cast(pl.String)
        _, slash, length = name.partition("/")
        size = 2 ** (32 - int(length or 32))
        number = (pl.col("client").cast(pl.Int64) + FIRST_ADDRESS) // size * size
        return pl.concat_str([number // 256**power % 256 for power in (3, 2, 1, 0)], separator=".") + (slash + length)

    parts = enumerate(_PLACEHOLDER.split(template))
    return pl.concat_str(expand_placeholder(part) if index % 2 else pl.lit(part) for index, part in parts)
