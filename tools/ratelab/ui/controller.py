"""Serializes the commands of all browser tabs, and owns the state that they display."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import NamedTuple

from pydantic import BaseModel

from ratelab import report
from ratelab.errors import InputError, RatelabError
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.flow import create_run_directory
from ratelab.scenario import loading
from ratelab.scenario.faults import Fault
from ratelab.scenario.model import Scenario
from ratelab.ui.fault_form import FAULT_FORMS
from ratelab.ui.guided_labs import GUIDED_LABS, Card, load_guided_lab
from ratelab.ui.monitoring import DecisionLine, ServiceNode, read_decisions, read_nodes
from ratelab.ui.policy import Notice, PolicyForm
from ratelab.ui.results import LoadResults, ResultAggregator
from ratelab.ui.session import FREE_PLAY, LabSession
from ratelab.ui.traffic import ClassSummary, TrafficForm, run_load

_MONITOR_INTERVAL = 0.2
_IDLE_TIMEOUT = 10
"""The seconds without an open tab after which the load is stopped and all faults are repaired."""
_MAX_PREVIOUS_RESULTS = 3


class LabConfiguration(BaseModel):
    lab: str
    engine: str
    scenario: str
    policy: PolicyForm
    classes: dict[str, ClassSummary]


class PageState(BaseModel):
    """Threads never resize its dictionaries, so it can be serialized at any time."""

    configuration: LabConfiguration
    cards: dict[str, Card]
    nodes: list[ServiceNode]
    fault_forms: Mapping[str, object] = FAULT_FORMS
    guided_lab: str = ""
    """The guided lab that is running. It excludes all other commands."""
    activity: str = ""
    error: str = ""
    notice: Notice | None = None
    results: LoadResults | None = None
    previous_results: list[LoadResults] = []
    decisions: dict[str, list[DecisionLine]] = {}


class _Command(NamedTuple):
    activity: str
    action: Callable[[], None]
    completed: Event


class _RunCancelledError(Exception):
    pass


def format_error(error: Exception) -> str:
    return str(error) if isinstance(error, RatelabError) else f"Unexpected {type(error).__name__}: {error}"


class Controller:
    """A command method returns when the command has completed. If it failed, `state.error` has the cause."""

    def __init__(self, session: LabSession) -> None:
        self._session = session
        cards = {name: Card.from_scenario(load_guided_lab(name), session) for name in GUIDED_LABS}
        self.state = PageState(configuration=self._read_configuration(), cards=cards, nodes=read_nodes(session.lab))
        self.last_poll_time = math.inf
        """Monotonic. Infinite while no tab is open."""
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._submit_lock, self._monitor_lock = Lock(), Lock()
        self._load_stop_event, self._guided_stop_event = Event(), Event()
        self._load_thread: Thread | None = None
        self._aggregator: ResultAggregator | None = None

    def process_commands(self) -> None:
        """Run until interrupted. Call it in the main thread, so that Ctrl-C interrupts the current command."""
        shutdown_event = Event()
        monitor = Thread(target=self._monitor_lab, args=[shutdown_event])
        monitor.start()
        try:
            while True:
                with suppress(Empty):
                    self._execute_command(self._commands.get(timeout=1))
                if time.monotonic() > self.last_poll_time + _IDLE_TIMEOUT:
                    self.last_poll_time = math.inf
                    self._stop_load()
                    self._execute_command(_Command("Repairing the lab", self._session.repair_faults, Event()))
        finally:
            shutdown_event.set()
            self._stop_load()
            self._session.background_faults.stop_faults()
            monitor.join()

    def switch_service(self, name: str, is_on: bool) -> None:
        activity = f"{'Starting' if is_on else 'Stopping'} {name}"
        self._submit_command(activity, lambda: self._session.switch_service(name, is_on)).wait()

    def inject_fault(self, fault: Fault) -> None:
        session = self._session

        def run_guarded(action: Callable[[], None]) -> None:
            with self._capture_errors():
                action()
                session.lab.set_failure_mode(session.failure_mode)  # A restarted proxy has lost it.

        def inject_fault() -> None:
            session.background_faults.start_fault(session.lab, fault, run_guarded)
            if self._aggregator and not fault.is_lasting:
                self._aggregator.add_event(fault.label)

        self._submit_command(f"Injecting {fault.action}", inject_fault).wait()

    def repair_faults(self) -> None:
        self._submit_command("Repairing the lab", self._session.repair_faults).wait()

    def reset_lab(self) -> None:
        def reset_lab() -> None:
            self._session.reset_lab()
            self.state.notice = None

        self._submit_command("Resetting the lab", reset_lab).wait()

    def apply_policy(self, policy: PolicyForm) -> None:
        def apply_policy() -> None:
            self._session.apply_policy(policy, self._report_progress)
            self.state.notice = policy.explain_raised_limit(self.state.configuration.policy)
            if self._aggregator:
                self._aggregator.add_event("new policy")

        self._submit_command("Applying the policy", apply_policy).wait()

    def start_load(self, form: TrafficForm) -> None:
        def start_load() -> None:
            scenario = form.apply_to_scenario(self._session.lab.scenario)
            self._stop_load()
            aggregator = self._start_aggregation(form.title, scenario)
            self._load_thread = Thread(target=self._run_load, args=[aggregator, scenario])
            self._load_thread.start()

        self._submit_command("Starting the load", start_load).wait()

    def start_free_play(self) -> None:
        def start_free_play() -> None:
            self._provision_lab(loading.load_scenario(FREE_PLAY))
            self._session.reset_lab()

        self._submit_command("Provisioning the lab", start_free_play).wait()

    def start_guided_lab(self, name: str) -> None:
        """Return at once, because a run may take a minute."""
        if name not in GUIDED_LABS:
            raise InputError("name", f"unknown guided lab {name!r}; expected one of {', '.join(GUIDED_LABS)}")
        if reason := self.state.cards[name].unavailable_reason:
            raise InputError(name, "cannot run in this lab", reason)
        self._submit_command("Provisioning the lab", lambda: self._run_guided_lab(name), guided_lab=name)

    def stop_traffic(self) -> None:
        """Signal the load or the guided lab to stop, and return at once."""
        self._load_stop_event.set()
        self._guided_stop_event.set()

    def dismiss_error(self) -> None:
        self.state.error = ""

    def _submit_command(self, activity: str, action: Callable[[], None], guided_lab: str = "") -> Event:
        command = _Command(activity, action, Event())
        with self._submit_lock:
            if self.state.guided_lab:
                raise InputError(self.state.guided_lab, "is running", "Wait for its verdict, or stop it.")
            self.state.error, self.state.guided_lab = "", guided_lab
            self._guided_stop_event.clear()
            self._commands.put(command)
        return command.completed

    def _execute_command(self, command: _Command) -> None:
        self.state.activity = command.activity
        with self._capture_errors():
            command.action()
        with self._capture_errors():  # A failed command may also have changed the lab.
            self.state.configuration = self._read_configuration()
        self._refresh_state()
        self.state.activity = ""
        command.completed.set()

    def _provision_lab(self, scenario: Scenario) -> None:
        self._stop_load()
        self._session.provision_lab(scenario, self._report_progress)
        self.state.configuration, self.state.notice = self._read_configuration(), None

    def _run_guided_lab(self, name: str) -> None:
        def report_progress(activity: str) -> None:
            if self._guided_stop_event.is_set():
                raise _RunCancelledError
            self._report_progress("", activity)

        try:
            scenario = load_guided_lab(name)
            self.state.cards[name] = Card.from_scenario(scenario, self._session)
            self._provision_lab(scenario)
            report_progress("starting the run")
            path, aggregator = create_run_directory(name, None), self._start_aggregation(name, scenario)
            run_on_lab(self._session.lab, scenario, path, f"ratelab run {name}", report_progress, aggregator.add_rows)
            report_progress("analyzing the run")
            self.state.cards[name] = Card.from_result(report.analyze_and_report(path), path)
        except _RunCancelledError:
            pass
        finally:
            self.state.guided_lab = self.state.error = ""  # An "is running" error is now obsolete.
            if self.state.results:
                self.state.results.is_running = False

    def _run_load(self, aggregator: ResultAggregator, scenario: Scenario) -> None:
        with self._capture_errors():
            run_load(self._session.lab, scenario.traffic, aggregator.add_rows, self._load_stop_event)
        aggregator.results.is_running = False

    def _stop_load(self) -> None:
        self._load_stop_event.set()
        if self._load_thread:
            self._load_thread.join()
        self._load_stop_event.clear()

    def _start_aggregation(self, title: str, scenario: Scenario) -> ResultAggregator:
        if previous := self.state.results:
            summary = previous.model_copy(update={"marks": {}, "chart": None})
            self.state.previous_results = [summary, *self.state.previous_results][:_MAX_PREVIOUS_RESULTS]
        proxy_names = [proxy.name for proxy in self._session.lab.get_services("envoy")]
        self._aggregator = ResultAggregator(title, scenario, proxy_names)
        self.state.results = self._aggregator.results
        return self._aggregator

    def _read_configuration(self) -> LabConfiguration:
        lab, scenario = self._session.lab, self._session.lab.scenario
        return LabConfiguration(
            lab=lab.name,
            engine=lab.engine,
            scenario=scenario.name,
            policy=PolicyForm.from_scenario(scenario, self._session.failure_mode),
            classes={name: ClassSummary.from_class(definition) for name, definition in scenario.traffic.mix.items()},
        )

    def _report_progress(self, _host: str, activity: str) -> None:
        self.state.activity = activity[:1].upper() + activity[1:]

    def _monitor_lab(self, shutdown_event: Event) -> None:
        while not shutdown_event.wait(_MONITOR_INTERVAL):
            if self.last_poll_time < math.inf:
                self._refresh_state()

    def _refresh_state(self) -> None:
        with self._monitor_lock, self._capture_errors():
            lab, aggregator, notice = self._session.lab, self._aggregator, self.state.notice
            if notice and time.time() > notice.expiry_time:
                self.state.notice = None
            self.state.nodes = nodes = read_nodes(lab)
            if aggregator:
                aggregator.set_active_faults({f"{node.name} {node.state}" for node in nodes if node.state != "running"})
                self.state.decisions = {
                    limiter.name: read_decisions(lab, limiter, aggregator.results.start_time)
                    for limiter in lab.get_services("ratelimit")
                }

    @contextmanager
    def _capture_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.state.error = format_error(error)
