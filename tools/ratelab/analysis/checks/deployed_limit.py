"""The limit headers of the responses agree with the rules."""

import numpy as np

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.timeline import NO_HEADER
from ratelab.formatting import format_list
from ratelab.outcomes import Reason


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, timeline = context.run, context.run.timeline
    if drifts := context.drifts:
        rows = np.unique(np.concatenate([drift.rows for drift in drifts]))
        return CheckResult("fail", format_list(dict.fromkeys(drift.detail for drift in drifts)), rows)
    has_headers = timeline.limit != NO_HEADER
    is_exempt = run.clients.get_property("unmarked_reason", timeline.client) == Reason.NO_GLOBAL_LIMIT
    if len(rows := np.flatnonzero(has_headers & is_exempt)):
        detail = f"requests on a route without a global limit have limit headers: {run.format_rows(rows)}"
        return CheckResult("inconclusive", detail, rows)  # The API may have set them.
    if not (header_count := np.count_nonzero(has_headers)):
        return CheckResult("skipped", "no response has limit headers")
    return CheckResult("pass", f"the limit headers of {header_count:,} responses agree with the rules")
