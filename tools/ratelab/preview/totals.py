"""Running totals in epoch-aligned windows, over chunks that arrive in order of time."""

import polars as pl

_SCHEMA = pl.Schema({"slot": pl.UInt64(), "end": pl.Int64(), "cost": pl.Int64()})


class WindowTotals:
    """Only the totals of windows that are still open stay in memory."""

    def __init__(self) -> None:
        self._open = _SCHEMA.to_frame()

    def add_costs(self, increments: pl.DataFrame, time: pl.Expr | None = None) -> pl.Series:
        """The total of each increment's `counter` in its window of `length`, up to and including its `cost`.

        The window is that of the `time` column, or of `time`, which may be up to one window away from it.
        """
        if increments.is_empty():
            return pl.Series(dtype=pl.Int64)
        end = ((pl.col("time") if time is None else time) // pl.col("length") + 1) * pl.col("length")
        rows = increments.select("counter", "cost", end=end).select(
            slot=pl.col("counter") ^ pl.col("end").hash(), end="end", cost="cost"
        )
        # `cum_sum().over()` takes three times as long as this sort.
        rows = pl.concat([self._open, rows]).with_row_index().sort("slot", maintain_order=True)
        is_first, total = pl.col("slot").ne_missing(pl.col("slot").shift()), pl.col("cost").cum_sum()
        rows = rows.with_columns(cost=total - pl.when(is_first).then(total - pl.col("cost")).forward_fill())
        totals = pl.zeros(len(rows), pl.Int64, eager=True).scatter(rows["index"], rows["cost"])[len(self._open) :]
        earliest = increments.select(
            (pl.col("time").max() - (0 if time is None else pl.max("length"))).alias("_")
        ).item()
        is_last = pl.col("slot").ne_missing(pl.col("slot").shift(-1))
        self._open = rows.filter(is_last, pl.col("end") > earliest).drop("index")
        return totals
