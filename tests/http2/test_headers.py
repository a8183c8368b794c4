"""The HPACK codec against the hpack package."""

from contextlib import suppress

import hpack
from hypothesis import given
from hypothesis import strategies as st

from ratelab.http2.frames import ProtocolError
from ratelab.http2.headers import HeaderDecoder, encode_headers

NAMES = {b":status", b":path", b"x-a"}
values = st.sampled_from([b"", b"200", b"/", b"v" * 126, b"v" * 127, b"v" * 3000]) | st.binary(max_size=5)
header_lists = st.lists(st.tuples(st.sampled_from([*sorted(NAMES), b"x-other"]), values), max_size=5)


@given(st.lists(st.tuples(header_lists, st.booleans(), st.sampled_from([4096, 4096, 4096, 100, 0]))))
def test_decoding_follows_the_dynamic_table_of_an_encoder(blocks):
    encoder, decoder = hpack.Encoder(), HeaderDecoder(NAMES)
    for headers, huffman, table_size in blocks * 2:
        encoder.header_table_size = table_size
        block = encoder.encode(headers, huffman)
        decoded = decoder.cache[block] if block in decoder.cache else decoder.decode_block(block)
        assert decoded == {name: value for name, value in reversed(headers) if name in NAMES}


@given(header_lists)
def test_encoded_headers_are_valid(headers):
    assert hpack.Decoder().decode(encode_headers(headers), raw=True) == headers


@given(st.binary())
def test_an_invalid_block_raises_only_a_protocol_error(block):
    with suppress(ProtocolError):
        assert HeaderDecoder(NAMES).decode_block(block).keys() <= NAMES
