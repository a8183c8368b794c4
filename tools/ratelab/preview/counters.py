"""The counters behind one rate limit filter, updated a chunk at a time.

Upstream's fixed window is a running total. For other limits, running totals find the counters that come near their
limit, and only the requests of those go through the limiter's own code.
"""

from collections.abc import Iterable
from itertools import chain

import polars as pl

from ratelab.algorithms.decision import LimiterModes, LimitRequest
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.preview.totals import WindowTotals
from ratelab.rules import Match, Rule, Window

_UNBOUNDED_LENGTH = 2**61
_WINDOW_SCHEMA = pl.Schema(
    {"rule": pl.UInt32()}
    | dict.fromkeys(("window", "length", "limit", "safe_total"), pl.Int64())
    | dict.fromkeys(("counts_rejections", "is_leaky"), pl.Boolean())
)


class CounterStore:
    def __init__(
        self, rules: tuple[Rule, ...], modes: LimiterModes, fixed_windows: pl.DataFrame, busy: pl.Series
    ) -> None:
        self._rules, self._modes, self._fixed_windows, self._busy_counters = rules, modes, fixed_windows, busy
        self._totals, self._store = WindowTotals(), MemoryStore()

    def consume_costs(self, matches: pl.DataFrame) -> pl.DataFrame:
        """Add `is_exceeded` and `is_queued` to the rows of `RuleMatcher.match_requests`."""
        rows = matches.with_row_index().drop("client")
        is_exceeded, is_queued = (pl.repeat(False, len(rows), eager=True) for _ in range(2))
        fixed = rows.join(self._fixed_windows, "rule", maintain_order="left")
        is_exceeded.scatter(fixed["index"].filter(self._totals.add_costs(fixed) > fixed["limit"]), True)
        busy = rows.filter(pl.col("counter").is_in(self._busy_counters.implode()), pl.col("rule").is_not_null())
        if len(busy):
            states = self._replay_increments(busy)
            is_exceeded.scatter(busy["index"].filter(states < 0), True)
            is_queued.scatter(busy["index"].filter(states > 0), True)
        is_awaited = ~matches["is_deferred"]
        return matches.with_columns(is_exceeded=is_exceeded & is_awaited, is_queued=is_queued & is_awaited)

    def _replay_increments(self, increments: pl.DataFrame) -> pl.Series:
        """For each increment: -1 if it exceeds its limit, or else its delay."""
        grouped = increments.with_columns(identity=pl.struct("position", "counter", "cost").hash())
        calls = grouped.group_by("row", "is_deferred", maintain_order=True).agg(
            "rule", "counter", "cost", pl.first("time"), pl.sum("identity")
        )
        requests = {}
        for key, rules, counters, costs in (
            calls.unique("identity").select("identity", "rule", "counter", "cost").rows()
        ):
            matches = [Match(self._rules[rule], str(counter)) for rule, counter in zip(rules, counters, strict=True)]
            requests[key] = LimitRequest(matches, costs, self._modes)
        times = (calls["time"].to_numpy() / 1e6).tolist()
        results = map(self._store.consume, map(requests.__getitem__, calls["identity"].to_list()), times)
        states = [-1 if state[0] < 0 else state[2] for state in chain.from_iterable(results)]
        self._store.remove_expired(times[-1], len(self._store))
        return pl.Series(states, dtype=pl.Int64)


def tabulate_windows(rules: tuple[Rule, ...]) -> pl.DataFrame:
    """One row for each window of each rule."""
    rows = []
    for index, rule in enumerate(rules):
        for number, window in enumerate(rule.windows):
            sizes = window.micros, window.limit, _get_safe_total(window)
            rows.append((index, number, *sizes, window.counts_rejections, window.algorithm == "leaky_bucket"))
    return pl.DataFrame(rows, _WINDOW_SCHEMA, orient="row")


def find_busy_counters(chunks: Iterable[pl.DataFrame], windows: pl.DataFrame) -> pl.Series:
    """The counters that may reject or delay a request in one of `windows`. `chunks` are matched descriptors."""
    # Any two requests may queue in a leaky bucket, however far apart their windows are.
    windows = windows.with_columns(length=pl.when("is_leaky").then(_UNBOUNDED_LENGTH).otherwise("length"))
    totals, busy = WindowTotals(), pl.Series(dtype=pl.UInt64)
    for matches in chunks if len(windows) else ():
        increments = matches.select("rule", "counter", "cost", "time").join(windows, "rule", maintain_order="left")
        per_window = increments.with_columns(
            counter=pl.col("counter") ^ pl.col("window").hash(), cost=pl.when("is_leaky").then(1).otherwise("cost")
        )
        is_busy = totals.add_costs(per_window) > increments["safe_total"]
        busy = pl.concat([busy, increments["counter"].filter(is_busy)]).unique()
    return busy


def _get_safe_total(window: Window) -> int:
    """A counter that costs no more than this in every aligned window admits all its requests at once."""
    if window.algorithm == "leaky_bucket":
        return 1
    # Any interval of the window's length lies within two aligned windows.
    return window.limit if window.algorithm == "fixed_window" else min(window.limit, window.burst) // 2
