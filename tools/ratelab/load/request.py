"""Serializes HTTP/1.1 requests."""

import base64
import hmac
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from socket import inet_ntoa
from typing import NamedTuple

REQUEST_ID_HEADER = "x-ratelab-id"
# 100.64.0.0/10 is not routed on the internet, and is not among the private ranges that proxies tend to trust.
FIRST_ADDRESS = int.from_bytes(bytes([100, 64, 0, 1]))
JWT_KEY = b"A public key for ratelab's labs. No real service may trust it."
CHOICE_PLACEHOLDER = re.compile(r"\{choice: ?([^{}]*)\}")
_JWT_PLACEHOLDER = re.compile(r"\{jwt:(.*?):jwt\}")

Renderer = Callable[[int, int], bytes]
"""Maps a request's number in the schedule and its client index to the serialized request."""


def get_client_address(client: int) -> str:
    return inet_ntoa((FIRST_ADDRESS + client).to_bytes(4))


def expand_placeholders(text: str, client: int) -> str:
    """Replace `{client}`, `{address}` and `{choice: a|b}`, and sign `{jwt:CLAIMS:jwt}`. Other braces are literal."""
    if "{address}" in text:
        text = text.replace("{address}", get_client_address(client))
    text = text.replace("{client}", str(client))
    if "{choice:" in text:
        text = CHOICE_PLACEHOLDER.sub(lambda match: (values := match[1].split("|"))[client % len(values)], text)
    return _JWT_PLACEHOLDER.sub(lambda match: _sign_jwt(match[1]), text) if "{jwt:" in text else text


def encode_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _sign_jwt(claims: str) -> str:
    content = ".".join(encode_base64url(part.encode()) for part in ('{"alg":"HS256","typ":"JWT"}', claims))
    return f"{content}.{encode_base64url(hmac.digest(JWT_KEY, content.encode(), 'sha256'))}"


class LiteralRequest(NamedTuple):
    """A recorded request. No text in it is a placeholder."""

    method: str
    path: str
    headers: dict[str, str]


@dataclass(frozen=True)
class RequestTemplate:
    """The request of one traffic class."""

    method: str
    path: str
    headers: dict[str, str]
    body: str
    secrets: dict[str, str] = field(repr=False)
    """Headers that are sent verbatim, without placeholder expansion."""
    literals: Sequence[LiteralRequest] = field(default=(), repr=False)
    """If there are any, each client sends its own instead of `path` and `headers`."""

    def build_renderer(self, authority: str, request_ids: bool = False) -> Renderer:
        """Build the renderer for one listener. Parts without a placeholder are serialized once."""
        host = {} if "host" in self.secrets else {"host": authority}
        head = f"{self.method} {self.path} HTTP/1.1\r\n{_format_headers(host | self.headers)}"
        secret_headers = _format_headers(self.secrets).encode(errors="surrogateescape")

        def render_head(client: int) -> bytes:
            if not self.literals:
                return expand_placeholders(head, client).encode()
            method, path, headers = self.literals[client]
            public = {name: value for name, value in (host | headers).items() if name not in self.secrets}
            return f"{method} {path} HTTP/1.1\r\n{_format_headers(public)}".encode()

        def render_tail(client: int) -> bytes:
            if not self.body and self.method not in ("POST", "PUT", "PATCH"):
                return secret_headers + b"\r\n"
            body = expand_placeholders(self.body, client).encode()
            return b"%scontent-length: %d\r\n\r\n%s" % (secret_headers, len(body), body)

        static_head = head.encode() if expand_placeholders(head, 0) == head and not self.literals else None
        static_tail = render_tail(0) if expand_placeholders(self.body, 0) == self.body else None
        if request_ids:
            layout = b"%s" + REQUEST_ID_HEADER.encode() + b": %d\r\n%s"
            return lambda number, client: (
                layout % (static_head or render_head(client), number, static_tail or render_tail(client))
            )
        return lambda _, client: (static_head or render_head(client)) + (static_tail or render_tail(client))


def _format_headers(headers: dict[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())
