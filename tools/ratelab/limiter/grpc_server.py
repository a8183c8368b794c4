"""The gRPC listener: the life cycle of its connections, and draining."""

import asyncio
import logging
import random
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import cast

from ratelab.http2 import frames
from ratelab.limiter.grpc import GrpcConnection
from ratelab.limiter.service import RateLimitService
from ratelab.limiter.write_batch import WRITE_BATCH

WATCH_INTERVAL = 0.1
DRAIN_POLL_INTERVAL = 0.01
IDLE_SECONDS = 0.25  # without a request for this long, the proxies have stopped routing to a draining limiter
CLOSE_TIMEOUT = 1  # for clients to close their connections after GOAWAY

log = logging.getLogger(__name__)


class GrpcServer:
    def __init__(self, service: RateLimitService) -> None:
        self.service = service
        self.clients: set[_ClientProtocol] = set()
        self.has_health_checks = False  # on a connection that has closed
        self._listener: asyncio.Server | None = None

    async def serve(self, listener: socket.socket) -> None:
        tls = self.service.settings.grpc_tls
        self._listener = await asyncio.get_running_loop().create_server(
            partial(_ClientProtocol, self), sock=listener, backlog=1024, ssl=tls.context if tls else None
        )
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            for client in self.clients:
                client.grpc.update_watches()

    async def drain(self) -> None:
        """Fail health checks, serve until the proxies have reacted, and then close each connection gracefully."""
        self.service.is_draining = True
        deadline = time.monotonic() + self.service.settings.drain_timeout
        if self.has_health_checks or any(client.grpc.reported_health is not None for client in self.clients):
            await _wait_until(lambda: not any(client.grpc.reported_health for client in self.clients), deadline)
            last_count = -1
            while last_count != (last_count := self.service.request_count) and time.monotonic() < deadline:
                await asyncio.sleep(IDLE_SECONDS)
        if self._listener:
            self._listener.close()
        for client in self.clients:
            client.send_goaway(CLOSE_TIMEOUT + self.service.settings.drain_timeout)
        await _wait_until(lambda: not self.clients, time.monotonic() + CLOSE_TIMEOUT)
        await _wait_until(lambda: not any(client.grpc.streams for client in self.clients), deadline)


async def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(DRAIN_POLL_INTERVAL)


class _ClientProtocol(asyncio.Protocol):
    def __init__(self, server: GrpcServer) -> None:
        self._server = server
        self._missing_preface = frames.PREFACE

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, settings = cast(asyncio.Transport, transport), self._server.service.settings
        self.grpc = GrpcConnection(self._server.service, partial(WRITE_BATCH.write, self._transport))
        max_age = settings.max_connection_age * random.uniform(0.9, 1.1)  # so that proxies do not reconnect together
        self._timer = asyncio.get_running_loop().call_later(max_age, self.send_goaway, settings.connection_age_grace)
        self._server.clients.add(self)
        if settings.grpc_tls and not settings.grpc_tls.is_authorized(transport.get_extra_info("peercert")):
            log.warning("A client's certificate lacks the name in GRPC_CLIENT_TLS_SAN")
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._server.clients.discard(self)
        self._server.has_health_checks |= self.grpc.reported_health is not None

    def send_goaway(self, grace_period: float) -> None:
        """Ask the client to reconnect. Requests that are already on their way are still served."""
        self.grpc.end_watches()
        self.grpc.write(frames.pack_goaway(frames.MAX_31_BITS, frames.NO_ERROR))
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(grace_period, self._transport.close)

    def data_received(self, data: bytes) -> None:
        WRITE_BATCH.is_flush_due = True
        try:
            self.grpc.receive_bytes(self._remove_preface(data) if self._missing_preface else data)
        except frames.ProtocolError as error:
            log.debug("Closing a gRPC connection: %s", error)
            self.grpc.write(frames.pack_goaway(frames.MAX_31_BITS, frames.PROTOCOL_ERROR))
            WRITE_BATCH.flush()
            self._transport.close()
        finally:
            WRITE_BATCH.flush()

    def _remove_preface(self, data: bytes) -> bytes:
        expected, self._missing_preface = self._missing_preface[: len(data)], self._missing_preface[len(data) :]
        if not data.startswith(expected):
            raise frames.ProtocolError("the client does not speak HTTP/2")
        return data[len(expected) :]

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()
