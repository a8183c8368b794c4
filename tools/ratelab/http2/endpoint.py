"""What a client and a server have in common: framing, settings, pings and flow control."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Generic, TypeVar

from ratelab.http2 import frames
from ratelab.http2.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    FRAME_HEADER,
    FRAME_HEADER_SIZE,
    HEADERS,
    MAX_31_BITS,
    MAX_FRAME_SIZE,
    ProtocolError,
    pack_frame,
    pack_frame_header,
)
from ratelab.http2.headers import HeaderDecoder, Headers

StreamState = TypeVar("StreamState")

MAX_HEADER_BYTES = 2**20
RECEIVE_WINDOW = 2**30  # of the connection and of each stream; received data is consumed at once
_unpack_frame_header = FRAME_HEADER.unpack_from


class Http2Endpoint(ABC, Generic[StreamState]):
    def __init__(self, write: Callable[[bytes], None], header_names: Container[bytes]) -> None:
        self.write = write
        self.streams: dict[int, StreamState] = {}
        self.peer_settings = {frames.INITIAL_WINDOW_SIZE: frames.DEFAULT_WINDOW}
        self._decoder = HeaderDecoder(header_names)
        self._input = b""
        self._partial_headers: tuple[int, int, bytes] | None = None  # stream id, flags, block
        self._received_bytes = 0
        self._send_window, self._max_direct_size = frames.DEFAULT_WINDOW, MAX_FRAME_SIZE
        self._window_changes: dict[int, int] = {}  # by stream, relative to the initial window
        self._blocked: dict[int, tuple[bytes, int, bytes]] = {}  # by stream: data, its flags, and the next frames

    @abstractmethod
    def handle_headers(self, stream_id: int, headers: Headers, is_end: int) -> None: ...

    @abstractmethod
    def handle_data(self, stream_id: int, data: bytes, is_end: int) -> None: ...

    @abstractmethod
    def handle_reset(self, stream_id: int, error_code: int) -> None: ...

    def handle_goaway(self, last_stream_id: int) -> None:
        """The peer accepts no more streams."""

    def handle_settings(self) -> None:
        """`peer_settings` has changed."""

    def send_settings(self, settings: dict[int, int]) -> None:
        pairs = [*settings.items(), (frames.INITIAL_WINDOW_SIZE, RECEIVE_WINDOW)]
        self.write(pack_frame(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*pair) for pair in pairs)))
        self.write(pack_frame(frames.WINDOW_UPDATE, 0, 0, RECEIVE_WINDOW.to_bytes(4)))

    def send_body(self, stream_id: int, head: bytes, data: bytes, flags: int, tail: bytes = b"") -> None:
        """Send the frames `head`, the stream's only `data` as flow control permits, and then the frames `tail`."""
        if (size := len(data)) <= self._max_direct_size and size <= self._send_window:
            self._send_window -= size
            self.write(b"".join((head, pack_frame_header(size << 8, flags, stream_id), data, tail)))
        else:
            self.write(head)
            self.queue_data(stream_id, data, flags, tail)

    def queue_data(self, stream_id: int, data: bytes, flags: int = 0, tail: bytes = b"") -> None:
        """Append `data` to a stream, as flow control permits."""
        self._blocked[stream_id] = self._blocked.get(stream_id, (b"",))[0] + data, flags, tail
        self._send_blocked_data()

    def reset_stream(self, stream_id: int, error_code: int) -> None:
        self._blocked.pop(stream_id, None)
        self.write(pack_frame(frames.RST_STREAM, 0, stream_id, error_code.to_bytes(4)))

    def receive_bytes(self, data: bytes) -> None:
        """Raises ProtocolError."""
        if self._input:
            data = self._input + data
        position, size, cached_headers = 0, len(data), self._decoder.cache
        while (start := position + FRAME_HEADER_SIZE) <= size:
            length_and_type, flags, stream_id = _unpack_frame_header(data, position)
            if (length := length_and_type >> 8) > MAX_FRAME_SIZE:
                raise ProtocolError(f"a frame has {length} bytes; expected at most {MAX_FRAME_SIZE}")
            if start + length > size:
                break
            frame_type, payload = length_and_type & 255, data[start : (position := start + length)]
            if frame_type == DATA:
                self._received_bytes += length
                payload = frames.remove_padding(payload) if flags & frames.PADDED else payload
                self.handle_data(stream_id, payload, flags & END_STREAM)
            elif frame_type == HEADERS and flags | END_STREAM == END_HEADERS | END_STREAM:
                if (headers := cached_headers.get(payload)) is None:
                    headers = self._decoder.decode_block(payload)
                self.handle_headers(stream_id, headers, flags & END_STREAM)
            elif frame_type in (HEADERS, frames.CONTINUATION):
                self._receive_header_fragment(frame_type, flags, stream_id, payload)
            else:
                self._receive_control_frame(frame_type, flags, stream_id, payload)
        self._input = data[position:]
        if self._received_bytes > RECEIVE_WINDOW // 4:
            self.write(pack_frame(frames.WINDOW_UPDATE, 0, 0, self._received_bytes.to_bytes(4)))
            self._received_bytes = 0

    def _receive_header_fragment(self, frame_type: int, flags: int, stream_id: int, block: bytes) -> None:
        first_flags = flags
        if frame_type == HEADERS:
            block = frames.remove_padding(block) if flags & frames.PADDED else block
            block = block[5:] if flags & frames.HAS_PRIORITY else block
        elif self._partial_headers and self._partial_headers[0] == stream_id:
            first_flags, block = self._partial_headers[1], self._partial_headers[2] + block
        else:
            raise ProtocolError(f"stream {stream_id} has a CONTINUATION frame without HEADERS")
        if len(block) > MAX_HEADER_BYTES:
            raise ProtocolError(f"a header block has more than {MAX_HEADER_BYTES} bytes")
        self._partial_headers = None if flags & END_HEADERS else (stream_id, first_flags, block)
        if flags & END_HEADERS:
            self.handle_headers(stream_id, self._decoder.decode_block(block), first_flags & END_STREAM)

    def _receive_control_frame(self, frame_type: int, flags: int, stream_id: int, payload: bytes) -> None:
        number = int.from_bytes(payload[:4]) & MAX_31_BITS
        if frame_type == frames.WINDOW_UPDATE:
            if not stream_id:
                self._send_window += number
            elif stream_id in self.streams or stream_id in self._blocked:
                self._change_stream_window(stream_id, number)
        elif frame_type == frames.RST_STREAM:
            self._blocked.pop(stream_id, None)
            self.handle_reset(stream_id, number)
        elif frame_type == frames.PING and not flags & frames.ACK:
            self.write(pack_frame(frames.PING, frames.ACK, 0, payload))
        elif frame_type == frames.SETTINGS and not flags & frames.ACK:
            self._apply_settings(payload)
        elif frame_type == frames.GOAWAY:
            self.handle_goaway(number)
        if self._blocked:
            self._send_blocked_data()

    def _apply_settings(self, payload: bytes) -> None:
        try:
            self.peer_settings.update(frames.SETTING.iter_unpack(payload))
        except struct.error:
            raise ProtocolError(f"a SETTINGS frame has {len(payload)} bytes; expected a multiple of 6") from None
        self._max_direct_size = min(MAX_FRAME_SIZE, self.peer_settings[frames.INITIAL_WINDOW_SIZE])
        self.write(pack_frame(frames.SETTINGS, frames.ACK, 0))
        self.handle_settings()

    def _change_stream_window(self, stream_id: int, change: int) -> None:
        changes = self._window_changes
        changes[stream_id] = changes.get(stream_id, 0) + change
        if len(changes) > 2 * (len(self.streams) + len(self._blocked)) + 64:  # spares closing a stream this work
            self._window_changes = {key: changes[key] for key in changes.keys() & {*self.streams, *self._blocked}}

    def _send_blocked_data(self) -> None:
        for stream_id, (data, flags, tail) in list(self._blocked.items()):
            window = self.peer_settings[frames.INITIAL_WINDOW_SIZE] + self._window_changes.get(stream_id, 0)
            size = max(0, min(len(data), window, self._send_window))
            self._send_window -= size
            self._change_stream_window(stream_id, -size)
            for start in range(0, size, MAX_FRAME_SIZE):
                end = min(start + MAX_FRAME_SIZE, size)
                self.write(pack_frame(DATA, flags if end == len(data) else 0, stream_id, data[start:end]))
            if size < len(data):
                self._blocked[stream_id] = data[size:], flags, tail
            else:
                del self._blocked[stream_id]
                self.write(tail)
