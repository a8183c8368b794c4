"""Faults on what Redis holds: lost counters, and exhausted memory."""

import re
from contextlib import suppress
from itertools import count

from redis.crc import key_slot

from ratelab.errors import LabError
from ratelab.lab.redis_group import RedisGroup, translate_errors
from ratelab.lab.service import Service
from ratelab.scenario.faults import Fault
from ratelab.services import PROBE_DOMAIN

_BALLAST_PREFIX = f"{PROBE_DOMAIN}-ballast"
_BALLAST_KEY_COUNT, _BALLAST_KEY_SIZE = 64, 60_000
_SHORTAGE = 2**21
"""The bytes that a filled Redis lacks."""


def flush_counters(lab: RedisGroup, fault: Fault, servers: list[Service]) -> None:
    for primary in _find_primaries(lab, servers):
        lab.execute_redis(primary, "FLUSHALL")


def fill_memory(lab: RedisGroup, fault: Fault, servers: list[Service]) -> None:
    """Add keys without a TTL, and lower `maxmemory` below the memory in use, so no gigabytes need to be written."""
    for primary in _find_primaries(lab, servers):
        tag = _find_hash_tag(lab, primary)
        with translate_errors(primary), lab.connect_redis(primary, timeout=30) as client:
            commands = client.pipeline(transaction=False).config_set("maxmemory", 0)
            for index in range(_BALLAST_KEY_COUNT):
                commands.setrange(f"{_BALLAST_PREFIX}-{{{tag}}}-{index}", _BALLAST_KEY_SIZE, "x")
            memory = commands.info("memory").execute()[-1]
            client.config_set("maxmemory", memory["used_memory"] - memory["mem_not_counted_for_evict"] - _SHORTAGE | 1)


def free_memory(lab: RedisGroup, services: list[Service]) -> None:
    for server in (service for service in services if is_filled(lab, service)):
        config = lab.get_host(server).read_file(f"{server.name}.conf") or ""
        sizes = ["0", *re.findall(r"(?im)^\s*maxmemory\s+(\w+)", config)]
        is_primary = lab.execute_redis(server, "ROLE")[0] == "master"
        if is_primary and (keys := lab.execute_redis(server, "KEYS", f"{_BALLAST_PREFIX}*")):
            lab.execute_redis(server, "DEL", *keys)
        lab.execute_redis(server, "CONFIG", "SET", "maxmemory", sizes[-1])


def is_filled(lab: RedisGroup, service: Service) -> bool:
    """`fill_memory` sets an odd `maxmemory`, which no size in kb, mb or gb is."""
    if service.kind == "redis" and lab.get_process_state(service) == "running":
        with suppress(LabError):
            return bool(lab.execute_redis(service, "INFO", "memory")["maxmemory"] % 2)
    return False


def _find_primaries(lab: RedisGroup, servers: list[Service]) -> list[Service]:
    return [lab.find_primary(server) for server in {server.store: server for server in servers}.values()]


def _find_hash_tag(lab: RedisGroup, primary: Service) -> int:
    if primary not in lab.cluster_servers:
        return 0
    if not (ranges := lab.read_cluster_node(primary).slots):
        raise LabError(f"{primary.name} holds no slot, so it accepts no key.")
    return next(tag for tag in count() if any(first <= key_slot(b"%d" % tag) <= last for first, last in ranges))
