"""Real Locust workers against real Envoys."""

import os
import re
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import psutil
import pytest

from ratelab.errors import LabError
from ratelab.lab.host import get_controller_host
from ratelab.load.record import Failure, ResponseMarker
from ratelab.runner.workers import LoadGenerator
from ratelab.scenario.traffic import Traffic
from ratelab.storage.recording import Recording, get_reports_path
from support.echo import get_echo_stats, start_echo
from support.envoy import build_cluster, build_direct_route, build_listener, build_typed_config, start_envoy

REQUEST_COUNT_STAT = "http.edge.downstream_rq_total"
LOCAL_LIMIT = "filters.http.local_ratelimit.v3.LocalRateLimit"


@pytest.fixture
def proxy():
    with start_envoy(build_listener([build_direct_route()]), build_listener([build_direct_route()])) as running:
        yield running


@contextmanager
def start_load(directory, listeners, mix=None, **traffic):
    with LoadGenerator(
        Traffic(**traffic, mix=mix or {"all": {}}), listeners, [get_controller_host()], directory
    ) as load:
        load.start(time.time())
        yield load


def read_rows(directory):
    return np.sort(np.concatenate(list(Recording(directory).iterate_chunks())), order="number")


def run_load(directory, listeners, **traffic):
    with start_load(directory, listeners, **traffic) as load:
        assert load.wait(120)
    return read_rows(directory)


def wait_for_records(load, count):
    while (count := count - len(load.read_new_rows())) > 0:
        assert not load.wait(0.02)


def was_sent(rows):
    return ~np.isnan(rows["sent"])


@pytest.mark.parametrize(("workers", "protocol"), [(1, "http1"), (3, "http2")])
def test_every_planned_request_is_sent_once_and_recorded(tmp_path, proxy, workers, protocol, monkeypatch):
    monkeypatch.setattr("ratelab.runner.workers.MAX_SESSIONS", 1)  # the other workers start through the launcher
    mix = {"a": {"weight": 3, "clients": 50, "headers": {"x-user": "u{client}"}}, "b": {"method": "HEAD"}}
    with start_load(tmp_path, proxy.urls, mix, rate=2000, duration=0.6, workers=workers, protocol=protocol) as load:
        assert load.wait(120)
        live = load.read_new_rows()
        assert len(load.read_new_rows()) == 0
    rows, recording = read_rows(tmp_path), Recording(tmp_path)
    assert (np.sort(live, order="number") == rows).all()
    assert proxy.get_stat(REQUEST_COUNT_STAT) == len(rows) == (rows["status"] == 200).sum() == 1200
    assert np.bincount(rows["class"]).tolist() == [900, 300]
    assert np.bincount(rows["worker"]).tolist() == [1200 // workers] * workers
    assert np.allclose(rows["planned"] - recording.start, np.arange(1200) / 2000, atol=1e-6)
    assert (rows["planned"] <= rows["sent"] + 1e-6).all()
    assert (rows["sent"] < rows["answered"]).all()
    assert all(worker.finished for worker in recording.workers)


@pytest.mark.parametrize("protocol", ["http1", "http2"])
def test_sequential_requests_record_status_and_markers(tmp_path, protocol):
    always = {"default_value": {"numerator": 100}, "runtime_key": "on"}
    bucket = {"max_tokens": 2, "fill_interval": "3600s"}
    limit = build_typed_config(
        LOCAL_LIMIT, stat_prefix="local", token_bucket=bucket, filter_enabled=always, filter_enforced=always
    )
    filters = ({"name": "local", "typed_config": limit | {"enable_x_ratelimit_headers": "DRAFT_VERSION_03"}},)
    with start_echo() as api:
        routes = [{"match": {"prefix": "/"}, "route": {"cluster": "echo"}}]
        with start_envoy(
            build_listener(routes, filters), clusters=(build_cluster("echo", int(api.rsplit(":")[-1])),)
        ) as proxy:
            rows = run_load(
                tmp_path,
                proxy.urls,
                requests=4,
                protocol=protocol,
                mix={"upload": {"method": "POST", "body": "x" * 8_000_000}},
            )
        assert get_echo_stats(api)["requests"] == 2
    # The limit columns hold only the global limit's headers, not a local limit's.
    assert rows[["status", "flags", "limit", "remaining"]].tolist()[:2] == [(200, ResponseMarker.UPSTREAM, -1, -1)] * 2
    assert rows[["status", "flags"]].tolist()[2:] == [(429, ResponseMarker.LOCAL)] * 2
    assert (rows["answered"][:-1] <= rows["sent"][1:]).all()
    assert Recording(tmp_path).policies == {}


def test_no_request_is_retried_and_no_redirect_is_followed(tmp_path):
    responses = [b"", b"HTTP/1.1 302 Found\r\nlocation: /\r\nconnection: close\r\n\r\n", b"not HTTP\r\n", b"HTTP/1.1 2"]
    received = []

    class UnreliableHandler(socketserver.BaseRequestHandler):
        def handle(self):
            if request := self.request.recv(1000):
                received.append(request)
                self.request.sendall(responses[len(received) - 1])

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), UnreliableHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            rows = run_load(tmp_path, [f"http://127.0.0.1:{server.server_address[1]}"], requests=4)
        finally:
            server.shutdown()
    assert len(received) == 4
    assert rows[["status", "failure"]].tolist() == [(0, Failure.RESET), (302, 0), *[(0, Failure.RESET)] * 2]


