"""Runs the user's own commands as faults on a `--target`."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Generator

from ansible_collections.ratelab.stack.plugins.module_utils.system import stop_processes, walk_process_tree
from ratelab.errors import InputError, LabError
from ratelab.formatting import sanitize_text
from ratelab.lab.faults.execution import FaultStep
from ratelab.runner.recorder import Recorder
from ratelab.scenario.faults import Fault
from ratelab.scenario.model import Scenario
from ratelab.storage.run_directory import Event, TimeRange

REPAIR_TIMEOUT = 300


def validate_commands(scenario: Scenario) -> None:
    """A repair that cannot start must be found before its fault."""
    for index, fault in enumerate(scenario.faults):
        for key, command in (("run", fault.run), ("repair", fault.repair)):
            if command and not shutil.which(command[0]):
                cause = f"faults.{index}.{key}: {command[0]} is not an executable file, or not on PATH"
                raise InputError(
                    scenario.locate_setting("faults", index, key), cause, "Give each argument as one item."
                )


class _Command:
    """Has a session of its own, so that Ctrl-C in the terminal does not interrupt a repair."""

    def __init__(self, argv: list[str]) -> None:
        self._name, self._output = argv[0], tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self.process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            raise LabError(f"{argv[0]} cannot start: {error.strerror}") from None

    def finish(self, timeout: float) -> tuple[str, str | None]:
        """Return its output, and the error if it failed. It is stopped after `timeout` seconds."""
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            stop_processes(list(walk_process_tree(self.process.pid)))
            self.process.wait()
            status = None
        with self._output:
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
        if status is None:
            return output, f"{self._name} did not exit within {timeout:g} s" if timeout else None
        return output, f"{self._name} exited with status {status}: {sanitize_text(output[-300:])}" if status else None


class CommandInjector:
    """A `run` command may exit at once, or keep running as the fault. Then it is stopped before the repair."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._commands: dict[int, _Command] = {}

    def generate_steps(self, fault: Fault) -> Generator[FaultStep, None, None]:
        yield FaultStep(fault, fault.end - fault.at)

    def describe_fault(self, fault: Fault, event: Event) -> None:
        pass

    def inject_fault(self, index: int, fault: Fault) -> TimeRange:
        start_time = time.time()
        self._commands[index] = _Command(fault.run or [])
        return TimeRange(start_time, time.time())

    def undo_fault(self, index: int, fault: Fault) -> TimeRange:
        """The files are written last, so that a full disk cannot prevent the repair."""
        start_time = time.time()
        results = {"run": self._commands.pop(index).finish(0)} if index in self._commands else {}
        if fault.repair:
            results["repair"] = _Command(fault.repair).finish(REPAIR_TIMEOUT)
        span = TimeRange(start_time, time.time())
        for key, (output, error) in results.items():
            self._recorder.write_file(f"logs/fault-{index}-{key}.log", output)
            if error and key == "run":
                self._recorder.append_event(Event(type="failed", fault=index, span=span, error=error))
            elif error:
                raise LabError(f"{error.rstrip('.')}. The fault may still be in effect in your deployment")
        return span
