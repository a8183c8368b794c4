"""The hosts and the port numbering of one lab. `ratelab status` and `down` need these without pydantic."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ratelab.services import ServiceKind

GROUPS = ("redis", "ratelimit", "echo", "envoy", "load")


class PortSpec(NamedTuple):
    variable: str
    """The inventory variable that sets this port for the first service of its kind."""
    default: int
    step: int
    """The increment for each further service."""


PORTS: dict[ServiceKind, dict[str, PortSpec]] = {
    "redis": {"redis": PortSpec("redis_port", 6379, 1), "bus": PortSpec("redis_cluster_port", 16379, 1)},
    "sentinel": {"redis": PortSpec("redis_sentinel_port", 26379, 1)},
    "ratelimit": {
        "grpc": PortSpec("ratelimit_grpc_port", 8181, 10),
        "http": PortSpec("ratelimit_http_port", 8180, 10),
        "debug": PortSpec("ratelimit_debug_port", 6070, 10),
        "metrics": PortSpec("ratelimit_metrics_port", 8182, 10),
    },
    "echo": {"http": PortSpec("echo_port", 8092, 0)},
    "envoy": {"listener": PortSpec("envoy_listener_port", 10083, 1), "admin": PortSpec("envoy_admin_port", 9983, 1)},
    "relay": {"relay": PortSpec("relay_port", 7400, 2), "control": PortSpec("relay_control_port", 7401, 2)},
}


def get_port_variable(kind: ServiceKind, port_name: str) -> str:
    """A relay's port for one client is numbered from `relay_port` too."""
    return PORTS[kind].get(port_name, PORTS["relay"]["relay"]).variable


@dataclass(frozen=True)
class Topology:
    groups: Mapping[str, list[str]]
    addresses: Mapping[str, str] = field(default_factory=dict)
    """By which the hosts reach each other."""
    port_variables: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By host."""

    @classmethod
    def for_single_host(cls, host: str) -> Self:
        return cls({group: [host] for group in GROUPS})

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for group in GROUPS for host in self.groups[group]))

    def get_ports(self, host: str, kind: ServiceKind, index: int) -> dict[str, int]:
        variables = self.port_variables.get(host, {})
        return {
            name: variables.get(spec.variable, spec.default) + index * spec.step for name, spec in PORTS[kind].items()
        }
