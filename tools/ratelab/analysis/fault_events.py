"""Turns a run's recorded events into the intervals during which its faults were in effect."""

from dataclasses import dataclass

import numpy as np

from ratelab.analysis.store_reach import KeySpace
from ratelab.analysis.timeline import NEVER, SECOND, convert_range
from ratelab.scenario.faults import Fault
from ratelab.scenario.model import Scenario
from ratelab.services import FAULT_TYPES, PER_SECOND_STORE
from ratelab.storage.arrays import BoolArray
from ratelab.storage.run_directory import Event, RunManifest, ServiceRecord

SETTLE_TIME = SECOND
"""Service has recovered once it has worked for this long without a failure."""
DEFAULT_COMMAND_TIMEOUT = 0.15
_GRADUAL_ACTIONS = ("failover", "reshard", "run")
"""Their injection takes a while, and they are in effect from its start."""


@dataclass(eq=False)
class FaultInterval:
    """Times are Unix microseconds. A pair is the earliest and the latest time at which an action took effect.

    `flap` has an interval for each kill, and a rolling restart one for each replica.
    """

    action: str
    target: str
    kind: str
    proxies: BoolArray
    """The proxies that depend on the service."""
    applied: tuple[int, int]
    is_outage: bool = True
    """False for a fault that should cost no decision, such as added latency that is below every timeout."""
    index: int | None = None
    """In the scenario's `faults`. None for an outage that was inferred from the responses."""
    stores: frozenset[str] = frozenset()
    """The `store` of each Redis that it targets."""
    key_space: KeySpace | None = None
    """Set if it can reach only some counters."""
    repaired: int = NEVER
    failover: int | None = None
    until: int = NEVER
    """The send time of the last request that the fault can explain."""
    recovered: int | None = None
    recovery_time: int | None = None
    is_unrecovered: bool = False
    """Requests were still failing when the load ended, although the fault was repaired."""

    @property
    def since(self) -> int:
        return self.applied[0]

    @property
    def is_planned(self) -> bool:
        return self.index is not None

    @property
    def terminates(self) -> bool:
        return self.action in FAULT_TYPES and FAULT_TYPES[self.action].terminates


def get_call_timeout(scenario: Scenario) -> float:
    """The shortest delay, in seconds, that can leave a request without a decision."""
    return min(scenario.lab.timeout, scenario.lab.redis.command_timeout or DEFAULT_COMMAND_TIMEOUT)


def read_intervals(scenario: Scenario, manifest: RunManifest, events: list[Event]) -> list[FaultInterval]:
    intervals: list[FaultInterval] = []
    latest: dict[int, FaultInterval] = {}
    servers: dict[FaultInterval, set[str]] = {}
    for event in events:
        if event.fault is not None and event.type == "applied":
            intervals.append(_build_interval(scenario, manifest, event.fault, event))
            latest[event.fault], servers[intervals[-1]] = intervals[-1], set(event.services)
        elif event.fault in latest and event.type == "failover":
            latest[event.fault].failover = convert_range(event.span)[1]
        elif event.fault in latest and event.type == "repaired" and not event.error:
            latest[event.fault].repaired = convert_range(event.span)[1]
    if scenario.lab.redis.replicas:
        _exclude_idle_replicas(servers, manifest.get_services("redis"))
    _widen_majority_outages(intervals, scenario.lab.redis.shards)
    return sorted(intervals, key=lambda interval: interval.since)


def _build_interval(scenario: Scenario, manifest: RunManifest, index: int, event: Event) -> FaultInterval:
    fault, all_proxies = scenario.faults[index], manifest.get_services("envoy")
    services = [service for service in manifest.services if service.name in event.services]
    kind, regions = _get_kind(fault, services), {service.region for service in services}
    # A partition between a proxy and a limiter names both.
    proxies = [proxy for proxy in all_proxies if proxy in services] or [
        proxy for proxy in all_proxies if kind in ("echo", "command") or proxy.region in regions
    ]
    since, until = convert_range(event.span)
    interval = FaultInterval(
        fault.action,
        fault.label.partition(" ")[2],
        kind,
        np.array([proxy in proxies for proxy in all_proxies]),
        (since, since if fault.action in _GRADUAL_ACTIONS else until),
        is_outage=fault.action not in ("flush", "reshard"),
        index=index,
        stores=frozenset(service.store for service in services if service.kind == "redis"),
    )
    if fault.by:
        timeout = get_call_timeout(scenario) if kind == "redis" else scenario.lab.timeout
        interval.is_outage = fault.by + (fault.jitter or 0) >= timeout
    if event.slots is not None and not manifest.has_stand_ins:
        interval.key_space = KeySpace(False, tuple(event.slots))
    elif interval.stores and scenario.lab.redis.per_second:
        interval.key_space = KeySpace(PER_SECOND_STORE in interval.stores)
    return interval


def _get_kind(fault: Fault, services: list[ServiceRecord]) -> str:
    """For a partition, the kind of the server that requests cannot reach."""
    if fault.run:
        return "command"
    if fault.action != "partition":
        return services[0].kind
    return "redis" if any(service.kind in ("redis", "sentinel") for service in services) else "ratelimit"


def _exclude_idle_replicas(names: dict[FaultInterval, set[str]], servers: list[ServiceRecord]) -> None:
    """No request depends on a replica until its primary has had a fault."""
    primaries = {server.store: server.name for server in reversed(servers)}
    for interval in (interval for interval in names if interval.kind == "redis" and interval.stores):
        own_primaries = {primaries[store] for store in interval.stores}
        promotable = min((other.since for other in names if names[other] & own_primaries), default=NEVER)
        interval.proxies &= interval.repaired + SETTLE_TIME >= promotable < NEVER


def _widen_majority_outages(intervals: list[FaultInterval], shard_count: int) -> None:
    """Without a majority of its primaries, a Redis Cluster serves no slot."""
    outages = [interval for interval in intervals if interval.is_outage and shard_count > 1]
    for interval in outages:
        since, until = interval.since - SETTLE_TIME, interval.repaired + SETTLE_TIME
        stores = {
            store for other in outages if other.since <= until and since <= other.repaired for store in other.stores
        }
        if interval.stores and 2 * len(stores - {PER_SECOND_STORE}) >= shard_count:
            interval.key_space = None