@pytest.mark.parametrize("protocol", ["http1", "http2"])
def test_a_down_or_frozen_listener_does_not_affect_the_others(tmp_path, proxy, protocol):
    with start_envoy(build_listener([build_direct_route()])) as frozen, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        frozen.process.send_signal(signal.SIGSTOP)
        listeners = [proxy.urls[0], frozen.urls[0], f"http://127.0.0.1:{closed.getsockname()[1]}"]
        rows = run_load(tmp_path, listeners, rate=600, duration=1, timeout=1.5, protocol=protocol)
    results = Counter(rows[["proxy", "status", "failure"]].tolist())
    assert results == {(0, 200, 0): 200, (1, 0, Failure.TIMEOUT): 200, (2, 0, Failure.UNREACHABLE): 200}


def test_http2_load_continues_on_new_connections_after_goaway(tmp_path):
    listener = build_listener([build_direct_route()], common_http_protocol_options={"max_requests_per_connection": 5})
    with start_envoy(listener) as proxy:
        rows = run_load(tmp_path, proxy.urls, requests=30, protocol="http2", timeout=30)
        assert proxy.get_stat("http.edge.downstream_cx_total") > 1
    assert (rows["status"] == 200).all()


def test_thousands_of_requests_in_flight_cause_no_drop(tmp_path):
    with start_echo("--capacity", "1") as api:
        rows = run_load(tmp_path, [api], rate=1000, duration=2.5, timeout=3)
        assert get_echo_stats(api)["requests"] == was_sent(rows).sum() == 2500


def test_after_a_stall_only_requests_over_one_second_late_are_dropped(tmp_path, proxy):
    with start_load(tmp_path, proxy.urls, rate=200, duration=3) as load:
        wait_for_records(load, 1)
        os.kill(load.pids[0], signal.SIGSTOP)
        time.sleep(1.6)
        os.kill(load.pids[0], signal.SIGCONT)
        assert load.wait(120)
    rows = read_rows(tmp_path)
    sent = rows[was_sent(rows)]
    assert 0 < proxy.get_stat(REQUEST_COUNT_STAT) == len(sent) < len(rows) == 600
    assert (sent["sent"] - sent["planned"] > 0.5).any()
    assert not rows["failure"].any()


def test_a_killed_worker_keeps_its_records_and_a_stopped_one_drains(tmp_path, proxy):
    with start_load(tmp_path, proxy.urls, rate=200, duration=300, workers=2) as load:
        while not (load.read_new_rows()["worker"] == 0).any():
            assert not load.wait(0.02)
        os.kill(load.pids[0], signal.SIGKILL)
        load.stop()
        assert load.wait(120)
    with get_reports_path(tmp_path, 0).open("ab") as reports:
        reports.write(b"\x81\xa4rows\xc5\x10\x00half a report")
    rows = read_rows(tmp_path)
    assert [worker.finished for worker in Recording(tmp_path).workers] == [False, True]
    assert (rows["number"] == np.arange(60_000)).all()
    assert np.allclose(np.diff(rows["planned"]), 1 / 200, atol=1e-6)
    assert (rows["status"][was_sent(rows)] == 200).all()
    assert 0 in rows["worker"][was_sent(rows)]
    assert set(rows[~was_sent(rows)][["worker", "failure"]].tolist()) == {(0, Failure.UNRECORDED), (1, Failure.NONE)}


def test_workers_exit_when_the_controller_is_killed(tmp_path, proxy):
    script = f"""if True:
        import pathlib, time
        from ratelab.lab.host import get_controller_host
        from ratelab.runner.workers import LoadGenerator, Traffic
        traffic = Traffic(rate=100, duration=600, workers=2, mix={{"all": {{}}}})
        with LoadGenerator(traffic, {proxy.urls}, [get_controller_host()], pathlib.Path({str(tmp_path)!r})) as load:
            load.start(time.time())
            while not len(load.read_new_rows()):
                time.sleep(0.02)
            print(flush=True)
            load.wait(600)
    """
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as controller:
        controller.stdout.readline()
        running = controller.children()
        controller.kill()
    assert len(running) == 3
    for process in running:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
    assert all(worker.finished for worker in Recording(tmp_path).workers)
    assert was_sent(read_rows(tmp_path)).sum() == proxy.get_stat(REQUEST_COUNT_STAT) > 0


