"""Buffers one record for each request."""

from collections.abc import Callable, Iterable
from math import nan

from gevent.event import Event

from ratelab.load.record import ATTEMPT, NOT_SENT
from ratelab.load.schedule import ScheduledRequest

FLUSH_INTERVAL = 0.05
_pack_attempt = ATTEMPT.pack


class RequestRecorder:
    def __init__(self, write_records: Callable[[bytes], None]) -> None:
        self.record_added: Event | None = None
        """Set after each record, if a sequential schedule waits for it."""
        self._write_records = write_records
        self._buffer = bytearray()

    def add_record(self, request: ScheduledRequest, sent_at: float, completed_at: float, result: bytes) -> None:
        number, offset, listener, class_index, client = request
        self._buffer += _pack_attempt(number, offset, listener, class_index, client, sent_at, completed_at) + result
        if self.record_added is not None:
            self.record_added.set()

    def add_dropped(self, requests: Iterable[ScheduledRequest]) -> None:
        """In bulk, because an overloaded listener causes as many of these as it answers."""
        self._buffer += b"".join([_pack_attempt(*request, nan, nan) + NOT_SENT for request in requests])
        if self.record_added is not None:
            self.record_added.set()

    def flush_until(self, finished: Event) -> None:
        """Write the buffered records every FLUSH_INTERVAL, and once more after `finished` is set."""
        is_last = False
        while not is_last:
            is_last = finished.wait(FLUSH_INTERVAL)
            records, self._buffer = self._buffer, bytearray()
            if records:
                self._write_records(bytes(records))
