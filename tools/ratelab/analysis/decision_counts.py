"""Verifies the decisions of direct calls to a limiter, from the responses alone."""

from collections.abc import Iterator

import polars as pl

from ratelab.formatting import format_count
from ratelab.rules import Rule, Window
from ratelab.rules.model import DAY
from ratelab.storage.recording import Rows

ADMITTED, REJECTED = 200, 429
_COLUMNS = ("client", "sent", "answered", "status", "limit", "remaining")


def find_miscounts(rows: Rows, rule: Rule, is_exclusive: bool, clock_error: float) -> Iterator[str]:
    """`rows` are the calls of one rule. With `is_exclusive`, its counters started at zero and have no other client."""
    calls = pl.DataFrame({name: rows[name].copy() for name in _COLUMNS}).filter(pl.col("sent").is_not_nan())
    limits = {window.limit for window in rule.windows}
    decided = calls.filter(pl.col("status").is_in([ADMITTED, REJECTED]))
    if other_limits := set(decided["limit"].unique()) - limits:
        limit = "no limit" if (value := other_limits.pop()) < 0 else f"a limit of {value:,}"
        yield f"the limiter applies {limit} to {rule.label}; expected {rule.windows[0]}"
        return
    if rule.counts_rejections:
        problems = _check_fixed_window(calls, rule, is_exclusive, clock_error)
    else:
        problems = _check_rates(calls, rule, is_exclusive)
    yield from (
        f"{format_count(count, 'counter')} of {rule.label} {problem}" for problem, count in problems.items() if count
    )


def _check_fixed_window(calls: pl.DataFrame, rule: Rule, is_exclusive: bool, clock_error: float) -> dict[str, int]:
    """Each hit lowers `remaining` by one, so a repeated value is a lost hit, and a skipped one an extra hit."""
    window = rule.windows[0]
    # Whether months are calendar months is the limiter's setting. Either kind ends at the end of a day.
    length = DAY if window.unit == "month" else window.seconds
    first, last = (pl.col("sent") - clock_error) // length, (pl.col("answered") + clock_error) // length
    # A call near a boundary, or without a response, may have been counted in either window or in none.
    is_certain = (first == last) & pl.col("status").is_in([ADMITTED, REJECTED])
    is_admitted = is_certain & (pl.col("status") == ADMITTED) & ((pl.col("remaining") > 0) | (not rule.shadow))
    counters = (
        calls.with_columns(
            is_certain=is_certain,
            is_admitted=is_admitted,
            window=pl.int_ranges(first.cast(pl.Int64), last.cast(pl.Int64) + 1),
            hit_count=window.limit - pl.col("remaining") + (pl.col("status") == REJECTED),
        )
        .explode("window")
        .group_by("client", "window")
        .agg(
            has_lost_hit=pl.col("remaining").filter("is_admitted").is_duplicated().any()
            | (pl.col("hit_count").filter("is_admitted") < 1).any(),
            has_extra_hit=pl.col("hit_count").filter("is_certain").max() > pl.len(),
        )
    )
    is_complete = is_exclusive and (length == window.seconds or counters["window"].n_unique() == 1)
    return {
        "lost hits": int(counters["has_lost_hit"].sum()),
        "counted more hits than were sent": int(counters["has_extra_hit"].sum()) if is_complete else 0,
    }


def _check_rates(calls: pl.DataFrame, rule: Rule, is_exclusive: bool) -> dict[str, int]:
    counters = calls.group_by("client").agg(
        call_count=pl.len(),
        admitted_count=(pl.col("status") == ADMITTED).sum(),
        has_rejection=(pl.col("status") == REJECTED).any(),
        seconds=pl.col("answered").max() - pl.col("sent").min(),
    )
    upper_bound = pl.min_horizontal(_get_upper_bound(window, pl.col("seconds")) for window in rule.windows)
    initial_quota = min(1 if window.algorithm == "leaky_bucket" else window.burst for window in rule.windows)
    over_count = len(counters.filter(pl.col("admitted_count") > upper_bound))
    under_count = len(counters.filter(pl.col("has_rejection") & (pl.col("call_count") <= initial_quota)))
    return {
        "admitted more than the limit": 0 if rule.shadow else over_count,
        "rejected requests within the limit": under_count if is_exclusive else 0,
    }


def _get_upper_bound(window: Window, seconds: pl.Expr) -> pl.Expr:
    if window.algorithm == "token_bucket":
        return window.burst + seconds * (window.limit / window.seconds)
    if window.algorithm == "leaky_bucket":
        return 1 + (seconds + window.max_delay) * (window.limit / window.seconds)
    return window.limit * (seconds // window.seconds + (1 if window.algorithm == "sliding_log" else 2))
