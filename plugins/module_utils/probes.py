"""Readiness probes. They use plain sockets, because importing http.client would slow every module call."""

from __future__ import annotations

import re
import socket
from contextlib import ExitStack
from typing import TypedDict

from .system import HostError, run_command, wait_until

STARTUP_TIMEOUT = 30
_SOCKET_TIMEOUT = 5


class Probe(TypedDict):
    """As documented in the ratelab_service module."""

    address: str
    port: int
    get: str | None
    send: str | None
    run: list[str] | None
    expect: str
    lines: list[str] | None


def exchange_text(address: str, port: int, text: str, half_close: bool = True) -> str:
    """Send `text`, and read until the peer closes the connection."""
    with socket.create_connection((address, port), _SOCKET_TIMEOUT) as connection, connection.makefile("rb") as reader:
        connection.sendall(text.encode())
        if half_close:
            connection.shutdown(socket.SHUT_WR)
        return reader.read().decode(errors="replace")


def _send_get(address: str, port: int, path: str) -> tuple[str, str]:
    """Return the lowercased head and the body of the response."""
    request = f"GET {path} HTTP/1.1\r\nhost: ratelab\r\nconnection: close\r\n\r\n"
    head, _separator, body = exchange_text(address, port, request, half_close=False).partition("\r\n\r\n")
    return head.lower(), "".join(body.split("\r\n")[1::2]) if "chunked" in head else body


def is_listening(address: str, port: int) -> bool:
    with socket.socket() as connection:
        connection.settimeout(1)
        return connection.connect_ex((address, port)) == 0


def run_probe(probe: Probe) -> str | None:
    """Return the cause of the failure, or None if the probe passes."""
    try:
        response = _fetch_response(probe)
    except (HostError, OSError) as error:
        return str(error)
    if not re.search(probe["expect"], response):
        return f"the response {response[:200]!r} does not match {probe['expect']!r}"
    if probe["lines"] and (difference := set(response.splitlines()) ^ set("\n".join(probe["lines"]).splitlines())):
        return f"{probe['get']} differs from the deployed rules in the line {min(difference)!r}"
    return None


def _fetch_response(probe: Probe) -> str:
    if probe["run"]:
        return run_command(probe["run"])
    if not probe["get"]:
        return exchange_text(probe["address"], probe["port"], probe["send"] or "")
    head, body = _send_get(probe["address"], probe["port"], probe["get"])
    if not head.startswith("http/1.1 200"):
        raise HostError(f"GET {probe['get']} returned {head[9:12] or 'no response'} {body[:200]}".strip())
    return body


def is_limiting(address: str, port: int, limiter_count: int) -> bool:
    """Whether a proxy gets the probe route's zero limit `limiter_count` times in a row: once from each limiter."""
    try:
        # Not the status: a limiter in shadow mode sends only the header, and status_on_error may be 429.
        heads = (_send_get(address, port, "/.ratelab/probe")[0] for _index in range(limiter_count))
        return all("x-ratelimit-remaining: 0" in head for head in heads)
    except OSError:
        return False


def wait_until_limiting(address: str, port: int, limiter_count: int) -> bool:
    return wait_until(lambda: is_limiting(address, port, limiter_count), STARTUP_TIMEOUT, 0.02)


def open_upstream_connections(address: str, port: int, count: int) -> None:
    """Make a proxy open `count` connections to the API. Each request holds one until its body is sent."""
    head = b"POST /.ratelab/stats HTTP/1.1\r\nhost: ratelab\r\ncontent-length: 1\r\n\r\n"
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection((address, port), STARTUP_TIMEOUT)) for _index in range(count)
        ]
        for data in (head, b"."):
            for connection in connections:
                connection.sendall(data)
        for connection in connections:
            connection.recv(4096)
