"""The current state of each service, and each limiter's rules, store, health and clock."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import requests

from ratelab.lab import rule_files
from ratelab.lab.http import fetch_url
from ratelab.lab.lab import Lab
from ratelab.lab.service import Service, ServiceState
from ratelab.storage.run_directory import ClockOffset

REQUEST_TIMEOUT = 5
_MAX_CLOCK_SKEW = 0.05
"""In seconds. A proven difference between two limiters' clocks above this is a problem."""


@dataclass(frozen=True)
class ReplicaStatus:
    digest: str
    """Of the loaded rules. For envoyproxy/ratelimit, a checksum of /rlconfig."""
    store: str
    mode: str
    """The store in use now: redis, memory or fallback."""
    health: str
    """OK, or DEGRADED or UNHEALTHY with the cause."""
    skew: ClockOffset
    """Relative to the controller's clock."""


@dataclass(frozen=True)
class ServiceStatus:
    service: Service
    state: ServiceState
    replica: ReplicaStatus | None
    """Only for a limiter that responds."""


@dataclass(frozen=True)
class LabStatus:
    services: list[ServiceStatus]
    problems: list[str]


def get_lab_status(lab: Lab) -> LabStatus:
    """Sends no request through a proxy, and none to a frozen service."""
    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(partial(_get_service_status, lab), lab.services))
    ruleset = rule_files.add_probe_domain(lab.scenario.ruleset)
    digest = ruleset.digest if lab.engine == "bundled" else _hash_listing(ruleset.listing)
    replicas = {status.service.name: status.replica for status in statuses if status.replica}
    return LabStatus(statuses, [*_find_problems(statuses, digest), *find_disagreements(replicas)])


def fetch_rule_listing(lab: Lab, limiter: Service) -> list[str]:
    """Return the lines of a limiter's /rlconfig."""
    response = fetch_url(f"{lab.get_url(limiter, 'debug')}/rlconfig", REQUEST_TIMEOUT)
    return list(filter(None, response.content.decode().split("\n")))


def find_disagreements(replicas: dict[str, ReplicaStatus]) -> Iterator[str]:
    for subject, field in (("rules", "digest"), ("mode", "mode")):
        names_by_value: dict[str, list[str]] = {}
        for name, replica in replicas.items():
            names_by_value.setdefault(getattr(replica, field), []).append(name)
        if len(names_by_value) > 1:
            groups = "; ".join(f"{value} on {', '.join(names)}" for value, names in names_by_value.items())
            yield f"the replicas disagree on the {subject}: {groups}"
    if replicas:
        lowest_offset, behind = min((replica.skew.maximum, name) for name, replica in replicas.items())
        highest_offset, ahead = max((replica.skew.minimum, name) for name, replica in replicas.items())
        if (skew := highest_offset - lowest_offset) > _MAX_CLOCK_SKEW:
            yield f"the replicas disagree on the time: {ahead} is at least {skew * 1000:,.0f} ms ahead of {behind}"


def _get_service_status(lab: Lab, service: Service) -> ServiceStatus:
    state = lab.get_state(service)
    if service.kind != "ratelimit" or state in ("stopped", "frozen"):
        return ServiceStatus(service, state, None)
    fetch_status = _fetch_bundled_status if lab.engine == "bundled" else _fetch_upstream_status
    try:
        return ServiceStatus(service, state, fetch_status(lab, service))
    except requests.RequestException:
        return ServiceStatus(service, state, None)


def _fetch_bundled_status(lab: Lab, limiter: Service) -> ReplicaStatus:
    url = f"{lab.get_url(limiter, 'debug')}/admin/runtime"

    def sample_runtime() -> tuple[ClockOffset, Any]:
        sent, runtime, received = time.time(), fetch_url(url, REQUEST_TIMEOUT).json(), time.time()
        return ClockOffset.from_bounds(runtime["time"] - received, runtime["time"] - sent), runtime

    skew, runtime = min((sample_runtime() for _ in range(3)), key=lambda sample: sample[0].error)
    store = runtime["store"]
    return ReplicaStatus(runtime["rules"]["digest"], store["kind"], store["mode"], runtime["health"], skew)


def _fetch_upstream_status(lab: Lab, limiter: Service) -> ReplicaStatus:
    digest = _hash_listing(fetch_rule_listing(lab, limiter))
    try:
        health = fetch_url(f"{lab.get_url(limiter, 'http')}/healthcheck", REQUEST_TIMEOUT).text
    except requests.HTTPError:
        health = "UNHEALTHY"
    return ReplicaStatus(digest, "redis", "redis", health, lab.get_host(limiter).measure_clock_offset())


def _hash_listing(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]


def _find_problems(statuses: Iterable[ServiceStatus], expected_digest: str) -> Iterator[str]:
    for status in statuses:
        name, replica = status.service.name, status.replica
        if status.state != "running":
            yield f"{name} is {status.state}"
        elif status.service.kind == "ratelimit" and not replica:
            yield f"{name} is running, but does not respond"
        if replica and replica.health != "OK":
            yield f"{name} is {replica.health}"
        if replica and replica.digest != expected_digest:
            yield f"{name} runs other rules than those deployed ({expected_digest})"
