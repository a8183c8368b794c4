"""Every request without a decision is explained by a planned fault that could reach it."""

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.starvation import select_starved
from ratelab.analysis.timeline import SECOND
from ratelab.formatting import format_count
from ratelab.outcomes import UNDECIDED, Reason


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, timeline, totals = context.run, context.run.timeline, context.run.envoy_totals
    reasons = [Reason.UNCHECKED] if run.scenario.expect.failed_closed else UNDECIDED
    unexplained = run.faults.find_unexplained(timeline.find_rows(reasons))
    is_starved, is_open = select_starved(run, unexplained), timeline.reason[unexplained] == Reason.UNCHECKED
    if len(rows := unexplained[is_open & ~is_starved]):
        detail = f"{format_count(len(rows), 'request')} failed open outside any fault: {run.format_rows(rows)}"
        return CheckResult("fail", detail, rows)
    if timeline.count_reasons([Reason.UNMARKED]) and totals and totals.failed_open:
        return CheckResult("fail", f"Envoy counted {format_count(totals.failed_open, 'request')} that failed open")
    if len(rows := unexplained):
        cause = "timed out while the lab was starved of CPU" if is_starved.all() else "failed closed outside any fault"
        return CheckResult(
            "inconclusive", f"{format_count(len(rows), 'request')} {cause}: {run.format_rows(rows)}", rows
        )
    for fault in run.faults.intervals:
        if fault.is_unrecovered:
            delay = (fault.until - fault.repaired) / SECOND
            return CheckResult(
                "inconclusive", f"the load ended {delay:.1f} s after the repair of {fault.target}, before its recovery"
            )
    if timeline.count_reasons([Reason.UNMARKED]) and not totals:
        fix = "Set enable_x_ratelimit_headers: DRAFT_VERSION_03, or pass --admin"
        return CheckResult("skipped", f"nothing distinguishes a fail-open from an admission. {fix}")
    if not run.get_specs("enforcing", "quota", "shadow"):
        return CheckResult("skipped", "no request matched a global limit")
    scope = " outside the faults and their recovery" if run.faults.intervals else ""
    return CheckResult("pass", f"no request failed open{scope}")
