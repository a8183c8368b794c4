"""Finds the rejected requests that a working limiter would have admitted."""

from collections.abc import Collection

import numpy as np

from ratelab.analysis.bounds import Bound, Usage
from ratelab.analysis.replay import ReplayInput, replay_requests
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND
from ratelab.outcomes import ADMITTED, INDETERMINATE, Reason
from ratelab.storage.arrays import BoolArray, IntArray


def find_false_rejections(run: RunData, backstop_classes: Collection[str] = ()) -> IntArray:
    """A local limit's rejections are valid, except in `backstop_classes`, where it only stands in for a global one."""
    timeline = run.timeline
    is_backstopped = np.isin(run.class_names, list(backstop_classes))[timeline.class_index] & (
        timeline.reason == Reason.LOCAL
    )
    is_closed = timeline.reason == Reason.NO_DECISION
    is_call = timeline.select_reasons((*ADMITTED, *INDETERMINATE, Reason.GLOBAL)) | is_closed | is_backstopped
    is_false = _select_rejected_early(run, is_call)
    if is_closed.any() or is_backstopped.any():
        is_valid = _select_within_quota(run, is_call)
        is_false |= is_closed & is_valid
        is_false[_find_shortfall(run, is_valid, np.flatnonzero(is_backstopped & is_valid))] = True
    return np.flatnonzero(is_false)


def _select_rejected_early(run: RunData, is_call: BoolArray) -> BoolArray:
    """Rate limited although no limit can have been full had each request counted once, and on time."""
    is_early = run.timeline.reason == Reason.GLOBAL
    for spec in run.get_specs("enforcing", "quota"):
        for increments in run.increments.iterate(spec, is_call, include_shared=True):
            hits, is_rejected = (
                run.get_hits(spec, increments, may_be_late=False),
                run.timeline.reason[increments.row] == Reason.GLOBAL,
            )
            may_count = ~is_rejected | ~increments.is_only_limit | spec.window.counts_rejections
            rejected, extra_cost = hits.select(is_rejected), (hits.cost * ~may_count)[is_rejected]
            may_be_full = Bound(spec.window).may_be_full(rejected, Usage(hits.select(may_count)), extra_cost)
            is_early[increments.row[is_rejected][may_be_full]] = False
    return np.asarray(is_early)


def _select_within_quota(run: RunData, is_call: BoolArray) -> BoolArray:
    timeline, rows = run.timeline, np.flatnonzero(is_call)
    rows = rows[np.argsort(timeline.sent[rows], kind="stable")]
    times = (timeline.sent[rows] + (run.min_clock_offset + run.max_clock_offset) // 2) / SECOND
    columns = times, timeline.client[rows], run.regions[timeline.proxy[rows]], np.zeros(len(rows), np.bool_)
    output = replay_requests(
        run.clients.trace_client, run.scenario.lab.modes, ReplayInput(*(column.data for column in columns))
    )
    is_within = np.zeros(timeline.size, np.bool_)
    is_within[rows] = np.array([decision.outcome != "limited" for decision in output.decisions])[output.indexes]
    return is_within


def _find_shortfall(run: RunData, is_valid: BoolArray, rows: IntArray) -> IntArray:
    """A backstop admits other requests than the global limit would. Only what a client lacks in a window counts."""
    timeline = run.timeline
    length = min((spec.window.micros for spec in run.get_specs("enforcing")), default=SECOND)
    _, groups = np.unique([timeline.client, timeline.sent // length], axis=1, return_inverse=True)
    shortfalls = np.bincount(groups, is_valid.astype(np.int8) - timeline.select_reasons(ADMITTED))
    rows = rows[np.argsort(groups[rows], kind="stable")]
    ranks = np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])
    return np.asarray(rows[ranks < shortfalls[groups[rows]]])
