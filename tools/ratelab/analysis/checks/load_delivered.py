"""Every planned request was sent, and got a response unless a fault explains why not."""

import numpy as np
import polars as pl

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.formatting import format_count, format_list
from ratelab.outcomes import OUTCOMES, Reason

_UNCLASSIFIED = {
    Reason.TURNED_AWAY: (
        "with no sign of a limit or of the API",
        "Check the scheme and the port, and pass any Host header or credentials with -H",
    ),
    Reason.UNKNOWN: (
        "which does not show whether a limit, a fail-closed proxy or the API sent it",
        "Describe the deployment under target, or with --envoy, and give these cases different statuses",
    ),
}


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, timeline = context.run, context.run.timeline
    if not timeline.size:
        return CheckResult("inconclusive", "the run ended before the load began")
    dropped = f"{timeline.count_reasons(OUTCOMES['dropped']):,} of {timeline.size:,} requests"
    if dead_hosts := [worker.host for worker in run.manifest.workers if not worker.finished]:
        return CheckResult("inconclusive", f"a worker on {dead_hosts[0]} died, and {dropped} have no record")
    if timeline.count_reasons(OUTCOMES["dropped"]):
        cause = "the run was interrupted, or the load generator could not keep up"
        return CheckResult("inconclusive", f"{dropped} were never sent: {cause}")
    for reason, (cause, fix) in _UNCLASSIFIED.items():
        if len(rows := timeline.find_rows([reason])):
            statuses = np.unique(timeline.read_column(pl.col("status").fill_null(0), np.uint16)[rows])
            summary = f"{format_count(len(rows), 'request')} got {format_list(map(str, statuses))}, {cause}"
            return CheckResult("inconclusive", f"{summary}: {run.format_rows(rows)}. {fix}", rows)
    rows = run.faults.find_unexplained(timeline.find_rows(OUTCOMES["error"]))
    if len(rows) and not run.scenario.expect.error:
        is_all_reset = timeline.count_reasons([Reason.RESET]) == timeline.size
        hint = ". A listener that speaks TLS needs https://" if is_all_reset and run.is_external else ""
        return CheckResult(
            "inconclusive", f"requests got no response outside any fault: {run.format_rows(rows)}{hint}", rows
        )
    return CheckResult("pass", f"all {timeline.size:,} requests were sent")
