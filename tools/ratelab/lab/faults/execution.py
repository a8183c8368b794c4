"""The course of one fault: each injection and each repair, at its time."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from threading import Event
from typing import NamedTuple

from ratelab.lab.faults import inject_fault, resolve_fault, undo_fault
from ratelab.lab.redis_group import RedisGroup
from ratelab.progress import ProgressCallback
from ratelab.scenario.faults import Fault

ROLLING_PAUSE = 1.0


class FaultStep(NamedTuple):
    fault: Fault
    """What is injected. In a rolling restart, its target is one replica."""
    duration: float
    """From the start of the injection to the repair."""
    pause: float = 0
    """From the end of the previous repair to the injection."""


def needs_controller(fault: Fault) -> bool:
    """Whether the fault takes more than one injection, so that `execute_fault` must run for its whole duration."""
    return fault.action in ("restart", "flap") or bool(fault.duration)


def execute_fault(lab: RedisGroup, fault: Fault, stopping: Event) -> None:
    execute_steps(generate_steps(lab, fault), partial(inject_fault, lab), partial(undo_fault, lab), stopping.wait)


def execute_schedule(lab: RedisGroup, faults: list[Fault], stopping: Event, report_progress: ProgressCallback) -> None:
    """One fault after another, each no earlier than its `at`."""
    start_time = time.monotonic()
    for fault in faults:
        if stopping.wait(start_time + fault.at - time.monotonic()):
            return
        report_progress(fault.label)
        execute_fault(lab, fault, stopping)


def generate_steps(lab: RedisGroup, fault: Fault) -> Iterator[FaultStep]:
    services, duration = resolve_fault(lab, fault), fault.end - fault.at
    if fault.rolling:
        for index, service in enumerate(services):
            name = f"{service.name}-1" if service.name == service.kind else service.name
            pause = (fault.every or ROLLING_PAUSE) if index else 0
            yield FaultStep(fault.model_copy(update={"restart": name}), duration, pause)
    elif fault.action == "flap" and (period := fault.every):
        start_time = due_time = time.monotonic()
        while due_time < start_time + duration - 1e-6:
            yield FaultStep(fault, min(period / 2, start_time + duration - due_time), due_time - time.monotonic())
            due_time = max(due_time + period, time.monotonic())
    else:
        yield FaultStep(fault, duration)


def execute_steps(
    steps: Iterator[FaultStep],
    inject: Callable[[Fault], object],
    undo: Callable[[Fault], object],
    wait: Callable[[float | None], bool],
) -> None:
    """`wait` is like `Event.wait`: once it returns True, the current step is repaired and no other follows."""
    for index, (fault, duration, pause) in enumerate(steps):
        if index and wait(pause):
            return
        start_time = time.monotonic()
        try:
            inject(fault)
            if duration:
                wait(None if duration == math.inf else start_time + duration - time.monotonic())
        finally:
            undo(fault)
