"""Matches each rate limited request with the limits that may have been exhausted at the time."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ratelab.analysis.bounds import Bound, Hits, Usage
from ratelab.analysis.increments import Increments
from ratelab.analysis.run_data import RunData
from ratelab.outcomes import ALLOWED, INDETERMINATE, LIMITED, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray, IntArray, split_batches
from ratelab.storage.client_index import CounterSpec

_SEVERAL_LIMITS = -1
_MAY_REACH_LIMITER = (*ALLOWED, *UNDECIDED, *INDETERMINATE, Reason.GLOBAL, Reason.UNKNOWN_LIMIT)


class _Batch(NamedTuple):
    rows: IntArray
    may_be_full: BoolArray
    is_exhausted_by_run: bool
    """False if, on an external deployment, only earlier traffic can have exhausted the counters."""


class RejectionAnalysis:
    def __init__(self, run: RunData) -> None:
        self._run, timeline = run, run.timeline
        self.explained_counts = Counter[CounterSpec]()
        """Rejections at which the limit may have been exhausted."""
        self.wasted_counts = Counter[CounterSpec]()
        """Rejections by another limit that still incremented this one."""
        self.exhausted_by_run: set[CounterSpec] = set()
        self._candidates = {
            True: timeline.select_reasons((*_MAY_REACH_LIMITER, Reason.LOCAL)),
            False: timeline.select_reasons(_MAY_REACH_LIMITER),
        }
        specs = run.get_specs("enforcing", "quota", "local") if timeline.count_reasons(LIMITED) else []
        # For each request, the one limit that can have rejected it, counted from 1. Usually one byte.
        explaining_limit = np.zeros(timeline.size, np.min_scalar_type(-len(specs) - 1))
        has_full_quota, has_free_quota = np.zeros((2, timeline.size), np.bool_)
        for number, spec in enumerate(specs, 1):
            for rows, is_full, is_exhausted_by_run in self._match_rejections(spec):
                self.explained_counts[spec] += int(is_full.sum())
                if is_exhausted_by_run:
                    self.exhausted_by_run.add(spec)
                if spec.role == "quota":
                    has_full_quota[rows[is_full]] = has_free_quota[rows[~is_full]] = True
                    continue
                explaining_limit[rows[is_full]] = np.where(explaining_limit[rows[is_full]], _SEVERAL_LIMITS, number)
                if spec.window.counts_rejections:
                    self.wasted_counts[spec] += int((~is_full).sum())
        is_unexplained = timeline.select_reasons(LIMITED) & (explaining_limit == 0) & (~has_full_quota | has_free_quota)
        if run.transition:
            is_unexplained &= ~timeline.select_overlapping(*run.transition) | (timeline.reason == Reason.LOCAL)
        self.unexplained_rows = np.flatnonzero(is_unexplained)
        self.sole_causes = {specs[number - 1] for number in np.unique(explaining_limit).tolist() if number > 0}
        """The limits for which some rejection has no other possible cause."""
        self.sole_causes.update(spec for spec in specs if spec.role == "quota" and self.explained_counts[spec])

    def find_matched_specs(self, rows: IntArray) -> Iterator[tuple[CounterSpec, Increments]]:
        """The enforcing limits that these rejected requests matched, in the scope that rejected them."""
        run = self._run
        selected = np.zeros(run.timeline.size, np.bool_)
        selected[rows] = True
        for spec in run.get_specs("enforcing", "quota", "local") if len(rows) else ():
            for increments in run.increments.iterate(spec, selected):
                is_in_scope = np.isin(run.timeline.reason[increments.row], _get_rejection_reasons(spec))
                if is_in_scope.any():
                    yield spec, increments[is_in_scope]

    def _match_rejections(self, spec: CounterSpec) -> Iterator[_Batch]:
        run, bound = self._run, Bound(spec.window)
        for increments in run.increments.iterate(
            spec, self._candidates[spec.role == "local" or spec.precedes_local_limit], include_shared=True
        ):
            reasons = run.timeline.reason[increments.row]
            is_rejected = reasons == _get_rejection_reasons(spec)[0]
            rejected = np.flatnonzero((is_rejected | (reasons == Reason.UNKNOWN_LIMIT)) & increments.is_own)
            if not len(rejected):
                continue
            # A request that one limit rejects may still have incremented the others.
            may_count = ~is_rejected | ~increments.is_only_limit | spec.window.counts_rejections
            usage = Usage(run.get_possible_hits(spec, increments if may_count.all() else increments[may_count]))
            prior_usage = self._estimate_prior_usage(spec, increments)
            for indexes in (rejected[batch] for batch in split_batches(len(rejected))):
                hits = run.get_hits(spec, increments[indexes])
                extra_cost = hits.cost * ~may_count[indexes]
                if spec.delay:  # Its own deferred cost came too late to be the cause.
                    extra_cost = extra_cost - hits.cost + spec.decision_cost
                    hits = hits._replace(latest=hits.latest - spec.delay)
                if not run.is_external:
                    yield _Batch(increments.row[indexes], bound.may_be_full(hits, usage, extra_cost), True)
                    continue
                last_start = bound.get_window_start(np.array(run.start + run.max_clock_offset))
                extra_cost = extra_cost + prior_usage[hits.counter] * (hits.earliest < last_start + spec.window.micros)
                is_full = bound.may_be_full(hits, usage, extra_cost)
                is_full |= bound.may_still_be_full(hits, usage, extra_cost, run.start + run.max_clock_offset)
                yield _Batch(increments.row[indexes], is_full, self._is_exhausted_by_run(spec, increments, hits))

    def _is_exhausted_by_run(self, spec: CounterSpec, increments: Increments, rejected: Hits) -> bool:
        """Whether the run's own admissions, or their limit headers, show where the limit is."""
        run = self._run
        admitted = increments[~np.isin(run.timeline.reason[increments.row], LIMITED)]
        if np.isin(admitted.counter[run.select_described(spec, admitted)], rejected.counter).any():
            return True
        return bool(Bound(spec.window).may_be_full(rejected, Usage(run.get_hits(spec, admitted)), rejected.cost).any())

    def _estimate_prior_usage(self, spec: CounterSpec, increments: Increments) -> IntArray:
        """By counter, an upper bound on what traffic before the run used of an external fixed window."""
        run, timeline, window = self._run, self._run.timeline, spec.window
        prior_usage = np.zeros(increments.counter.max() + 1 if run.is_external else 0, np.int64)
        if run.is_external and window.algorithm == "fixed_window":
            prior_usage[:] = window.limit + 1
            first, last = Bound(window).get_window_start(
                run.start + np.array([run.min_clock_offset, run.max_clock_offset])
            )
            is_admitted = timeline.reason[increments.row] == Reason.WITHIN_LIMIT
            described = increments[run.select_described(spec, increments) & is_admitted]
            described = described[(run.get_hits(spec, described).latest < first + window.micros) & (first == last)]
            used = timeline.limit[described.row].astype(np.int64) - timeline.remaining[described.row] - described.cost
            np.minimum.at(prior_usage, described.counter, used.clip(0))
        return prior_usage


def _get_rejection_reasons(spec: CounterSpec) -> tuple[Reason, Reason]:
    return Reason.LOCAL if spec.role == "local" else Reason.GLOBAL, Reason.UNKNOWN_LIMIT
