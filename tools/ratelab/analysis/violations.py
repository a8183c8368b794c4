"""Finds counters that admitted more than their algorithm allows."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ratelab.analysis.bounds import Bound, Hits, PeakUsage, Usage
from ratelab.analysis.fault_intervals import FaultInterval
from ratelab.analysis.increments import POSSIBLY_SHARED_KEY, Increments
from ratelab.analysis.run_data import RunData
from ratelab.outcomes import ALLOWED, ANSWERED, Reason
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import CounterSpec

PASSED_LOCAL_LIMIT = tuple(reason for reason in ANSWERED if reason not in (Reason.LOCAL, Reason.UNKNOWN_LIMIT))


class Violation(NamedTuple):
    spec: CounterSpec
    excess: int
    """A lower bound on the cost that was admitted beyond the limit."""
    detail: str
    rows: IntArray


def find_violations(run: RunData) -> list[Violation]:
    """Of global and local limits, the largest first."""
    allowed, passed = run.timeline.select_reasons(ALLOWED), run.timeline.select_reasons(PASSED_LOCAL_LIMIT)
    # During a fallback each limiter has its own store, and Redis may still decide some requests.
    selections = [(allowed & ~run.is_in_fallback, 1)]
    for since, until in run.fallback_ranges:
        selections.append((allowed & run.timeline.select_overlapping(since, until), run.limiter_count + 1))
    violations: list[Violation] = []
    for spec in (spec for spec in run.get_specs("local", "enforcing", "pool") if not spec.is_partial):
        for admitted, store_count in [(passed, 1)] if spec.role == "local" else [] if spec.delay else selections:
            violations += _find_excess(run, spec, admitted, store_count)
        if (spec.delay or spec in run.increments.shared_entries) and spec.window.counts_rejections:
            violations += _find_late_admissions(run, spec, selections[0][0])
    return sorted(violations, key=lambda violation: -violation.excess)


def split_by_epoch(run: RunData, spec: CounterSpec, increments: Increments) -> tuple[Increments, Hits]:
    """After a reset, a counter continues as a new one. Increments that may be on either side are dropped."""
    if not (resets := run.find_resets(spec)):
        return increments, run.get_hits(spec, increments)
    timeline, rows = run.timeline, increments.row
    sent, answered = timeline.sent[rows], timeline.answered[rows]
    epoch, is_certain = np.zeros(len(rows), np.int64), np.ones(len(rows), np.bool_)
    for reset in resets:
        is_affected, is_after = run.select_reset(reset, spec, increments), sent > reset.latest
        epoch += is_affected & is_after
        is_certain &= ~is_affected | is_after | (answered < reset.earliest)
    hits = run.get_hits(spec, increments := increments[is_certain])
    return increments, hits._replace(counter=hits.counter * np.int64(len(resets) + 1) + epoch[is_certain])


def sum_excess(bound: Bound, admitted: Hits) -> int:
    """A lower bound on the cost that the counters admitted beyond the limit, all together."""
    counters, indexes = np.unique(admitted.counter, return_inverse=True)
    excess = np.zeros(len(counters), np.int64)
    np.maximum.at(excess, indexes, bound.find_peak_usage(admitted).excess)
    return int(excess.sum())


def count_granted_again(run: RunData, fault: FaultInterval) -> int:
    """How much more was admitted around the fault's counter reset than intact counters would have allowed."""

    @lru_cache(maxsize=1)
    def select_admitted(is_local: bool, since: int, until: int) -> BoolArray:
        admitted = run.timeline.select_reasons(PASSED_LOCAL_LIMIT if is_local else ALLOWED)
        return admitted & run.timeline.select_contained(since, until) & (is_local | ~run.is_in_fallback)

    total = 0
    for spec in sorted(run.get_specs("enforcing", "local"), key=lambda spec: (spec.role, spec.window.seconds)):
        bound = Bound(spec.window)
        resets = [reset for reset in run.find_resets(spec) if (reset.fault.proxies & fault.proxies).any()]
        for index, reset in enumerate(resets):
            if reset.fault is fault:
                since = max([reset.earliest - bound.horizon, *(earlier.latest for earlier in resets[:index])])
                until = min([reset.latest + bound.horizon, *(later.earliest for later in resets[index + 1 :])])
                for increments in run.increments.iterate(spec, select_admitted(spec.role == "local", since, until)):
                    increments = increments[run.select_reset(reset, spec, increments)]
                    total += sum_excess(bound, run.get_hits(spec, increments))
    return total


def _find_excess(run: RunData, spec: CounterSpec, admitted: BoolArray, store_count: int) -> Iterator[Violation]:
    for batch in run.increments.iterate(spec, admitted):
        increments, hits = split_by_epoch(run, spec, batch)
        peak = Bound(spec.window, store_count).find_peak_usage(hits)
        if peak.excess.any():
            yield _describe_violation(run, spec, increments, hits, peak)


def _find_late_admissions(run: RunData, spec: CounterSpec, admitted: BoolArray) -> Iterator[Violation]:
    """Requests that a fixed window admitted although it was full by then, also from another rule with the same key.

    A deferred cost is not known at the decision, so it may take the counter past its limit.
    """
    bound = Bound(spec.window)
    for batch in run.increments.iterate(spec, admitted, include_shared=True):
        increments, hits = split_by_epoch(run, spec, batch[batch.relation != POSSIBLY_SHARED_KEY])
        since = bound.get_window_start(hits.latest)
        used = Usage(hits).get_lower_bound(hits.counter, since, hits.earliest - 1) + (0 if spec.delay else hits.cost)
        used[~increments.is_own | (hits.earliest < since)] = 0
        peak = PeakUsage(since, hits.latest, used, np.full(len(used), np.float64(spec.window.limit)))
        if peak.excess.any():
            yield _describe_violation(run, spec, increments, hits, peak)


def _describe_violation(
    run: RunData, spec: CounterSpec, increments: Increments, hits: Hits, peak: PeakUsage
) -> Violation:
    worst = int(peak.excess.argmax())
    since, until, used, allowed = (column[worst] for column in peak)
    inside = np.flatnonzero((hits.counter == hits.counter[worst]) & (hits.earliest >= since) & (hits.latest <= until))
    inside = inside[np.argsort(hits.earliest[inside])]
    rows = increments.row[inside[(np.cumsum(hits.cost[inside]) > allowed) & increments.is_own[inside]]]
    detail = (
        f"{run.format_counter(spec, increments.counter[worst])} admitted {used:,} from {run.format_time(since)} to"
        f" {run.format_time(until)}, where {spec.window} allows {int(allowed):,}."
        f" Over the limit: {run.format_rows(rows)}"
    )
    return Violation(spec, int(peak.excess[worst]), detail, rows)
