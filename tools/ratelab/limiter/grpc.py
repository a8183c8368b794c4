"""One gRPC connection: Envoy's rate limit API and the health service."""

import struct
import zlib
from collections.abc import Callable
from functools import partial
from time import perf_counter
from urllib.parse import quote

from google.protobuf.message import DecodeError

from ratelab.http2 import frames
from ratelab.http2.endpoint import Http2Endpoint
from ratelab.http2.frames import END_HEADERS, END_STREAM, HEADERS, pack_frame_header, pack_headers
from ratelab.http2.headers import Headers, encode_headers
from ratelab.limiter.messages_pb2 import HealthCheckRequest, HealthCheckResponse
from ratelab.limiter.requests import MAX_MESSAGE_BYTES, SHOULD_RATE_LIMIT, BadRequestError
from ratelab.limiter.service import RateLimitService
from ratelab.limiter.status import get_health

HEALTH_CHECK, HEALTH_WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
OK, INVALID_ARGUMENT, NOT_FOUND, UNIMPLEMENTED, UNAVAILABLE = b"0", b"3", b"5", b"12", b"14"
MAX_STREAMS = 16384

_PREFIX = struct.Struct(">BI")  # a message's compression flag and length
_pack_prefix, _PREFIX_SIZE = _PREFIX.pack, _PREFIX.size
_SHOULD_RATE_LIMIT_PATH = SHOULD_RATE_LIMIT.encode()
_RESPONSE_HEADERS = encode_headers([(b":status", b"200"), (b"content-type", b"application/grpc")])
_OK_TRAILERS = encode_headers([(b"grpc-status", OK)])
_HEADERS_FRAME, _TRAILERS_FRAME = (len(block) << 8 | HEADERS for block in (_RESPONSE_HEADERS, _OK_TRAILERS))


