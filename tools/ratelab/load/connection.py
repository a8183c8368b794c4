"""One HTTP/1.1 connection, driven by a gevent I/O watcher. A greenlet per connection costs more than the request."""

import socket
from collections.abc import Callable
from ssl import SSLWantReadError, SSLWantWriteError
from time import time

import gevent
from gevent.socket import wait_write
from httptools import HttpParserError, HttpParserUpgrade

from ratelab.load.plan import LoadPlan
from ratelab.load.record import Failure, pack_failure
from ratelab.load.recorder import RequestRecorder
from ratelab.load.response import PolicyTable, ResponseParser
from ratelab.load.schedule import ScheduledRequest

READABLE, WRITABLE = 1, 2
READ_SIZE = 16384  # A whole TLS record, so that no data stays buffered where the watcher cannot detect it.
MAX_CACHED_RESPONSES = 256
WOULD_BLOCK = (BlockingIOError, SSLWantReadError, SSLWantWriteError)


class ListenerCodec:
    """The request renderers and response caches of one listener. Each list is indexed by traffic class."""

    def __init__(self, plan: LoadPlan, authority: str, policies: PolicyTable) -> None:
        self.policies = policies
        self.renderers = [template.build_renderer(authority, plan.request_ids) for template in plan.templates]
        self.is_head = [template.method == "HEAD" for template in plan.templates]
        caches: dict[bool, dict[bytes, bytes]] = {True: {}, False: {}}
        self.result_caches = [caches[is_head] for is_head in self.is_head]
        """Packed results by raw response. Under load, most responses repeat byte for byte."""


class HttpConnection:
    """Carries one request at a time, and never retries."""

    def __init__(
        self,
        sock: socket.socket,
        codec: ListenerCodec,
        recorder: RequestRecorder,
        on_idle: Callable[["HttpConnection"], None],
        on_close: Callable[["HttpConnection"], None],
    ) -> None:
        self.request: ScheduledRequest | None = None
        self.sent_at = 0.0
        self._socket, self._codec, self._recorder = sock, codec, recorder
        self._on_idle, self._on_close = on_idle, on_close
        self._response: ResponseParser | None = None
        self._writer: gevent.Greenlet[..., None] | None = None
        self._watcher = gevent.get_hub().loop.io(sock.fileno(), READABLE)
        self._watcher.start(self._read_response)

    @property
    def is_busy(self) -> bool:
        return self.request is not None

    def expire_requests(self, sent_before: float) -> None:
        if self.request and self.sent_at < sent_before:
            self.close(Failure.TIMEOUT)

    def send_request(self, request: ScheduledRequest) -> None:
        number, _, _, class_index, client = self.request = request
        data = self._codec.renderers[class_index](number, client)
        self.sent_at = time()
        try:
            written = self._socket.send(data)
        except WOULD_BLOCK:
            written = 0
        except OSError:
            self.close(Failure.RESET)
            return
        if written < len(data):
            self._writer = gevent.spawn(self._write_remainder, memoryview(data)[written:])

    def close(self, failure: Failure) -> None:
        """A request in flight is recorded with its response headers if they arrived, and otherwise with `failure`."""
        self._watcher.stop()
        self._watcher.close()
        if self._writer is not None:
            # The socket must outlive the watcher that the writer waits on.
            self._writer.link(lambda _: self._socket.close())
            self._writer.kill(block=False)
        else:
            self._socket.close()
        if self.request:
            response = self._response
            result = response.pack_result(self._codec.policies) if response and response.status else None
            self._recorder.add_record(self.request, self.sent_at, time(), result or pack_failure(failure))
        self._on_close(self)

    def _write_remainder(self, remainder: memoryview) -> None:
        while remainder:
            wait_write(self._socket.fileno())
            try:
                remainder = remainder[self._socket.send(remainder) :]
            except WOULD_BLOCK:
                continue
            except OSError:
                return  # The reader gets the same error, after any response that preceded it.
        self._writer = None

    def _read_response(self) -> None:
        try:
            data = self._socket.recv(READ_SIZE)
        except WOULD_BLOCK:
            return
        except OSError:
            data = b""
        request, codec = self.request, self._codec
        if not data or not request:
            self.close(Failure.RESET)
            return
        cache = codec.result_caches[request[3]] if self._response is None and self._writer is None else {}
        if result := cache.get(data) or self._parse_response(data, codec.is_head[request[3]], cache):
            self.request = None
            self._recorder.add_record(request, self.sent_at, time(), result)
            self._on_idle(self)

    def _parse_response(self, data: bytes, is_head: bool, cache: dict[bytes, bytes]) -> bytes | None:
        """Return the packed result if the response is complete and the connection is reusable."""
        response = self._response = self._response or ResponseParser(is_head)
        try:
            response.parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.close(Failure.RESET)
            return None
        if not response.complete:
            return None
        if not response.keep_alive or self._writer is not None:
            self.close(Failure.NONE)
            return None
        self._response = None
        if len(cache) >= MAX_CACHED_RESPONSES:
            cache.clear()
        cache[data] = result = response.pack_result(self._codec.policies)
        return result
