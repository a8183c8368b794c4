"""Every limit that the traffic was meant to exceed rejected requests on its own."""

import numpy as np

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.run_data import RunData
from ratelab.formatting import format_list
from ratelab.outcomes import UNDECIDED, Reason
from ratelab.rules import explain_mismatch


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run = context.run
    if failure := _find_unmatched_traffic(run):
        return failure
    names_by_cause: dict[str, dict[str, None]] = {}
    for limit in context.coverage:
        if limit.verdict == "inconclusive":
            names_by_cause.setdefault(limit.detail, {})[limit.name] = None
    if names_by_cause:
        causes = [f"{format_list(names)} not verified: {cause.rstrip('.')}" for cause, names in names_by_cause.items()]
        return CheckResult("inconclusive", ". ".join(causes[:6]))
    if names := dict.fromkeys(limit.name for limit in context.coverage if limit.verdict != "skipped"):
        return CheckResult("pass", f"the traffic exercised {format_list(names)}")
    if run.timeline.count_reasons(UNDECIDED) or run.scenario.expect.model_dump(exclude_defaults=True):
        return CheckResult("skipped", "no traffic that got a decision was planned to exceed a limit")
    fix = "Send more requests, or state the purpose of the run under expect"
    return CheckResult("inconclusive", f"no limit and no failure mode was exercised. {fix}")


def _find_unmatched_traffic(run: RunData) -> CheckResult | None:
    """Traffic that sends descriptors is meant for a rule."""
    examples, timeline = run.clients.examples, run.timeline
    for index, name in enumerate(run.class_names):
        is_counted = (index, Reason.UNCHECKED) in examples or (index, Reason.UNMARKED) in examples
        if (trace := examples.get((index, Reason.NOT_COUNTED))) and not is_counted:
            misses = [explain_mismatch(run.scenario.ruleset, sent.domain, sent.entries) for sent in trace.descriptors]
            if misses[0] and all(miss and not miss.deliberate for miss in misses):
                return CheckResult(
                    "fail", f"the requests of {name} match no rule: {misses[0].reason.removesuffix('.')}"
                )
    rows = timeline.find_rows([Reason.UNMARKED])
    if run.is_external:  # A route can turn the limit headers off.
        marked_clients = np.unique(timeline.client[timeline.select_reasons([Reason.WITHIN_LIMIT])])
        rows = rows[np.isin(timeline.client[rows], marked_clients)]
    if len(rows):
        return CheckResult(
            "fail", f"the limiter matched no rule for requests that have one: {run.format_rows(rows)}", rows
        )
    return None
