"""Moves slots between the shards of a Redis Cluster, with the commands that `redis-cli --cluster reshard` sends."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from ratelab.lab.redis_group import RedisGroup, translate_errors
from ratelab.lab.service import Service, get_endpoint
from ratelab.scenario.faults import Fault

_DEFAULT_SHARE = 0.1
_BATCH_SIZE = 100
_MIGRATE_TIMEOUT_MS = 5000


class _Primary:
    def __init__(self, lab: RedisGroup, server: Service, connections: ExitStack) -> None:
        self.server, self.node = server, lab.read_cluster_node(server)
        self._client = connections.enter_context(lab.connect_redis(server, timeout=30))
        login = ("AUTH", lab.redis_password) if lab.redis_password else ()
        self.migrate_command = (
            "MIGRATE",
            *get_endpoint(lab.services, server),
            "",
            0,
            _MIGRATE_TIMEOUT_MS,
            *login,
            "KEYS",
        )
        """Followed by keys, it moves them here."""

    def execute_commands(self, commands: Iterable[Sequence[object]]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with translate_errors(self.server):
            return list(pipeline.execute())

    def set_slots(self, slots: list[int], state: str, other: "_Primary") -> None:
        self.execute_commands(("CLUSTER", "SETSLOT", slot, state, other.node.id) for slot in slots)

    def choose_slots(self, share: float) -> list[int]:
        slots = [slot for first, last in self.node.slots for slot in range(first, last + 1)]
        counts = self.execute_commands(("CLUSTER", "COUNTKEYSINSLOT", slot) for slot in slots)
        ranked = sorted(zip(slots, counts, strict=True), key=lambda entry: -entry[1])
        # A primary that loses its last slot turns into a replica.
        return [slot for slot, _ in ranked[: min(math.ceil(len(slots) * share), len(slots) - 1)]]


def move_slots(lab: RedisGroup, fault: Fault, servers: list[Service]) -> None:
    """Each targeted shard gives a share of its slots to the next. Those with the most keys move first."""
    stores = {server.store for server in (servers if fault.target == "redis" else lab.resolve_target(fault.target))}
    with ExitStack() as connections:
        primaries = [_Primary(lab, server, connections) for server in lab.find_primaries() if server in servers]
        moves = [
            (source, destination, source.choose_slots(fault.share or _DEFAULT_SHARE))
            for source, destination in zip(primaries, primaries[1:] + primaries[:1], strict=True)
            if source.server.store in stores
        ]
        for source, destination, slots in moves:
            for start in range(0, len(slots), _BATCH_SIZE):
                _move_batch(source, destination, slots[start : start + _BATCH_SIZE], primaries)


def _move_batch(source: _Primary, destination: _Primary, slots: list[int], primaries: list[_Primary]) -> None:
    destination.set_slots(slots, "IMPORTING", source)
    source.set_slots(slots, "MIGRATING", destination)
    listing = [("CLUSTER", "GETKEYSINSLOT", slot, _BATCH_SIZE) for slot in slots]
    while key_lists := list(filter(None, source.execute_commands(listing))):
        source.execute_commands((*destination.migrate_command, *keys) for keys in key_lists)
    for primary in dict.fromkeys([destination, source, *primaries]):
        primary.set_slots(slots, "NODE", destination)
