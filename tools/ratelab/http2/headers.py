"""HPACK (RFC 7541). The static table comes from the hpack package."""

from collections import deque
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

from hpack.table import HeaderTable

from ratelab.http2.frames import ProtocolError
from ratelab.http2.huffman import decode_huffman

Headers: TypeAlias = Mapping[bytes, bytes]

DEFAULT_TABLE_SIZE = 4096
MAX_CACHED_BLOCKS = 256
MAX_CACHED_BYTES = 1024
_ENTRY_OVERHEAD = 32
_STATIC_TABLE = HeaderTable.STATIC_TABLE
_decode_short_huffman = lru_cache(maxsize=16384)(decode_huffman)


def encode_headers(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Literals without indexing or Huffman coding: valid on any connection, and blocks can be concatenated."""
    return b"".join([b"\0" + encode_string(name) + encode_string(value) for name, value in headers])


def encode_string(text: bytes) -> bytes:
    if (length := len(text)) < 127:
        return b"%c%s" % (length, text)
    prefix, length = bytearray([127]), length - 127
    while length >= 128:
        prefix.append(length & 127 | 128)
        length >>= 7
    return b"%s%c%s" % (prefix, length, text)


class HeaderDecoder:
    """Returns the first value of each of `names`. Other values are skipped, unless the dynamic table needs them."""

    def __init__(self, names: Container[bytes]) -> None:
        self.cache: dict[bytes, Headers] = {}
        """The blocks that were decoded since the dynamic table last changed."""
        self._names = names
        self._table: deque[tuple[bytes, bytes]] = deque()
        self._table_size, self._max_table_size = 0, DEFAULT_TABLE_SIZE

    def decode_block(self, block: bytes) -> Headers:
        headers: dict[bytes, bytes] = {}
        if len(self.cache) >= MAX_CACHED_BLOCKS:
            self.cache.clear()
        if len(block) <= MAX_CACHED_BYTES:
            self.cache[block] = headers  # removed again if the block changes the table
        try:
            self._decode_fields(block, headers)
        except IndexError:
            raise ProtocolError("a header block is not valid HPACK") from None
        return headers

    def _decode_fields(self, block: bytes, headers: dict[bytes, bytes]) -> None:
        position, size, names, table = 0, len(block), self._names, self._table
        while position < size:
            if 0x80 < (first_byte := block[position]) < 0xFF:  # the common case: the index of a field in one byte
                name, value = _STATIC_TABLE[first_byte - 0x81] if first_byte < 0xBE else table[first_byte - 0xBE]
                position += 1
            else:
                name, value, position = self._decode_field(block, position)
            if name in names and name not in headers:
                headers[name] = value

    def _decode_field(self, block: bytes, position: int) -> tuple[bytes, bytes, int]:
        """Return the name, the value and the next position. A change of the table's size has an empty name."""
        first_byte = block[position]
        mask = 0x7F if first_byte & 0x80 else 0x3F if first_byte & 0x40 else 0x1F if first_byte & 0x20 else 0x0F
        index, position = first_byte & mask, position + 1
        if index == mask:
            index, position = _read_long_integer(block, position, mask)
        if mask == 0x1F:
            self._resize_table(index)
            return b"", b"", position
        if index:
            name, value = _STATIC_TABLE[index - 1] if index < 62 else self._table[index - 62]
            if mask == 0x7F:
                return name, value, position
        elif mask == 0x7F:
            raise ProtocolError("a header field has the index 0")
        else:
            name, position = _read_string(block, position, True)
        is_indexed = mask == 0x3F and self._max_table_size > 0
        value, position = _read_string(block, position, is_indexed or name in self._names)
        if is_indexed:
            self._table.appendleft((name, value))
            self._table_size += len(name) + len(value) + _ENTRY_OVERHEAD
            self._resize_table(self._max_table_size)
        return name, value, position

    def _resize_table(self, max_size: int) -> None:
        if max_size > DEFAULT_TABLE_SIZE:
            raise ProtocolError(f"the header table size is {max_size}; expected at most {DEFAULT_TABLE_SIZE}")
        self.cache.clear()
        self._max_table_size = max_size
        while self._table_size > max_size:
            name, value = self._table.pop()
            self._table_size -= len(name) + len(value) + _ENTRY_OVERHEAD


def _read_long_integer(block: bytes, position: int, value: int) -> tuple[int, int]:
    for shift in range(0, 35, 7):
        value, position = value + ((block[position] & 127) << shift), position + 1
        if block[position - 1] < 128:
            return value, position
    raise ProtocolError("an HPACK integer has more than 35 bits")


def _read_string(block: bytes, position: int, is_needed: bool) -> tuple[bytes, int]:
    first_byte = block[position]
    length, start = first_byte & 127, position + 1
    if length == 127:
        length, start = _read_long_integer(block, start, 127)
    if (end := start + length) > len(block):
        raise ProtocolError("an HPACK string is longer than its block")
    if not is_needed:
        return b"", end
    if first_byte < 128:
        return block[start:end], end
    return (_decode_short_huffman if length < 127 else decode_huffman)(block[start:end]), end
