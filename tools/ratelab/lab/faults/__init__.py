"""Fault injection. A fault's state is in the lab's processes, so any controller can see it and repair it."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ratelab.lab.faults import failover, memory, network, process, reshard
from ratelab.lab.redis_group import RedisGroup
from ratelab.lab.service import Service, ServiceState
from ratelab.scenario.fault_validation import find_affected_services, validate_fault
from ratelab.scenario.faults import Fault
from ratelab.storage.run_directory import TimeRange


class _Implementation(NamedTuple):
    inject: Callable[[RedisGroup, Fault, list[Service]], TimeRange | None]
    """Receives the affected services. It may return a narrower time range than that of the call."""
    undo: Callable[[RedisGroup, Fault, list[Service]], None] = lambda *_: None


# One for each of `services.FAULT_TYPES`. `execution` repeats those of `restart` and `flap`.
_IMPLEMENTATIONS = {
    "stop": _Implementation(process.stop_services, process.resume_services),
    "restart": _Implementation(process.stop_services, process.resume_services),
    "kill": _Implementation(process.kill_services, process.resume_services),
    "flap": _Implementation(process.kill_services, process.resume_services),
    "freeze": _Implementation(process.freeze_services, process.resume_services),
    "slow": _Implementation(network.impair_links, network.restore_links),
    "partition": _Implementation(network.impair_links, network.restore_links),
    "reset": _Implementation(network.impair_links, network.restore_links),
    "flush": _Implementation(memory.flush_counters),
    "fill": _Implementation(memory.fill_memory, lambda lab, _, servers: memory.free_memory(lab, servers)),
    "failover": _Implementation(failover.promote_replica),
    "reshard": _Implementation(reshard.move_slots),
}


def resolve_fault(lab: RedisGroup, fault: Fault) -> list[Service]:
    """Return the services that the fault affects, or raise InputError if this lab cannot have it."""
    for name in filter(None, (fault.target, fault.peer)):
        lab.resolve_target(name)
    validate_fault(fault, lab.services, fault.label)
    return find_affected_services(fault, lab.services)


def inject_fault(lab: RedisGroup, fault: Fault) -> TimeRange:
    """Return the time range in which the fault took effect."""
    services, start_time = resolve_fault(lab, fault), time.time()
    return _IMPLEMENTATIONS[fault.action].inject(lab, fault, services) or TimeRange(start_time, time.time())


def undo_fault(lab: RedisGroup, fault: Fault) -> TimeRange:
    """Repair this fault and no other. The range ends when its target accepts connections."""
    start_time = time.time()
    _IMPLEMENTATIONS[fault.action].undo(lab, fault, find_affected_services(fault, lab.services))
    return TimeRange(start_time, time.time())


def apply_fault(lab: RedisGroup, action: str, target: str, by: float | None = None) -> TimeRange:
    return inject_fault(lab, Fault.model_validate({action: target, "by": by}))


def repair_fault(lab: RedisGroup, target: str) -> None:
    """Undo every fault on `target`. Return when it accepts connections."""
    services = lab.resolve_target(target)
    _repair_services(lab, services)
    if target == "redis":  # `fill` affects its replicas and the other shards too.
        memory.free_memory(lab, find_affected_services(Fault(fill=target), lab.services))


def restart_all(lab: RedisGroup, services: list[Service]) -> None:
    """Restart `services`, and repair every other service."""
    lab.signal_services(services, lambda host, pids: host.agent.kill_processes(pids))
    clients = [*lab.get_services("ratelimit"), *lab.get_services("envoy")]
    # Redis first: envoyproxy/ratelimit opens no port without it.
    _repair_services(lab, [service for service in lab.services if service not in clients])
    failover.wait_for_cluster(lab)
    _repair_services(lab, clients)


def get_service_states(lab: RedisGroup, services: list[Service]) -> dict[Service, ServiceState]:
    states, link_states = (
        {service: lab.get_process_state(service) for service in services},
        network.get_link_states(lab),
    )
    for service in (service for service in services if states[service] == "running"):
        states[service] = link_states.get(service.name) or ("full" if memory.is_filled(lab, service) else "running")
    return states


def _repair_services(lab: RedisGroup, services: list[Service]) -> None:
    failover.resume_with_roles(lab, services)
    network.restore_all_links(lab, services)
    memory.free_memory(lab, services)
