"""The socket between Locust's master and the controller. Each message is a msgpack map.

The master sends `port` and `files` if the controller starts its workers, then `ready`, each worker's reports, and
`done`. The controller sends `start` and `settings`, and may send `stop`.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack


class WorkerSettings(NamedTuple):
    listeners: list[str]
    origins: dict[str, int]
    """The index of the listener at each `host:port`. A request to any other is not recorded."""
    headers: list[str]
    """The names of the headers that are recorded."""
    assigns_hosts: bool
    """Whether the users are distributed over the listeners, whatever their `host`."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send_message(self, **fields: object) -> None:
        with suppress(OSError):  # The reader sees that the peer is gone.
            self.connection.sendall(msgpack.packb(fields))

    def iterate_messages(self) -> Iterator[dict[str, Any]]:
        """Until the peer closes the socket."""
        unpacker = msgpack.Unpacker()
        with suppress(OSError):
            while data := self.connection.recv(2**20):
                unpacker.feed(data)
                yield from unpacker
