"""Joins the writes of one event loop callback into one system call for each transport."""

import asyncio


class WriteBatch:
    def __init__(self) -> None:
        self.is_flush_due = False
        """A callback that ends with `flush` sets this first, which saves an iteration of the event loop."""
        self._buffers: dict[asyncio.Transport, list[bytes]] = {}

    def write(self, transport: asyncio.Transport, data: bytes) -> None:
        if chunks := self._buffers.get(transport):
            chunks.append(data)
            return
        self._buffers[transport] = [data]
        if not self.is_flush_due:
            self.is_flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        buffers, self._buffers, self.is_flush_due = self._buffers, {}, False
        for transport, chunks in buffers.items():
            if not transport.is_closing():
                transport.write(b"".join(chunks))


WRITE_BATCH = WriteBatch()
"""Shared by all connections, because a request writes to Redis, and a reply from Redis writes to Envoy."""
