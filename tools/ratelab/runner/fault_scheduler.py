"""Applies and repairs the scenario's faults, and activates its rules, while the load runs."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Protocol, Self

from ratelab.errors import RatelabError
from ratelab.lab.faults.execution import FaultStep, execute_steps
from ratelab.runner.recorder import Recorder
from ratelab.scenario.faults import Fault
from ratelab.storage.run_directory import Event, TimeRange


class FaultInjector(Protocol):
    """Carries out faults in a lab, or on a target. `index` is that of the scenario's fault."""

    def generate_steps(self, fault: Fault) -> Generator[FaultStep, None, None]: ...
    def describe_fault(self, fault: Fault, event: Event) -> None: ...
    def inject_fault(self, index: int, fault: Fault) -> TimeRange: ...
    def undo_fault(self, index: int, fault: Fault) -> TimeRange: ...


class FaultScheduler:
    """Runs each fault in its own thread, so a slow repair does not delay later faults. Exiting repairs all faults.

    An action that fails is recorded with its error, and the load goes on. The analysis reports it.
    """

    def __init__(self, injector: FaultInjector, faults: list[Fault], recorder: Recorder) -> None:
        self._injector, self._faults, self._recorder = injector, faults, recorder
        self.active_faults: dict[int, Fault] = {}
        """By index in the scenario."""
        self.last_repair_time = self.start_time = 0.0
        self._started, self._stopped = threading.Event(), threading.Event()
        self._applied_count = threading.Semaphore(0)
        self._executor = ThreadPoolExecutor(len(faults) + 2)
        self._futures: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._started.set()
        try:
            for future in self._futures:  # The first ones may still append others.
                future.result()
        finally:
            self._executor.shutdown()

    def apply_initial_faults(self) -> None:
        """Return when the lasting faults without `at` are in effect."""
        for index, fault in enumerate(self._faults):
            if not fault.at and fault.is_lasting:
                self._submit_task(self._run_fault, index)
                self._applied_count.acquire()

    def start_schedule(self, start_time: float) -> None:
        self.start_time = start_time
        self._started.set()
        self._submit_task(self._submit_due_faults)

    def schedule_action(self, offset: float, action: Callable[[], None]) -> None:
        """Call `action` at `offset` from the start, unless the load has ended."""
        self._submit_task(lambda: action() if self._wait_until(offset) else None)

    def _submit_task(self, task: Callable[..., object], *args: object) -> None:
        self._futures.append(self._executor.submit(task, *args))  # type: ignore[arg-type]

    def _submit_due_faults(self) -> None:
        """A fault is submitted only when it is due, so a long run reuses the threads of earlier faults."""
        for index, fault in sorted(enumerate(self._faults), key=lambda entry: entry[1].at):
            if (fault.at or not fault.is_lasting) and self._wait_until(fault.at):
                self._submit_task(self._run_fault, index)

    def _wait_until(self, offset: float) -> bool:
        """False if the load ends first."""
        return not self._stopped.wait(self.start_time + offset - time.time())

    def _wait_under_load(self, seconds: float | None) -> bool:
        """The time before the first request does not count."""
        self._started.wait()
        return self._stopped.wait(None if seconds is None else seconds + max(self.start_time - time.time(), 0))

    def _run_fault(self, index: int) -> None:
        try:
            with closing(self._injector.generate_steps(self._faults[index])) as steps:
                execute_steps(
                    steps, partial(self._apply_step, index), partial(self._repair_step, index), self._wait_under_load
                )
        finally:
            self._applied_count.release()

    def _apply_step(self, index: int, fault: Fault) -> None:
        self.active_faults[index] = fault
        event = Event(type="applied", fault=index, span=TimeRange(time.time(), 0))

        def inject_fault() -> TimeRange:
            self._injector.describe_fault(fault, event)
            return self._injector.inject_fault(index, fault)

        self._record_action(event, inject_fault)
        self._applied_count.release()

    def _repair_step(self, index: int, fault: Fault) -> None:
        event = Event(type="repaired", fault=index, span=TimeRange(time.time(), 0))
        self._record_action(event, lambda: self._injector.undo_fault(index, fault))
        self.last_repair_time = time.time()
        del self.active_faults[index]

    def _record_action(self, event: Event, action: Callable[[], TimeRange]) -> None:
        try:
            event.span = action()
        except RatelabError as failure:
            event.span, event.error = TimeRange(event.span.earliest, time.time()), str(failure)
        self._recorder.append_event(event)
