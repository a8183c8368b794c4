from ipaddress import IPv4Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.errors import InputError
from ratelab.load.record import RESULT, ResponseMarker
from ratelab.load.request import expand_placeholders, get_client_address
from ratelab.load.response import MAX_POLICIES, PolicyTable, ResponseParser
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.traffic import Traffic

POLICY = '4294967295, 4294967295;w=3600;name="burst"'
REJECTION = (
    "HTTP/1.1 100 Continue\r\n\r\n"
    f"HTTP/1.1 429 Too Many Requests\r\nX-RateLimit-Limit: {POLICY}\r\nx-ratelimit-remaining: 0\r\n"
    "x-ratelimit-reset: soon\r\nx-envoy-ratelimited: true\r\ntransfer-encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n"
).encode()


def build_plan(listener="http://proxy:80", **class_settings):
    return build_load_plan(Traffic(requests=1, mix={"all": class_settings}), [listener])


def test_only_the_two_placeholders_are_expanded():
    assert (
        expand_placeholders('{"u": "{client}", "{x}": "{address}", "%s": {}}', 7)
        == '{"u": "7", "{x}": "100.64.0.8", "%s": {}}'
    )
    assert IPv4Address(get_client_address(999_999)) == IPv4Address(get_client_address(0)) + 999_999


def test_a_request_has_a_custom_host_a_byte_length_and_a_verbatim_secret(monkeypatch):
    monkeypatch.setenv("TOKEN", "s{client}\n")
    headers = {"Host": "api.test", "authorization": {"env": "TOKEN"}}
    [template] = build_plan(method="post", path="/u/{client}", headers=headers, body="é{client}").templates
    expected = "POST /u/12 HTTP/1.1\r\nhost: api.test\r\nauthorization: s{client}\r\ncontent-length: 4\r\n\r\né12"
    assert template.build_renderer("proxy:80")(0, 12) == expected.encode()


@pytest.mark.parametrize(("value", "cause"), [(None, "not set"), ("s3cret\r\nx-admin: 1", "line break")])
def test_an_invalid_secret_is_rejected_without_revealing_it(monkeypatch, value, cause):
    if value:
        monkeypatch.setenv("A_TOKEN", value)
    with pytest.raises(InputError, match=cause) as raised:
        build_plan(headers={"authorization": {"env": "A_TOKEN"}})
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "url", ["proxy:80", "ftp://proxy", "http://proxy/api", "http://a:s3cret@proxy", "http://p:70000"]
)
def test_an_invalid_listener_url_is_rejected(url):
    with pytest.raises(InputError, match="not the address of a listener") as raised:
        build_plan(url)
    assert "s3cret" not in str(raised.value)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, len(REJECTION) - 1))
def test_a_response_parses_the_same_at_any_split(split_index):
    response, policies = ResponseParser(is_head=False), PolicyTable()
    response.parser.feed_data(REJECTION[:split_index])
    assert not response.complete
    response.parser.feed_data(REJECTION[split_index:])
    *result, policy = RESULT.unpack(response.pack_result(policies))
    assert response.complete
    assert result == [429, 0, ResponseMarker.RATELIMITED, 2**32 - 1, 0, -1]
    assert policies == {policy: POLICY}


@pytest.mark.parametrize(
    ("length", "is_head", "flags"), [(0, False, ResponseMarker.EMPTY), (0, True, ResponseMarker.EMPTY), (19, True, 0)]
)
def test_a_response_to_head_is_empty_only_with_zero_content_length(length, is_head, flags):
    response = ResponseParser(is_head)
    response.parser.feed_data(b"HTTP/1.1 503 No\r\ncontent-length: %d\r\n\r\n" % length)
    assert response.complete
    assert RESULT.unpack(response.pack_result(PolicyTable()))[:3] == (503, 0, flags)


def test_the_policy_table_is_bounded():
    policies = PolicyTable()
    for limit in range(2 * MAX_POLICIES):
        policies.add_policy(b"%d" % limit)
    assert len(policies) == MAX_POLICIES


@pytest.mark.parametrize(
    ("header", "is_error"), [(b"grpc-status: 14", True), (b"grpc-status: 0", False), (b"a: 1", False)]
)
def test_a_nonzero_grpc_status_is_marked(header, is_error):
    response = ResponseParser(is_head=False)
    response.parser.feed_data(b"HTTP/1.1 200 OK\r\n%s\r\ncontent-length: 0\r\n\r\n" % header)
    assert bool(RESULT.unpack(response.pack_result(PolicyTable()))[2] & ResponseMarker.GRPC_ERROR) == is_error
