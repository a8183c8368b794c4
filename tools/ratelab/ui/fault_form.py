"""The page's fault form, and the faults that run in the background."""

from collections.abc import Callable
from threading import Event, Thread
from typing import Any

from pydantic import TypeAdapter

from ratelab.errors import InputError
from ratelab.lab import faults
from ratelab.lab.faults.execution import execute_schedule, needs_controller
from ratelab.lab.lab import Lab
from ratelab.progress import ignore_progress
from ratelab.scenario.faults import Fault, parse_fault
from ratelab.scenario.random_faults import draw_schedule
from ratelab.services import FAULT_TYPES

FAULT_FORMS = {
    action: {"kinds": fault_type.kinds, "options": fault_type.options} for action, fault_type in FAULT_TYPES.items()
} | {"random": {"kinds": (), "options": ("count", "seed", "for")}}
"""The fields that the page shows for each action."""


def parse_fault_form(body: Any) -> Fault:
    """Only lab faults: the page never runs a command."""
    fields = {name: value for name, value in TypeAdapter(dict[str, str | bool]).validate_python(body).items() if value}
    if (action := str(fields.pop("action", ""))) not in FAULT_FORMS:
        raise InputError("action", f"unknown fault {action!r}; expected one of {', '.join(FAULT_FORMS)}")
    if action != "random":
        return parse_fault({action: fields.pop("target", ""), **fields}, action)
    if "for" not in fields:
        raise InputError(action, "needs a duration, such as 30s")
    return parse_fault(
        {action: {name: fields.pop(name) for name in ("count", "seed") if name in fields}, **fields}, action
    )


class BackgroundFaults:
    def __init__(self) -> None:
        self._stopping, self._threads = Event(), list[Thread]()

    def start_fault(self, lab: Lab, fault: Fault, run_guarded: Callable[[Callable[[], None]], None]) -> None:
        """A fault that takes time runs in a thread, through `run_guarded`."""
        if fault.random:
            schedule = list(draw_schedule(lab.scenario.lab, fault.random, 0, fault.end, "random"))
        elif needs_controller(fault):
            schedule = [fault]
        else:
            faults.inject_fault(lab, fault)
            return
        self._threads.append(
            Thread(target=run_guarded, args=[lambda: execute_schedule(lab, schedule, self._stopping, ignore_progress)])
        )
        self._threads[-1].start()

    def stop_faults(self) -> None:
        self._stopping.set()
        while self._threads:
            self._threads.pop().join()
        self._stopping.clear()
