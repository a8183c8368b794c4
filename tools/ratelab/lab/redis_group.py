"""The Redis servers of a lab: connections, primaries and slots. Fault types are written against this class."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import redis
import requests
from redis.backoff import NoBackoff
from redis.retry import Retry

from ansible_collections.ratelab.stack.plugins.module_utils.directory import PRIVATE_DIRECTORY
from ratelab.errors import LabError
from ratelab.lab.service import Service, get_endpoint
from ratelab.lab.service_group import ServiceGroup
from ratelab.scenario.lab_services import is_discovered
from ratelab.services import get_initial_slots

SENTINEL_GROUP = "ratelab"


class ClusterNode(NamedTuple):
    """What a server of a Redis Cluster says about itself."""

    id: str
    is_primary: bool
    epoch: int
    slots: list[tuple[int, int]]
    """The first and the last of each range."""
    is_migrating: bool


@contextmanager
def translate_errors(service: Service) -> Iterator[None]:
    try:
        yield
    except redis.ResponseError as error:
        raise LabError(f"{service.name} rejected a command: {error}") from error
    except (redis.RedisError, requests.RequestException) as error:
        raise LabError(f"{service.name} does not respond: {error}") from error


class RedisGroup(ServiceGroup):
    @cached_property
    def cluster_servers(self) -> list[Service]:
        return [server for server in self.services if server.store.startswith("shard")]

    @cached_property
    def redis_password(self) -> str | None:
        agent = self.get_host(self.get_services("redis")[0]).agent
        assignments = shlex.split(agent.read_file(f"{PRIVATE_DIRECTORY}/secrets/redis.env") or "")
        return dict(assignment.split("=", 1) for assignment in assignments).get("REDIS_AUTH")

    def connect_redis(self, service: Service, timeout: float = 2) -> redis.Redis:
        """Return a client that decodes responses and never retries. It bypasses the service's relay."""

        def initialize_connection(connection: Any) -> None:
            if not self.get_pids(service):  # Whatever listens on the port is not the lab's.
                raise redis.ConnectionError(f"{service.name} is stopped")
            connection.on_connect()

        address, port = self.get_host(service).forward_local_port(service.address, service.port)
        return redis.Redis(
            address,
            port,
            password=self.redis_password,
            decode_responses=True,
            encoding_errors="replace",
            protocol=2,
            socket_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
            redis_connect_func=initialize_connection,  # type: ignore[arg-type]
        )

    def execute_redis(self, service: Service, *command: object) -> Any:
        with translate_errors(service), self.connect_redis(service, timeout=30) as client:
            return client.execute_command(*command)

    def find_primaries(self) -> list[Service]:
        """Return the current primary of each region, each shard and the per-second Redis."""
        groups: dict[tuple[int, str], list[Service]] = {}
        for server in self.get_services("redis"):
            groups.setdefault((server.region, server.store), []).append(server)
        return [self._find_primary(members) for members in groups.values()]

    def find_primary(self, server: Service) -> Service:
        """Return the current primary of the shard or the replication group of `server`."""
        if not is_discovered(server, self.services):
            return server
        return self._find_primary([member for member in self.get_services("redis") if member.store == server.store])

    def read_cluster_node(self, server: Service) -> ClusterNode:
        lines = self.execute_redis(server, "CLUSTER", "NODES").splitlines()
        node_id, _, flags, _, _, _, epoch, _, *ranges = next(line for line in lines if "myself" in line).split()
        bounds = (re.fullmatch(r"(\d+)(?:-(\d+))?", text) for text in ranges)  # A migrating slot is in brackets.
        slots = [(int(match[1]), int(match[2] or match[1])) for match in bounds if match]
        return ClusterNode(node_id, "master" in flags, int(epoch), slots, len(slots) < len(ranges))

    def was_resharded(self) -> bool:
        """For a cluster without replicas. True also if a server is not running, so that its slots are unknown."""
        for index, server in enumerate(self.cluster_servers):
            slots = get_initial_slots(index, len(self.cluster_servers))
            node = self.read_cluster_node(server) if self.get_process_state(server) == "running" else None
            if not node or node.is_migrating or node.slots != [(slots[0], slots[-1])]:
                return True
        return False

    def _find_primary(self, members: list[Service]) -> Service:
        if len(members) == 1:
            return members[0]
        if members[0] in self.cluster_servers:
            running = (member for member in members if self.get_process_state(member) == "running")
            nodes = {member: self.read_cluster_node(member) for member in running}
            epochs = {member: node.epoch for member, node in nodes.items() if node.is_primary}
            if not epochs:
                raise LabError(f"{members[0].store} has no running primary.")
            return max(epochs, key=epochs.__getitem__)
        for sentinel in (sentinels := self.get_services("sentinel")):
            with suppress(redis.RedisError), self.connect_redis(sentinel) as client:
                _, port = client.sentinel_get_master_addr_by_name(SENTINEL_GROUP, return_responses=True)
                return next(member for member in members if get_endpoint(self.services, member)[1] == int(port))
        raise LabError(f"None of the {len(sentinels)} Sentinels responds, so the primary is unknown.")
