"""Every planned fault, repair and rule activation took place."""

from collections.abc import Iterator

from ratelab.analysis.checks import CheckResult
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import to_microseconds
from ratelab.formatting import format_count, format_list
from ratelab.scenario.fault_validation import find_affected_services
from ratelab.scenario.faults import Fault
from ratelab.storage.run_directory import Event


def evaluate_check(context: AnalysisContext) -> CheckResult:
    run, scenario = context.run, context.run.scenario
    if not (planned_count := len(scenario.faults) + bool(scenario.activate)):
        return CheckResult("skipped", "the scenario has no faults and no activation")
    if problems := list(_find_problems(run)):
        return CheckResult("inconclusive", "; ".join(problems[:6]))
    return CheckResult("pass", f"{format_count(planned_count, 'planned event')} took place under load")


def _find_problems(run: RunData) -> Iterator[str]:
    planned: dict[int | None, str] = {
        index: f"faults[{index}] ({fault.label})" for index, fault in enumerate(run.scenario.faults)
    }
    if run.scenario.activate:
        planned[None] = "the rule activation"
    for index, name in planned.items():
        events = [event for event in run.events if event.fault == index]
        if not events:
            yield f"{name} did not happen before the load ended"
        elif failure := next((event for event in events if event.error), None):
            yield f"{'the repair of ' if failure.type == 'repaired' else ''}{name} failed: {failure.error}"
        elif to_microseconds(events[0].span.latest if index is None else events[0].span.earliest) > run.end:
            yield f"{name} took effect only after the last response"
        elif index is not None and (names := _find_unrestarted(run, run.scenario.faults[index], events)):
            yield f"{name} did not reach {format_list(names)} before the load ended"


def _find_unrestarted(run: RunData, fault: Fault, events: list[Event]) -> list[str]:
    restarted = {name for event in events for name in event.services}
    targets = find_affected_services(fault, run.manifest.services) if fault.rolling else []
    return [service.name for service in targets if service.name not in restarted]
