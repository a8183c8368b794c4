"""Requests without a decision followed the failure mode: admitted if open, rejected if closed."""

import numpy as np

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.run_data import RunData
from ratelab.outcomes import UNDECIDED, Reason


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, timeline = context.run, context.run.timeline
    modes = _list_failure_modes(run)
    for outcome, reason in (("open", Reason.UNCHECKED), ("closed", Reason.NO_DECISION)):
        rows = timeline.find_rows([reason])
        if len(rows := rows[np.array([outcome not in own for own in modes])[timeline.class_index[rows]]]):
            mode = "closed" if outcome == "open" else "open"
            return CheckResult(
                "fail", f"on_failure is {mode}, but requests failed {outcome}: {run.format_rows(rows)}", rows
            )
    if not (undecided_count := timeline.count_reasons(UNDECIDED)):
        return CheckResult("skipped", "no request is known to have lacked a decision")
    outcomes = " or ".join(sorted(set().union(*modes)))
    return CheckResult(
        "pass", f"all {undecided_count:,} requests without a decision failed {outcomes}, as on_failure says"
    )


def _list_failure_modes(run: RunData) -> list[set[str]]:
    """For each class. They differ only if the config has rate limit filters with different modes."""
    config, default = run.scenario.config, str(run.scenario.lab.on_failure)
    modes: list[set[str]] = [set() for _ in run.class_names]
    if config.lab_settings.get("on_failure") == default:  # Otherwise `lab` overrides every filter.
        for (class_index, _), trace in run.clients.examples.items():
            routes = (route for route in config.routes if route.label == trace.request.route)
            filters = (
                item for route in routes for item in route.filters if not item.is_local and route.is_enabled(item)
            )
            for fraction in (config.get_deny_fraction(item.config) for item in filters):
                modes[class_index] |= {"open"} if fraction == 0 else {"closed"} if fraction == 1 else {"open", "closed"}
    return [own or {default} for own in modes]
