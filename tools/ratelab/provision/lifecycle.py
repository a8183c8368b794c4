"""Provision labs, attach to them and remove them."""

import hashlib
import resource
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from ansible_collections.ratelab.stack.plugins.module_utils.directory import MANIFEST_PATH
from ratelab.envoy.binary import get_custom_envoy
from ratelab.errors import LabError
from ratelab.lab.fleet import Fleet, group_failures
from ratelab.lab.host import Host, InventoryHost
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.lab.manifest import LabManifest
from ratelab.progress import HostProgressCallback, ignore_progress
from ratelab.provision import artifacts, local
from ratelab.provision.layout import plan_services
from ratelab.provision.playbook import MAX_FORKS, is_dry_run, run_playbook
from ratelab.provision.topology import Topology
from ratelab.scenario.engine import validate_scenario
from ratelab.scenario.model import Scenario

ExtraVariables = dict[str, object]


def provision_labs(
    scenario: Scenario, location: LabLocation, progress: HostProgressCallback = ignore_progress, serial: str = ""
) -> Fleet:
    """Converge the labs to the scenario. This changes only what differs, and repairs remaining faults.

    `serial` is the number or the percentage of hosts to change at a time.
    """
    local.remove_abandoned_labs()
    validate_scenario(scenario, location.engine, is_local=not location.inventory)
    variables: ExtraVariables = {"ratelab_resolved": scenario.dump_resolved()}
    if serial:
        variables["ratelab_serial"] = serial
    if location.ratelimit:
        artifacts.validate_binary(location.ratelimit)
        variables |= {"ratelimit_binary": str(location.ratelimit.absolute()), "ratelimit_binary_on_host": False}
    if envoy_binary := get_custom_envoy():
        variables |= {"envoy_binary": str(envoy_binary), "envoy_binary_on_host": False}
    if not location.inventory:
        return _provision_local_lab(scenario, location, variables, progress)
    if is_dry_run(location.ansible_args):
        with run_playbook(location, "site.yml", variables, progress) as result:
            return Fleet(location, failures=result.failures)
    return _open_fleet(location, "up.yml", variables, progress)


def attach_labs(location: LabLocation) -> Fleet:
    """Connect to the labs that are up, without changing them."""
    local.remove_abandoned_labs()
    if location.inventory:
        return _open_fleet(location, "attach.yml", {}, ignore_progress)
    if not local.is_lab_running(location.directory):
        raise LabError("No lab is up on this machine. Start one with `ratelab up`, or name an inventory with -i.")
    fleet, hosts = Fleet(location), {local.HOST_NAME: Host(local.HOST_NAME, str(location.directory))}
    _add_labs(fleet, _read_manifests(fleet, hosts), hosts)
    return fleet


def remove_labs(location: LabLocation, progress: HostProgressCallback = ignore_progress) -> dict[str, str]:
    """Return the cause of the failure for each host that could not be cleaned."""
    local.remove_abandoned_labs(include_unmarked=not location.inventory)
    if location.inventory:
        with run_playbook(location, "teardown.yml", {}, progress) as result:
            return result.failures
    local.remove_lab(location.directory)
    return {}


@contextmanager
def provision_for_run(
    scenario: Scenario, location: LabLocation, progress: HostProgressCallback = ignore_progress
) -> Iterator[Fleet]:
    """An inventory's labs stay up. Without an inventory, the lab is temporary and ends with the block."""
    with ExitStack() as stack:
        if not location.inventory:
            location = replace(location, directory=stack.enter_context(local.create_temporary_lab()))
        yield stack.enter_context(provision_labs(scenario, location, progress))