def test_times_are_converted_to_the_controller_clock(tmp_path, proxy):
    host = get_controller_host()
    host.measure_clock_offset = lambda: (1000.0, 0.001)
    shifted = "import runpy, time; now = time.time; time.time = lambda: now() + 1000; "
    host.python_command = [sys.executable, "-c", shifted + "runpy.run_module('ratelab.load', run_name='__main__')"]
    with LoadGenerator(Traffic(rate=100, requests=10, mix={"all": {}}), proxy.urls, [host], tmp_path) as load:
        load.start(start_time := time.time())
        assert load.wait(120)
    rows = read_rows(tmp_path)
    assert start_time <= rows["sent"].min() < rows["answered"].max() <= time.time()


def test_https_is_verified_and_sends_the_custom_host_and_secret(tmp_path, monkeypatch):
    pair = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-out", pair[0], "-keyout", pair[1]], check=True, capture_output=True)
    expected_headers = {":authority": "api.test", "authorization": "s3cret-s3cret"}
    headers = [{"name": name, "string_match": {"exact": value}} for name, value in expected_headers.items()]
    mix = {"all": {"headers": {"host": "api.test", "authorization": {"env": "TOKEN"}}}}
    monkeypatch.setenv("TOKEN", "s3cret-s3cret")
    with start_envoy(
        build_listener([build_direct_route(body="x" * 4000, match={"prefix": "/", "headers": headers})], tls=pair)
    ) as proxy:
        by_name, by_address = (f"https://{host}:{proxy.ports[0]}" for host in ("localhost", "127.0.0.1"))
        with pytest.raises(LabError, match=r"self.signed.*SSL_CERT_FILE"):
            run_load(tmp_path / "untrusted", [by_name], requests=1)
        monkeypatch.setenv("SSL_CERT_FILE", str(pair[0]))
        with pytest.raises(LabError, match="mismatch"):
            run_load(tmp_path / "misnamed", [by_name, by_address], requests=1)
        for protocol in ("http1", "http2"):
            rows = run_load(tmp_path / protocol, [by_name], rate=200, requests=100, mix=mix, protocol=protocol)
            assert (rows["status"] == 200).all()
            assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / protocol).iterdir())
        assert proxy.get_stat("http.edge.downstream_rq_http2_total") == 100


def test_grpc_requests_reach_a_grpc_server_as_calls(tmp_path):
    messages = []

    def handle_call(message, _):
        messages.append(message)
        return b"reply"

    handler = grpc.method_handlers_generic_handler(
        "shop.Cart", {"Add": grpc.unary_unary_rpc_method_handler(handle_call)}
    )
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    mix = {"add": {"path": "/shop.Cart/Add", "body": "u{client}", "clients": 2}, "other": {"path": "/shop.Cart/Other"}}
    try:
        rows = run_load(tmp_path, [url], requests=4, mix=mix, protocol="grpc", timeout=30)
    finally:
        server.stop(0)
    assert messages == [b"u0", b"u1"]
    assert ((rows["flags"] & ResponseMarker.GRPC_ERROR) > 0).tolist() == (rows["class"] == 1).tolist()


def test_a_worker_that_cannot_start_is_reported_with_its_log(tmp_path):
    host = get_controller_host()
    host.python_command = [sys.executable, "-S", "-I"]
    load = LoadGenerator(Traffic(requests=1, mix={"all": {}}), ["http://127.0.0.1:1"], [host], tmp_path)
    with pytest.raises(LabError, match=r"(?s)did not start on this machine.*ratelab"), load:
        pass


def test_request_ids_in_the_access_log_are_the_record_numbers(tmp_path):
    log_format = {"text_format_source": {"inline_string": "%REQ(x-ratelab-id)% %REQ(:path)%\n"}}
    log = build_typed_config("access_loggers.file.v3.FileAccessLog", path=str(tmp_path / "log"), log_format=log_format)
    traffic = Traffic(rate=500, requests=50, mix={"all": {"path": "/{client}", "clients": 7}})
    with start_envoy(build_listener([build_direct_route()], access_log=[{"typed_config": log}])) as proxy:
        with LoadGenerator(traffic, proxy.urls, [get_controller_host()], tmp_path, request_ids=True) as load:
            load.start(time.time())
            assert load.wait(120)
        proxy.process.terminate()  # flushes the log
        proxy.process.wait()
    expected = [f"{number} /{client}" for number, client in read_rows(tmp_path)[["number", "client"]].tolist()]
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(expected)


def test_a_worker_that_cannot_write_raises_an_error_with_the_cause(tmp_path, proxy):
    with start_load(tmp_path, proxy.urls, rate=500, duration=300) as load:
        psutil.Process(load.pids[0]).rlimit(psutil.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(LabError, match=r"cannot write .*worker-1.records: File too large"):
            load.wait(120)
    assert was_sent(read_rows(tmp_path)).any()


@pytest.mark.parametrize("name", ["worker-1.records", "load.json.new"])
def test_a_full_disk_at_startup_raises_an_error_with_the_cause(name, tmp_path, proxy):
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(LabError, match=rf"cannot write {re.escape(str(tmp_path))}.*: No space left on device"):
        run_load(tmp_path, proxy.urls, requests=1)
