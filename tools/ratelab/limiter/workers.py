"""Several processes on one gRPC port. The parent also serves the other ports, and collects the metrics of its children.

All exit when one does, so a service manager can treat them as one process.
"""

import asyncio
import json
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from ratelab.errors import LabError
from ratelab.limiter.metrics import Sample

_MAX_REPLY_BYTES = 2**30
_STOP_REQUEST = b"stop\n"


def fork_workers(count: int) -> tuple[bool, list[socket.socket]]:
    """Return whether this process is the parent, and its sockets: one to each child, or one to the parent."""
    sockets: list[socket.socket] = []
    for _ in range(count - 1):
        parent_socket, child_socket = socket.socketpair()
        if os.fork() == 0:
            for worker_socket in (*sockets, parent_socket):
                worker_socket.close()
            return False, [child_socket]
        child_socket.close()
        sockets.append(parent_socket)
    return True, sockets


async def serve_parent(
    worker_socket: socket.socket, collect_samples: Callable[[], Iterable[Sample]], stop_requested: asyncio.Event
) -> None:
    """Reply to the parent's requests for metrics, and pass on its request to stop. Returns when the parent exits."""
    reader, writer = await asyncio.open_connection(sock=worker_socket)
    while line := await reader.readline():
        if line == _STOP_REQUEST:
            stop_requested.set()
        else:
            writer.write(json.dumps(await asyncio.to_thread(lambda: list(collect_samples()))).encode() + b"\n")


class ChildWorkers:
    def __init__(self, sockets: list[socket.socket]) -> None:
        self._sockets = sockets
        self._channels: dict[asyncio.StreamWriter, deque[asyncio.Future[bytes]]] = {}  # with the pending replies
        self._is_stopping = False
        self._all_exited = asyncio.Event()

    async def monitor_processes(self) -> None:
        """Raises LabError when a child exits before `stop_processes`."""
        await asyncio.gather(*map(self._read_replies, self._sockets))
        self._all_exited.set()
        await asyncio.Event().wait()

    async def stop_processes(self) -> None:
        """Have each child drain, and wait until all have exited."""
        self._is_stopping = True
        for writer in self._channels:
            writer.write(_STOP_REQUEST)
        await self._all_exited.wait()

    async def _read_replies(self, worker_socket: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=worker_socket, limit=_MAX_REPLY_BYTES)
        pending_replies = self._channels[writer] = deque()
        with suppress(ConnectionError):
            while line := await reader.readline():
                if not (reply := pending_replies.popleft()).cancelled():
                    reply.set_result(line)
        del self._channels[writer]
        if not self._is_stopping:
            raise LabError("A limiter worker process exited unexpectedly.")

    async def collect_samples(self) -> list[Sample]:
        replies = [asyncio.Future[bytes]() for _ in self._channels]
        for (writer, pending_replies), reply in zip(self._channels.items(), replies, strict=True):
            pending_replies.append(reply)
            writer.write(b"\n")
        return [sample for line in await asyncio.gather(*replies) for sample in json.loads(line)]
