"""Responds 200 to every request, counts requests, and has an optional capacity."""

import asyncio
import json
import time
from collections import deque
from typing import cast

import httptools

from ratelab.echo import ARRIVALS_PATH, STATS_PATH
from ratelab.echo.responses import format_api_response, format_auth_response, format_response

_STATS_URLS = {STATS_PATH.encode(): False, ARRIVALS_PATH.encode(): True}
TICKS_PER_SECOND = 10
TICKS_KEPT = 3600 * TICKS_PER_SECOND


class RequestStats:
    def __init__(self) -> None:
        self.started = time.time()
        self.requests = 0
        self.ticks = deque([[0, 0]], maxlen=TICKS_KEPT)

    def count_request(self) -> None:
        self.requests += 1
        tick = int(time.time() * TICKS_PER_SECOND)
        if self.ticks[-1][0] != tick:
            self.ticks.append([tick, 0])
        self.ticks[-1][1] += 1

    def format_response(self, with_arrivals: bool) -> bytes:
        arrivals = [(tick / TICKS_PER_SECOND, count) for tick, count in self.ticks if count] if with_arrivals else []
        stats = {"requests": self.requests, "started": self.started, "arrivals": arrivals}
        return format_response(json.dumps(stats).encode(), {"content-type": "application/json"})


class CapacityQueue:
    """Serves one request at a time, in order of arrival, at a fixed rate."""

    def __init__(self, per_second: float) -> None:
        self.service_time = 1 / per_second
        self.pending: deque[tuple[EchoProtocol, bytes, bool]] = deque()
        self.busy_until = 0.0

    def enqueue_response(self, connection: "EchoProtocol", response: bytes, keep_alive: bool) -> None:
        self.pending.append((connection, response, keep_alive))
        if len(self.pending) == 1:
            self.busy_until = max(self.busy_until, time.monotonic())
            self._send_due_responses()

    def _send_due_responses(self) -> None:
        now = time.monotonic()
        while self.pending and self.busy_until <= now:
            connection, response, keep_alive = self.pending.popleft()
            # Closed connections take no service time, so a backlog ends with the load that caused it.
            if not connection.transport.is_closing():
                connection.send_response(response, keep_alive)
                self.busy_until += self.service_time
        if self.pending:
            asyncio.get_running_loop().call_later(max(self.busy_until - now, 0.001), self._send_due_responses)


class EchoProtocol(asyncio.Protocol):
    def __init__(self, stats: RequestStats, queue: CapacityQueue | None) -> None:
        self.stats = stats
        self.queue = queue
        self.url = b""
        self.headers: dict[bytes, bytes] = {}
        self.on_header = self.headers.__setitem__  # Envoy sends names in lower case.
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.close()

    def on_url(self, fragment: bytes) -> None:
        self.url += fragment

    def on_message_complete(self) -> None:
        self.handle_request(self.parser.should_keep_alive())
        self.url = b""
        self.headers.clear()

    def handle_request(self, keep_alive: bool) -> None:
        if self.url in _STATS_URLS:
            self.send_response(self.stats.format_response(with_arrivals=_STATS_URLS[self.url]), keep_alive)
            return
        # A filter's own request, as from ext_authz or Lua, is not part of the load.
        is_subrequest = b"x-envoy-internal" in self.headers and b"x-ratelab-id" not in self.headers
        response = (format_auth_response if is_subrequest else format_api_response)(self.headers)
        if self.parser.get_method() == b"HEAD":
            response = response[: response.index(b"\r\n\r\n") + 4]
        if not is_subrequest:
            self.stats.count_request()
        if self.queue and not is_subrequest:
            self.queue.enqueue_response(self, response, keep_alive)
        else:
            self.send_response(response, keep_alive)

    def send_response(self, response: bytes, keep_alive: bool) -> None:
        self.transport.write(response)
        if not keep_alive:
            self.transport.close()


async def run_server(host: str, port: int, capacity: float | None) -> None:
    stats, queue = RequestStats(), CapacityQueue(capacity) if capacity else None
    server = await asyncio.get_running_loop().create_server(
        lambda: EchoProtocol(stats, queue), host, port, backlog=4096
    )
    await server.serve_forever()
