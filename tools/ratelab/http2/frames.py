"""The frame layout of RFC 9113."""

from struct import Struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEADER = Struct(">IBI")  # payload length << 8 | type, flags, stream id
FRAME_HEADER_SIZE = FRAME_HEADER.size
SETTING = Struct(">HI")
MAX_FRAME_SIZE = 16384
MAX_31_BITS = 2**31 - 1  # the largest window and the last stream id
DEFAULT_WINDOW = 65535

# Plain integers, because comparing an enum member costs a lookup for each frame.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 1, 2, 3, 4
NO_ERROR, PROTOCOL_ERROR, REFUSED_STREAM, CANCEL = 0, 1, 7, 8

pack_frame_header = FRAME_HEADER.pack


class ProtocolError(Exception):
    """The peer violated HTTP/2, so the connection is unusable."""


def pack_frame(frame_type: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return pack_frame_header(len(payload) << 8 | frame_type, flags, stream_id) + payload


def pack_headers(stream_id: int, block: bytes, flags: int = 0) -> bytes:
    """A HEADERS frame, and CONTINUATION frames if `block` exceeds one frame."""
    frames, frame_type = b"", HEADERS
    while len(block) > MAX_FRAME_SIZE:
        frames += pack_frame(frame_type, flags, stream_id, block[:MAX_FRAME_SIZE])
        block, frame_type, flags = block[MAX_FRAME_SIZE:], CONTINUATION, 0
    return frames + pack_frame_header(len(block) << 8 | frame_type, flags | END_HEADERS, stream_id) + block


def pack_goaway(last_stream_id: int, error_code: int) -> bytes:
    return pack_frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + error_code.to_bytes(4))


def remove_padding(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("the padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]
