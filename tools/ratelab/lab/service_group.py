"""The services of a lab and their processes."""

import time
from collections.abc import Callable, Iterable
from typing import cast

from ratelab.lab.host import Host
from ratelab.lab.service import Service, ServiceState, resolve_target
from ratelab.services import ServiceKind
from ratelab.storage.run_directory import TimeRange


class ServiceGroup:
    def __init__(self, services: list[Service], hosts: dict[str, Host]) -> None:
        self.services, self.hosts = services, hosts

    def get_services(self, kind: ServiceKind) -> list[Service]:
        return [service for service in self.services if service.kind == kind]

    def resolve_target(self, target: str) -> list[Service]:
        return resolve_target(self.services, target)

    def get_host(self, service: Service) -> Host:
        return self.hosts[service.host]

    def group_by_host(self, services: Iterable[Service]) -> dict[Host, list[Service]]:
        groups: dict[Host, list[Service]] = {}
        for service in services:
            groups.setdefault(self.get_host(service), []).append(service)
        return groups

    def get_pids(self, service: Service) -> list[int]:
        return self.get_host(service).agent.get_pids([service.name])[service.name]

    def get_process_state(self, service: Service) -> ServiceState:
        """Return running, stopped or frozen."""
        return cast(ServiceState, self.get_host(service).agent.get_state(service.name))

    def signal_services(self, services: Iterable[Service], send: Callable[[Host, list[int]], None]) -> TimeRange:
        """Call `send` with each host's process ids. The returned range excludes the lookup of those ids."""
        pids = {
            host: [pid for tree in host.agent.get_pids([service.name for service in group]).values() for pid in tree]
            for host, group in self.group_by_host(services).items()
        }
        start_time = time.time()
        for host in pids:
            send(host, pids[host])
        return TimeRange(start_time, time.time())

    def resume_services(self, services: Iterable[Service]) -> None:
        """Continue frozen services and start stopped ones. Return when they accept connections."""
        for host, group in self.group_by_host(services).items():
            host.agent.resume_services({service.name: service.address for service in group})
