"""Which services a scenario needs, and on which hosts, addresses and ports."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ratelab.lab.service import LOOPBACK, Service, resolve_target
from ratelab.provision.topology import Topology
from ratelab.scenario.fault_validation import validate_fault
from ratelab.scenario.lab_services import DEFAULT_PROXY_COUNT, find_links, is_discovered, list_clients, list_services
from ratelab.scenario.model import Scenario
from ratelab.scenario.random_faults import expand_random_faults
from ratelab.services import FAULT_TYPES

_MAX_RELAYED_LINKS = 16
_CLIENT_GROUPS = {"redis": "ratelimit", "sentinel": "ratelimit", "ratelimit": "envoy", "echo": "envoy", "envoy": "load"}


def enable_relays(scenario: Scenario) -> Scenario:
    """Prepare a lab for ad-hoc faults, unless `lab.relays` is set or the lab has too many links."""
    lab = scenario.lab
    link_count = (lab.limiters or lab.regions) * (lab.proxies or DEFAULT_PROXY_COUNT)
    if (
        lab.relays is not None
        or link_count > _MAX_RELAYED_LINKS
        or lab.redis.shards * (1 + lab.redis.replicas) > _MAX_RELAYED_LINKS
    ):
        return scenario
    return scenario.model_copy(update={"lab": lab.model_copy(update={"relays": True})})


def plan_services(scenario: Scenario, topology: Topology) -> list[Service]:
    services = [_assign_address(service, scenario, topology) for service in _distribute_services(scenario, topology)]
    relayed, relays, index = _find_relayed_links(expand_random_faults(scenario), services), [], 0
    for server in filter(relayed.__contains__, services):
        ports = topology.get_ports(server.host, "relay", index)
        clients = (
            [] if is_discovered(server, services) else [client for client in services if client in relayed[server]]
        )
        for client_index, client in enumerate(clients, index + 1):
            ports[client.name] = topology.get_ports(server.host, "relay", client_index)["relay"]
        relays.append(Service(f"relay-{server.name}", "relay", server.host, ports, server.address, server.region))
        index += 1 + len(clients)
    # The bus of a Redis Cluster is not relayed.
    hidden = [server for server in relayed if "bus" not in server.ports]
    return [replace(service, address=LOOPBACK) if service in hidden else service for service in services] + relays


def _find_relayed_links(scenario: Scenario, services: list[Service]) -> dict[Service, set[Service]]:
    """The servers that need a relay, each with the clients that need a port of their own."""
    servers = [service for service in services if scenario.lab.relays and service.kind in ("ratelimit", "redis")]
    links = {server: set(list_clients(server, services)) for server in servers}
    for index, fault in enumerate(scenario.faults):
        location = scenario.locate_setting("faults", index)
        for name in filter(None, (fault.target, fault.peer)):
            resolve_target(services, name, location)
        validate_fault(fault, services, location)
        for server, clients in find_links(fault, services) if FAULT_TYPES[fault.action].needs_relay else ():
            links.setdefault(server, set()).update(clients or ())
    return links


def _distribute_services(scenario: Scenario, topology: Topology) -> Iterator[Service]:
    """Assign services round-robin to the hosts of their group."""
    lab, groups, counts = scenario.lab, topology.groups, Counter[str]()
    proxy_count = DEFAULT_PROXY_COUNT if len(topology.hosts) == 1 else len(groups["envoy"])
    for name, kind, region, store in list_services(lab, len(groups["ratelimit"]), len(groups["echo"]), proxy_count):
        hosts, index = groups["redis" if kind == "sentinel" else kind], counts[kind]
        counts[kind] += 1
        is_shard = store.startswith("shard")
        # Each replica of a shard is one host further than the last, so that it avoids the host of its primary.
        host = hosts[(sum(divmod(index, lab.redis.shards)) if is_shard else index) % len(hosts)]
        ports = {
            name: port for name, port in topology.get_ports(host, kind, index).items() if is_shard or name != "bus"
        }
        yield Service(name, kind, host, ports, region=region, store=store)


def _assign_address(service: Service, scenario: Scenario, topology: Topology) -> Service:
    """A service leaves loopback only if one of its clients may be on another host."""
    hosts = {service.host, *topology.groups[_CLIENT_GROUPS[service.kind]]}
    if service.kind in ("redis", "sentinel") and scenario.lab.redis.is_discovered:
        hosts.update(topology.groups["redis"])
    return replace(service, address=topology.addresses[service.host]) if len(hosts) > 1 else service
