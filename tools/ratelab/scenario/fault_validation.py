"""Rejects faults that a lab with these services cannot have."""

from collections.abc import Sequence
from itertools import combinations

from ratelab.errors import InputError
from ratelab.formatting import format_list
from ratelab.scenario.faults import Fault
from ratelab.scenario.lab_services import MAX_HOSTS_PER_GROUP, find_links, is_discovered
from ratelab.scenario.model import Scenario
from ratelab.services import FAULT_TYPES, NamedService, ServiceT, match_target


def validate_faults(scenario: Scenario, services: Sequence[NamedService], is_lab: bool) -> None:
    for index, fault in enumerate(scenario.faults):
        location = scenario.locate_setting("faults", index)
        if is_lab and fault.run:
            fix = "Add --target URL, or use a fault such as {kill: ratelimit}."
            raise InputError(location, f"faults.{index}: run is for your own deployment, and not for a lab", fix)
        if not is_lab and not fault.run:
            fix = "Use {run: [COMMAND], repair: [COMMAND]}. To send only the traffic, add: --set faults="
            raise InputError(location, f"faults.{index}: --target cannot {fault.action} a service", fix)
        if is_lab:
            require_services(fault.target, services, scenario, "faults", index, fault.action)
            if fault.peer:
                require_services(fault.peer, services, scenario, "faults", index, "from")
            validate_fault(fault, services, location)
    for (first_index, first), (index, fault) in combinations(enumerate(scenario.faults if is_lab else ()), 2):
        if fault.at <= first.end and first.at <= fault.end and _is_conflict(first, fault, services):
            cause = f"faults.{index}: {fault.target} has another fault at that time (faults.{first_index})"
            raise InputError(scenario.locate_setting("faults", index), cause, "Leave a gap between the two.")


def require_services(target: str, services: Sequence[NamedService], scenario: Scenario, *keys: str | int) -> None:
    if not match_target(target, services):
        names = format_list(
            [service.name for service in sorted(services, key=lambda service: service.kind != "envoy")], 12
        )
        cause = f'{".".join(map(str, keys))}: unknown service "{target}"; the lab has {names}'
        raise InputError(scenario.locate_setting(*keys), cause, "For more, raise lab.proxies or lab.limiters.")


def validate_fault(fault: Fault, services: Sequence[NamedService], location: str) -> None:
    """The fault's target and peer must exist."""
    target, kinds = match_target(fault.target, services)[0], FAULT_TYPES[fault.action].kinds
    if target.kind not in kinds:
        fix = "For the API, set lab.api_capacity." if fault.action == "slow" else ""
        raise InputError(location, f"{fault.action} is {fault.target}; expected a service of {' or '.join(kinds)}", fix)
    if fault.action == "reshard" and not target.store.startswith("shard"):
        raise InputError(location, f"{fault.target} is in no Redis Cluster", "Set lab.redis.shards: 3.")
    members = [service for service in services if service.kind == "redis" and service.store == target.store]
    if fault.action == "failover" and not (is_discovered(target, services) and members[1:]):
        raise InputError(location, f"{fault.target} has no replica to fail over to", "Set lab.redis.replicas: 1.")
    if fault.action == "partition":
        _validate_partition(fault, services, location)


def find_affected_services(fault: Fault, services: Sequence[ServiceT]) -> list[ServiceT]:
    """A fault on the data affects every server of a shard, and with the target `redis` every shard."""
    targets = match_target(fault.target, services)
    if fault.rolling and fault.target == "redis":  # A deploy covers the replicas and the other shards too.
        return [service for service in services if service.kind == "redis"]
    if fault.action not in ("flush", "fill", "failover", "reshard") or not is_discovered(targets[0], services):
        return targets
    is_everywhere = fault.action == "reshard" or (fault.target == "redis" and fault.action != "failover")
    servers = [service for service in services if is_discovered(service, services)]
    return [server for server in servers if is_everywhere or server.store == targets[0].store]


def _validate_partition(fault: Fault, services: Sequence[NamedService], location: str) -> None:
    if not (links := list(find_links(fault, services))):
        fix = "Links join a proxy and a limiter, a limiter and a Redis, or a Redis and its Sentinels."
        raise InputError(location, f"{fault.target} has no link to {fault.peer or 'another service'}", fix)
    limiters = match_target("ratelimit", services)
    for server, clients in links if len(limiters) < MAX_HOSTS_PER_GROUP else ():
        if clients and clients[0].kind == "ratelimit" and clients != limiters and is_discovered(server, services):
            cause = f"all limiters learn one address for {server.name}, so {clients[0].name} has no link of its own"
            raise InputError(location, cause, "Name all of them, with ratelimit.")


def _is_conflict(first: Fault, second: Fault, services: Sequence[NamedService]) -> bool:
    """A relay can hold several faults at once, and is independent of the process behind it."""
    if FAULT_TYPES[first.action].needs_relay or FAULT_TYPES[second.action].needs_relay:
        return first.label == second.label
    return any(
        service in find_affected_services(second, services) for service in find_affected_services(first, services)
    )
