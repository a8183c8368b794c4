"""The lab behind the page, and the operations that change it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ratelab.errors import InputError
from ratelab.lab import faults
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.lab.rollout import activate_rules
from ratelab.paths import DATA
from ratelab.progress import HostProgressCallback
from ratelab.provision import lifecycle
from ratelab.provision.layout import enable_relays
from ratelab.scenario import loading
from ratelab.scenario.model import Scenario
from ratelab.ui.fault_form import BackgroundFaults
from ratelab.ui.policy import FailureMode, PolicyForm

FREE_PLAY = DATA / "templates" / "ui" / "free-play.yaml"
SWITCHABLE_KINDS = ("envoy", "ratelimit", "redis")


class LabSession:
    def __init__(self, lab: Lab, location: LabLocation, connections: ExitStack) -> None:
        self.lab, self._location, self._connections = lab, location, connections
        self.failure_mode: FailureMode = lab.scenario.lab.on_failure
        """A runtime setting of the proxies, so it may differ from the lab's scenario."""
        self._initial_scenario, self._hosts = lab.scenario, lab.hosts
        self._was_provisioned = False
        self.background_faults = BackgroundFaults()

    def require_same_engine(self) -> None:
        if self.lab.engine == "upstream" and not self._location.ratelimit:
            fix = "Start the page with --ratelimit BINARY."
            raise InputError(self.lab.name, "provisioning could replace its envoyproxy/ratelimit", fix)

    def provision_lab(self, scenario: Scenario, progress: HostProgressCallback) -> None:
        self.require_same_engine()
        self.background_faults.stop_faults()
        self._was_provisioned = True
        scenario = _enable_decision_log(scenario, self._location)
        with ExitStack() as connections:
            lab = connections.enter_context(lifecycle.provision_labs(scenario, self._location, progress)).labs[0]
            # A running load uses the existing connections. The new ones are needed only for additional hosts.
            if lab.hosts.keys() - self._hosts.keys():
                self._connections.enter_context(connections.pop_all())
        self._hosts = lab.hosts | self._hosts
        self.lab = Lab(lab.manifest, {name: self._hosts[name] for name in lab.hosts})
        self.failure_mode = self.lab.scenario.lab.on_failure

    def apply_policy(self, policy: PolicyForm, progress: HostProgressCallback) -> None:
        """Provision only if the store changes. Stopped services stay stopped."""
        scenario, current = policy.apply_to_scenario(self.lab.scenario), self.lab.scenario.lab
        if (scenario.lab.store, scenario.lab.fallback) != (current.store, current.fallback):
            stopped = {service.name for service in self.lab.services if self.lab.get_state(service) == "stopped"}
            self.provision_lab(scenario, progress)
            for name in stopped.intersection(service.name for service in self.lab.services):
                self.switch_service(name, is_on=False)
        else:
            self._activate_rules(scenario)
        self.failure_mode = policy.failure_mode
        self.lab.set_failure_mode(self.failure_mode)

    def switch_service(self, name: str, is_on: bool) -> None:
        services = {service.name: service for service in self.lab.services if service.kind in SWITCHABLE_KINDS}
        if not (service := services.get(name)):
            raise InputError("service", f"{name!r} has no switch; expected one of {', '.join(services)}")
        target = "ratelimit-1" if name == "ratelimit" else name  # The target `ratelimit` means all limiters.
        if not is_on:
            faults.apply_fault(self.lab, "stop", target)
            return
        stores = [store for store in self.lab.get_services("redis") if store.region == service.region]
        if service.kind == "ratelimit" and self.lab.engine == "upstream" and not any(map(self.lab.get_pids, stores)):
            raise InputError(name, "envoyproxy/ratelimit does not start without Redis", "Start Redis first.")
        faults.repair_fault(self.lab, target)
        self.lab.set_failure_mode(self.failure_mode)

    def repair_faults(self) -> None:
        self.background_faults.stop_faults()
        faults.restart_all(self.lab, [])
        self.lab.set_failure_mode(self.failure_mode)

    def reset_lab(self) -> None:
        self.background_faults.stop_faults()
        self.lab.reset()
        self.lab.set_failure_mode(self.failure_mode)

    def restore_lab(self, location: LabLocation) -> None:
        """Return to the scenario that the lab had when the session started."""
        self.failure_mode = self._initial_scenario.lab.on_failure
        if self._was_provisioned:
            with lifecycle.provision_labs(self._initial_scenario, location) as fleet:
                fleet.labs[0].set_failure_mode(self.failure_mode)
        else:
            self.repair_faults()
            self._activate_rules(self._initial_scenario)

    def _activate_rules(self, scenario: Scenario) -> None:
        if scenario.ruleset.digest != self.lab.scenario.ruleset.digest:
            activate_rules(self.lab, scenario)


@contextmanager
def open_lab_session(location: LabLocation, progress: HostProgressCallback) -> Iterator[LabSession]:
    """Use a temporary lab, or else the inventory's lab, which is restored when the block ends."""
    with ExitStack() as cleanup:
        if not location.inventory:
            scenario = _enable_decision_log(loading.load_scenario(FREE_PLAY), location)
            fleet = cleanup.enter_context(lifecycle.provision_for_run(scenario, location, progress))
            yield LabSession(fleet.labs[0], fleet.location, cleanup)
            return
        fleet = cleanup.enter_context(lifecycle.attach_labs(location))
        lab = fleet.labs[0]
        if fleet.has_multiple_labs:
            cause = f"has {len(fleet.labs) + len(fleet.failures)} labs, and the page controls one"
            raise InputError(location.inventory, cause, f"End the command with: -- --limit {','.join(lab.hosts)}")
        session = LabSession(lab, location, cleanup)
        cleanup.callback(
            session.restore_lab, location if lab.engine == "upstream" else replace(location, ratelimit=None)
        )
        if lab.engine == "bundled":
            session.provision_lab(enable_relays(lab.scenario), progress)
        yield session


def _enable_decision_log(scenario: Scenario, location: LabLocation) -> Scenario:
    if location.ratelimit:  # envoyproxy/ratelimit has none.
        return scenario
    return loading.parse_scenario(scenario.dump_resolved(), scenario.name, ["lab.limiter_env.DECISION_LOG=true"])
