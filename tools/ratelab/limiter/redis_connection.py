"""One pipelined connection to Redis or a Sentinel. Its first failure is final, so nothing is ever sent twice."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self, TypeAlias, cast

import hiredis

from ratelab.algorithms.decision import StoreError
from ratelab.limiter.connector import connect_socket
from ratelab.limiter.environment import format_address
from ratelab.limiter.metrics import LatencyHistogram
from ratelab.limiter.redis_settings import RedisEndpoint, RedisSettings
from ratelab.limiter.write_batch import WRITE_BATCH

ReplyCallback: TypeAlias = Callable[[Any], None]
"""Called exactly once, with the reply or a StoreError."""

MAX_QUEUED_BYTES = 256 * 2**20
_TICKS_PER_TIMEOUT = 10
_SERVER_STATES = {"READONLY": "read_only", "OOM": "out_of_memory", "LOADING": "loading", "BUSY": "busy"}
_SERVER_STATES |= {"CLUSTERDOWN": "unreachable", "MASTERDOWN": "unreachable"}
_REASONS = _SERVER_STATES | dict.fromkeys(("NOAUTH", "WRONGPASS", "NOPERM"), "auth")

pack_command = cast(Callable[[tuple[str | bytes | int, ...]], bytes], hiredis.pack_command)


class ReplyError(StoreError):
    """An error reply. `code` is its first word."""

    def __init__(self, text: str) -> None:
        self.code, _, self.detail = text.partition(" ")
        super().__init__(_REASONS.get(self.code, "error"), f"Redis replied: {text}")


def ignore_reply(_: object) -> None:
    pass


class RedisConnection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.latency = LatencyHistogram()
        self.failure: StoreError | None = None
        self.failed = asyncio.Event()
        self.server_error: StoreError | None = None
        """The last error reply that describes the server and not one command."""
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(replyError=ReplyError)
        self._pending: deque[ReplyCallback] = deque()
        self._reply_count = self._reply_count_at_tick = 0
        self._sent_counts: deque[int] = deque()  # at each of the last ticks
        self._watchdog: asyncio.TimerHandle | None = None
        self._sample: tuple[int, float] | None = None  # the number and send time of the command that is being timed
        self._is_overloaded = False

    @classmethod
    async def open(cls, endpoint: RedisEndpoint, settings: RedisSettings) -> Self:
        """Connect, authenticate and select the database. The connect timeout still applies to further commands."""
        address, tls, timeout = endpoint.address, settings.tls, settings.connect_timeout
        server_name = ("localhost" if isinstance(address, str) else address[0]) if tls else None
        connection = cls(timeout)
        try:
            async with asyncio.timeout(timeout):
                sock = await connect_socket(address, settings.family)
                await connection._loop.create_connection(
                    lambda: connection, sock=sock, ssl=tls, server_hostname=server_name
                )
        except ssl.SSLError as error:
            raise StoreError("tls", f"TLS with {format_address(address)} failed: {error}") from None
        except OSError as error:
            cause = error.strerror or f"no connection within {timeout:g}s"
            raise StoreError("unreachable", f"cannot connect to {format_address(address)}: {cause}") from None
        try:
            await connection._authenticate(endpoint)
            if endpoint.database:
                await connection.execute_command("SELECT", endpoint.database)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _authenticate(self, endpoint: RedisEndpoint) -> None:
        try:
            if endpoint.username or endpoint.password:
                await self.execute_command("AUTH", *filter(None, [endpoint.username]), endpoint.password)
        except StoreError as error:  # an error reply may quote the password
            raise error if error.is_unavailable else StoreError("auth", "the password was rejected") from None

    def send_command(self, command: bytes, on_reply: ReplyCallback) -> None:
        if self.failure or self._is_overloaded:
            on_reply(self.failure or StoreError("overloaded", f"{MAX_QUEUED_BYTES} bytes are waiting for Redis"))
            return
        self._pending.append(on_reply)
        WRITE_BATCH.write(self._transport, command)
        if not self._sample:
            self._sample = self._reply_count + len(self._pending), perf_counter()
            if not self._watchdog:
                self._check_timeout()

    async def execute_command(self, *command: str | int) -> Any:
        future = self._loop.create_future()
        self.send_command(pack_command(command), lambda reply: None if future.done() else future.set_result(reply))
        if isinstance(reply := await future, StoreError):
            raise reply.with_traceback(None)
        return reply

    def abort(self, failure: StoreError) -> None:
        if not self.failure:
            self.failure = failure
            self.failed.set()
            self._transport.abort()
            while self._pending:
                self._pending.popleft()(failure)

    def close(self) -> None:
        self.abort(StoreError("unreachable", "the connection was closed"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(MAX_QUEUED_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def pause_writing(self) -> None:
        self._is_overloaded = True

    def resume_writing(self) -> None:
        self._is_overloaded = False

    def data_received(self, data: bytes) -> None:
        WRITE_BATCH.is_flush_due = True
        pending, read_reply = self._pending, self._reader.gets
        self._reader.feed(data)
        try:
            while pending and (reply := read_reply()) is not False:
                if type(reply) is ReplyError and reply.code in _SERVER_STATES:
                    self.server_error = reply
                    if reply.code == "READONLY":  # the primary is elsewhere now
                        self.abort(reply)
                        break
                self._reply_count += 1
                pending.popleft()(reply)
        except hiredis.ProtocolError:
            self.abort(StoreError("error", "the reply is not valid RESP"))
        finally:
            WRITE_BATCH.flush()
        if self._sample and self._reply_count >= self._sample[0]:
            self.latency.observe(perf_counter() - self._sample[1])
            self._sample = None

    def _check_timeout(self) -> None:
        # The timeout is counted in ticks, not measured by a clock. A descheduled process loses only one tick and
        # then reads the buffered reply, where a deadline would report a false Redis timeout.
        sent_counts, self._watchdog = self._sent_counts, None
        is_progressing, self._reply_count_at_tick = self._reply_count > self._reply_count_at_tick, self._reply_count
        if not self._pending or (is_progressing and self._transport.get_write_buffer_size()):
            sent_counts.clear()  # a backlog of large commands is no timeout
        if len(sent_counts) == _TICKS_PER_TIMEOUT and sent_counts.popleft() > self._reply_count:
            self.abort(StoreError("timeout", f"no reply within {self.timeout:g}s"))
        elif self._pending:
            sent_counts.append(self._reply_count + len(self._pending))
            self._watchdog = self._loop.call_later(max(self.timeout / _TICKS_PER_TIMEOUT, 0.001), self._check_timeout)
