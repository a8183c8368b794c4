"""When the rules of docs/alerts.yml would have fired, with steady traffic before and after the run."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ratelab.analysis.retries import iterate_increases
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND
from ratelab.outcomes import DECIDED, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray, FloatArray, split_batches
from ratelab.storage.result import AlertOutcome, Incident
from ratelab.storage.run_directory import Snapshot

Series = dict[str, FloatArray]
"""By name, a count for each second, or for each tick."""

_PADDING = 600
"""Seconds. More than any rule's range and `for` together."""
_TICKS = 10
"""In each second. They separate a short fault from the traffic around it."""
_SERIES_REASONS = {
    "calls": (*DECIDED, *UNDECIDED, Reason.NOT_COUNTED, Reason.UNMARKED),
    "failed_open": (Reason.UNCHECKED,),
    "failed_closed": (Reason.NO_DECISION,),
    "global": (Reason.GLOBAL,),
    "local": (Reason.LOCAL,),
}


class AlertRule(NamedTuple):
    name: str
    pending_seconds: int
    """The rule's `for`."""
    evaluate: Callable[[Series], BoolArray]


def _sum_range(counts: FloatArray, seconds: int = 60) -> FloatArray:
    return np.convolve(counts, np.ones(seconds))[: len(counts)]


def _get_ratio(series: Series, name: str, total_name: str = "calls") -> FloatArray:
    return np.asarray(_sum_range(series[name]) / _sum_range(series[total_name]).clip(1e-9))


def _is_unusual(series: Series, name: str, total_name: str) -> BoolArray:
    ratio = _get_ratio(series, name, total_name)
    return np.asarray((ratio > 0.1) & (ratio >= 3 * ratio[0]) & (_sum_range(series[total_name]) >= 60))


ALERT_RULES = [
    AlertRule("RateLimitFailingOpen", 120, lambda series: _get_ratio(series, "failed_open") > 0.01),
    AlertRule("RateLimitFailingClosed", 60, lambda series: _get_ratio(series, "failed_closed") > 0.01),
    AlertRule("RateLimitFallback", 120, lambda series: _sum_range(series["fallback"]) > 0),
    AlertRule(
        "RateLimitUnusual429s",
        300,
        lambda series: _is_unusual(series, "global", "calls") | _is_unusual(series, "local", "local_checks"),
    ),
    AlertRule("RateLimitRedisEvicting", 0, lambda series: _sum_range(series["evictions"], 300) > 0),
]


def evaluate_alerts(run: RunData, incidents: list[Incident]) -> None:
    """Set each incident's `alerts`."""
    if not incidents:
        return
    ticks = _count_by_tick(run)
    tick_count = len(ticks["calls"])
    periods = [
        slice(
            max(math.ceil(incident.began * _TICKS), 0),
            tick_count if incident.ended is None else int(incident.ended * _TICKS),
        )
        for incident in incidents
    ]
    is_healthy = np.arange(tick_count) < run.get_offset(run.end) * _TICKS
    for period in periods:
        is_healthy[period] = False
    usual = {
        name: counts[is_healthy if is_healthy.any() else slice(None)].mean() * _TICKS for name, counts in ticks.items()
    }
    usual |= dict.fromkeys(("failed_open", "failed_closed", "fallback", "evictions"), 0)
    recorded = {
        name: np.pad(counts.reshape(-1, _TICKS).sum(1), _PADDING, constant_values=usual[name])
        for name, counts in ticks.items()
    }
    # An alert that an earlier incident raised does not count again.
    states = [[mask & ~np.roll(mask, 1) for mask in find_states(rule, recorded)] for rule in ALERT_RULES]
    starts = [max(int(incident.began), 0) for incident in incidents]
    for incident, period, start, end in zip(
        incidents, periods, starts, [*starts[1:], tick_count // _TICKS + _PADDING], strict=True
    ):
        # An instant, such as a flush, has no rates that could go on.
        is_instant = period.stop - period.start < _TICKS / 2
        rates = usual if is_instant else {name: counts[period].mean() * _TICKS for name, counts in ticks.items()}
        sustained = {name: np.repeat([usual[name], rates[name]], _PADDING) for name in ticks}
        for rule, (is_pending, is_firing) in zip(ALERT_RULES, states, strict=True):
            pending_at, fires_at = (_find_first(mask, start, max(end, start + 1)) for mask in (is_pending, is_firing))
            fires_after = _find_first(find_states(rule, sustained)[1], 0, _PADDING)
            incident.alerts.append(
                AlertOutcome(name=rule.name, pending_at=pending_at, fires_at=fires_at, fires_after=fires_after)
            )


def find_states(rule: AlertRule, series: Series) -> tuple[BoolArray, BoolArray]:
    """For the end of each second: whether the rule's expression holds, and whether it has held for long enough."""
    holds = rule.evaluate(series)
    return holds, _sum_range(holds.astype(np.float64), rule.pending_seconds + 1) > rule.pending_seconds


def _find_first(mask: BoolArray, start: int, end: int) -> int | None:
    indexes = np.flatnonzero(mask[_PADDING + start : _PADDING + end])
    return start + int(indexes[0]) + 1 if len(indexes) else None


def _count_by_tick(run: RunData) -> Series:
    timeline, length = run.timeline, ((run.end - run.start) // SECOND + 1) * _TICKS
    counts = {name: np.zeros(length) for name in (*_SERIES_REASONS, "local_checks")}
    masks = {
        name: timeline.select_reasons(reasons)
        for name, reasons in _SERIES_REASONS.items()
        if timeline.count_reasons(reasons)
    }
    for rows in split_batches(timeline.size):
        ticks = ((timeline.sent[rows] - run.start) // (SECOND // _TICKS)).clip(0, length - 1)
        for name, mask in masks.items():
            counts[name] += np.bincount(ticks[mask[rows]], minlength=length)
        if "local" in masks:
            counts["local_checks"] += np.bincount(
                ticks[run.clients.get_property("has_buckets", timeline.client[rows])], minlength=length
            )
    times = [0, *(snapshot.span.earliest - run.start / SECOND for snapshot in run.snapshots)]

    def spread_increases(get_counts: Callable[[Snapshot], dict[str, int]]) -> FloatArray:
        totals = np.cumsum([0, *iterate_increases(run.snapshots, get_counts)])
        return np.asarray(np.diff(np.interp(np.arange(length + 1) / _TICKS, np.maximum.accumulate(times), totals)))

    return counts | {
        "fallback": spread_increases(lambda snapshot: snapshot.fallback_decisions),
        "evictions": spread_increases(
            lambda snapshot: {name: store.evicted_keys for name, store in snapshot.stores.items()}
        ),
    }
