"""Bounds what a fixed window rejects, since a limiter sees a request at a slightly different time than logged."""

import polars as pl

from ratelab.preview.totals import WindowTotals


class RejectionBounds:
    """A request within `tolerance` microseconds of a window boundary may count in either window."""

    def __init__(self, fixed_windows: pl.DataFrame, tolerance: int) -> None:
        self._windows, self._tolerance = fixed_windows.filter(pl.col("length") > 2 * tolerance), tolerance
        self._certain, self._possible = WindowTotals(), WindowTotals()
        self.by_rule = dict.fromkeys(self._windows["rule"], (0, 0))
        """The fewest and the most requests that the rule at each index rejects."""

    def add_descriptors(self, descriptors: pl.DataFrame) -> None:
        rows = descriptors.select("row", "rule", "counter", "cost", "time", "is_exceeded")
        rows = rows.join(self._windows, "rule", maintain_order="left")
        lower_rows = upper_rows = rows.filter("is_exceeded")
        if self._tolerance:
            time, tolerance, length = pl.col("time"), self._tolerance, pl.col("length")
            is_early, is_late = time % length < tolerance, time % length >= length - tolerance
            certain = rows.filter(~is_early, ~is_late)
            lower_rows = certain.filter(self._certain.add_costs(certain) > certain["limit"])
            adjacent = rows.filter(is_early | is_late).with_columns(
                shift=pl.when(is_early).then(-tolerance).otherwise(tolerance).cast(pl.Int64)
            )
            possible = rows.with_columns(shift=pl.lit(0, pl.Int64)).merge_sorted(adjacent, "row")
            upper_rows = possible.filter(self._possible.add_costs(possible, time + pl.col("shift")) > possible["limit"])
        lower, upper = (
            dict(frame.group_by("rule").agg(pl.n_unique("row")).iter_rows()) for frame in (lower_rows, upper_rows)
        )
        for rule, count in upper.items():
            self.by_rule[rule] = self.by_rule[rule][0] + lower.get(rule, 0), self.by_rule[rule][1] + count
