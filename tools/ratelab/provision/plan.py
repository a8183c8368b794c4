"""From a scenario and an inventory to each host's role variables."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from ansible_collections.ratelab.stack.plugins.module_utils.system import write_text
from ratelab.envoy.proxy import build_proxy_files
from ratelab.errors import InputError
from ratelab.lab.location import get_state_directory
from ratelab.lab.manifest import LabManifest
from ratelab.lab.service import LOOPBACK, Service, get_endpoint, resolve_target
from ratelab.provision import artifacts, inventory
from ratelab.provision.inventory import HostVariables
from ratelab.provision.layout import plan_services
from ratelab.provision.topology import Topology, get_port_variable
from ratelab.scenario import loading
from ratelab.scenario.engine import Engine, validate_scenario
from ratelab.scenario.model import Scenario
from ratelab.services import PER_SECOND_STORE, ServiceKind, get_initial_slots

# Role variables that an inventory may set. They become scenario overrides, so the manifest records what really runs.
_SCENARIO_KEYS = {
    "envoy_status_on_error": "lab.status_on_error",
    "envoy_timeout": "lab.timeout",
    "ratelimit_connect_timeout": "lab.redis.connect_timeout",
    "ratelimit_command_timeout": "lab.redis.command_timeout",
    "ratelimit_max_in_flight": "lab.redis.max_in_flight",
    "redis_maxmemory": "lab.redis.maxmemory",
    "redis_server": "lab.redis.server",
}
RoleVariables = dict[str, Any]


def build_host_plans(
    groups: Mapping[str, list[str]], hostvars: Mapping[str, HostVariables]
) -> dict[str, RoleVariables]:
    """Plan every host up front, so that invalid input is rejected before any host changes."""
    plans = {}
    for name, topology in inventory.build_topologies(groups, hostvars).items():
        planner = _LabPlanner(name, topology, hostvars)
        for host in topology.hosts:
            inventory.validate_role_variables(host, hostvars[host])
            plans[host] = planner.build_host_plan(host, inventory.parse_open_networks(host, hostvars[host]))
    return plans


def _list_overrides(variables: HostVariables) -> list[str]:
    value = variables.get("ratelab_set", [])
    overrides = value.split() if isinstance(value, str) else list(value)
    overrides += [f"{key}={variables[name]}" for name, key in _SCENARIO_KEYS.items() if name in variables]
    if "envoy_failure_mode_deny" in variables:
        fails_closed = inventory.parse_boolean(variables, "envoy_failure_mode_deny")
        overrides.append(f"lab.on_failure={'closed' if fails_closed else 'open'}")
    return list(map(str, overrides))


def _resolve_scenario(variables: HostVariables, overrides: list[str]) -> Scenario:
    source = str(variables.get("ratelab_scenario", loading.DEFAULT_SCENARIO))
    return _load_scenario(source, str(variables.get("ratelab_resolved", "")), tuple(overrides))


@cache
def _load_scenario(source: str, resolved_text: str, overrides: tuple[str, ...]) -> Scenario:
    """The ratelab command passes its scenario as `resolved_text`."""
    if resolved_text:
        return loading.parse_scenario(resolved_text, "the scenario", overrides)
    return loading.load_scenario(source, overrides)


def _select_engine(limiter_hosts: Mapping[str, HostVariables]) -> Engine:
    missing = [host for host, variables in limiter_hosts.items() if not variables.get("ratelimit_binary")]
    if len(missing) == len(limiter_hosts):
        return "bundled"
    if missing:
        raise InputError(
            "inventory", f"ratelimit_binary is not set for {', '.join(missing)}", "Set it for all or none."
        )
    for variables in limiter_hosts.values():
        if not inventory.parse_boolean(variables, "ratelimit_binary_on_host"):
            binary = variables["ratelimit_binary"]
            for path in binary.values() if isinstance(binary, Mapping) else [binary]:
                artifacts.validate_binary(Path(str(path)).expanduser())
    return "upstream"


class _LabPlanner:
    def __init__(self, name: str, topology: Topology, hostvars: Mapping[str, HostVariables]) -> None:
        variables = hostvars[topology.groups["ratelimit"][0]]
        self.overrides = _list_overrides(variables)
        self.topology, self.scenario = topology, _resolve_scenario(variables, self.overrides)
        engine = _select_engine({host: hostvars[host] for host in topology.groups["ratelimit"]})
        validate_scenario(self.scenario, engine)
        local_ports = variables.get("ratelab_ports", {})
        self.services = [
            replace(service, ports=dict(local_ports.get(service.name, service.ports)))
            for service in plan_services(self.scenario, topology)
        ]
        self.manifest = LabManifest(name, engine, self.scenario.dump_resolved(), self.services, topology.groups["load"])
        self.clock_offsets = {
            service: seconds
            for target, seconds in self.scenario.lab.clock_ahead.items()
            for service in resolve_target(self.services, target)
        }

    def build_host_plan(self, host: str, open_networks: list[str]) -> RoleVariables:
        services = [service for service in self.services if service.host == host]
        proxies = [service for service in services if service.kind == "envoy"]
        is_load_host = host in self.topology.groups["load"]
        probed_proxies = self._get_services("envoy") if is_load_host else proxies
        capacity = self.scenario.lab.api_capacity
        return {
            "settings": self.scenario.lab.model_dump(mode="json"),
            "api_capacity": capacity and capacity / len(self._get_services("echo")),
            "domain": self.scenario.domain,
            "rules": list(self.scenario.rule_files.values()),
            "routes": [route.dump_envoy_route() for route in self.scenario.routes],
            "address": self.topology.addresses.get(host, ""),
            "ports": [
                (get_port_variable(service.kind, name), port)
                for service in services
                for name, port in service.ports.items()
            ],
            "password_file": str(_create_password_file(self.topology)) if len(self.topology.hosts) > 1 else "",
            "redis": [self._plan_redis(service) for service in services if service.kind in ("redis", "sentinel")],
            "limiters": [self._plan_limiter(service) for service in services if service.kind == "ratelimit"],
            "apis": [asdict(service) for service in services if service.kind == "echo"],
            "relays": [self._plan_relay(service) for service in services if service.kind == "relay"],
            "proxies": [self._plan_proxy(proxy, is_public=bool(open_networks)) for proxy in proxies],
            "firewall": self._plan_firewall(services, open_networks),
            "is_load_host": is_load_host,
            "listeners": {proxy.name: (proxy.address, proxy.port) for proxy in probed_proxies},
            "limiter_count": len(self._get_services("ratelimit")),
            "manifest": self.manifest.dump_json(),
            "overrides": self.overrides,
        }

    def _get_services(self, kind: ServiceKind, region: int | None = None) -> list[Service]:
        return [service for service in self.services if service.kind == kind and region in (None, service.region)]

    def _list_endpoints(self, services: list[Service], client_name: str = "") -> list[RoleVariables]:
        endpoints = {service.name: get_endpoint(self.services, service, client_name) for service in services}
        return [{"name": name, "address": address, "port": port} for name, (address, port) in endpoints.items()]

    def _get_main_stores(self, region: int | None = None) -> list[Service]:
        return [service for service in self._get_services("redis", region) if service.store != PER_SECOND_STORE]

    def _plan_redis(self, service: Service) -> RoleVariables:
        settings, servers = self.scenario.lab.redis, self._get_main_stores()
        instance = asdict(service) | {"maxmemory_policy": settings.maxmemory_policy}
        if not settings.is_discovered or service.store == PER_SECOND_STORE:
            return instance
        instance["announce"] = self._list_endpoints([service])[0]
        if settings.shards > 1:
            return instance | {"nodes": self._plan_cluster(servers)}
        primary, *replicas = self._list_endpoints(servers)
        sentinels = self._list_endpoints(self._get_services("sentinel"))
        return instance | {"primary": primary, "replicas": replicas, "sentinels": sentinels}

    def _plan_cluster(self, servers: list[Service]) -> list[RoleVariables]:
        """The first server of each shard is its primary."""
        shard_count, nodes = self.scenario.lab.redis.shards, self._list_endpoints(servers)
        for index, (node, server) in enumerate(zip(nodes, servers, strict=True)):
            node |= {"bus_port": server.ports["bus"], "epoch": index % shard_count + 1}
            if index < shard_count:
                slots = get_initial_slots(index, shard_count)
                node["slots"] = f"{slots[0]}-{slots[-1]}"
            else:
                node["primary"] = servers[index % shard_count].name
        return nodes

    def _plan_limiter(self, service: Service) -> RoleVariables:
        sentinels = self._get_services("sentinel")
        per_second = [store for store in self.services if store.store == PER_SECOND_STORE]
        return asdict(service) | {
            "redis": self._list_endpoints(sentinels or self._get_main_stores(service.region), service.name),
            "sentinel": bool(sentinels),
            "cluster": self.scenario.lab.redis.shards > 1,
            "per_second_redis": self._list_endpoints(per_second, service.name),
            "clock_ahead": self.clock_offsets.get(service, 0),
        }

    def _plan_relay(self, relay: Service) -> RoleVariables:
        server = next(service for service in self.services if f"relay-{service.name}" == relay.name)
        return asdict(relay) | {"to": server.port, "protocol": "http2" if server.kind == "ratelimit" else "redis"}

    def _plan_proxy(self, service: Service, is_public: bool) -> RoleVariables:
        limiters = self._get_services("ratelimit", service.region)
        proxy = asdict(service) | {
            "address": "0.0.0.0" if is_public else service.address,
            "base_id": 21 + self._get_services("envoy").index(service),
            "limiters": [
                endpoint | {"http_port": limiter.ports["http"]}
                for endpoint, limiter in zip(self._list_endpoints(limiters, service.name), limiters, strict=True)
            ],
            "apis": self._list_endpoints(self._get_services("echo")),
        }
        return proxy | {"files": build_proxy_files(self.scenario, proxy)} if self.scenario.envoy else proxy

    def _plan_firewall(self, services: list[Service], open_networks: list[str]) -> list[RoleVariables]:
        peers = sorted(set(self.topology.addresses.values()))
        rules = []
        for service in services:
            extra_sources = open_networks if service.kind == "envoy" else []
            if service.address != LOOPBACK or extra_sources:
                ports = service.ports.items() if service.kind in ("redis", "relay") else [("", service.port)]
                sources = peers + extra_sources
                rules += [
                    {"name": service.name, "port": port, "sources": sources}
                    for name, port in ports
                    if name != "control"
                ]
        return rules


def _create_password_file(topology: Topology) -> Path:
    """The controller stores the password, so that a host that is retried alone gets the same one as the others."""
    key = hashlib.sha256(repr([topology.addresses[topology.groups["redis"][0]]]).encode())
    path = get_state_directory() / "passwords" / key.hexdigest()[:16]
    if not path.exists():
        write_text(path, secrets.token_hex(24), 0o600)
    return path
