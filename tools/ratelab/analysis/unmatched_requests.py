"""Findings on requests that were meant for a global limit and were not limited by it."""

from collections.abc import Iterator

import numpy as np

from ratelab.analysis.run_data import RunData
from ratelab.analysis.starvation import TIMER_ACCURACY
from ratelab.analysis.timeline import SECOND
from ratelab.formatting import format_count, format_duration
from ratelab.outcomes import ANSWERED, DECIDED, UNDECIDED, Reason
from ratelab.rules import explain_mismatch
from ratelab.storage.arrays import IntArray

ENVOY_DEFAULT_TIMEOUT = 0.02

_CALLS_LIMITER = (*DECIDED, *UNDECIDED, Reason.UNMARKED, Reason.NOT_COUNTED)
_REJECTED_GLOBALLY = (Reason.GLOBAL, Reason.UNKNOWN_LIMIT)
_TIMEOUT = "the filter's timeout, which is 20 ms unless the filter itself sets one (not grpc_service.timeout)"
_NO_RULE = "Compare the filter's domain, and the descriptors' keys and values, with the rules."
_NO_CALL = "An action that lacks its header drops the whole descriptor, and a direct_response route makes none."


def diagnose_unlimited_requests(run: RunData, has_failed: bool) -> Iterator[str]:
    """`has_failed` is whether a limit was exceeded, or was never matched."""
    yield from _diagnose_scenario(run)
    rows = run.timeline.find_rows(UNDECIDED)
    if not run.is_external:
        # Index -1 is a request that no fault explains.
        is_timeout_related = np.array([*(fault.action == "slow" for fault in run.faults.intervals), True])
        rows = rows[is_timeout_related[run.faults.attribute_failures(rows)]]
    if latency := _measure_timeout(run, rows):
        configured = run.scenario.lab.timeout
        is_as_configured = not run.is_external or latency >= TIMER_ACCURACY * configured > ENVOY_DEFAULT_TIMEOUT
        timeout = f"the filter's timeout of {format_duration(configured)}" if is_as_configured else _TIMEOUT
        yield (
            f"{format_count(len(rows), 'request')} got no decision in {format_duration(latency)}."
            f" The limiter is slower than {timeout}. A limiter that is waiting for Redis looks the same."
        )
    if has_failed and len(rows := run.timeline.find_rows([Reason.UNMARKED])):
        yield from _diagnose_unmarked(run, rows)


def _diagnose_scenario(run: RunData) -> Iterator[str]:
    """Causes that follow from the scenario's own routes and rules."""
    timeline = run.timeline
    for (class_index, reason), trace in run.clients.examples.items():
        if reason == Reason.NO_DESCRIPTOR and not trace.request.rejection:
            cause = f"matched no global limit. Each produced no descriptor, because {trace.request.missing[0]}."
        elif reason == Reason.NOT_COUNTED and not run.transition and not any(trace.matches):
            misses = [explain_mismatch(run.scenario.ruleset, sent.domain, sent.entries) for sent in trace.descriptors]
            if not misses[0] or any(not miss or miss.deliberate for miss in misses):
                continue
            cause = f"matched no rule. {misses[0].reason}"
        else:
            continue
        if count := int(((timeline.class_index == class_index) & (timeline.reason == reason)).sum()):
            yield f"{format_count(count, 'request')} of {run.class_names[class_index]} {cause}"


def _measure_timeout(run: RunData, rows: IntArray) -> float | None:
    """The median latency of these requests in seconds, if it is as long as a timeout."""
    latency = float(np.median(run.timeline.answered[rows] - run.timeline.sent[rows])) / SECOND if len(rows) else 0
    return latency if latency >= TIMER_ACCURACY * min(run.scenario.lab.timeout, ENVOY_DEFAULT_TIMEOUT) else None


def _diagnose_unmarked(run: RunData, rows: IntArray) -> Iterator[str]:
    timeline, totals = run.timeline, run.envoy_totals
    # With the limit headers off every admission is unmarked, and a rejection shows that its class matches a limit.
    rejected_classes = timeline.class_index[timeline.select_reasons(_REJECTED_GLOBALLY)]
    is_unexplained = len(np.setdiff1d(timeline.class_index[rows], rejected_classes)) > 0
    latency = _measure_timeout(run, rows)
    if not totals or totals.requests < timeline.count_reasons(ANSWERED):
        if is_unexplained and latency:
            yield f"Admissions took {format_duration(latency)}. The limiter may be slower than {_TIMEOUT}."
        if is_unexplained:
            yield f"Requests may have matched no rule. {_NO_RULE} Pass --admin to find out."
    elif totals.failed_open:
        cause = f" The limiter may be slower than {_TIMEOUT}." if totals.timeouts or latency else ""
        yield f"Envoy failed open for {format_count(totals.failed_open, 'request')}.{cause}"
    elif (uncalled := timeline.count_reasons(_CALLS_LIMITER) - totals.ok - totals.over_limit - totals.error) > 0:
        yield f"Envoy never called the limiter for {format_count(uncalled, 'request')}. {_NO_CALL}"
    elif totals.over_limit and not timeline.count_reasons(_REJECTED_GLOBALLY):
        rejected = format_count(totals.over_limit, "request")
        yield f"The limiter rejected {rejected}, and Envoy admitted them. Check filter_enforced."
    elif is_unexplained:
        yield f"The limiter responded, but matched no rule. {_NO_RULE}"
