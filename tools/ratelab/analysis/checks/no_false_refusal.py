"""No request was rate limited while all its limits had quota left."""

import numpy as np

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.timeline import NO_HEADER
from ratelab.outcomes import ANSWERED, LIMITED, Reason
from ratelab.storage.arrays import IntArray


def evaluate_check(context: AnalysisContext) -> CheckResult:
    if not (rejection_count := context.run.timeline.count_reasons(LIMITED)):
        return CheckResult("skipped", "no request was rate limited")
    if len(rows := context.rejections.unexplained_rows):
        return report_false_rejections(context, rows)
    return CheckResult("pass", f"each of {rejection_count:,} rate limited requests matched an exhausted limit")


def report_false_rejections(context: AnalysisContext, rows: IntArray) -> CheckResult:
    run, timeline, totals = context.run, context.run.timeline, context.run.envoy_totals
    if not run.is_external:
        return CheckResult("fail", _describe_rows(context, rows), rows)
    # The API's own 429 can look like Envoy's, and other clients can exhaust the very limit that the scenario has.
    is_excused = (timeline.reason == Reason.UNKNOWN_LIMIT) & (not timeline.reached_api.any())
    if not totals or totals.requests != timeline.count_reasons(ANSWERED):
        for spec, increments in context.rejections.find_matched_specs(rows):
            is_excused[increments.row[np.isin(timeline.limit[increments.row], (NO_HEADER, spec.window.limit))]] = True
    if len(certain_rows := rows[~is_excused[rows]]):
        return CheckResult("fail", _describe_rows(context, certain_rows), certain_rows)
    cause = "Other clients may have used the same quota, or the API sent the status itself"
    return CheckResult("inconclusive", f"{_describe_rows(context, rows)}. {cause}", rows)


def _describe_rows(context: AnalysisContext, rows: IntArray) -> str:
    run = context.run
    first = rows[[run.timeline.sent[rows].argmin()]]
    counters = [
        f"{run.format_counter(spec, increments.counter[0])} ({spec.window})"
        for spec, increments in context.rejections.find_matched_specs(first)
    ]
    scope = "local" if run.timeline.reason[first[0]] == Reason.LOCAL else "global"
    cause = f"{' and '.join(counters)} had quota left" if counters else f"the scenario has no {scope} limit for it"
    time = run.format_time(run.timeline.sent[first[0]])
    return f"a request was rate limited at {time}, although {cause}. Rejected: {run.format_rows(rows)}"
