"""Follows the loads of a run for `--metrics-port`, `--fail-fast` and interim results."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ratelab.envoy.capture import capture_traffic
from ratelab.runner.fault_scheduler import FaultScheduler
from ratelab.runner.live_totals import LiveTotals
from ratelab.scenario.model import Scenario
from ratelab.storage.classification import ResponseClassifier
from ratelab.storage.client_index import ClientIndex
from ratelab.storage.recording import Rows
from ratelab.storage.run_directory import RunManifest

INTERIM_INTERVAL = 60
"""Seconds. A load that is longer has interim results."""


@dataclass
class LiveOptions:
    show_notice: Callable[[str], None]
    fail_fast: bool = False
    exports_metrics: bool = False
    totals_by_run: dict[str, LiveTotals] = field(default_factory=dict)
    has_stopped: bool = False
    """Set once a violation has stopped a load."""

    def create_observer(self, name: str, scenario: Scenario, manifest: RunManifest) -> "LoadObserver | None":
        """None if nothing needs the responses while the load runs."""
        is_long = (scenario.traffic.seconds or 0) > INTERIM_INTERVAL and not scenario.traffic.locustfile
        return (
            LoadObserver(name, scenario, manifest, self) if self.fail_fast or self.exports_metrics or is_long else None
        )


class LoadObserver:
    def __init__(self, name: str, scenario: Scenario, manifest: RunManifest, options: LiveOptions) -> None:
        from ratelab.analysis.live_violations import ViolationDetector  # Importing the analysis delays the start.

        self._name, self._scenario, self._options = name, scenario, options
        clients = ClientIndex(scenario, capture_traffic(scenario), is_external=manifest.is_external)
        self._classifier = ResponseClassifier(clients)
        self._detector = ViolationDetector(clients, manifest) if options.fail_fast else None
        self._is_external, self._interim_count = manifest.is_external, 0
        proxy_names = [proxy.name for proxy in manifest.get_services("envoy")]
        self._totals = options.totals_by_run[name] = LiveTotals(scenario, proxy_names)

    def observe_rows(self, rows: Rows, faults: FaultScheduler) -> bool:
        """Return whether to stop the load."""
        elapsed, active_indexes = time.time() - faults.start_time, list(faults.active_faults)
        reasons, _ = self._classifier.classify_rows(rows)
        self._totals.add_rows(rows, reasons)
        self._totals.set_active_faults([self._scenario.faults[index] for index in active_indexes])
        if elapsed // INTERIM_INTERVAL > self._interim_count:
            self._interim_count += 1
            self._options.show_notice(f"{self._name} after {elapsed:,.0f} s: {self._totals.describe_progress()}")
        if not self._detector:
            return False
        is_activated = self._scenario.activate and elapsed >= self._scenario.activate.at
        last_fault_time = time.time() if active_indexes or is_activated else faults.last_repair_time
        for violation in (
            *self._detector.find_violations(rows, reasons, last_fault_time),
            *self._find_exceeded_maximums(),
        ):
            self._options.show_notice(f"--fail-fast stops {self._name} after {elapsed:,.1f} s: {violation}.")
            self._options.has_stopped, self._detector = True, None
            return True
        return False

    def _find_exceeded_maximums(self) -> Iterator[str]:
        """On a target, outcomes are certain only once all responses are known."""
        for outcome, count in self._totals.count_outcomes().items() if not self._is_external else ():
            expected = getattr(self._scenario.expect, outcome)
            if expected and expected.max is not None and count > expected.max:
                yield f"expect.{outcome} is {expected}, and the count is already {count:,}"
