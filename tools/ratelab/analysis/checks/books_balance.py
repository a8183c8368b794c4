"""The request history agrees with the counters of Envoy, the API and Redis."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.redis_reconciliation import describe_mismatch
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import convert_range
from ratelab.formatting import format_list
from ratelab.outcomes import ADMITTED, ANSWERED, INDETERMINATE, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray
from ratelab.storage.run_directory import Snapshot

_UNMARKED = (Reason.NOT_COUNTED, Reason.UNMARKED)  # The response is the same with and without a decision.
# For each statistic, the requests that certainly increment it, and others that may.
_ENVOY_STATS: dict[str, tuple[Sequence[Reason], Sequence[Reason]]] = {
    "requests": (ANSWERED, [Reason.TURNED_AWAY]),
    "ok": ([Reason.WITHIN_LIMIT], _UNMARKED),
    "over_limit": ([Reason.GLOBAL], [Reason.UNKNOWN_LIMIT]),
    "error": (UNDECIDED, _UNMARKED),
    "failed_open": ([Reason.UNCHECKED], _UNMARKED),
    "local_refused": ([Reason.LOCAL], [Reason.UNKNOWN_LIMIT]),
}


class _Comparison(NamedTuple):
    observation: str
    value: int
    lower_bound: int
    upper_bound: int


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, redis = context.run, context.redis
    if run.is_external:
        return _compare_external(run)
    sources = {"Envoy's statistics": list(_compare_envoys(run)), "the API's count": list(_compare_api(run))}
    mismatches = [
        describe_mismatch(observation, lower_bound, upper_bound)
        for comparisons in sources.values()
        for observation, value, lower_bound, upper_bound in comparisons
        if not lower_bound <= value <= upper_bound
    ]
    if mismatches := mismatches + redis.mismatches:
        others = f", and {len(mismatches) - 1:,} more differences" if mismatches[1:] else ""
        return CheckResult("fail", mismatches[0] + others)
    if redis.unexpected_keys:
        return CheckResult(
            "inconclusive", f"Redis holds {redis.unexpected_keys[0]}, which no recorded request explains"
        )
    names = [name for name, comparisons in sources.items() if comparisons]
    if redis.compared_count:
        names.append("Redis")
    if not names:
        return CheckResult("skipped", "no counters were recorded after the load began")
    return CheckResult("pass", f"the history agrees with {format_list(names)}")


def _select_stats(run: RunData) -> dict[str, tuple[Sequence[Reason], Sequence[Reason]]]:
    """The others count calls to the limiter. So does `failed_open`, but without a fault it should be 0."""
    if run.clients.has_one_call_per_request:
        return _ENVOY_STATS
    is_undisturbed = not (run.faults.intervals or run.timeline.count_reasons(UNDECIDED))
    return {
        name: _ENVOY_STATS[name] for name in ("requests", "local_refused", *(["failed_open"] if is_undisturbed else []))
    }


def _compare_external(run: RunData) -> CheckResult:
    """Other traffic may increment the statistics too, so they can only be too low."""
    if (totals := run.envoy_totals) is None:
        return CheckResult("skipped", "there are no counters to compare. Pass each Envoy's admin address with --admin")
    for name, (certain, _) in _select_stats(run).items():
        if (value := getattr(totals, name)) < (expected := run.timeline.count_reasons(certain)):
            detail = f"the history has {expected:,} for {name}, and Envoy only {value:,}. Pass --admin for every Envoy"
            return CheckResult("inconclusive", detail)
    return CheckResult("pass", "Envoy's statistics cover the history")


def _compare_envoys(run: RunData) -> Iterator[_Comparison]:
    timeline = run.timeline
    for index, proxy in enumerate(run.proxies):
        restarts = [
            fault.applied
            for fault in run.faults.intervals
            if fault.terminates and fault.kind == "envoy" and fault.proxies[index]
        ]
        for first, last in _split_at_restarts(
            [snapshot for snapshot in run.snapshots if proxy.name in snapshot.envoys], restarts
        ):
            certain_counts, possible_counts = (
                np.bincount(timeline.reason[selected & (timeline.proxy == index)], minlength=len(Reason))
                for selected in _select_between(run, first, last)
            )
            for name, (certain, possible) in _select_stats(run).items():
                value = getattr(last.envoys[proxy.name], name) - getattr(first.envoys[proxy.name], name)
                bounds = (
                    certain_counts[list(certain)].sum(),
                    possible_counts[[*certain, *possible, *INDETERMINATE]].sum(),
                )
                yield _Comparison(f"{proxy.name} counted {value:,} for {name}", value, *bounds)


def _compare_api(run: RunData) -> Iterator[_Comparison]:
    timeline, names = run.timeline, [service.name for service in run.manifest.get_services("echo")]
    restarts = [fault.applied for fault in run.faults.intervals if fault.terminates and fault.kind == "echo"]
    for first, last in _split_at_restarts(
        [snapshot for snapshot in run.snapshots if names and len(snapshot.apis) == len(names)], restarts
    ):
        certain, possible = _select_between(run, first, last)
        value = sum(last.apis[name].requests - first.apis[name].requests for name in names)
        upper_bound = (possible & timeline.select_reasons((*ADMITTED, *INDETERMINATE))).sum()
        yield _Comparison(f"the API received {value:,}", value, (certain & timeline.reached_api).sum(), upper_bound)


def _split_at_restarts(
    snapshots: list[Snapshot], restarts: list[tuple[int, int]]
) -> Iterator[tuple[Snapshot, Snapshot]]:
    """The first and the last snapshot of each process lifetime."""

    def count_restarts(snapshot: Snapshot) -> int | None:
        since, until = convert_range(snapshot.span)
        if any(until >= earliest and since <= latest for earliest, latest in restarts):
            return None
        return sum(latest < since for _, latest in restarts)

    for restart_count, (first, *later) in groupby(snapshots, count_restarts):
        if restart_count is not None and later:
            yield first, later[-1]


def _select_between(run: RunData, first: Snapshot, last: Snapshot) -> tuple[BoolArray, BoolArray]:
    """The requests that were certainly handled between two snapshots, and those that may have been."""
    timeline, before, after = run.timeline, convert_range(first.span), convert_range(last.span)
    may_be_late = timeline.select_reasons(INDETERMINATE) & (timeline.sent <= after[1])
    return timeline.select_contained(before[1], after[0]), timeline.select_overlapping(
        before[0], after[1]
    ) | may_be_late
