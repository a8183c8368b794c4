"""The relay as a process, between plain sockets."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hyperframe.frame import DataFrame, HeadersFrame, PingFrame, RstStreamFrame
from hypothesis import given
from hypothesis import strategies as st

from ratelab.relay.connection import Http2Endpoint
from ratelab.relay.impairment import Impairment, get_sentinel_client
from support.waiting import reserve_ports, wait_until

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class RunningRelay(ExitStack):
    def start_process(self, protocol):
        self.control_port, server_port, *ports = reserve_ports(4)
        self.ports = dict(zip(("relay", "envoy-a"), ports, strict=True))
        self.server = self.enter_context(socket.create_server(("127.0.0.1", server_port)))
        arguments = [f"--control={self.control_port}", f"--to={server_port}", f"--protocol={protocol}"]
        arguments += [f"{client}={port}" for client, port in self.ports.items()]
        self.callback(self.enter_context(subprocess.Popen([sys.executable, "-m", "ratelab.relay", *arguments])).kill)
        wait_until(lambda: self.set_impairment(None) == {})

    def set_impairment(self, impairment):
        with socket.create_connection(("127.0.0.1", self.control_port), 30) as connection:
            connection.sendall(json.dumps({"fault": impairment}).encode() + b"\n")
            return json.loads(connection.recv(4096))

    def connect_client(self, client="relay"):
        """Return both ends of a new connection."""
        near = self.enter_context(socket.create_connection(("127.0.0.1", self.ports[client]), 30))
        far = self.enter_context(self.server.accept()[0])
        far.settimeout(30)
        return near, far


@pytest.fixture
def relay(request):
    with RunningRelay() as relay:
        relay.start_process(getattr(request, "param", "redis"))
        yield relay


def receive_bytes(connection, size):
    with connection.makefile("rb", buffering=0) as stream:
        return b"".join(stream.read(1) for _ in range(size))


def assert_forwarding(near, far):
    for source, destination in ((near, far), (far, near)):
        source.sendall(b"ping")
        assert receive_bytes(destination, 4) == b"ping"


def assert_nothing_received(connection):
    connection.setblocking(False)
    with pytest.raises(BlockingIOError):
        connection.recv(1)
    connection.settimeout(30)


def test_a_partition_holds_both_directions_of_one_link_until_it_is_repaired(relay):
    cut, other = relay.connect_client("envoy-a"), relay.connect_client()
    relay.set_impairment(Impairment("partition", [], ["envoy-a"]))
    for end in cut:
        end.sendall(b"held")
    assert_forwarding(*other)
    for end in cut:
        assert_nothing_received(end)
    relay.set_impairment(None)
    assert [receive_bytes(end, 4) for end in cut] == [b"held", b"held"]


def test_a_sentinel_is_told_from_a_limiter_on_the_same_port(relay):
    name = get_sentinel_client("sentinel-2")
    relay.set_impairment(Impairment("partition", [], [name]))
    near, far = relay.connect_client()
    near.sendall(f"*3\r\n$6\r\nCLIENT\r\n$7\r\nSETNAME\r\n$21\r\n{name}-cmd\r\n".encode())
    assert_forwarding(*relay.connect_client())
    assert_nothing_received(far)


def test_a_reset_sends_rst_to_both_ends_once(relay):
    assert_forwarding(*(ends := relay.connect_client()))
    assert relay.set_impairment(Impairment("reset", [])) == {}
    for end in ends:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    assert_forwarding(*relay.connect_client())


def test_a_repeated_reset_reaches_later_connections(relay):
    relay.set_impairment(Impairment("reset", [], interval=0.05))
    with pytest.raises(ConnectionResetError), socket.create_connection(("127.0.0.1", relay.ports["relay"]), 30) as near:
        near.recv(1)


@pytest.mark.parametrize("relay", ["http2"], indirect=True)
def test_a_share_of_the_streams_is_delayed_without_holding_up_the_others(relay):
    near, far = relay.connect_client()
    impairment = Impairment("slow", [], delay=3600, share=0.1)
    relay.set_impairment(impairment)
    frames = [
        frame
        for stream_id in range(1, 200, 2)
        for frame in (HeadersFrame(stream_id, b"h"), DataFrame(stream_id, b"body"), RstStreamFrame(stream_id))
    ]
    delayed = [frame for frame in frames if frame.type != 1 and impairment.get_request_delay(frame.stream_id // 2)]
    assert 9 <= len({frame.stream_id for frame in delayed}) <= 11
    near.sendall(PREFACE + b"".join(frame.serialize() for frame in frames))
    expected = PREFACE + b"".join(frame.serialize() for frame in frames if frame not in delayed)
    assert receive_bytes(far, len(expected)) == expected
    relay.set_impairment(None)
    expected = b"".join(frame.serialize() for frame in delayed)
    assert receive_bytes(far, len(expected)) == expected


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 30))
def test_frames_are_forwarded_unchanged_however_they_are_split(bodies, chunk_size):
    data = PREFACE + b"".join(DataFrame(1, body).serialize() + PingFrame(0).serialize() for body in bodies)
    endpoint, forwarded = Http2Endpoint("relay", {}), []
    endpoint.enqueue_data = lambda frame, *_, **__: forwarded.append(frame)
    for start in range(0, len(data), chunk_size):
        endpoint.data_received(data[start : start + chunk_size])
    assert (b"".join(forwarded), len(forwarded)) == (data, 1 + 2 * len(bodies))


@given(st.sampled_from([0.01, 0.1, 0.5, 1]), st.sampled_from([0, 0.03]))
def test_a_delay_has_its_share_and_stays_within_its_jitter(share, jitter):
    impairment = Impairment("slow", [], delay=0.05, jitter=jitter, share=share)
    for get_delay in (impairment.get_request_delay, lambda number: impairment.get_delay_at(number * 0.0200003)):
        delays = list(filter(None, map(get_delay, range(3000))))
        assert len(delays) == pytest.approx(3000 * share, rel=0.1)
        assert 0.05 - jitter <= min(delays) <= max(delays) <= 0.05 + jitter
