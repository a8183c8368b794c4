"""What each fault and each incident cost."""

from collections.abc import Mapping

import numpy as np

from ratelab.analysis.fault_intervals import FaultInterval
from ratelab.analysis.run_data import RunData
from ratelab.analysis.summary import summarize_latency
from ratelab.analysis.timeline import NEVER, SECOND
from ratelab.analysis.violations import count_granted_again
from ratelab.outcomes import ANSWERED, ERRORS, UNDECIDED, Reason
from ratelab.storage.arrays import IntArray
from ratelab.storage.result import FaultCost, Incident, Latency

_ADDITIVE_FIELDS = (
    "failed_open",
    "over_quota",
    "admitted_beyond_quota",
    "failed_closed",
    "errors",
    "api_errors",
    "granted_again",
)


def compute_fault_costs(
    run: RunData, beyond_quota_rows: IntArray, late_counts: Mapping[FaultInterval, int]
) -> tuple[list[FaultCost], list[Incident]]:
    timeline, faults = run.timeline, run.faults.intervals
    if not faults:
        return [], []
    failed_rows = timeline.find_rows((*UNDECIDED, *ERRORS))
    causes = run.faults.attribute_failures(failed_rows)
    beyond_quota_causes = _attribute_beyond_quota(run, beyond_quota_rows)
    is_over_quota = timeline.reason[beyond_quota_rows] == Reason.UNCHECKED
    undecided_times, costs = [], []
    for index, fault in enumerate(faults):
        rows = failed_rows[causes == index]
        reasons = np.bincount(timeline.reason[rows], minlength=len(Reason))
        undecided_times.append(timeline.sent[rows[np.isin(timeline.reason[rows], UNDECIDED)]])
        cost = FaultCost(
            action=fault.action,
            target=fault.target,
            index=fault.index,
            began=run.get_offset(fault.applied[1]),
            repaired=None if fault.repaired == NEVER else run.get_offset(fault.repaired),
            failover=fault.failover and run.get_offset(fault.failover),
            ended=_get_end(run, fault),
            failed_open=int(reasons[Reason.UNCHECKED]),
            over_quota=int((is_over_quota & (beyond_quota_causes == index)).sum()),
            admitted_beyond_quota=int((beyond_quota_causes == index).sum()),
            failed_closed=int(reasons[Reason.NO_DECISION]),
            errors=int(reasons[list(ERRORS)].sum()),
            api_errors=_count_api_errors(run, fault),
            latency=_measure_latency(run, [fault]),
            unenforced_seconds=_measure_spread(undecided_times[index]),
            recovery_seconds=None if fault.recovery_time is None else fault.recovery_time / SECOND,
            granted_again=count_granted_again(run, fault),
            counted_late=late_counts.get(fault),
        )
        costs.append(cost)
    return costs, [_sum_costs(run, group, costs, undecided_times) for group in _group_overlapping(faults)]


def _get_end(run: RunData, fault: FaultInterval) -> float | None:
    end = fault.recovered or fault.until
    return run.get_offset(end) if end < run.end and not fault.is_unrecovered else None


def _count_api_errors(run: RunData, fault: FaultInterval) -> int:
    if fault.kind != "echo":
        return 0
    # The next fault of the API takes over from its start.
    later_starts = (other.since for other in run.faults.intervals if other.kind == "echo" and other.since > fault.since)
    is_before_next = run.timeline.answered < min(later_starts, default=NEVER)
    is_during = run.timeline.select_overlapping(fault.since, fault.until) & is_before_next
    return int(np.count_nonzero(run.faults.is_api_error & is_during))


def _attribute_beyond_quota(run: RunData, rows: IntArray) -> IntArray:
    """A request that was allowed belongs to the latest fault that can have damaged its counter."""
    timeline, causes = run.timeline, np.full(len(rows), -1)
    for index, fault in enumerate(run.faults.intervals):
        if fault.kind not in ("echo", "envoy") and (fault.is_outage or fault.failover or fault.action == "flush"):
            causes[run.faults.select_dependent(fault, rows) & (timeline.answered[rows] >= fault.since)] = index
    failed_open = np.flatnonzero(timeline.reason[rows] == Reason.UNCHECKED)
    causes[failed_open] = run.faults.attribute_failures(rows[failed_open])
    return causes


def _group_overlapping(faults: list[FaultInterval]) -> list[list[int]]:
    """The intervals of one `flap` or rolling restart are one group too."""
    groups: list[list[int]] = []
    ends, until = {fault.index: fault.until for fault in faults if fault.is_planned}, 0
    for index, fault in enumerate(faults):
        if fault.since > until:
            groups.append([])
        groups[-1].append(index)
        until = max(until, ends.get(fault.index, fault.until))
    return groups


def _sum_costs(run: RunData, indexes: list[int], costs: list[FaultCost], undecided_times: list[IntArray]) -> Incident:
    members = [costs[index] for index in indexes]
    ends = [cost.ended for cost in members if cost.ended is not None]
    late_counts = [cost.counted_late for cost in members if cost.counted_late is not None]
    faults = [run.faults.intervals[index] for index in indexes]
    return Incident(
        faults=indexes,
        alerts=[],
        began=members[0].began,
        ended=max(ends) if len(ends) == len(members) else None,
        latency=_measure_latency(run, faults) if len(faults) > 1 else members[0].latency,
        unenforced_seconds=_measure_spread(np.concatenate([undecided_times[index] for index in indexes])),
        counted_late=sum(late_counts) if late_counts else None,
        **{name: sum(getattr(cost, name) for cost in members) for name in _ADDITIVE_FIELDS},
    )


def _measure_latency(run: RunData, faults: list[FaultInterval]) -> Latency | None:
    until = max(min(fault.until, fault.recovered or NEVER) for fault in faults)
    is_during = run.timeline.select_overlapping(faults[0].since, until) & run.timeline.select_reasons(ANSWERED)
    return summarize_latency(run.timeline.latency[is_during])


def _measure_spread(times: IntArray) -> float:
    return int(np.ptp(times)) / SECOND if len(times) else 0
