"""Expands a table of captured requests into the descriptors of many requests."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import polars as pl

from ratelab.envoy.trace import CapturedRequest, Descriptor
from ratelab.preview.matching import Descriptors, get_shape

Patterns = tuple[str | None, ...]
"""For each entry of a descriptor: what its value is computed from, or None if it is constant."""


class DescriptorTable:
    def __init__(self, expand_pattern: Callable[[str], pl.Expr]) -> None:
        self._expand_pattern = expand_pattern
        self._rows = defaultdict[tuple[Descriptor, Patterns], list[tuple[object, ...]]](list)
        self._frames: dict[tuple[Descriptor, Patterns], pl.DataFrame] = {}

    @property
    def shapes(self) -> list[Descriptor]:
        return list(dict.fromkeys(shape for shape, _ in self._rows))

    def add_request(self, key: int, request: CapturedRequest, patterns: Sequence[Patterns]) -> None:
        """`patterns` has an item for each descriptor."""
        for position, (descriptor, sources) in enumerate(zip(request.descriptors, patterns, strict=True)):
            values = (value for _, value in descriptor.entries)
            self._rows[get_shape(descriptor), sources].append((key, position, descriptor.cost, *values))

    def build_descriptors(self, requests: pl.DataFrame) -> list[Descriptors]:
        """`requests` have a `row`, the `key` of their captured request, and the columns that the patterns need."""
        groups = []
        for (shape, patterns), frame in self._frames.items() or self._convert_rows():
            values = {
                f"value_{depth}": self._expand_pattern(pattern) if pattern else pl.col(f"value_{depth}")
                for depth, pattern in enumerate(patterns)
            }
            rows = requests.lazy().join(frame.lazy(), "key", maintain_order="left_right")
            groups.append(Descriptors(shape, rows.select("row", "position", "cost", **values).collect()))
        return groups

    def _convert_rows(self) -> Iterator[tuple[tuple[Descriptor, Patterns], pl.DataFrame]]:
        for group, rows in self._rows.items():
            values = {f"value_{depth}": pl.String for depth in range(len(group[1]))}
            schema = {"key": pl.UInt64, "position": pl.UInt32, "cost": pl.Int64, **values}
            self._frames[group] = pl.DataFrame(rows, schema, orient="row")
            yield group, self._frames[group]


def list_approximations(shapes: Sequence[Descriptor], has_buckets: bool) -> Iterator[str]:
    """What a preview of these descriptors cannot reproduce."""
    if any(shape.enabled < 1 or 0 < shape.enforced < 1 for shape in shapes):
        yield "A filter applies to only a share of the requests. The figures are those of 100%."
    if any(not shape.enforced for shape in shapes):
        yield "A filter is not enforced. Its rules show what they would rate limit, and the total omits that."
    if has_buckets:
        yield "Local limits are not previewed. A request that one would reject still counts here."
