"""Serializes the responses of the echo API. All are HTTP/1.1, on which Envoy can also carry gRPC."""

import json
from collections.abc import Mapping

from ratelab.echo import AUTH_HEADER, RESPONSE_HEADER
from ratelab.echo.auth_pb2 import CheckResponse

_GRPC = b"application/grpc"
_AUTH_HEADER, _RESPONSE_HEADER = AUTH_HEADER.encode(), RESPONSE_HEADER.encode()


def format_response(body: bytes, headers: Mapping[str, object]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
    return b"HTTP/1.1 200 OK\r\n%scontent-length: %d\r\n\r\n%s" % (lines, len(body), body)


def format_grpc_response(message: bytes) -> bytes:
    frame = b"\0" + len(message).to_bytes(4) + message
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\ntransfer-encoding: chunked\r\n\r\n" % _GRPC
    return b"%s%x\r\n%s\r\n0\r\ngrpc-status: 0\r\n\r\n" % (head, len(frame), frame)


_OK = format_response(b"ok\n", {"content-type": "text/plain"})


def format_api_response(headers: Mapping[bytes, bytes]) -> bytes:
    is_grpc = headers.get(b"content-type", b"").startswith(_GRPC)
    if not (is_grpc or _RESPONSE_HEADER in headers):
        return _OK
    settings = json.loads(headers.get(_RESPONSE_HEADER, b"{}"))
    defaults = {"content-type": _GRPC.decode(), "grpc-status": 0} if is_grpc else {"content-type": "text/plain"}
    return format_response(settings.get("body", "").encode(), defaults | settings.get("headers", {}))


def format_auth_response(headers: Mapping[bytes, bytes]) -> bytes:
    """Allows the request. Over HTTP, the metadata goes into headers, for `dynamic_metadata_from_headers`."""
    settings = json.loads(headers.get(_AUTH_HEADER, b"{}"))
    added_headers, metadata = settings.get("headers", {}), settings.get("metadata", {})
    if headers.get(b"content-type") != _GRPC:
        return format_response(b"", metadata | added_headers)
    options = [{"header": {"key": key, "value": value}} for key, value in added_headers.items()]
    return format_grpc_response(
        CheckResponse(ok_response={"headers": options}, dynamic_metadata=metadata).SerializeToString()
    )
