"""A closed-loop gRPC client for the limiter benchmark.

h2load sends one body only, and general clients cost more than the service that they measure. This one has hyperframe
and hpack encode every request in advance, and parses only the frame headers of a response.
"""

import itertools
import selectors
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import hpack
from hyperframe.frame import (
    DataFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from ratelab.limiter.requests import SHOULD_RATE_LIMIT

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEADERS = {":method": "POST", ":scheme": "http", ":path": SHOULD_RATE_LIMIT, ":authority": "ratelimit"}
_HEADERS |= {"te": "trailers", "content-type": "application/grpc", "grpc-timeout": "1S"}
_FRAME_HEAD = struct.Struct(">xHBBI")  # length, type, flags, stream
_STREAM_ID_OFFSET = 5
_END_STREAM = _ACK = 1


@dataclass
class LoadResult:
    latencies: list[float] = field(default_factory=list)
    decisions: int = 0  # the responses that contain a message


class _Connection:
    def __init__(self, port: int, bodies: Iterator[bytes], result: LoadResult) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(_PREFACE + SettingsFrame().serialize() + WindowUpdateFrame(0, 2**30).serialize())
        self.sent: dict[int, float] = {}
        self._bodies, self._result, self._buffer = bodies, result, b""
        self._streams = itertools.count(1, 2)
        encoder = hpack.Encoder()
        head = self.socket.recv(_FRAME_HEAD.size, socket.MSG_WAITALL)
        settings = dict(struct.iter_unpack(">HI", self.socket.recv(int.from_bytes(head[:3]), socket.MSG_WAITALL)))
        encoder.header_table_size = settings.get(SettingsFrame.HEADER_TABLE_SIZE, encoder.header_table_size)
        self._acknowledge(SettingsFrame.type, b"")
        first, later = (
            HeadersFrame(1, encoder.encode(_HEADERS.items()), flags=["END_HEADERS"]).serialize() for _ in range(2)
        )
        self._heads = itertools.chain([first], itertools.repeat(later))

    def send_requests(self, count: int) -> None:
        frames: list[bytes] = []
        now = time.perf_counter()
        for stream in itertools.islice(self._streams, count):
            self.sent[stream], number = now, stream.to_bytes(4)
            for frame in (next(self._heads), next(self._bodies)):
                frames += (frame[:_STREAM_ID_OFFSET], number, frame[_FRAME_HEAD.size :])
        self.socket.sendall(b"".join(frames))

    def read_frames(self) -> None:
        if not (received := self.socket.recv(2**18)):
            raise ConnectionError("the service closed the connection")
        data, offset, now = self._buffer + received, 0, time.perf_counter()
        while offset + _FRAME_HEAD.size <= len(data):
            length, frame_type, flags, stream = _FRAME_HEAD.unpack_from(data, offset)
            if (end := offset + _FRAME_HEAD.size + length) > len(data):
                break
            if frame_type == DataFrame.type:
                self._result.decisions += length > 0
            if stream in self.sent and (flags & _END_STREAM or frame_type == RstStreamFrame.type):
                self._result.latencies.append(now - self.sent.pop(stream))
            elif not stream and not flags & _ACK:
                self._acknowledge(frame_type, data[end - length : end])
            offset = end
        self._buffer = data[offset:]

    def _acknowledge(self, frame_type: int, payload: bytes) -> None:
        if frame_type == SettingsFrame.type:
            self.socket.sendall(SettingsFrame(flags=["ACK"]).serialize())
        elif frame_type == PingFrame.type:
            self.socket.sendall(PingFrame(opaque_data=payload, flags=["ACK"]).serialize())
        elif frame_type == GoAwayFrame.type:
            raise ConnectionError(f"the service sent GOAWAY: {payload!r}")


def generate_data_frames(message: bytes, placeholder: bytes, clients: Iterable[int]) -> Iterator[bytes]:
    """A DATA frame for each client, whose number replaces `placeholder`."""
    frame = DataFrame(1, struct.pack(">BI", 0, len(message)) + message, flags=["END_STREAM"]).serialize()
    return (frame.replace(placeholder, b"%0*d" % (len(placeholder), client)) for client in clients)


def run_load(port: int, bodies: Iterator[bytes], in_flight: int, seconds: float, connections: int = 2) -> LoadResult:
    result, deadline = LoadResult(), time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for _ in range(connections):
            connection = _Connection(port, bodies, result)
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            connection.send_requests(in_flight // connections)
        while selector.get_map():
            if not (ready := selector.select(timeout=10)):
                raise TimeoutError("the service sent no response within 10 s")
            for key, _ in ready:
                connection = key.data
                connection.read_frames()
                if time.monotonic() < deadline:
                    connection.send_requests(in_flight // connections - len(connection.sent))
                elif not connection.sent:
                    selector.unregister(connection.socket)
                    connection.socket.close()
    return result
