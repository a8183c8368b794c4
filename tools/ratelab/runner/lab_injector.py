"""Carries out a run's faults and its rule activation in a lab."""

import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress

from ratelab.errors import LabError, RatelabError
from ratelab.lab import faults
from ratelab.lab.counters import take_snapshot
from ratelab.lab.faults.execution import FaultStep, generate_steps
from ratelab.lab.lab import Lab
from ratelab.lab.rollout import ActivationError, activate_rules
from ratelab.lab.service import Service
from ratelab.runner.recorder import Recorder
from ratelab.scenario.faults import Fault
from ratelab.scenario.model import Activation
from ratelab.services import FAULT_TYPES
from ratelab.storage.run_directory import Event, TimeRange

FAILOVER_POLL_INTERVAL = 0.05


class LabInjector:
    def __init__(self, lab: Lab, recorder: Recorder) -> None:
        self._lab, self._recorder = lab, recorder
        self._locks = {service: threading.Lock() for service in lab.services}
        self._watchers: dict[int, tuple[threading.Thread, threading.Event]] = {}

    def generate_steps(self, fault: Fault) -> Generator[FaultStep, None, None]:
        """A restart or a reshard may take longer than planned. The next fault on those processes waits for it."""
        services = [] if FAULT_TYPES[fault.action].needs_relay else faults.resolve_fault(self._lab, fault)
        with ExitStack() as locks:
            for service in services:  # Always in the lab's order, so two faults cannot deadlock.
                locks.enter_context(self._locks[service])
            yield from generate_steps(self._lab, fault)

    def describe_fault(self, fault: Fault, event: Event) -> None:
        lab, services = self._lab, self._list_services(fault)
        event.services = [service.name for service in services]
        if shards := {service.store: service for service in services if service in lab.cluster_servers}:
            with suppress(LabError):  # Without slots, the analysis assumes that the fault reaches every counter.
                primaries = [lab.find_primary(server) for server in shards.values()]
                if all(lab.get_process_state(primary) == "running" for primary in primaries):
                    event.slots = [slots for primary in primaries for slots in lab.read_cluster_node(primary).slots]

    def inject_fault(self, index: int, fault: Fault) -> TimeRange:
        lab, services = self._lab, self._list_services(fault)
        if services[0].kind == "echo":  # The API keeps its arrival counts only in memory.
            self._recorder.append_snapshot(take_snapshot(lab, timeout=0.3, with_arrivals=True))
        servers = [service for service in services if service.kind == "redis"]
        if lab.scenario.lab.redis.replicas and servers and fault.is_lasting:
            with suppress(LabError):
                primary, repaired = lab.find_primary(servers[0]), threading.Event()
                watcher = threading.Thread(target=self._watch_failover, args=[index, primary, repaired])
                self._watchers[index] = watcher, repaired
                watcher.start()
        return faults.inject_fault(lab, fault)

    def undo_fault(self, index: int, fault: Fault) -> TimeRange:
        if index in self._watchers:
            watcher, repaired = self._watchers.pop(index)
            repaired.set()
            watcher.join()
        return faults.undo_fault(self._lab, fault)

    def activate_rules(self, activation: Activation) -> None:
        started, error, rolled_back = time.time(), None, False
        try:
            activate_rules(self._lab, activation)
        except RatelabError as failure:
            error, rolled_back = str(failure), isinstance(failure, ActivationError) and failure.rules_unchanged
        span = TimeRange(started, time.time())
        self._recorder.append_event(Event(type="activated", span=span, error=error, rolled_back=rolled_back))

    def _list_services(self, fault: Fault) -> list[Service]:
        return faults.resolve_fault(self._lab, fault) + (self._lab.resolve_target(fault.peer) if fault.peer else [])

    def _watch_failover(self, index: int, old_primary: Service, repaired: threading.Event) -> None:
        """Record when a replica replaces the primary."""
        last_seen = time.time()
        while not repaired.wait(FAILOVER_POLL_INTERVAL):
            polled = time.time()
            with suppress(LabError):
                if (primary := self._lab.find_primary(old_primary)) != old_primary:
                    span = TimeRange(last_seen, time.time())
                    self._recorder.append_event(Event(type="failover", fault=index, services=[primary.name], span=span))
                    return
            last_seen = polled
