"""Asks Sentinels or cluster nodes where the primaries are."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ratelab.algorithms.decision import StoreError
from ratelab.limiter.environment import Address, format_address
from ratelab.limiter.redis_connection import RedisConnection, ReplyError
from ratelab.limiter.redis_settings import RedisEndpoint, RedisSettings


class DiscoveryClient:
    """Queries one of the configured or discovered servers, and moves to the next when that fails."""

    def __init__(self, settings: RedisSettings) -> None:
        self._settings = settings
        self._endpoints = deque(settings.endpoints)
        self._connection: RedisConnection | None = None

    @property
    def endpoint(self) -> RedisEndpoint:
        return self._endpoints[0]

    async def execute_command(self, *command: str) -> Any:
        try:
            if not self._connection or self._connection.failure:
                self._connection = await RedisConnection.open(self.endpoint, self._settings)
                self._connection.timeout = self._settings.command_timeout
            return await self._connection.execute_command(*command)
        except StoreError as error:
            if not (isinstance(error, ReplyError) and error.code == "NOPERM"):
                self.switch_server()
            raise

    def switch_server(self) -> None:
        if self._connection:
            self._connection.close()
        self._endpoints.rotate(-1)

    def set_discovered(self, addresses: Iterable[Address]) -> None:
        """They get the credentials of the current server. The configured servers always remain."""
        current = self.endpoint
        endpoints = {endpoint.address: endpoint for endpoint in self._settings.endpoints}
        endpoints = {address: replace(current, address=address) for address in addresses} | endpoints
        endpoints[current.address] = current
        self._endpoints = deque(sorted(endpoints.values(), key=lambda endpoint: str(endpoint.address)))
        self._endpoints.rotate(-self._endpoints.index(current))


class SentinelClient:
    def __init__(self, settings: RedisSettings) -> None:
        self._settings, self._discovery = settings, DiscoveryClient(settings)

    async def find_primary(self) -> RedisEndpoint:
        name, discovery = self._settings.sentinel_name, self._discovery
        if not (primary := await discovery.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)):
            address = format_address(discovery.endpoint.address)
            discovery.switch_server()
            raise StoreError("error", f"the Sentinel at {address} monitors no primary named {name}")
        with suppress(StoreError):
            replies = await discovery.execute_command("SENTINEL", "SENTINELS", name)
            sentinels = [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in replies]
            discovery.set_discovered((sentinel[b"ip"].decode(), int(sentinel[b"port"])) for sentinel in sentinels)
        return replace(self._settings.primary, address=(primary[0].decode(), int(primary[1])))
