"""Parses a response into the result fields of its record."""

import re
import zlib
from collections.abc import Mapping

from httptools import HttpResponseParser

from ratelab.load.record import ABSENT, RESULT, Failure, ResponseMarker

MAX_POLICIES = 1024
LOCAL_BODY = b"local_rate_limited"
MARKERS = {
    b"x-envoy-ratelimited": int(ResponseMarker.RATELIMITED),
    b"x-local-rate-limit": int(ResponseMarker.LOCAL),
    b"x-envoy-upstream-service-time": int(ResponseMarker.UPSTREAM),
}
RECORDED_HEADERS = {*MARKERS, b":status", b"content-length", b"grpc-status", b"grpc-message"}
RECORDED_HEADERS |= {b"x-ratelimit-" + name for name in (b"limit", b"policy", b"remaining", b"reset")}
_LEADING_NUMBER = re.compile(rb"\d{1,18}(?!\d)")


class PolicyTable(dict[int, str]):
    """The distinct values of `x-ratelimit-limit`, keyed by CRC-32 so that all workers use the same codes."""

    def add_policy(self, header: bytes) -> int:
        code = zlib.crc32(header)
        if code and code not in self and len(self) < MAX_POLICIES:
            self[code] = header[:1024].decode(errors="replace")
        return code


class ResponseParser:
    """Parses one response incrementally. The `on_` methods are httptools callbacks."""

    def __init__(self, is_head: bool) -> None:
        self.is_head = is_head
        self.parser = HttpResponseParser(self)
        self.headers: dict[bytes, bytes] = {}
        self.body = b""
        self.status = 0
        self.complete = False
        self.keep_alive = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.setdefault(name.lower(), value)  # The global limit's headers precede a local limit's.

    def on_headers_complete(self) -> None:
        status = self.parser.get_status_code()
        if status >= 200:  # A 1xx response is interim, and the final one follows.
            self.status = status
            self.keep_alive = self.parser.should_keep_alive()
            self.complete = self.is_head

    def on_body(self, part: bytes) -> None:
        self.body = (self.body + part)[: len(LOCAL_BODY)]

    def on_message_complete(self) -> None:
        self.complete = self.status != 0

    def pack_result(self, policies: PolicyTable) -> bytes:
        return pack_response(self.status, self.headers, self.body, policies)


def pack_response(status: int, headers: Mapping[bytes, bytes], body: bytes, policies: PolicyTable) -> bytes:
    """`body` is cut to the length of LOCAL_BODY."""
    flags = int(ResponseMarker.LOCAL) if LOCAL_BODY in (body, headers.get(b"grpc-message")) else 0
    # A response to HEAD has no body, but has its content-length.
    if not body and headers.get(b"content-length", b"0") == b"0":
        flags |= int(ResponseMarker.EMPTY)
    if headers.get(b"grpc-status", b"0") != b"0":
        flags |= int(ResponseMarker.GRPC_ERROR)
    for name in MARKERS.keys() & headers.keys():
        flags |= MARKERS[name]
    policy = headers.get(b"x-ratelimit-limit", b"")
    if window := headers.get(b"x-ratelimit-policy"):  # Describes a window that has no Envoy unit.
        policy += b", " + window
    if b";w=" not in policy:  # Any limit headers come from a local limit or from the API.
        return RESULT.pack(status, Failure.NONE, flags, ABSENT, ABSENT, ABSENT, 0)
    remaining = _parse_leading_number(headers.get(b"x-ratelimit-remaining", b""))
    reset = _parse_leading_number(headers.get(b"x-ratelimit-reset", b""))
    return RESULT.pack(
        status,
        Failure.NONE,
        flags,
        _parse_leading_number(policy),
        remaining,
        reset,
        policies.add_policy(policy),
    )


def _parse_leading_number(header: bytes) -> int:
    match = _LEADING_NUMBER.match(header)
    return int(match[0]) if match else ABSENT
