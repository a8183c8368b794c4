"""All proxies used the same counter: no two admissions in a window report the same remaining quota."""

import numpy as np

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.violations import split_by_epoch
from ratelab.outcomes import Reason
from ratelab.storage.arrays import IntArray


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, timeline, compared_count = context.run, context.run.timeline, 0
    if run.has_private_counters:
        return CheckResult("skipped", "with store: memory, each limiter has its own counters")
    if timeline.count_reasons([Reason.UNMARKED]) and not timeline.count_reasons([Reason.WITHIN_LIMIT]):
        return CheckResult("skipped", "no response has limit headers. Set enable_x_ratelimit_headers: DRAFT_VERSION_03")
    admitted = timeline.select_reasons([Reason.WITHIN_LIMIT]) & ~run.is_in_fallback
    for spec in (
        spec for spec in run.get_specs("enforcing") if spec.window.algorithm == "fixed_window" and not spec.delay
    ):
        for batch in run.increments.iterate(spec, admitted):
            increments, hits = split_by_epoch(run, spec, batch[run.select_described(spec, batch) & (batch.cost > 0)])
            window = hits.earliest // spec.window.micros
            certain = np.flatnonzero(window == hits.latest // spec.window.micros)
            compared_count += len(certain)
            columns = [timeline.remaining[increments.row[certain]], window[certain], hits.counter[certain]]
            if len(pair := certain[_find_first_duplicate(columns)]):
                rows, start = increments.row[pair], run.format_time(window[pair[0]] * spec.window.micros)
                detail = (
                    f"two admissions of {run.format_counter(spec, increments.counter[pair[0]])}, in the window from"
                    f" {start}, both left {timeline.remaining[rows[0]]} remaining: {run.format_rows(rows)}"
                )
                return CheckResult("fail", detail, rows)
    if compared_count < 2:
        return CheckResult("skipped", "fewer than two admissions have the headers of an enforcing fixed window")
    return CheckResult("pass", f"{compared_count:,} admissions each left a different remaining quota in their window")


def _find_first_duplicate(columns: list[IntArray]) -> IntArray:
    """The indexes of the first two rows that are equal in every column, if any are."""
    order = np.lexsort(columns)
    equal = np.flatnonzero(np.logical_and.reduce([np.diff(column[order]) == 0 for column in columns]))
    return order[equal[0] : equal[0] + 2] if len(equal) else order[:0]
