"""One process of a lab."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ratelab.errors import InputError
from ratelab.services import ServiceKind, match_target

ServiceState = Literal["running", "stopped", "frozen", "slow", "partitioned", "resetting", "full"]

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Service:
    name: str
    kind: ServiceKind
    host: str
    ports: dict[str, int]
    """By name. The first carries the lab's traffic."""
    address: str = LOOPBACK
    """The address of the first port. The other ports are on loopback."""
    region: int = 1
    store: str = ""

    def __hash__(self) -> int:
        return hash((self.host, self.name))

    @property
    def port(self) -> int:
        return next(iter(self.ports.values()))


def resolve_target(services: Sequence[Service], target: str, location: str = "") -> list[Service]:
    if matches := match_target(target.strip().lower(), services):
        return matches
    names = ", ".join(service.name for service in services)
    raise InputError(location or "target", f'unknown service "{target}"; expected one of {names}')


def find_relay(services: Sequence[Service], service: Service) -> Service | None:
    """Return the relay in front of `service`. A service has one only if a fault or `lab.relays` needs it."""
    return next((relay for relay in services if relay.name == f"relay-{service.name}"), None)


def get_endpoint(services: Sequence[Service], service: Service, client_name: str = "") -> tuple[str, int]:
    """Return the address and the port at which a client reaches `service`."""
    endpoint = find_relay(services, service) or service
    return endpoint.address, endpoint.ports.get(client_name, endpoint.port)
