"""The `figures` of a result: what a design costs or saves. A scenario can set a threshold on each."""

import numpy as np

from ratelab.analysis.retries import count_repeated_calls
from ratelab.analysis.run_data import RunData
from ratelab.outcomes import DECIDED, Reason
from ratelab.storage.result import FaultCost


def compute_figures(
    run: RunData, faults: list[FaultCost], api_arrivals: list[tuple[float, int]], shadow_rejection_count: int
) -> dict[str, int]:
    figures: dict[str, int] = {}
    if totals := run.envoy_totals:
        figures |= {"limiter_calls": totals.ok + totals.over_limit + totals.error, "limiter_errors": totals.error}
        if totals.retries or run.scenario.lab.retry_policy:
            figures["limiter_retries"] = totals.retries
            if not run.is_external:
                figures["counted_twice"] = count_repeated_calls(run.snapshots, figures["limiter_calls"])
    if api_arrivals:
        figures["api_peak_rate"] = 10 * max(count for _, count in api_arrivals)
    if run.get_specs("shadow"):
        figures["would_refuse"] = shadow_rejection_count
    if measure_clock_skew(run):
        figures["admitted_early"] = _count_early_admissions(run)
    if run.scenario.lab.fallback and run.snapshots:
        before, after = run.snapshots[0].fallback_decisions, run.snapshots[-1].fallback_decisions
        figures["decided_by_fallback"] = sum(max(count - before.get(name, 0), 0) for name, count in after.items())
    if faults:
        figures["granted_again"] = sum(fault.granted_again for fault in faults)
    return figures


def measure_clock_skew(run: RunData) -> float:
    """A lower bound on the difference between the limiters' clocks, in seconds."""
    clocks = run.manifest.clocks.values()
    return max(max(clock.minimum for clock in clocks) - min(clock.maximum for clock in clocks), 0) if clocks else 0


def _count_early_admissions(run: RunData) -> int:
    """Admissions after a rejection in the same window of the slowest clock: the fastest was in the next window."""
    timeline, total = run.timeline, 0
    decided = timeline.select_reasons(DECIDED)
    for spec in (spec for spec in run.get_specs("enforcing") if spec.window.algorithm == "fixed_window"):
        for batch in run.increments.iterate(spec, decided):
            increments = batch[batch.is_only_limit]
            hits, is_rejected = run.get_hits(spec, increments), timeline.reason[increments.row] == Reason.GLOBAL
            _, window = np.unique([hits.counter, hits.earliest // spec.window.micros], axis=1, return_inverse=True)
            first_rejection = np.full(len(window), run.end)
            np.minimum.at(first_rejection, window[is_rejected], timeline.answered[increments.row][is_rejected])
            total += int((~is_rejected & (timeline.sent[increments.row] > first_rejection[window])).sum())
    return total
