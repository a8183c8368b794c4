"""The requests and results of HTTP/2 streams: HTTP, gRPC, and direct calls to a limiter."""

from functools import lru_cache
from urllib.parse import SplitResult

from ratelab.http2.headers import Headers, encode_headers, encode_string
from ratelab.load.plan import CLIENT_PLACEHOLDER, LoadPlan
from ratelab.load.record import ABSENT, RESULT, Failure, ResponseMarker
from ratelab.load.request import REQUEST_ID_HEADER
from ratelab.load.response import LOCAL_BODY, PolicyTable, pack_response

MAX_CACHED_REQUESTS, MAX_CACHED_BODY_LENGTH = 65536, 1024

_REQUEST_ID_NAME = b"\0" + encode_string(REQUEST_ID_HEADER.encode())
_PLACEHOLDER = CLIENT_PLACEHOLDER.encode()
_SHOULD_RATE_LIMIT = b"/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
_OMITTED_HEADERS = (b"host", b"keep-alive", b"proxy-connection", b"upgrade", b"te", b"content-length")
_GRPC_HEADERS = encode_headers([(b"te", b"trailers")])
_GRPC_PREFIX_SIZE = 5
_OVER_LIMIT = 2


class Http2Codec:
    max_body_bytes = len(LOCAL_BODY)
    """How much of a response body `pack_result` needs."""

    def __init__(self, plan: LoadPlan, url: SplitResult, policies: PolicyTable) -> None:
        self._policies, self._is_grpc = policies, plan.protocol == "grpc"
        self._scheme = encode_headers([(b":scheme", url.scheme.encode())])
        self._renderers = [template.build_renderer(url.netloc) for template in plan.templates]
        self._has_request_ids = plan.request_ids
        has_small_bodies = all(len(template.body) <= MAX_CACHED_BODY_LENGTH for template in plan.templates)
        cache_size = MAX_CACHED_REQUESTS // len(plan.listeners) if has_small_bodies else 0
        self._get_request = lru_cache(cache_size)(self._convert_request)

    def render_request(self, number: int, class_index: int, client: int) -> tuple[bytes, bytes]:
        """Return the header block and the body."""
        if not self._has_request_ids:
            return self._get_request(class_index, client)
        block, body = self._get_request(class_index, client)
        return block + _REQUEST_ID_NAME + encode_string(b"%d" % number), body

    def pack_result(self, headers: Headers, body: bytes) -> bytes:
        return pack_response(int(headers[b":status"]), headers, body[: self.max_body_bytes], self._policies)

    def _convert_request(self, class_index: int, client: int) -> tuple[bytes, bytes]:
        """Converts the HTTP/1.1 form, so that both protocols send the same request."""
        head, _, body = self._renderers[class_index](0, client).partition(b"\r\n\r\n")
        request_line, *lines = head.split(b"\r\n")
        host_line = lines[0] if lines[0][:5] == b"host:" else next(line for line in lines if line[:5] == b"host:")
        block = self._scheme + _encode_pseudo_headers(request_line, host_line) + b"".join(map(_encode_line, lines))
        if self._is_grpc:
            return block + _GRPC_HEADERS, _frame_message(body)
        return block + encode_headers([(b"content-length", b"%d" % len(body))]) if body else block, body


class LimiterCodec(Http2Codec):
    """Sends `plan.limiter_requests`. The status is 200 or 429 by the first descriptor's code, or 503 for an error."""

    max_body_bytes = 2**22

    def __init__(self, plan: LoadPlan, url: SplitResult, policies: PolicyTable) -> None:
        headers = {b":method": b"POST", b":scheme": url.scheme.encode(), b":path": _SHOULD_RATE_LIMIT}
        headers |= {b":authority": url.netloc.encode(), b"content-type": b"application/grpc"}
        self._block = encode_headers(headers.items()) + _GRPC_HEADERS
        self._bodies = [_frame_message(bytes.fromhex(text)) for text in plan.limiter_requests]

    def render_request(self, number: int, class_index: int, client: int) -> tuple[bytes, bytes]:
        # The number is as long as the placeholder, so the lengths in the message stay valid.
        return self._block, self._bodies[class_index].replace(_PLACEHOLDER, b"%08d" % client)

    def pack_result(self, headers: Headers, body: bytes) -> bytes:
        return _pack_decision(body)


@lru_cache(maxsize=4096)
def _encode_pseudo_headers(request_line: bytes, host_line: bytes) -> bytes:
    method, path, _ = request_line.split(b" ")
    return encode_headers([(b":method", method), (b":path", path), (b":authority", host_line[5:].strip())])


@lru_cache(maxsize=65536)
def _encode_line(line: bytes) -> bytes:
    name, _, value = line.partition(b":")
    return b"" if name in _OMITTED_HEADERS else encode_headers([(name, value.strip(b" \t"))])


def _frame_message(message: bytes) -> bytes:
    return len(message).to_bytes(_GRPC_PREFIX_SIZE) + message  # the first byte, 0, means uncompressed


@lru_cache(maxsize=4096)
def _pack_decision(body: bytes) -> bytes:
    try:
        status = _read_fields(_read_fields(body[_GRPC_PREFIX_SIZE:])[1][2])
        code, limit = status[0][1], _read_fields(status[1][2])[0].get(1, 0) if 2 in status[1] else ABSENT
    except LookupError:
        return RESULT.pack(503, Failure.NONE, ResponseMarker.GRPC_ERROR, ABSENT, ABSENT, ABSENT, 0)
    return RESULT.pack(429 if code == _OVER_LIMIT else 200, Failure.NONE, 0, limit, status[0].get(3, 0), ABSENT, 0)


def _read_fields(message: bytes) -> tuple[dict[int, int], dict[int, bytes]]:
    """The first integer or string of each protobuf field number. Load hosts have no protobuf library."""
    integers: dict[int, int] = {}
    strings: dict[int, bytes] = {}
    position = 0
    while position < len(message):
        tag, value, shift = message[position], 0, 0
        while True:
            byte, position = message[position + 1], position + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                break
        position += 1
        if tag & 7:
            strings.setdefault(tag >> 3, message[position : (position := position + value)])
        else:
            integers.setdefault(tag >> 3, value)
    return integers, strings
