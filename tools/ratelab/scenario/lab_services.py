"""The services that a `lab` section describes, and the links between them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ratelab.scenario.faults import Fault
from ratelab.scenario.stack import LabSettings
from ratelab.services import PER_SECOND_STORE, NamedService, ServiceKind, ServiceT, build_service_name, match_target

DEFAULT_PROXY_COUNT = 2
MAX_HOSTS_PER_GROUP = 256
_SENTINEL_COUNT = 3
_LINK_KINDS = {("envoy", "ratelimit"), ("ratelimit", "redis"), ("sentinel", "redis")}


class PlannedService(NamedTuple):
    name: str
    kind: ServiceKind
    region: int = 1
    store: str = ""


def list_services(lab: LabSettings, limiter_count: int, api_count: int, proxy_count: int) -> list[PlannedService]:
    """The counts apply where `lab` sets none. Regions and shards are assigned round-robin."""
    redis = lab.redis
    counts: dict[ServiceKind, int] = {
        "redis": lab.regions * redis.shards * (1 + redis.replicas) if lab.store == "redis" else 0,
        "sentinel": _SENTINEL_COUNT if redis.replicas and redis.shards == 1 else 0,
        "ratelimit": lab.limiters or max(limiter_count, lab.regions),
        "echo": api_count,
        "envoy": lab.proxies or max(proxy_count, lab.regions),
    }
    services = [
        PlannedService(
            build_service_name(kind, index),
            kind,
            index % lab.regions + 1,
            f"shard-{index % redis.shards + 1}" if kind == "redis" and redis.shards > 1 else "",
        )
        for kind, count in counts.items()
        for index in range(count)
    ]
    if redis.per_second:
        services.insert(counts["redis"], PlannedService(f"redis-{PER_SECOND_STORE}", "redis", store=PER_SECOND_STORE))
    return services


def list_possible_services(lab: LabSettings, is_local: bool) -> list[PlannedService]:
    """Without `is_local`, an inventory decides the counts that `lab` leaves unset."""
    return list_services(lab, 1, 1, DEFAULT_PROXY_COUNT) if is_local else list_services(lab, *[MAX_HOSTS_PER_GROUP] * 3)


def list_clients(server: NamedService, services: Sequence[ServiceT]) -> list[ServiceT]:
    return [
        client
        for client in services
        if (client.kind, server.kind) in _LINK_KINDS and client.region == server.region
        if client.kind != "sentinel" or server.store != PER_SECOND_STORE
    ]


def is_discovered(server: NamedService, services: Sequence[NamedService]) -> bool:
    """Whether all limiters learn the same address of a Redis, so that its relay cannot tell them apart."""
    has_sentinels = any(service.kind == "sentinel" for service in services)
    return server.kind == "redis" and server.store != PER_SECOND_STORE and bool(server.store or has_sentinels)


def find_links(fault: Fault, services: Sequence[ServiceT]) -> Iterator[tuple[ServiceT, list[ServiceT] | None]]:
    """Each server whose links a network fault affects, with the clients of those links. None is every client."""
    targets, peers = match_target(fault.target, services), match_target(fault.peer or "", services)
    for server in (service for service in services if service.kind in ("ratelimit", "redis")):
        if server in targets and not fault.peer:
            yield server, None
        elif fault.action == "partition":
            others = peers if server in targets else targets if server in peers or not fault.peer else []
            clients = [client for client in list_clients(server, services) if client in others]
            # A limiter that no proxy reaches calls no Redis either.
            if clients and (fault.peer or clients[0].kind != "ratelimit" or not is_discovered(server, services)):
                yield server, clients
