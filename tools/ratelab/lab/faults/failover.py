"""Which Redis is the primary: planned failovers, and the roles after a restart or a split brain."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ansible_collections.ratelab.stack.plugins.module_utils.probes import STARTUP_TIMEOUT
from ansible_collections.ratelab.stack.plugins.module_utils.system import wait_until
from ratelab.errors import LabError
from ratelab.lab.redis_group import SENTINEL_GROUP, RedisGroup
from ratelab.lab.service import Service, get_endpoint
from ratelab.scenario.faults import Fault

_POLL_INTERVAL = 0.02


def promote_replica(lab: RedisGroup, fault: Fault, members: list[Service]) -> None:
    primary = lab.find_primary(members[0])
    replicas = [member for member in members if member != primary and lab.get_process_state(member) == "running"]
    if not replicas:
        raise LabError(f"{primary.name} has no running replica to fail over to.")

    def request_failover() -> bool:
        if lab.execute_redis(replicas[0], "INFO", "replication").get("master_link_status") != "up":
            return False
        if primary in lab.cluster_servers:
            return bool(lab.execute_redis(replicas[0], "CLUSTER", "FAILOVER"))
        # A Sentinel rejects this until it has heard from a replica.
        return bool(lab.execute_redis(lab.get_services("sentinel")[0], "SENTINEL", "FAILOVER", SENTINEL_GROUP))

    _wait_for(request_failover, f"No replica of {primary.name} is ready for a failover")
    _wait_for(lambda: lab.find_primary(primary) != primary, f"{primary.name} is still the primary")
    if sentinels := lab.get_services("sentinel"):
        # The leader names the new primary a second before the others. To them, a demoted one would look faulty.
        address = [str(part) for part in get_endpoint(lab.services, lab.find_primary(primary))]
        query = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SENTINEL_GROUP)
        _wait_for(
            lambda: all(lab.execute_redis(sentinel, *query) == address for sentinel in sentinels),
            "The Sentinels disagree on the primary",
        )
        demote_stale_primaries(lab)


def resume_with_roles(lab: RedisGroup, services: list[Service]) -> None:
    """A Redis starts from its initial config, which after a failover could make it replicate its own replica."""
    with ExitStack() as seeds:
        for server in (server for server in services if server in lab.cluster_servers):
            if lab.get_process_state(server) == "stopped" and (view := _read_cluster_view(lab, server)):
                agent, path = lab.get_host(server).agent, f"{server.name}.nodes"
                seeds.callback(agent.write_file, path, agent.read_file(path) or "", 0o644)
                agent.write_file(path, view, 0o644)
        lab.resume_services(services)
    members = [server for server in lab.get_services("redis") if not server.store and lab.get_services("sentinel")]
    for server in (server for server in members[1:] if server in services):
        with suppress(LabError):  # Without Sentinels, the initial config stands.
            if lab.find_primary(server) == server:
                lab.execute_redis(server, "REPLICAOF", "NO", "ONE")


def _read_cluster_view(lab: RedisGroup, server: Service) -> str | None:
    """The nodes.conf of `server`, from what a running peer knows."""
    peer = next((peer for peer in lab.cluster_servers if lab.get_process_state(peer) == "running"), None)
    if not peer:
        return None
    lines = [line.replace("myself,", "").split() for line in lab.execute_redis(peer, "CLUSTER", "NODES").splitlines()]
    for fields in lines:
        is_own = fields[0] == hashlib.sha1(server.name.encode()).hexdigest()
        fields[2] = "myself," * is_own + ("master" if "master" in fields[2] else "slave")
    epoch = max(int(fields[6]) for fields in lines)
    return "".join(" ".join(fields) + "\n" for fields in lines) + f"vars currentEpoch {epoch} lastVoteEpoch {epoch}\n"


def demote_stale_primaries(lab: RedisGroup) -> None:
    """End a split brain at once. The Sentinels would do the same about ten seconds later, long after the repair."""
    if not lab.get_services("sentinel"):
        return
    servers = [server for server in lab.get_services("redis") if not server.store]
    infos = {
        server: lab.execute_redis(server, "INFO") for server in servers if lab.get_process_state(server) == "running"
    }
    primaries = [server for server, info in infos.items() if info["role"] == "master"]
    # During a failover, a Sentinel may still name the old primary. The promoted one lists it as its predecessor.
    primary = lab.find_primary(servers[0])
    for server in primaries if primary in primaries else ():
        if infos[primary]["master_replid2"] == infos[server]["master_replid"]:
            lab.execute_redis(server, "REPLICAOF", *get_endpoint(lab.services, primary))


def wait_for_cluster(lab: RedisGroup) -> None:
    """A primary rejects commands for two seconds after it starts."""

    def is_ready() -> bool:
        return all("cluster_state:ok" in lab.execute_redis(server, "CLUSTER", "INFO") for server in lab.cluster_servers)

    _wait_for(is_ready, "The Redis Cluster is down")


def _wait_for(condition: Callable[[], bool], error_message: str) -> None:
    def is_met() -> bool:
        with suppress(LabError):
            return condition()
        return False

    if not wait_until(is_met, STARTUP_TIMEOUT, _POLL_INTERVAL):
        raise LabError(f"{error_message} after {STARTUP_TIMEOUT} s.")