def _provision_local_lab(
    scenario: Scenario, location: LabLocation, variables: ExtraVariables, progress: HostProgressCallback
) -> Fleet:
    default_services = plan_services(scenario, Topology.for_single_host(local.HOST_NAME))
    with ExitStack() as rollback:
        if not local.is_lab_running(location.directory):
            rollback.callback(local.remove_lab, location.directory)
        variables |= {
            "ratelab_folder": str(location.directory),
            "ratelab_manager": "supervisord",
            "ratelab_python": sys.executable,
            "ratelab_in_process": True,
            "ratelab_ports": local.prepare_lab(location.directory, default_services),
        }
        with run_playbook(location, "site.yml", variables, progress) as result:
            if result.failures:
                raise LabError(result.failures[local.HOST_NAME])
        if is_dry_run(location.ansible_args):
            return Fleet(location)
        rollback.pop_all()
    fleet = attach_labs(location)
    lab = fleet.labs[0]
    if moved := [f"{service.name} on {service.port}" for service in lab.services if service not in default_services]:
        lab.notices.append(f"Some of the default ports are in use, so this lab has {', '.join(moved)}.")
    return fleet


def _open_fleet(
    location: LabLocation, playbook: str, variables: ExtraVariables, progress: HostProgressCallback
) -> Fleet:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # Each host takes a socket for its agent.
    with ExitStack() as rollback:
        fleet = rollback.enter_context(Fleet(location))
        hosts = _connect_hosts(fleet, location, playbook, variables, progress)
        manifests = _read_manifests(fleet, hosts)
        # --limit may name only some hosts of a spread lab.
        if others := {host for manifest in manifests for host in manifest.hosts} - hosts.keys() - fleet.failures.keys():
            remainder = replace(location, ansible_args=[*location.ansible_args, "--limit", ",".join(others)])
            hosts |= _connect_hosts(fleet, remainder, "attach.yml", {}, ignore_progress)
        _add_labs(fleet, manifests, hosts)
        rollback.pop_all()
    return fleet


def _connect_hosts(
    fleet: Fleet, location: LabLocation, playbook: str, variables: ExtraVariables, progress: HostProgressCallback
) -> dict[str, Host]:
    """Run a playbook that starts the agents, and keep the connections that Ansible opened."""
    secret = secrets.token_hex(32)
    variables = variables | {"ratelab_agent_secret": secret}
    result = fleet.connections.enter_context(run_playbook(location, playbook, variables, progress))
    fleet.failures |= result.failures
    if "ratelab_serial" in variables and result.failures and not result.access:
        causes = "\n".join(map(": ".join, group_failures(result.failures)))
        raise LabError(f"{causes}\nA whole batch failed, so the hosts of later batches are unchanged.")
    hosts: dict[str, Host] = {}
    for name, access in sorted(result.access.items(), key=lambda entry: entry[1].index):
        token = hashlib.sha256(f"{secret}{name}".encode()).hexdigest()  # As in attach.yml: no two hosts share one.
        hosts[name] = fleet.connections.enter_context(closing(InventoryHost(name, access, token)))
    return hosts


def _read_manifests(fleet: Fleet, hosts: dict[str, Host]) -> list[LabManifest]:
    def read_manifest(host: Host) -> LabManifest | None:
        try:
            if text := host.agent.read_file(MANIFEST_PATH):
                return LabManifest.parse_json(text)
            option = f" -i {fleet.location.inventory}" if fleet.location.inventory else ""
            fleet.failures[host.name] = f"No lab is up. Start one with `ratelab up{option}`."
        except LabError as error:
            fleet.failures[host.name] = str(error)
        return None

    with ThreadPoolExecutor(MAX_FORKS) as pool:
        manifests = {manifest.name: manifest for manifest in pool.map(read_manifest, hosts.values()) if manifest}
    return list(manifests.values())


def _add_labs(fleet: Fleet, manifests: list[LabManifest], hosts: dict[str, Host]) -> None:
    """Add the labs whose hosts were all reached."""
    for manifest in manifests:
        for host in set(manifest.hosts) - hosts.keys():
            fleet.failures.setdefault(host, "It is part of the lab, but not of the inventory. Run `ratelab up` again.")
        if fleet.failures.keys().isdisjoint(manifest.hosts):
            fleet.labs.append(Lab(manifest, {host: hosts[host] for host in manifest.hosts}))
    if not fleet.labs:
        raise LabError("\n".join(map(": ".join, group_failures(fleet.failures))) or "The inventory matches no host.")
