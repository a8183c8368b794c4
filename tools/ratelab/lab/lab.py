"""The client for one running lab."""

import re
from functools import cached_property
from importlib.metadata import version
from typing import Literal

from ratelab.lab import faults, http
from ratelab.lab.host import Host
from ratelab.lab.manifest import LabManifest
from ratelab.lab.redis_group import RedisGroup, translate_errors
from ratelab.lab.service import LOOPBACK, Service, ServiceState
from ratelab.scenario import loading
from ratelab.scenario.model import Scenario
from ratelab.services import ServiceKind

_WARM_CONNECTIONS_PER_API = 4


class Lab(RedisGroup):
    def __init__(self, manifest: LabManifest, hosts: dict[str, Host]) -> None:
        super().__init__(manifest.services, hosts)
        self.manifest, self.name, self.engine = manifest, manifest.name, manifest.engine
        self.load_hosts = [hosts[name] for name in manifest.load_hosts]
        self.notices: list[str] = []
        """Messages from provisioning, such as ports that differ from the defaults."""

    @cached_property
    def scenario(self) -> Scenario:
        return loading.parse_scenario(self.manifest.scenario, f"the scenario of {self.name}")

    @cached_property
    def versions(self) -> dict[str, str]:
        """As the deployed programs report them. envoyproxy/ratelimit has no version, so its checksum is used."""
        versions = {"ratelab": version("ratelab")}
        patterns: dict[ServiceKind, str] = {"envoy": r"version: \w+/([^/]+)", "redis": r"v=(\S+)"}
        if self.engine == "upstream":
            patterns["ratelimit"] = r"([0-9a-f]{12})"
        for kind, pattern in patterns.items():
            for service in self.get_services(kind)[:1]:
                output = self.get_host(service).agent.read_version(service.name)
                match = re.search(pattern, output)
                versions["valkey" if output.startswith("Valkey") else kind] = match[1] if match else "unknown"
        return versions

    @cached_property
    def may_retry(self) -> bool:
        """Whether the proxies' config has a retry policy, from `lab` or from the user's own config."""
        return "retry_policy" in self.manifest.scenario

    @property
    def listeners(self) -> list[str]:
        """Each proxy's URL, as the load hosts reach it."""
        return [f"http://{proxy.address}:{proxy.port}" for proxy in self.get_services("envoy")]

    def get_url(self, service: Service, port_name: str) -> str:
        """Return a URL that the controller can reach."""
        port = service.ports[port_name]
        address = service.address if port == service.port else LOOPBACK
        return "http://{}:{}".format(*self.get_host(service).forward_local_port(address, port))

    def get_state(self, service: Service) -> ServiceState:
        return faults.get_service_states(self, [service])[service]

    def read_access_log(self, proxy: Service, offset: int) -> bytes:
        """Return at most 8 MiB from `offset`. The last line may be incomplete."""
        return self.get_host(proxy).agent.read_access_log(proxy.name, offset).encode("latin-1")

    def read_cpu_usage(self) -> dict[str, tuple[float, float]]:
        """Return each service's CPU seconds, and the longest run-queue wait among its threads, since it started."""
        return {
            name: (cpu_seconds, wait_seconds)
            for host, group in self.group_by_host(self.services).items()
            for name, (cpu_seconds, wait_seconds) in host.agent.read_cpu_usage(
                [service.name for service in group]
            ).items()
        }

    def read_logs(self, service: Service, line_count: int = 50) -> str:
        return self.get_host(service).agent.read_logs(service.name, line_count)

    def read_configs(self) -> dict[str, str]:
        """Return the config files by their path in the lab directory."""
        return {path: text for host in self.hosts.values() for path, text in host.agent.read_configs().items()}

    def set_failure_mode(self, mode: Literal["open", "closed"]) -> None:
        """Override `failure_mode_deny` in every running proxy, until it restarts."""
        runtime_values = {"ratelab.fail_closed": 100 if mode == "closed" else 0}
        for proxy in self.get_services("envoy"):
            if self.get_state(proxy) == "running":
                with translate_errors(proxy):
                    url = f"{self.get_url(proxy, 'admin')}/runtime_modify"
                    http.send_request("POST", url, 5, params=runtime_values).raise_for_status()

    def reset(self) -> None:
        """Repair all faults, and clear all counters and access logs. Return with warm upstream connections."""
        proxies, limiters = self.get_services("envoy"), self.get_services("ratelimit")
        faults.restart_all(self, self._find_stateful_services())
        connection_count = _WARM_CONNECTIONS_PER_API * len(self.get_services("echo"))
        for proxy in proxies:
            agent = self.get_host(proxy).agent
            agent.confirm_limiting({proxy.name: (proxy.address, proxy.port)}, len(limiters))
            agent.open_upstream_connections(proxy.address, proxy.port, connection_count)
            agent.truncate_access_log(proxy.name)
        for primary in self.find_primaries():
            with translate_errors(primary), self.connect_redis(primary, timeout=30) as client:
                client.flushall()

    def _find_stateful_services(self) -> list[Service]:
        """Return the services whose state only a restart clears."""
        settings = self.scenario.lab
        if settings.redis.replicas or self.was_resharded():  # A failover may have moved a primary.
            return [service for service in self.services if service.kind not in ("echo", "relay")]
        if settings.store == "memory" or settings.fallback or "LOCAL_CACHE_SIZE_IN_BYTES" in settings.limiter_env:
            return [*self.get_services("ratelimit"), *self.get_services("envoy")]
        return self.get_services("envoy")
