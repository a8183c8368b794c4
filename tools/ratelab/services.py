"""The names of a lab's services, and the fault types that can be applied to them."""

from collections.abc import Iterable
from string import ascii_lowercase
from typing import Literal, NamedTuple, Protocol, TypeVar

ServiceKind = Literal["redis", "sentinel", "ratelimit", "echo", "envoy", "relay"]

PROBE_DOMAIN = "ratelab-probe"
PROBE_PATH = "/.ratelab/probe"
"""The route of a lab's Envoys that has a zero limit, in PROBE_DOMAIN."""


PER_SECOND_STORE = "per-second"
SLOT_COUNT = 16_384
"""Of a Redis Cluster."""


class FaultType(NamedTuple):
    description: str
    kinds: tuple[ServiceKind, ...]
    """Of the services that it can target."""
    options: tuple[str, ...] = ()
    """The keys that it accepts beside `at`."""
    terminates: bool = False
    """Whether the process exits, which discards its counters."""
    needs_relay: bool = False


_PROCESSES: tuple[ServiceKind, ...] = ("envoy", "ratelimit", "redis", "sentinel", "echo")
_SERVERS: tuple[ServiceKind, ...] = ("ratelimit", "redis")

# Each key is a scenario key and a `ratelab fault` action. `ratelab.lab.faults` implements it.
FAULT_TYPES = {
    "stop": FaultType("The service that gets SIGTERM.", _PROCESSES, ("for",), terminates=True),
    "kill": FaultType("The service that gets SIGKILL.", _PROCESSES, ("for",), terminates=True),
    "freeze": FaultType("The service that gets SIGSTOP.", _PROCESSES, ("for",)),
    "restart": FaultType(
        "The service that gets SIGTERM and starts again.", _PROCESSES, ("rolling", "every", "for"), terminates=True
    ),
    "flap": FaultType("The service that is killed and started repeatedly.", _PROCESSES, ("every", "for"), True),
    "slow": FaultType(
        "The service whose requests are delayed.", _SERVERS, ("by", "jitter", "share", "for"), needs_relay=True
    ),
    "partition": FaultType(
        "The service whose links are black-holed.", ("envoy", *_SERVERS, "sentinel"), ("from", "for"), needs_relay=True
    ),
    "reset": FaultType("The service whose clients' connections get RST.", _SERVERS, ("every", "for"), needs_relay=True),
    "flush": FaultType("The Redis that loses its counters.", ("redis",)),
    "fill": FaultType("The Redis whose memory is exhausted.", ("redis",), ("for",)),
    "failover": FaultType("The Redis or shard whose replica is promoted, as planned.", ("redis",)),
    "reshard": FaultType("The Redis Cluster or shard whose slots move to the next shard.", ("redis",), ("share",)),
}


class NamedService(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def region(self) -> int: ...
    @property
    def store(self) -> str:
        """Of a Redis: `shard-2` in a cluster, `per-second` for the second Redis, and otherwise empty."""


ServiceT = TypeVar("ServiceT", bound=NamedService)


def build_service_name(kind: ServiceKind, index: int) -> str:
    """`redis`, `redis-2`, and so on. Proxies are `envoy-a`, `envoy-b`."""
    if kind == "envoy":
        return f"envoy-{ascii_lowercase[index // 26 - 1] if index >= 26 else ''}{ascii_lowercase[index % 26]}"
    return f"{kind}-{index + 1}" if index else kind


def match_target(target: str, services: Iterable[ServiceT]) -> list[ServiceT]:
    """A kind or a shard names all its services, except that `redis` is only the first Redis."""
    if target in ("envoy", "ratelimit", "sentinel", "echo"):
        return [service for service in services if service.kind == target]
    return [
        service
        for service in services
        if service.name == target.removesuffix("-1") or (service.store and service.store == target)
    ]


def get_initial_slots(shard_index: int, shard_count: int) -> range:
    return range(SLOT_COUNT * shard_index // shard_count, SLOT_COUNT * (shard_index + 1) // shard_count)
