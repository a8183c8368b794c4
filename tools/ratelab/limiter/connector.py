"""Opens a TCP or unix connection as soon as the server can be reached."""

import asyncio
import socket
import time
from itertools import cycle
from typing import Any

from ratelab.limiter.environment import Address

ATTEMPT_INTERVAL = 0.01
MAX_ATTEMPTS = 128
DNS_CACHE_SECONDS = 1  # or the retries during an outage would flood the resolver

_resolved: dict[tuple[str, int, int], tuple[float, list[tuple[int, Any]]]] = {}


async def connect_socket(address: Address, family: int) -> socket.socket:
    """Start another attempt while the earlier ones are unanswered, because TCP repeats a lost SYN only after 1 s."""
    targets = [(socket.AF_UNIX, address)] if isinstance(address, str) else await _resolve_host(*address, family)
    next_targets, failure_count = cycle(targets), 0
    attempts: set[asyncio.Task[socket.socket]] = set()
    try:
        while True:
            if len(attempts) < MAX_ATTEMPTS:
                attempts.add(asyncio.create_task(_connect_once(*next(next_targets))))
            done, _ = await asyncio.wait(attempts, timeout=ATTEMPT_INTERVAL, return_when=asyncio.FIRST_COMPLETED)
            for attempt in done:
                attempts.remove(attempt)
                failure_count += 1
                if not attempt.exception() or failure_count >= len(targets):
                    return attempt.result()
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.exception():
                attempt.result().close()


async def _connect_once(family: int, address: Any) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


async def _resolve_host(host: str, port: int, family: int) -> list[tuple[int, Any]]:
    expires_at, targets = _resolved.get((host, port, family), (0, []))
    if expires_at <= time.monotonic():
        try:
            records = await asyncio.get_running_loop().getaddrinfo(host, port, family=family, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            records = []
        targets = [(record[0], record[4]) for record in records]
        _resolved[host, port, family] = time.monotonic() + DNS_CACHE_SECONDS, targets
    if not targets:
        raise OSError(0, "the host name does not resolve")
    return targets
