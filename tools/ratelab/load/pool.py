"""The connection pool of one listener. Pools are independent, so a failing listener does not delay the others."""

import errno
import socket
from abc import ABC, abstractmethod
from collections import deque
from math import inf
from time import time
from typing import Generic, TypeVar

import gevent
import gevent.pool

from ratelab.load.connection import HttpConnection
from ratelab.load.http2_connection import Http2Connection
from ratelab.load.record import Failure, pack_failure
from ratelab.load.recorder import RequestRecorder
from ratelab.load.schedule import ScheduledRequest
from ratelab.load.socket_factory import SocketFactory

MAX_SEND_LAG = 1.0
"""A request that is later than this many seconds is dropped, because it could fall in another window of its limit."""
CONNECT_TIMEOUT = 0.8 * MAX_SEND_LAG
"""Below MAX_SEND_LAG, so that the requests of an unreachable listener are recorded as errors and not as dropped."""
DISCARD_BATCH_SECONDS = 0.005
INITIAL_CONNECT_TIMEOUT = 5.0
CONNECTS_PER_STEP, STEP_SECONDS = 16, 0.002
REUSE_AVERAGE_STEPS = 50
MAX_PENDING_CONNECTS = 512
LOCAL_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


Connection = TypeVar("Connection", HttpConnection, Http2Connection)


class ConnectionPool(ABC, Generic[Connection]):
    def __init__(self, url: str, alpn_protocol: str, max_size: int, recorder: RequestRecorder) -> None:
        self.url = url
        self.start_time = inf
        """The wall time at which the schedule starts."""
        self.connections: set[Connection] = set()
        self.connect_error: OSError | None = None
        """The error of the last connection attempt, if it failed."""
        self._max_size, self._recorder = max_size, recorder
        self._socket_factory = SocketFactory(url, alpn_protocol)
        self._queue: deque[ScheduledRequest] = deque()
        self._reuse_count = 0  # queued requests that got an existing connection
        self._dropped_count = 0
        self._pending_connects = gevent.pool.Group()
        self._grower: gevent.Greenlet[[], None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._queue) or any(connection.is_busy for connection in self.connections)

    def open_connections(self, count: int) -> None:
        """Open connections before the schedule starts. Stops at the first error."""

        def open_unless_failed(_: int) -> None:
            if not self.connect_error:
                self._open_connection(INITIAL_CONNECT_TIMEOUT)

        gevent.pool.Pool(CONNECTS_PER_STEP).map(open_unless_failed, range(min(count, self._max_size)))

    @abstractmethod
    def send_request(self, request: ScheduledRequest) -> None:
        """Send it on a connection that has capacity, or else queue it."""

    @abstractmethod
    def _create_connection(self, sock: socket.socket) -> Connection: ...

    @abstractmethod
    def _release_connection(self, connection: Connection) -> None:
        """Give queued requests to a connection that has capacity."""

    def _enqueue_request(self, request: ScheduledRequest) -> None:
        self._queue.append(request)
        if not self._grower:
            self._grower = gevent.spawn(self._grow_pool)

    def expire_requests(self, sent_before: float) -> None:
        self._discard_queued(time() - self.start_time - MAX_SEND_LAG)
        for connection in list(self.connections):
            connection.expire_requests(sent_before)

    def close(self) -> None:
        self._discard_queued(inf)
        self._pending_connects.kill()
        for connection in list(self.connections):
            connection.close(Failure.TIMEOUT)

    def _dequeue_request(self) -> ScheduledRequest | None:
        if self._queue[0][1] < (cutoff := time() - self.start_time - MAX_SEND_LAG):
            self._discard_queued(cutoff + DISCARD_BATCH_SECONDS)
        self._reuse_count += 1
        return self._queue.popleft() if self._queue else None

    def _discard_queued(self, planned_before: float) -> None:
        """Record queued requests as errors if the listener is unreachable, and otherwise as dropped."""
        is_unreachable = self.connect_error is not None and self.connect_error.errno not in LOCAL_RESOURCE_ERRORS
        queue, requests = self._queue, []
        while queue and queue[0][1] < planned_before:
            requests.append(queue.popleft())
        if is_unreachable:
            for request in requests:
                planned_at = self.start_time + request[1]
                self._recorder.add_record(request, planned_at, time(), pack_failure(Failure.UNREACHABLE))
        elif requests:
            self._recorder.add_dropped(requests)
            self._dropped_count += len(requests)

    def _grow_pool(self) -> None:
        """Open connections while requests are queued.

        Reused connections count towards each step, because a burst of new connections after a stall would overload
        a listener that is near its capacity.
        """
        reuse_counts: deque[int] = deque(maxlen=REUSE_AVERAGE_STEPS)
        while self._queue:
            step_size = max(1, CONNECTS_PER_STEP - sum(reuse_counts) // max(1, len(reuse_counts)))
            max_pending = 1 if self.connect_error else MAX_PENDING_CONNECTS
            needed = min(len(self._queue), max_pending, self._max_size - len(self.connections))
            for _ in range(min(step_size, needed - len(self._pending_connects))):
                self._pending_connects.spawn(self._open_connection, CONNECT_TIMEOUT)
            initial_count = self._reuse_count
            gevent.sleep(STEP_SECONDS)
            reuse_counts.append(self._reuse_count - initial_count)

    def _open_connection(self, timeout: float) -> None:
        try:
            sock = self._socket_factory.create_socket(timeout)
        except OSError as error:
            self.connect_error = error
            if not self.connections:  # otherwise a queued request may still get a connection that becomes idle
                self._discard_queued(inf)
            return
        connection = self._create_connection(sock)
        self.connect_error = None
        self.connections.add(connection)
        self._reuse_count -= 1
        self._release_connection(connection)
