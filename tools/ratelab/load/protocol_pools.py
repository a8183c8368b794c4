"""How each protocol assigns requests to connections."""

import socket
from collections import deque

import gevent
from gevent.monkey import get_original

from ratelab.load.connection import HttpConnection, ListenerCodec
from ratelab.load.http2_codec import Http2Codec, LimiterCodec
from ratelab.load.http2_connection import Http2Connection
from ratelab.load.plan import LoadPlan
from ratelab.load.pool import ConnectionPool
from ratelab.load.record import Failure
from ratelab.load.recorder import RequestRecorder
from ratelab.load.response import PolicyTable
from ratelab.load.schedule import ScheduledRequest

SATURATED_POOL_SIZE = 128
SAMPLE_SECONDS = 0.2
MIN_RATE_RATIO = 0.6  # of the rate with all connections, below which the pool grows again
RETRY_SECONDS = 5
POLL_PAUSE_SECONDS = 0.0005
MAX_INITIAL_HTTP2_CONNECTIONS = 8  # several, because a server handles each connection in one thread
MAX_HTTP2_CONNECTIONS = 64

_blocking_sleep = get_original("time", "sleep")


class Http1Pool(ConnectionPool[HttpConnection]):
    def __init__(
        self, url: str, plan: LoadPlan, max_size: int, recorder: RequestRecorder, policies: PolicyTable
    ) -> None:
        super().__init__(url, "http/1.1", max_size, recorder)
        self._codec = ListenerCodec(plan, self._socket_factory.url.netloc, policies)
        self._idle: dict[HttpConnection, None] = {}
        self._saturation_monitor: gevent.Greenlet[[], None] | None = None

    def expire_requests(self, sent_before: float) -> None:
        super().expire_requests(sent_before)
        if self._dropped_count and not self._saturation_monitor:
            self._saturation_monitor = gevent.spawn(self._shrink_while_saturated)

    def _shrink_while_saturated(self) -> None:
        """Once requests are dropped anyway, use few connections if that delivers as many.

        A listener that lacks CPU gets slower with each connection. One that only has a high latency needs them all,
        and gets them back.
        """
        max_size, self._dropped_count = self._max_size, 0
        initial_count = self._count_reuses()
        has_low_latency = initial_count > len(self.connections)
        if self._dropped_count and has_low_latency and len(self.connections) > SATURATED_POOL_SIZE:
            self._max_size = SATURATED_POOL_SIZE
            # A pause before each poll lets one wakeup read many responses. Requests are a second late already.
            pause = gevent.get_hub().loop.prepare()
            pause.start(_blocking_sleep, POLL_PAUSE_SECONDS)
            gevent.sleep(SAMPLE_SECONDS)
            while self._queue and self._count_reuses() >= MIN_RATE_RATIO * initial_count:
                pass
            pause.stop()
            self._max_size = max_size
            gevent.sleep(RETRY_SECONDS)

    def _count_reuses(self) -> int:
        initial_count = self._reuse_count
        gevent.sleep(SAMPLE_SECONDS)
        return self._reuse_count - initial_count

    def send_request(self, request: ScheduledRequest) -> None:
        if self._idle:
            self._idle.popitem()[0].send_request(request)
        else:
            self._enqueue_request(request)

    def _create_connection(self, sock: socket.socket) -> HttpConnection:
        return HttpConnection(sock, self._codec, self._recorder, self._release_connection, self._remove_connection)

    def _release_connection(self, connection: HttpConnection) -> None:
        if not self._queue:
            self._idle[connection] = None
        elif len(self.connections) > self._max_size:
            connection.close(Failure.NONE)
        elif request := self._dequeue_request():
            connection.send_request(request)
        else:
            self._idle[connection] = None

    def _remove_connection(self, connection: HttpConnection) -> None:
        self.connections.remove(connection)
        self._idle.pop(connection, None)


class Http2Pool(ConnectionPool[Http2Connection]):
    def __init__(
        self, url: str, plan: LoadPlan, max_size: int, recorder: RequestRecorder, policies: PolicyTable
    ) -> None:
        super().__init__(url, "h2", min(max_size, MAX_HTTP2_CONNECTIONS), recorder)
        self._codec = (LimiterCodec if plan.limiter_requests else Http2Codec)(plan, self._socket_factory.url, policies)
        self._rotation: deque[Http2Connection] = deque()

    def open_connections(self, count: int) -> None:
        super().open_connections(min(count, MAX_INITIAL_HTTP2_CONNECTIONS))

    def send_request(self, request: ScheduledRequest) -> None:
        """Requests that are due together share a write. The next ones use the next connection."""
        rotation = self._rotation
        if rotation and not self._queue:
            if not rotation[0].output:
                rotation.rotate()
            for _ in range(len(rotation)):
                if len((connection := rotation[0]).streams) < connection.max_streams:
                    connection.send_request(request)
                    return
                rotation.rotate()
        self._enqueue_request(request)

    def _create_connection(self, sock: socket.socket) -> Http2Connection:
        self._rotation.append(
            Http2Connection(sock, self._codec, self._recorder, self._release_connection, self._remove_connection)
        )
        return self._rotation[-1]

    def _release_connection(self, connection: Http2Connection) -> None:
        while self._queue and len(connection.streams) < connection.max_streams and (request := self._dequeue_request()):
            connection.send_request(request)

    def _remove_connection(self, connection: Http2Connection) -> None:
        self.connections.remove(connection)
        self._rotation.remove(connection)
