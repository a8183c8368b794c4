"""One relayed connection: a socket to the client, and a socket to the server."""

import asyncio
import heapq
import itertools
import socket
import struct
import time
from collections.abc import Iterator
from typing import cast

from ratelab.relay.impairment import Impairment, identify_client

_MAX_QUEUE_LENGTH = 10_000
_HANDSHAKE_CHUNK_COUNT = 3
_PREFACE_SIZE, _FRAME_HEADER_SIZE = 24, 9
_HEADER_FRAME_TYPES = (1, 9)  # HEADERS and CONTINUATION share compression state, so they cannot be reordered.
_END_OF_STREAM = b""


class Endpoint(asyncio.Protocol):
    """Forwards what it receives to its peer, when that is due and the link is not partitioned."""

    peer: "Endpoint"

    def __init__(self) -> None:
        self.transport: asyncio.Transport | None = None
        self.is_partitioned = False
        self._queue: list[tuple[float, int, bytes]] = []
        self._sequence = itertools.count()
        self._last_due_time = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer.forward_due_data()

    def data_received(self, data: bytes) -> None:
        self.enqueue_data(data, 0)
        self.forward_due_data()

    def connection_lost(self, error: Exception | None) -> None:
        self.enqueue_data(_END_OF_STREAM, 0)
        self.forward_due_data()

    def enqueue_data(self, data: bytes, due_time: float, may_overtake: bool = False) -> None:
        self._last_due_time = max(self._last_due_time, due_time)
        heapq.heappush(self._queue, (due_time if may_overtake else self._last_due_time, next(self._sequence), data))
        if len(self._queue) == _MAX_QUEUE_LENGTH and self.transport and not self.transport.is_closing():
            self.transport.pause_reading()

    def release_data(self) -> None:
        self._queue, self._last_due_time = sorted((0.0, number, data) for _, number, data in self._queue), 0
        self.forward_due_data()

    def forward_due_data(self) -> None:
        if self._timer:
            self._timer.cancel()
        destination, now, due = self.peer.transport, time.monotonic(), []
        if self.is_partitioned or not destination:
            return
        was_full = len(self._queue) >= _MAX_QUEUE_LENGTH
        while self._queue and self._queue[0][0] <= now:
            due.append(heapq.heappop(self._queue)[2])
        if due and not destination.is_closing():
            destination.write(b"".join(due))
            if due[-1] == _END_OF_STREAM:
                destination.close()
        if was_full and len(self._queue) < _MAX_QUEUE_LENGTH and self.transport and not self.transport.is_closing():
            self.transport.resume_reading()
        if self._queue:
            remaining = max(self._queue[0][0] - now, 0.001)
            self._timer = asyncio.get_running_loop().call_later(remaining, self.forward_due_data)

    def send_reset(self) -> None:
        if self.transport and not self.transport.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self.transport.abort()


class ClientEndpoint(Endpoint):
    """Only what the client sends is delayed. A subclass knows how its protocol separates requests."""

    def __init__(self, client: str, impairments: dict[str, Impairment]) -> None:
        super().__init__()
        self.client, self._impairments = client, impairments
        self.peer = Endpoint()
        self.peer.peer = self
        self.apply_impairments()

    def is_affected(self, impairment: Impairment) -> bool:
        return impairment.clients is None or self.client in impairment.clients

    def apply_impairments(self) -> None:
        active = list(filter(self.is_affected, self._impairments.values()))
        self.slowdowns = [impairment for impairment in active if impairment.delay]
        for endpoint in (self, self.peer):
            endpoint.is_partitioned = any(impairment.action == "partition" for impairment in active)
            if self.slowdowns:
                endpoint.forward_due_data()
            else:
                endpoint.release_data()


class RedisEndpoint(ClientEndpoint):
    _chunk_count = 0

    def data_received(self, data: bytes) -> None:
        self._chunk_count += 1
        if self._chunk_count <= _HANDSHAKE_CHUNK_COUNT and (client := identify_client(data)):
            self.client = client
            self.apply_impairments()
        now = time.monotonic()
        self.enqueue_data(data, now + sum(slowdown.get_delay_at(now) for slowdown in self.slowdowns))
        self.forward_due_data()


class Http2Endpoint(ClientEndpoint):
    """Delays single streams. Delaying a share of the bytes would hold up every request behind them."""

    _incomplete_frame, _has_preface = b"", False

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        link_delay = sum(slowdown.delay for slowdown in self.slowdowns if slowdown.is_uniform)
        tails = [slowdown for slowdown in self.slowdowns if not slowdown.is_uniform]
        for stream_id, frame in self._split_frames(self._incomplete_frame + data):
            stream_delay = sum(tail.get_request_delay(stream_id // 2) for tail in tails) if stream_id else 0
            self.enqueue_data(frame, now + link_delay + stream_delay, may_overtake=bool(tails))
        self.forward_due_data()

    def _split_frames(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """The stream id is 0 for a frame that cannot be delayed alone."""
        start = 0
        if not self._has_preface and len(data) >= _PREFACE_SIZE:
            self._has_preface, start = True, _PREFACE_SIZE
            yield 0, data[:start]
        while self._has_preface and (
            end := start + _FRAME_HEADER_SIZE + int.from_bytes(data[start : start + 3])
        ) <= len(data):
            frame, start = data[start:end], end
            yield 0 if frame[3] in _HEADER_FRAME_TYPES else int.from_bytes(frame[5:_FRAME_HEADER_SIZE]), frame
        self._incomplete_frame = data[start:]
