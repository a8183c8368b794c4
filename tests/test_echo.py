import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.echo import get_echo_stats, start_echo


def test_responds_to_any_request_and_counts_all_except_stats():
    with start_echo() as url, requests.Session() as session:
        for method in ("HEAD", "GET", "POST", "DELETE"):
            response = session.request(
                method, f"{url}/any?thing", data="x" * 100_000, headers={"authorization": "hush"}
            )
            assert response.status_code == 200
            assert "hush" not in response.text + str(response.headers)
        first, second = get_echo_stats(url), get_echo_stats(url)
    assert first == second
    assert first["requests"] == sum(count for _, count in first["arrivals"]) == 4
    assert all(first["started"] - 0.1 <= tick <= time.time() for tick, _ in first["arrivals"])


def test_capacity_limits_the_response_rate():
    with start_echo("--capacity", "50") as url, ThreadPoolExecutor(26) as pool:
        start_time = time.monotonic()
        assert set(pool.map(lambda _: requests.get(url).status_code, range(26))) == {200}
        assert time.monotonic() - start_time >= 0.5


def test_stats_requests_bypass_the_queue():
    with start_echo("--capacity", "0.001") as url:
        requests.get(url)
        with pytest.raises(requests.Timeout):
            requests.get(url, timeout=0.2)
        assert get_echo_stats(url)["requests"] >= 1


def test_closes_the_connection_on_invalid_http():
    with start_echo() as url, socket.create_connection(("127.0.0.1", int(url.rsplit(":")[-1]))) as sock:
        sock.sendall(b"\x00\x01 nonsense\r\n\r\n")
        assert sock.recv(100) == b""
        assert get_echo_stats(url)["requests"] == 0