class GrpcConnection(Http2Endpoint[Headers]):
    """A cancelled request costs no more than another, so there is no limit on the rate of stream resets."""

    def __init__(self, service: RateLimitService, write: Callable[[bytes], None]) -> None:
        super().__init__(write, {b":path", b"grpc-encoding"})
        self.reported_health: bool | None = None
        """The result of the last health check on this connection."""
        self._service = service
        self._bodies: dict[int, bytearray] = {}  # of the requests that span several frames
        self._received_messages: dict[int, bytes] = {}
        self._watched_statuses: dict[int, str] = {}
        # Without a dynamic table, headers that vary, such as those of tracing, are skipped without being decoded.
        self.send_settings({frames.HEADER_TABLE_SIZE: 0, frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS})

    def receive_bytes(self, data: bytes) -> None:
        """Decide after the whole read, so that a request that timed out during a stall consumes no quota."""
        super().receive_bytes(data)
        messages, self._received_messages, start_time = self._received_messages, {}, perf_counter()
        for stream_id, message in messages.items():
            self._service.handle_request(message, partial(self._send_decision, stream_id, start_time))

    def handle_headers(self, stream_id: int, headers: Headers, is_end: int) -> None:
        if len(self.streams) >= MAX_STREAMS:
            self.reset_stream(stream_id, frames.REFUSED_STREAM)
            return
        self.streams.setdefault(stream_id, headers)
        if is_end:
            self.handle_data(stream_id, b"", is_end)

    def handle_data(self, stream_id: int, data: bytes, is_end: int) -> None:
        if (headers := self.streams.get(stream_id)) is None:
            return
        if not is_end or stream_id in self._bodies:
            body = self._bodies.setdefault(stream_id, bytearray())
            if len(body) <= MAX_MESSAGE_BYTES + _PREFIX_SIZE:
                body += data
            if not is_end:
                return
            data = bytes(self._bodies.pop(stream_id))
        message: bytes | None = data[_PREFIX_SIZE:]
        if not 0 <= (size := len(data) - _PREFIX_SIZE) <= MAX_MESSAGE_BYTES or data[:5] != _pack_prefix(0, size):
            message = _decompress_message(data) if headers.get(b"grpc-encoding") == b"gzip" else None
        if message is None:
            detail = f"expected one message of at most {MAX_MESSAGE_BYTES} bytes, uncompressed or in gzip"
            self._send_status(stream_id, INVALID_ARGUMENT, detail)
        elif (path := headers.get(b":path", b"")) == _SHOULD_RATE_LIMIT_PATH:
            self._received_messages[stream_id] = message
        else:
            self._handle_health(stream_id, path.decode(errors="replace"), message)

    def handle_reset(self, stream_id: int, error_code: int) -> None:
        for states in (self.streams, self._bodies, self._received_messages, self._watched_statuses):
            states.pop(stream_id, None)

    def update_watches(self) -> None:
        """Send the health status to each Watch stream that has an older one."""
        for stream_id, last_status in self._watched_statuses.items():
            if last_status != "SERVICE_UNKNOWN" and last_status != (status := self._get_status()):
                self._watched_statuses[stream_id] = status
                self.queue_data(stream_id, _add_prefix(_encode_health(status)))

    def end_watches(self) -> None:
        for stream_id in list(self._watched_statuses):
            self.reset_stream(stream_id, frames.CANCEL)
            self.handle_reset(stream_id, frames.CANCEL)

    def _send_decision(self, stream_id: int, start_time: float, result: bytes | Exception) -> None:
        self._service.response_time.observe(perf_counter() - start_time)
        if isinstance(result, bytes):
            self._send_message(stream_id, result)
        else:
            status = INVALID_ARGUMENT if isinstance(result, BadRequestError) else UNAVAILABLE
            self._send_status(stream_id, status, str(result))

    def _send_message(self, stream_id: int, message: bytes) -> None:
        if self.streams.pop(stream_id, None) is not None:  # or else the client cancelled the request
            head = pack_frame_header(_HEADERS_FRAME, END_HEADERS, stream_id) + _RESPONSE_HEADERS
            tail = pack_frame_header(_TRAILERS_FRAME, END_HEADERS | END_STREAM, stream_id) + _OK_TRAILERS
            self.send_body(stream_id, head, _pack_prefix(0, len(message)) + message, 0, tail)

    def _send_status(self, stream_id: int, status: bytes, detail: str) -> None:
        if self.streams.pop(stream_id, None) is not None:
            trailers = [(b"grpc-status", status), (b"grpc-message", quote(detail.strip()[:1000], safe=" :,").encode())]
            self.write(pack_headers(stream_id, _RESPONSE_HEADERS + encode_headers(trailers), END_STREAM))

    def _get_status(self) -> str:
        return "SERVING" if get_health(self._service).is_serving else "NOT_SERVING"

    def _handle_health(self, stream_id: int, path: str, message: bytes) -> None:
        if path not in (HEALTH_CHECK, HEALTH_WATCH):
            return self._send_status(stream_id, UNIMPLEMENTED, f"unknown method {path}")
        try:
            service_name = HealthCheckRequest.FromString(message).service
        except DecodeError as error:
            return self._send_status(stream_id, INVALID_ARGUMENT, str(error))
        status = self._get_status() if service_name in ("", "ratelimit") else "SERVICE_UNKNOWN"
        if path == HEALTH_WATCH:
            self._watched_statuses[stream_id] = status
            self.write(pack_headers(stream_id, _RESPONSE_HEADERS))
            return self.queue_data(stream_id, _add_prefix(_encode_health(status)))
        if status == "SERVICE_UNKNOWN":
            return self._send_status(stream_id, NOT_FOUND, f"unknown service {service_name:.200}; expected ratelimit")
        self.reported_health = status == "SERVING"
        return self._send_message(stream_id, _encode_health(status))


def _encode_health(status: str) -> bytes:
    return HealthCheckResponse(status=status).SerializeToString()


def _add_prefix(message: bytes) -> bytes:
    return _pack_prefix(0, len(message)) + message


def _decompress_message(body: bytes) -> bytes | None:
    if len(body) < _PREFIX_SIZE or not body.startswith(_pack_prefix(1, len(body) - _PREFIX_SIZE)):
        return None
    decompressor = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        message = decompressor.decompress(body[_PREFIX_SIZE:], MAX_MESSAGE_BYTES)
    except zlib.error:
        return None
    return message if decompressor.eof else None
