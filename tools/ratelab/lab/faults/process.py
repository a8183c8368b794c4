"""Faults that signal a service's processes."""

from ratelab.lab.faults.failover import resume_with_roles
from ratelab.lab.redis_group import RedisGroup
from ratelab.lab.service import Service
from ratelab.lab.service_group import ServiceGroup
from ratelab.scenario.faults import Fault
from ratelab.storage.run_directory import TimeRange


def stop_services(lab: ServiceGroup, fault: Fault, services: list[Service]) -> TimeRange:
    """SIGTERM: the service shuts down cleanly."""
    return lab.signal_services(services, lambda host, pids: host.agent.stop_processes(pids))


def kill_services(lab: ServiceGroup, fault: Fault, services: list[Service]) -> TimeRange:
    """SIGKILL: the service crashes."""
    return lab.signal_services(services, lambda host, pids: host.agent.kill_processes(pids))


def freeze_services(lab: ServiceGroup, fault: Fault, services: list[Service]) -> TimeRange:
    """SIGSTOP: the service keeps its connections open and does not respond."""
    return lab.signal_services(services, lambda host, pids: host.agent.freeze_processes(pids))


def resume_services(lab: RedisGroup, fault: Fault, services: list[Service]) -> None:
    resume_with_roles(lab, services)
