"""Finds the admitted requests that a working limiter would have rejected, by replaying them."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np

from ratelab.analysis.bounds import Bound, Hits, Usage
from ratelab.analysis.increments import POSSIBLY_SHARED_KEY, Increments
from ratelab.analysis.replay import ReplayInput, ReplayOutcome, replay_requests
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import NEVER, SECOND
from ratelab.analysis.violations import sum_excess
from ratelab.outcomes import ADMITTED, INDETERMINATE, Reason
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import CounterSpec


class QuotaReplay:
    """Only suspect requests are counted: those whose counter missed a request, was reset or broke its bound.

    Any other admission was the limiter's own decision on intact counters. A replay at the send times, which are not
    the decision times, could only misjudge it.
    """

    def __init__(self, run: RunData, violated: Collection[CounterSpec]) -> None:
        self._run, timeline = run, run.timeline
        self._admitted = timeline.select_reasons(ADMITTED)
        self._is_unenforced = timeline.select_reasons([Reason.UNCHECKED]) | (self._admitted & run.is_in_fallback)
        self._unenforced_range = (
            int(timeline.sent.min(where=self._is_unenforced, initial=NEVER)),
            int(timeline.answered.max(where=self._is_unenforced, initial=0)),
        )
        self._select_candidates = lru_cache(maxsize=1)(self._select_time_range)
        # Pages of zeros take no memory until they are written.
        self._is_replayed, self._is_suspect, self._may_be_beyond, self._is_beyond = np.zeros(
            (4, timeline.size), np.bool_
        )
        self._first_fault_time = min((fault.since for fault in run.faults.intervals), default=NEVER)
        self._disjoint_excess = self._overlapping_excess = 0
        # The replay cannot know when a deferred cost arrived, or which requests a partial limit applied to.
        specs = [spec for spec in run.get_specs("enforcing", "quota", "shadow") if not (spec.delay or spec.is_partial)]
        for spec in sorted(specs, key=lambda spec: (spec.window.algorithm, spec.window.seconds)):
            is_broken = spec in violated or run.has_private_counters or (spec.role == "quota" and bool(violated))
            self._select_requests(spec, is_always_suspect=is_broken or spec.role == "shadow")
        rows, outcomes, rules = self._replay_selection()
        is_beyond = (outcomes == "limited") & self._is_suspect[rows]
        self.rows, self.rules = rows[is_beyond], rules[is_beyond]
        """The requests that were admitted beyond quota, and the label of the rule that each exceeded."""
        self.shadow_rejection_count = int(((outcomes == "limited in shadow") & self._admitted[rows]).sum())
        lower_bound = min(
            max(self._disjoint_excess, self._overlapping_excess, int(self._is_beyond.sum())), len(self.rows)
        )
        self._add_ambiguous_requests()
        self.bounds = lower_bound, max(int(np.count_nonzero(self._may_be_beyond)), len(self.rows))

    def _add_ambiguous_requests(self) -> None:
        """The replay cannot judge these, so they only raise the upper bound."""
        run, timeline = self._run, self._run.timeline
        if run.transition and self._first_fault_time <= run.transition[1]:
            self._may_be_beyond |= self._admitted & timeline.select_overlapping(*run.transition)
        rows = timeline.find_rows(INDETERMINATE)  # Without a response, a request may still have failed open.
        for fault in run.faults.intervals:
            if fault.kind not in ("envoy", "echo"):
                self._may_be_beyond[rows[timeline.select_overlapping(fault.since, fault.until, rows)]] = True

    def _select_time_range(self, since: int, until: int) -> BoolArray:
        timeline = self._run.timeline
        reasons = (*ADMITTED, *INDETERMINATE, Reason.GLOBAL, Reason.UNKNOWN_LIMIT)
        return timeline.select_reasons(reasons) & timeline.select_overlapping(since, until)

    def _select_requests(self, spec: CounterSpec, is_always_suspect: bool) -> None:
        run, timeline, bound, resets = self._run, self._run.timeline, Bound(spec.window), self._run.find_resets(spec)
        # Where one limit's decision changes what another counts, a difference can outlive every window.
        is_coupled = not spec.entries[:, 3].all() and (
            run.scenario.lab.modes.stop_when_over or not spec.window.counts_rejections
        )
        coupled_since = self._first_fault_time if is_coupled else NEVER
        if not (is_always_suspect or resets or self._unenforced_range[1] or coupled_since < NEVER):
            return
        since, until = 0, NEVER
        if not (is_always_suspect or bound.is_bucket or is_coupled):
            margin = 2 * bound.horizon + run.max_clock_offset - run.min_clock_offset
            since = min([self._unenforced_range[0], *(reset.earliest for reset in resets)]) - margin
            until = max([self._unenforced_range[1], *(reset.latest for reset in resets)]) + margin
        for increments in run.increments.iterate(spec, self._select_candidates(since, until), include_shared=True):
            hits = run.get_hits(spec, increments, may_be_late=False)
            is_admitted = self._admitted[increments.row]
            is_suspect = is_admitted & (is_always_suspect or self._select_diverged(spec, increments, hits))
            if spec.role != "shadow":
                self._is_suspect[increments.row[is_suspect]] = True
                self._add_bounds(spec, increments, hits, is_suspect | is_admitted & (hits.latest >= coupled_since))
            # A decision also depends on the requests before it. A rejection by its only limit changes nothing.
            horizon = np.full_like(hits.latest, NEVER) if bound.is_bucket or is_coupled else hits.latest + bound.horizon
            is_needed = _count_hits(hits, is_suspect).get_upper_bound(hits.counter, hits.earliest, horizon) > 0
            is_inert = increments.is_only_limit & (spec not in run.increments.shared_entries)
            is_inert &= not spec.window.counts_rejections or hits.cost.min() == hits.cost.max()
            is_needed &= is_admitted | (~is_inert & (timeline.reason[increments.row] == Reason.GLOBAL))
            self._is_replayed[increments.row[is_needed]] = True

    def _select_diverged(self, spec: CounterSpec, increments: Increments, hits: Hits) -> BoolArray:
        """Whether the real counter may have differed from an ideal one at each request."""
        run, is_unenforced = self._run, self._is_unenforced[increments.row]
        history_start = Bound(spec.window).get_history_start(hits.earliest)
        diverged = _count_hits(hits, is_unenforced).get_upper_bound(hits.counter, history_start, hits.latest) > 0
        for reset in run.find_resets(spec):
            is_after = (hits.latest >= reset.earliest + run.min_clock_offset) & (
                history_start <= reset.latest + run.max_clock_offset
            )
            diverged |= is_after & run.select_reset(reset, spec, increments)
        if run.transition:  # It is not known which rules allowed these.
            diverged &= is_unenforced | ~run.timeline.select_overlapping(*run.transition, increments.row)
        return np.asarray(diverged)

    def _add_bounds(self, spec: CounterSpec, increments: Increments, hits: Hits, is_suspect: BoolArray) -> None:
        if not is_suspect.any():
            return
        run, bound = self._run, Bound(spec.window)
        may_count = ~increments.is_only_limit | spec.window.counts_rejections
        may_count |= run.timeline.reason[increments.row] != Reason.GLOBAL
        usage = Usage(hits.select(may_count))
        may_be_full = bound.may_be_full(hits.select(is_suspect), usage, 0) | run.is_external
        self._may_be_beyond[increments.row[is_suspect][may_be_full]] = True
        if spec.role == "enforcing" and spec.rule:
            admitted = increments[self._admitted[increments.row] & increments.is_own]
            excess = sum_excess(bound, run.get_hits(spec, admitted, may_be_late=False))
            request_count = -(-excess // max(int(hits.cost.max()), 1))
            if admitted.is_only_limit.all() and len(spec.rule.windows) == 1:
                self._disjoint_excess += request_count
            self._overlapping_excess = max(self._overlapping_excess, request_count)
        if spec.role == "enforcing" and spec.window.counts_rejections and not run.scenario.lab.modes.stop_when_over:
            # Until the first fault, a working limiter counts the same rejections as the real one.
            is_counted = (run.timeline.reason[increments.row] == Reason.GLOBAL) & (hits.latest < self._first_fault_time)
            is_counted = (is_counted | self._admitted[increments.row]) & (increments.relation != POSSIBLY_SHARED_KEY)
            since = bound.get_window_start(hits.latest)
            used = Usage(hits.select(is_counted)).get_lower_bound(hits.counter, since, hits.earliest - 1)
            is_full = (used + hits.cost > spec.window.limit) & (hits.earliest >= since)
            self._is_beyond[increments.row[is_full & is_suspect & increments.is_own]] = True

    def _replay_selection(self) -> tuple[IntArray, np.ndarray, np.ndarray]:
        """The replayed rows, with the outcome and the rule of each."""
        run, timeline = self._run, self._run.timeline
        rows = np.flatnonzero(self._is_replayed)
        times = timeline.sent[rows]
        # A request that failed open was not decided before its fault began. Index -1 is a request without a fault.
        failed_open = np.flatnonzero(timeline.reason[rows] == Reason.UNCHECKED)
        fault_starts = np.array([*(fault.since for fault in run.faults.intervals), 0])
        times[failed_open] = times[failed_open].clip(fault_starts[run.faults.attribute_failures(rows[failed_open])])
        order = np.argsort(times, kind="stable")
        rows, times = rows[order], times[order]
        columns = (
            (times + (run.min_clock_offset + run.max_clock_offset) // 2) / SECOND,
            timeline.client[rows],
            run.regions[timeline.proxy[rows]],
            ~self._admitted[rows],
        )
        requests = ReplayInput(*(column.data for column in columns))
        output = replay_requests(run.clients.trace_client, run.scenario.lab.modes, requests)
        outcomes: list[ReplayOutcome] = [decision.outcome for decision in output.decisions]
        rules = [decision.rule for decision in output.decisions]
        return rows, np.array(outcomes, object)[output.indexes], np.array(rules, object)[output.indexes]


def _count_hits(hits: Hits, selected: BoolArray) -> Usage:
    counter = hits.counter[selected]
    return Usage(Hits(counter, hits.earliest[selected], hits.latest[selected], np.ones(len(counter), np.int8)))
