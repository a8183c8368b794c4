"""Reduces a failing schedule of faults to one from which no fault can be removed."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import TypeVar

from ratelab.errors import LabError
from ratelab.lab.location import LabLocation
from ratelab.progress import HostProgressCallback
from ratelab.provision.lifecycle import provision_for_run
from ratelab.report import analyze_and_report
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.plan import RunPlan
from ratelab.scenario.faults import Fault
from ratelab.scenario.random_faults import expand_random_faults
from ratelab.storage.result import Result

T = TypeVar("T")


def minimize_list(items: Sequence[T], still_fails: Callable[[list[T]], bool]) -> list[T]:
    """Delta debugging: remove ever smaller chunks, until removing any one item makes the failure go away."""
    remaining, size, passed = list(range(len(items))), len(items), set[tuple[int, ...]]()
    while size:
        subsets = (tuple(remaining[:start] + remaining[start + size :]) for start in range(0, len(remaining), size))
        for subset in (subset for subset in subsets if subset not in passed):
            if still_fails([items[index] for index in subset]):
                remaining, size = list(subset), min(size, -(-len(subset) // 2))
                break
            passed.add(subset)
        else:
            size = -(-size // 2) if size > 1 else 0
    return [items[index] for index in remaining]


def list_failures(result: Result) -> set[str]:
    """The failed checks, and each unmet expectation in place of the check `expect`."""
    names = {check.name for check in result.checks if check.verdict == "fail" and not check.expected} - {"baseline"}
    unmet = {expectation.name for expectation in result.expectations if not expectation.met and "expect" in names}
    return names - {"expect"} | unmet


def shrink_faults(
    plan: RunPlan, failures: set[str], location: LabLocation, directory: Path, progress: HostProgressCallback
) -> list[Fault] | None:
    """Each trial is a numbered run in `directory`. It counts only if it repeats one of `failures`.

    None if the whole schedule does not fail again.
    """
    scenario, numbers = expand_random_faults(plan.scenario), count(1)
    with provision_for_run(scenario, location, progress) as fleet:
        if fleet.failures:
            raise LabError("\n".join(f"{host} failed: {cause}" for host, cause in fleet.failures.items()))

        def still_fails(faults: list[Fault]) -> bool:
            lab, number = fleet.labs[0], next(numbers)
            prefix = f"shrinking, trial {number} with {len(faults)} of {len(scenario.faults)} faults"
            trial, path = scenario.model_copy(update={"faults": faults, "steps": False}), directory / str(number)
            run_on_lab(lab, trial, path, plan.command, lambda activity: progress(lab.name, f"{prefix}: {activity}"))
            return bool(list_failures(analyze_and_report(path)) & failures)

        return minimize_list(scenario.faults, still_fails) if still_fails(scenario.faults) else None
