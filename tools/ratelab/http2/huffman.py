"""HPACK's Huffman code, decoded a byte at a time. The decoder of the hpack package is slower."""

from hpack.huffman_constants import REQUEST_CODES, REQUEST_CODES_LENGTH

from ratelab.http2.frames import ProtocolError

# A state is the bits of an incomplete code, after a leading 1.
_SYMBOLS = {1 << REQUEST_CODES_LENGTH[symbol] | REQUEST_CODES[symbol]: symbol for symbol in range(256)}
_PADDING_STATES = {2**length - 1 for length in range(1, 9)}
_INVALID_STATE = 2**31


def decode_huffman(encoded: bytes) -> bytes:
    state, decoded = 1, bytearray()
    for byte in encoded:
        state, symbols = _TRANSITIONS[state << 8 | byte]
        decoded += symbols
    if state not in _PADDING_STATES:
        raise ProtocolError("a Huffman string ends within a code")
    return bytes(decoded)


class _TransitionTable(dict[int, tuple[int, bytes]]):
    """Maps a state and a byte to the next state and the completed symbols. Filled on demand."""

    def __missing__(self, state_and_byte: int) -> tuple[int, bytes]:
        state, symbols = state_and_byte >> 8, b""
        for shift in range(7, -1, -1):
            state = state << 1 | state_and_byte >> shift & 1
            if state in _SYMBOLS:
                state, symbols = 1, symbols + bytes([_SYMBOLS[state]])
            elif state >= _INVALID_STATE:
                raise ProtocolError("a Huffman string holds an invalid code")
        return self.setdefault(state_and_byte, (state, symbols))


_TRANSITIONS = _TransitionTable()
