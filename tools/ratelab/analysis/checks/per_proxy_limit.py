"""Each proxy admitted what its local token bucket allows: no more, and no less."""

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.checks.no_false_refusal import report_false_rejections
from ratelab.analysis.context import AnalysisContext
from ratelab.outcomes import Reason


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, unexplained = context.run, context.rejections.unexplained_rows
    if not run.get_specs("local"):
        return CheckResult("skipped", "no request matched a local limit")
    for violation in context.violations:
        if violation.spec.role == "local":
            return CheckResult("fail", violation.detail, violation.rows)
    if len(rows := unexplained[run.timeline.reason[unexplained] == Reason.LOCAL]):
        return report_false_rejections(context, rows)
    return CheckResult("pass", "no proxy admitted more than its bucket and its refill, or rejected with tokens left")
