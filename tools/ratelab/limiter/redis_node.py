"""One Redis primary: keeps a connection to it open, and probes it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing, suppress

from ratelab.algorithms.decision import StoreError
from ratelab.limiter.environment import format_address
from ratelab.limiter.metrics import LatencyHistogram
from ratelab.limiter.redis_connection import RedisConnection, ReplyCallback, ReplyError
from ratelab.limiter.redis_settings import RedisEndpoint, RedisSettings

RETRY_INTERVAL = 0.005
REJECTED_RETRY_INTERVAL = 0.1  # after a failed TLS handshake or a wrong password, which cost Redis more
PROBE_INTERVAL = 0.25
SENTINEL_INTERVAL = 0.1  # in a split brain, only the Sentinels know that the primary has changed

log = logging.getLogger(__name__)


class RedisNode:
    def __init__(
        self,
        settings: RedisSettings,
        latency: LatencyHistogram,
        endpoint: RedisEndpoint,
        find_primary: Callable[[], Awaitable[RedisEndpoint]] | None = None,
    ) -> None:
        """With `find_primary`, the node follows failovers."""
        self.endpoint = endpoint
        self.has_connected = False
        self._settings, self._latency, self._find_primary = settings, latency, find_primary
        self._connection: RedisConnection | None = None
        self._last_failure = self._initial_failure = StoreError("unreachable", "not connected yet")
        self._backlog: list[tuple[bytes, ReplyCallback]] | None = []  # commands that wait for the first connection
        # This write creates no key, but fails on a replica and on a Redis that is out of memory.
        write_probe = "SETRANGE", f"{settings.key_prefix}ratelab-probe", "0", ""
        self._probe: tuple[str, ...] = ("PING",) if settings.kind == "cluster" else write_probe

    @property
    def nodes(self) -> Collection["RedisNode"]:
        return (self,)

    @property
    def failure(self) -> StoreError | None:
        """The reason why this Redis is currently unusable."""
        connection = self._connection
        return connection.failure or connection.server_error if connection else self._last_failure

    def send_command(self, key: bytes, command: bytes, on_reply: ReplyCallback) -> None:
        """`key` is for the interface in common with RedisCluster."""
        if self._connection:
            self._connection.send_command(command, on_reply)
        elif self._backlog is None:
            on_reply(self._last_failure)
        else:
            if not self._backlog:
                asyncio.get_running_loop().call_later(self._settings.command_timeout, self._release_backlog)
            self._backlog.append((command, on_reply))

    def _release_backlog(self) -> None:
        backlog, self._backlog = self._backlog or [], None
        for command, on_reply in backlog:
            self.send_command(b"", command, on_reply)

    async def maintain_connections(self) -> None:
        while True:
            try:
                await self._connect_and_monitor()
            except StoreError as error:
                was_connected, self._connection = self._connection is not None, None
                last_failure, self._last_failure = self._last_failure, error
                if was_connected or error.reason != last_failure.reason or last_failure is self._initial_failure:
                    log.error("Redis is unusable (%s): %s", error.reason, error)
                self._release_backlog()
                is_rejected = error.reason in ("auth", "tls", "error")
                await asyncio.sleep(REJECTED_RETRY_INTERVAL if is_rejected else 0 if was_connected else RETRY_INTERVAL)

    async def _connect_and_monitor(self) -> None:
        if self._find_primary:
            self.endpoint = await self._find_primary()
        with closing(await RedisConnection.open(self.endpoint, self._settings)) as connection:
            await self._send_probe(connection)
            connection.timeout, connection.latency = self._settings.command_timeout, self._latency
            self._connection, self.has_connected = connection, True
            self._release_backlog()
            level = logging.INFO if self._last_failure is self._initial_failure else logging.WARNING
            log.log(level, "Counting in Redis at %s", format_address(self.endpoint.address))
            await self._monitor_connection(connection)

    async def _monitor_connection(self, connection: RedisConnection) -> None:
        # In its own task, so that a slow Sentinel does not delay a reconnection.
        watcher = asyncio.create_task(self._watch_primary(connection))
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(connection.failed.wait(), PROBE_INTERVAL)
                await self._send_probe(connection)
        finally:
            watcher.cancel()

    async def _watch_primary(self, connection: RedisConnection) -> None:
        while self._find_primary:
            await asyncio.sleep(SENTINEL_INTERVAL)
            with suppress(StoreError):  # a Sentinel outage does not affect a working primary
                if await self._find_primary() != self.endpoint:
                    cause = f"{format_address(self.endpoint.address)} is no longer the primary"
                    connection.abort(StoreError("unreachable", cause))

    async def _send_probe(self, connection: RedisConnection) -> None:
        """A server that is loading, busy or full keeps its connection, so it is used again the moment it recovers."""
        previous_error = connection.server_error
        try:
            await connection.execute_command(*self._probe)
            connection.server_error = None
        except ReplyError as error:
            if error.code in ("NOPERM", "ERR"):  # an ACL or a proxy may allow only what upstream sends
                self._probe, connection.server_error = ("PING",), None
            elif error.reason in ("auth", "read_only"):
                raise
            else:
                connection.server_error = error
                if not previous_error:
                    log.error("Redis is unusable (%s): %s", error.reason, error)
