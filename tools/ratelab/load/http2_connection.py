"""One HTTP/2 connection, driven by gevent I/O watchers."""

import socket
from collections.abc import Callable
from itertools import takewhile
from time import time

import gevent

from ratelab.http2 import frames
from ratelab.http2.endpoint import Http2Endpoint
from ratelab.http2.frames import END_STREAM, pack_headers
from ratelab.http2.headers import Headers
from ratelab.load.connection import READABLE, WOULD_BLOCK, WRITABLE
from ratelab.load.http2_codec import Http2Codec
from ratelab.load.record import Failure, pack_failure
from ratelab.load.recorder import RequestRecorder
from ratelab.load.response import RECORDED_HEADERS
from ratelab.load.schedule import ScheduledRequest

READ_SIZE = 2**16
INITIAL_MAX_STREAMS, MAX_STREAMS = 100, 1024  # before the server's settings arrive, and after


class _Stream:
    __slots__ = ("body", "headers", "request", "sent_at")

    def __init__(self, request: ScheduledRequest) -> None:
        self.request, self.sent_at, self.body = request, time(), b""
        self.headers: Headers | None = None


class Http2Connection(Http2Endpoint[_Stream]):
    """Carries many requests at a time, and never retries. Those of one event loop iteration are written together."""

    def __init__(
        self,
        sock: socket.socket,
        codec: Http2Codec,
        recorder: RequestRecorder,
        on_capacity: Callable[["Http2Connection"], None],
        on_close: Callable[["Http2Connection"], None],
    ) -> None:
        super().__init__(self._buffer_output, RECORDED_HEADERS)
        self.max_streams = INITIAL_MAX_STREAMS
        """0 once the connection accepts no more requests."""
        self.output = bytearray()
        self._socket, self._codec, self._recorder = sock, codec, recorder
        self._on_capacity, self._on_close = on_capacity, on_close
        self._next_stream_id, self._received_at, self._is_closed = 1, time(), False
        self._loop = gevent.get_hub().loop
        self._reader, self._writer = (self._loop.io(sock.fileno(), event) for event in (READABLE, WRITABLE))
        self._reader.start(self._read_frames)
        self.write(frames.PREFACE)
        self.send_settings({frames.ENABLE_PUSH: 0})

    @property
    def is_busy(self) -> bool:
        return bool(self.streams)

    def send_request(self, request: ScheduledRequest) -> None:
        block, body = self._codec.render_request(request[0], request[3], request[4])
        stream_id = self._next_stream_id
        self._next_stream_id += 2
        self.streams[stream_id] = _Stream(request)
        if body:
            self.send_body(stream_id, pack_headers(stream_id, block), body, END_STREAM)
        else:
            self.write(pack_headers(stream_id, block, END_STREAM))

    def expire_requests(self, sent_before: float) -> None:
        for stream_id, stream in list(takewhile(lambda item: item[1].sent_at < sent_before, self.streams.items())):
            if self._received_at < stream.sent_at:  # the connection may be dead
                self.max_streams = 0
            self.reset_stream(stream_id, frames.CANCEL)
            self._finish_stream(stream_id, Failure.TIMEOUT)
        self._report_capacity()

    def close(self, failure: Failure) -> None:
        if not self._is_closed:
            self._is_closed, self.max_streams = True, 0
            for watcher in (self._reader, self._writer):
                watcher.stop()
                watcher.close()
            self._socket.close()
            for stream_id in list(self.streams):
                self._finish_stream(stream_id, failure)
            self._on_close(self)

    def handle_headers(self, stream_id: int, headers: Headers, is_end: int) -> None:
        if (stream := self.streams.get(stream_id)) and stream.headers is None:
            status = headers.get(b":status", b"")
            if not (len(status) == 3 and status.isdigit()):
                raise frames.ProtocolError(f"the status is {status!r}")
            stream.headers = headers if status >= b"200" else None  # a 1xx response is interim
        if is_end:
            self._finish_stream(stream_id, Failure.RESET)

    def handle_data(self, stream_id: int, data: bytes, is_end: int) -> None:
        if (stream := self.streams.get(stream_id)) and len(stream.body) < self._codec.max_body_bytes:
            stream.body += data
        if is_end:
            self._finish_stream(stream_id, Failure.RESET)

    def handle_reset(self, stream_id: int, error_code: int) -> None:
        self._finish_stream(stream_id, Failure.UNREACHABLE if error_code == frames.REFUSED_STREAM else Failure.RESET)

    def handle_goaway(self, last_stream_id: int) -> None:
        self.max_streams = 0
        for stream_id in [stream_id for stream_id in self.streams if stream_id > last_stream_id]:
            self._finish_stream(stream_id, Failure.UNREACHABLE)

    def handle_settings(self) -> None:
        if self.max_streams:
            self.max_streams = min(self.peer_settings.get(frames.MAX_CONCURRENT_STREAMS, MAX_STREAMS), MAX_STREAMS)

    def _finish_stream(self, stream_id: int, failure: Failure) -> None:
        """A request is recorded with its response headers if they arrived, and otherwise with `failure`."""
        if stream := self.streams.pop(stream_id, None):
            result = self._codec.pack_result(stream.headers, stream.body) if stream.headers else pack_failure(failure)
            self._recorder.add_record(stream.request, stream.sent_at, time(), result)

    def _report_capacity(self) -> None:
        if self.max_streams:
            self._on_capacity(self)
        elif not self.streams:
            self.close(Failure.NONE)

    def _buffer_output(self, data: bytes) -> None:
        if not self.output:
            self._loop.run_callback(self._write_output)
        self.output += data

    def _write_output(self) -> None:
        if self._is_closed:
            return
        try:
            del self.output[: self._socket.send(self.output) if self.output else 0]
        except WOULD_BLOCK:
            pass
        except OSError:
            self.output.clear()  # The reader gets the same error, after any response that preceded it.
        if self.output:
            self._writer.start(self._write_output)
        else:
            self._writer.stop()

    def _read_frames(self) -> None:
        try:
            if not (data := self._socket.recv(READ_SIZE)):
                raise ConnectionResetError
            self._received_at = time()
            self.receive_bytes(data)
        except WOULD_BLOCK:
            pass
        except (OSError, frames.ProtocolError):
            self.close(Failure.RESET)
        else:
            self._report_capacity()
