"""Compares the scenario's `expect` section with the result."""

from collections.abc import Iterator

from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND
from ratelab.scenario.expect import Outcomes, Range
from ratelab.storage.result import Check, Expectation, OutcomeCounts, Result

NOT_MEASURED = "none"


def evaluate_expectations(run: RunData, result: Result) -> list[Expectation]:
    expectations = [_compare_value(*threshold) for threshold in _list_thresholds(run, result)]
    verdicts = {check.name: check.verdict for check in result.checks}
    expectations += [
        Expectation(name=name, expected=verdict, observed=verdicts[name], met=verdicts[name] == verdict)
        for name, verdict in run.scenario.expect.checks.items()
    ]
    if result.steps:
        passed, total = sum(step.ok for step in result.steps), len(result.steps)
        expectations.append(
            Expectation(name="steps done", expected=str(total), observed=str(passed), met=passed == total)
        )
    return expectations


def summarize_expectations(expect: Outcomes, result: Result) -> Check:
    check = Check(name="expect", description="The thresholds under `expect` are met.", verdict="pass", detail="")
    unmet = [expectation for expectation in result.expectations if not expectation.met]
    if not result.expectations:
        check.verdict, check.detail = "skipped", "the scenario has no expect section"
    elif not unmet:
        check.detail = "; ".join(f"{expectation.name}: {expectation.observed}" for expectation in result.expectations)
    else:
        # Thresholds describe the whole plan, so a run that carried out only a part of it cannot miss them.
        is_complete = result.totals.planned > 0 and not result.totals.dropped
        is_complete &= not any(
            other.name == "events_applied" and other.verdict == "inconclusive" for other in result.checks
        )
        is_measured = any(expectation.observed != NOT_MEASURED for expectation in unmet)
        check.verdict = (
            "fail" if (is_complete and is_measured) or _exceeds_maximum(expect, result.totals) else "inconclusive"
        )
        check.detail = "; ".join(f"{miss.name}: expected {miss.expected}, observed {miss.observed}" for miss in unmet)
    return check


def _exceeds_maximum(expect: Outcomes, totals: OutcomeCounts) -> bool:
    """The rest of the plan could only have raised these counts."""
    thresholds = _list_outcome_thresholds("", expect, totals)
    return any(name != "dropped" and limit.max is not None and count > limit.max for name, limit, count in thresholds)


def _list_thresholds(run: RunData, result: Result) -> Iterator[tuple[str, Range, float | None]]:
    expect = run.scenario.expect
    yield from _list_outcome_thresholds("", expect, result.totals)
    for name, outcomes in expect.classes.items():
        yield from _list_outcome_thresholds(f"{name} ", outcomes, result.classes[name])
    for reason, expected in expect.reasons.items():
        yield f"reason {reason}", expected, result.reasons.get(reason, 0)
    for figure, expected in expect.figures.items():
        yield figure, expected, result.figures.get(figure)
    for quantile in ("p50", "p99"):
        if expected := getattr(expect, quantile):
            yield f"{quantile} latency", expected, getattr(result.latency.get("admitted"), quantile, None)
    if expect.recovery:
        yield from list(_list_recoveries(run, expect.recovery)) or [("recovery", expect.recovery, None)]


def _list_recoveries(run: RunData, expected: Range) -> Iterator[tuple[str, Range, float | None]]:
    """A fault that was repaired while another was active has no recovery of its own."""
    for fault in run.faults.intervals:
        name = f"recovery from {fault.action} {fault.target}"
        if fault.recovery_time is not None:
            yield name, expected, fault.recovery_time / SECOND
        elif fault.is_unrecovered:
            lower_bound = (fault.until - fault.repaired) / SECOND
            yield name, expected, lower_bound if expected.max is not None and lower_bound > expected.max else None


def _list_outcome_thresholds(
    prefix: str, expected: Outcomes, counts: OutcomeCounts
) -> Iterator[tuple[str, Range, int]]:
    for name in Outcomes.model_fields:
        if threshold := getattr(expected, name):
            yield prefix + name, threshold, getattr(counts, name)


def _compare_value(name: str, expected: Range, observed: float | None) -> Expectation:
    if observed is None:
        return Expectation(name=name, expected=str(expected), observed=NOT_MEASURED, met=False)
    is_met = expected.contains(observed)
    return Expectation(name=name, expected=str(expected), observed=expected.format_value(observed), met=is_met)
