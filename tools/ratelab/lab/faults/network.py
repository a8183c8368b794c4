"""Faults on the links between services. The relay in front of each link's server applies them."""

import json
from collections.abc import Mapping

from ratelab.errors import InputError
from ratelab.lab.faults.failover import demote_stale_primaries
from ratelab.lab.redis_group import RedisGroup
from ratelab.lab.service import LOOPBACK, Service, ServiceState, find_relay
from ratelab.relay.impairment import SHARED_CLIENT, Impairment, get_sentinel_client
from ratelab.scenario.faults import Fault
from ratelab.scenario.lab_services import find_links, is_discovered

_STATES: dict[str, ServiceState] = {"partition": "partitioned", "reset": "resetting", "slow": "slow"}


def impair_links(lab: RedisGroup, fault: Fault, services: list[Service]) -> None:
    impairment = Impairment(
        fault.action,
        targets=[service.name for service in services],
        delay=fault.by or 0,
        jitter=fault.jitter or 0,
        share=fault.share or 1,
        interval=fault.every or 0,
    )
    for relay, clients in _find_relays(lab, fault).items():
        _update_relay(lab, relay, {fault.label: impairment._replace(clients=clients)})


def restore_links(lab: RedisGroup, fault: Fault, services: list[Service]) -> None:
    for relay in _find_relays(lab, fault):
        _remove_impairments(lab, relay, [fault.label])


def restore_all_links(lab: RedisGroup, services: list[Service]) -> None:
    """Remove the faults that target one of `services`, and those on the relay in front of one."""
    names, own_relays = (
        {service.name for service in services},
        [find_relay(lab.services, service) for service in services],
    )
    for relay in lab.get_services("relay"):
        impairments = _read_impairments(lab, relay).items()
        if labels := [
            label for label, value in impairments if relay in own_relays or names.intersection(value.targets)
        ]:
            _remove_impairments(lab, relay, labels)


def get_link_states(lab: RedisGroup) -> dict[str, ServiceState]:
    """By name, for the services that a network fault targets."""
    impairments = [value for relay in lab.get_services("relay") for value in _read_impairments(lab, relay).values()]
    return {name: _STATES[impairment.action] for impairment in impairments for name in impairment.targets}


def _find_relays(lab: RedisGroup, fault: Fault) -> dict[Service, list[str] | None]:
    """Each relay that applies the fault, with its names for the affected clients."""
    relays: dict[Service, list[str] | None] = {}
    for server, clients in find_links(fault, lab.services):
        relay, is_shared = find_relay(lab.services, server), is_discovered(server, lab.services)
        if not relay or not (is_shared or all(client.name in relay.ports for client in clients or ())):
            fix = "Build the lab with `ratelab up --set lab.relays=true`, or with Free play on the live page."
            raise InputError(fault.label, f"needs a relay in front of {server.name}, and this lab has none", fix)
        names = [
            get_sentinel_client(client.name)
            if client.kind == "sentinel"
            else SHARED_CLIENT
            if is_shared
            else client.name
            for client in clients or ()
        ]
        relays[relay] = names or None
    return relays


def _remove_impairments(lab: RedisGroup, relay: Service, labels: list[str]) -> None:
    _update_relay(lab, relay, dict.fromkeys(labels))
    if relay.name.startswith("relay-redis"):
        demote_stale_primaries(lab)


def _read_impairments(lab: RedisGroup, relay: Service) -> dict[str, Impairment]:
    return _update_relay(lab, relay, {}) if lab.get_process_state(relay) == "running" else {}


def _update_relay(lab: RedisGroup, relay: Service, changes: Mapping[str, Impairment | None]) -> dict[str, Impairment]:
    response = lab.get_host(relay).agent.exchange_text(LOOPBACK, relay.ports["control"], json.dumps(changes) + "\n")
    return {label: Impairment(*fields) for label, fields in json.loads(response).items()}
