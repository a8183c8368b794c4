"""Port allocation for test servers, and waiting on conditions."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import redis

T = TypeVar("T")

# A test machine can stall for longer than a production timeout, and that must not turn into a fail-open.
GENEROUS_TIMEOUTS = ["lab.timeout=10s", "lab.redis.command_timeout=8s"]

# Above the ports of local labs and below the ephemeral range, so neither can take a reserved port.
_PORT_RANGE = range(27000, 32000)
_BLOCK_SIZE = 100


def _generate_ports() -> Iterator[int]:
    """Each block of ports is locked by an abstract socket, which this process holds until it exits."""
    locks = []
    for first_port in _PORT_RANGE[::_BLOCK_SIZE]:
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0ratelab-test-ports-{first_port}")
        except OSError:
            lock.close()
            continue
        locks.append(lock)
        for port in range(first_port, first_port + _BLOCK_SIZE):
            with suppress(OSError):
                socket.create_server(("127.0.0.1", port)).close()
                yield port


_ports = _generate_ports()


def reserve_ports(count: int) -> list[int]:
    """Free ports that no other test process will be given."""
    return list(islice(_ports, count))


def wait_until(condition: Callable[[], T], timeout: float = 30, interval: float = 0.01) -> T:
    """Return the first truthy value of `condition`. A refused connection counts as false."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError, redis.ConnectionError):
            if value := condition():
                return value
        time.sleep(interval)
    raise TimeoutError(f"condition is still false after {timeout} s")
