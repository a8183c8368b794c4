"""Routes commands to the primaries of a Redis Cluster, and follows redirections and failovers."""

import asyncio
import logging
import time
from binascii import crc_hqx
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from ratelab.algorithms.decision import StoreError
from ratelab.limiter.environment import Address
from ratelab.limiter.metrics import LatencyHistogram
from ratelab.limiter.redis_connection import ReplyCallback, ReplyError, ignore_reply, pack_command
from ratelab.limiter.redis_discovery import DiscoveryClient
from ratelab.limiter.redis_node import RedisNode
from ratelab.limiter.redis_settings import RedisSettings

SLOT_COUNT = 16384
MAX_REDIRECTIONS = 16
TRY_AGAIN_DELAY = 0.005
FAILURE_REFRESH_INTERVAL = 0.01
REFRESH_INTERVAL = 1
_ASKING = pack_command(("ASKING",))

log = logging.getLogger(__name__)


def compute_slot(key: bytes) -> int:
    if (start := key.find(b"{") + 1) and (end := key.find(b"}", start)) > start:
        key = key[start:end]
    return crc_hqx(key, 0) % SLOT_COUNT


class RedisCluster:
    def __init__(self, settings: RedisSettings, latency: LatencyHistogram) -> None:
        self._settings, self._latency, self._discovery = settings, latency, DiscoveryClient(settings)
        self._nodes: dict[Address, RedisNode] = {}
        self._tasks: dict[Address, asyncio.Task[None]] = {}
        self._last_used_at: dict[Address, float] = {}  # when each node last had a slot or a redirection
        self._slot_ranges: list[tuple[int, int, Address]] = []
        self._slots: list[RedisNode | None] = [None] * SLOT_COUNT
        self._primaries: Collection[RedisNode] = ()
        self._discovery_failure = StoreError("unreachable", "not connected yet")
        self._backlog: list[tuple[bytes, bytes, ReplyCallback]] | None = []  # commands that wait for the first refresh

    @property
    def nodes(self) -> Collection[RedisNode]:
        return self._primaries

    @property
    def failure(self) -> StoreError | None:
        """The reason why at least one shard is unusable."""
        if not self._primaries:
            return self._discovery_failure
        return next(filter(None, (node.failure for node in self._primaries)), None)

    def send_command(self, key: bytes, command: bytes, on_reply: ReplyCallback, redirections: int = 0) -> None:
        if node := self._slots[compute_slot(key)]:
            node.send_command(key, command, partial(self._handle_reply, node, key, command, on_reply, redirections))
        elif self._backlog is not None:
            self._backlog.append((key, command, on_reply))
        else:
            on_reply(self.failure or StoreError("unreachable", f"no node serves slot {compute_slot(key)}"))

    def _handle_reply(
        self, node: RedisNode, key: bytes, command: bytes, on_reply: ReplyCallback, redirections: int, reply: Any
    ) -> None:
        """A redirected command was not executed, so it is safe to send again."""
        code = reply.code if type(reply) is ReplyError and redirections < MAX_REDIRECTIONS else None
        if code == "TRYAGAIN":  # only some of a script's keys have migrated
            loop = asyncio.get_running_loop()
            loop.call_later(TRY_AGAIN_DELAY, self.send_command, key, command, on_reply, redirections + 1)
        elif code in ("MOVED", "ASK"):
            slot, address = reply.detail.split()
            host, _, port = address.rpartition(":")
            node = self._get_node((host or node.endpoint.address[0], int(port)))
            if code == "MOVED":
                self._slots[int(slot)], self._slot_ranges = node, []
            else:
                node.send_command(key, _ASKING, ignore_reply)
            node.send_command(key, command, partial(self._handle_reply, node, key, command, on_reply, redirections + 1))
        else:
            on_reply(reply)

    def _get_node(self, address: Address) -> RedisNode:
        self._last_used_at[address] = time.monotonic()
        if not (node := self._nodes.get(address)):
            endpoint = replace(self._discovery.endpoint, address=address)
            node = self._nodes[address] = RedisNode(self._settings, self._latency, endpoint)
            self._tasks[address] = asyncio.create_task(node.maintain_connections())
        return node

    async def maintain_connections(self) -> None:
        """Refresh the slots every second, and continuously while a shard is down, to find its new primary."""
        asyncio.get_running_loop().call_later(self._settings.command_timeout, self._release_backlog)
        while True:
            deadline = time.monotonic() + REFRESH_INTERVAL
            await self._refresh_slots()
            self._release_backlog()
            while time.monotonic() < deadline:
                await asyncio.sleep(FAILURE_REFRESH_INTERVAL if self.failure else REFRESH_INTERVAL / 10)
                if self.failure:
                    await self._refresh_slots()
            if self.failure:
                self._discovery.switch_server()  # this one may be in the minority of a partition

    def _release_backlog(self) -> None:
        backlog, self._backlog = self._backlog or [], None
        for arguments in backlog:
            self.send_command(*arguments)

    async def _refresh_slots(self) -> None:
        try:
            shards = await self._discovery.execute_command("CLUSTER", "SLOTS")
        except StoreError as error:
            if not self._primaries and error.reason != self._discovery_failure.reason:
                log.error("The Redis Cluster is unusable (%s): %s", error.reason, error)
            self._discovery_failure = error
            return

        def get_address(host: bytes | None, port: int, *_: object) -> Address:
            return host.decode() if host and host != b"?" else self._discovery.endpoint.address[0], port

        self._discovery.set_discovered({get_address(*member) for shard in shards for member in shard[2:]})
        ranges = sorted((first, last, get_address(*primary)) for first, last, primary, *_ in shards)
        self._primaries = {self._get_node(address) for _, _, address in ranges}
        if ranges != self._slot_ranges:
            self._slot_ranges, self._slots = ranges, [None] * SLOT_COUNT
            for first, last, address in ranges:
                self._slots[first : last + 1] = [self._nodes[address]] * (last + 1 - first)
        # A former primary stays connected until its pending commands have certainly ended.
        cutoff = time.monotonic() - REFRESH_INTERVAL - self._settings.command_timeout
        for address in [address for address, used_at in self._last_used_at.items() if used_at < cutoff]:
            self._tasks.pop(address).cancel()
            del self._nodes[address], self._last_used_at[address]
