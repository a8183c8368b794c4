"""No global counter admitted more than its limit."""

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.formatting import format_count
from ratelab.outcomes import DECIDED, Reason


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run = context.run
    if not (specs := run.get_specs("enforcing", "pool")):
        return CheckResult("skipped", "no request matched an enforcing global limit")
    if not run.timeline.count_reasons((*DECIDED, Reason.UNMARKED, Reason.UNKNOWN_LIMIT)):
        return CheckResult("skipped", "no request got a decision from the rate limit service")
    worst = next((violation for violation in context.violations if violation.spec.role != "local"), None)
    if worst is None:
        counter_count = len({(spec.window.tag, key) for spec in specs for key in spec.counters})
        return CheckResult("pass", f"{format_count(counter_count, 'global counter')} stayed within the limit")
    totals = run.envoy_totals
    if totals and run.timeline.count_reasons([Reason.UNMARKED]) and totals.failed_open >= worst.excess:
        cause = f"Envoy failed open for {totals.failed_open:,} requests that cannot be identified"
        return CheckResult("inconclusive", f"{worst.detail}. However, {cause}", worst.rows)
    return CheckResult("fail", worst.detail, worst.rows)
