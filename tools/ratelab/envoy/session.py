"""Runs a real Envoy with a recording rate limit service behind it, and sends requests through it."""

import asyncio
import os
import re
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import parse_qs

import httptools
import uvloop

from ratelab.echo.responses import format_grpc_response
from ratelab.echo.server import EchoProtocol, RequestStats
from ratelab.envoy.endpoints import build_cluster
from ratelab.envoy.instrumentation import ACCESS_LOG, FILTER_HEADER, RECORDER_CLUSTER, STATUS_HEADER, Instrumentation
from ratelab.envoy.observation import build_access_log
from ratelab.envoy.trace import CapturedRequest, Descriptor
from ratelab.envoy.validation import OFFLINE_WIRING, build_envoy_command, explain_rejection
from ratelab.envoy.wiring import dump_bootstrap, rewire_config
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.errors import LabError
from ratelab.limiter.messages_pb2 import RateLimitRequest, RateLimitResponse
from ratelab.limiter.requests import BadRequestError, get_cost, get_entries, get_override
from ratelab.load.request import REQUEST_ID_HEADER
from ratelab.load.response import ResponseParser
from ratelab.scenario.traffic import TrafficClass

CONNECTION_COUNT = 16
TIMEOUT = 60
"""Seconds for Envoy's start, and for one response."""
_ACTIVE_GAUGES = f"{RECORDER_CLUSTER}.upstream_rq_(pending_)?active"
_AUTHORITY = "127.0.0.1"
# Kills Envoy when its standard input closes, so that it also ends if this process is killed.
_WATCHDOG = ["sh", "-c", 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"', "sh"]
_ALLOWED = format_grpc_response(RateLimitResponse(overall_code=RateLimitResponse.OK).SerializeToString())
_T = TypeVar("_T")
_Calls = dict[int, list[tuple[int, list[Descriptor]]]]


class _RecordingProtocol(EchoProtocol):
    """The echo API, and a rate limit service that allows everything."""

    def __init__(self, calls: _Calls) -> None:
        self._calls, self._body = calls, b""
        super().__init__(RequestStats(), None)

    def on_body(self, part: bytes) -> None:
        self._body += part

    def handle_request(self, keep_alive: bool) -> None:
        body, self._body, headers = self._body, b"", self.headers
        if (number := headers.get(FILTER_HEADER.encode())) is None:
            super().handle_request(keep_alive)
            return
        call, descriptors = RateLimitRequest.FromString(body[5:]), []
        is_deferred = headers.get(STATUS_HEADER.encode(), b"0") != b"0"
        for item in call.descriptors:
            with suppress(BadRequestError):
                entries, cost = tuple(get_entries(item)), get_cost(call, item)
                descriptors.append(Descriptor(call.domain, entries, cost, get_override(item), is_deferred=is_deferred))
        self._calls[int(headers[REQUEST_ID_HEADER.encode()])].append((int(number), descriptors))
        self.send_response(_ALLOWED, keep_alive)


class CaptureSession(ExitStack):
    """Everything listens on Unix sockets in a private directory."""

    def __init__(self, config: EnvoyConfig) -> None:
        super().__init__()
        self._source, self._next_id = config, 0
        self._calls: _Calls = defaultdict(list)
        rewired = rewire_config(config, OFFLINE_WIRING._replace(limiters=[]))
        self._instrumentation = Instrumentation(rewired)
        self.local_limits, self.local_sources = self._instrumentation.local_limits, self._instrumentation.local_sources
        rewired.clusters[RECORDER_CLUSTER] = build_cluster(RECORDER_CLUSTER, OFFLINE_WIRING.apis)
        self._bootstrap = dump_bootstrap(rewired, OFFLINE_WIRING._replace(limiters=[]))
        self._bootstrap["admin"]["access_log"] = [build_access_log(f"%REQ({REQUEST_ID_HEADER})% end", ACCESS_LOG)]

    def __enter__(self) -> Self:
        with ExitStack() as rollback:
            rollback.push(self.__exit__)
            self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ratelab-")))
            self.callback(os.close, descriptor := os.open(self._directory, os.O_RDONLY))
            self._socket_directory = f"/proc/self/fd/{descriptor}"  # A socket's path has at most 108 bytes.
            # The caller's thread may be running an event loop, as in a notebook or an async test.
            self._executor = self.enter_context(ThreadPoolExecutor(1))
            self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
            self.callback(self._executor.submit, self._runner.close)
            self.callback(self._executor.submit, self._run_coroutine(self._start_recorder()).close)
            self._start_envoy()
            rollback.pop_all()
        return self

    def capture_requests(self, classes: Sequence[TrafficClass], clients: Sequence[int] = (0,)) -> list[CapturedRequest]:
        """The request of each of these clients of the first class, then of the second class, and so on."""
        return self.capture_clients([(traffic_class, clients) for traffic_class in classes])

    def capture_clients(self, batches: Sequence[tuple[TrafficClass, Sequence[int]]]) -> list[CapturedRequest]:
        first_id, inputs = self._next_id, []

        def render_requests() -> Iterator[bytes]:
            for traffic_class, clients in batches:
                render = traffic_class.build_template().build_renderer(_AUTHORITY, request_ids=True)
                inputs.extend([_list_inputs(traffic_class)] * len(clients))
                for client in clients:
                    self._next_id += 1
                    yield render(self._next_id - 1, client)

        try:
            lines = self._run_coroutine(self._send_all(render_requests()))
        except (OSError, httptools.HttpParserError) as error:
            log = (self._directory / "envoy.log").read_text(errors="replace")[-500:]
            raise LabError(f"Envoy stopped responding during the capture: {error!r} {log}") from None
        unlogged = ["-", "400", "invalid_request"]  # The dispatcher rejected it.
        return [
            self._instrumentation.interpret_request(lines.get(number, unlogged), self._calls.pop(number, []), names)
            for number, names in enumerate(inputs, first_id)
        ]

    def _run_coroutine(self, coroutine: Coroutine[None, None, _T]) -> _T:
        return self._executor.submit(self._runner.run, coroutine).result()

    async def _start_recorder(self) -> asyncio.Server:
        return await asyncio.get_running_loop().create_unix_server(
            lambda: _RecordingProtocol(self._calls), f"{self._socket_directory}/api", backlog=1024
        )

    def _start_envoy(self) -> None:
        command = build_envoy_command(self._bootstrap, self._directory)
        command += ["--concurrency", "1", "--disable-hot-restart", "--file-flush-interval-msec", "2"]
        with (self._directory / "envoy.log").open("wb") as log:
            process = subprocess.Popen(
                [*_WATCHDOG, *command],
                cwd=self._directory,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.enter_context(process)
        self.callback(process.kill)
        deadline = time.monotonic() + TIMEOUT
        while not self._is_listening():
            if process.poll() is not None:
                raise explain_rejection(self._source, (self._directory / "envoy.log").read_text(errors="replace"))
            if time.monotonic() > deadline:
                raise LabError(f"Envoy did not start within {TIMEOUT} s.")
            time.sleep(0.005)
        self._log = self.enter_context((self._directory / ACCESS_LOG).open("a+"))

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            return connection.connect_ex(f"{self._socket_directory}/listener") == 0

    async def _send_all(self, requests: Iterator[bytes]) -> dict[int, list[str]]:
        """Returns the fields of the access log by request id."""
        await asyncio.gather(*(self._send_requests("listener", requests) for _ in range(CONNECTION_COUNT)))
        async with asyncio.timeout(TIMEOUT):
            # The calls of apply_on_stream_done outlast their requests.
            while re.search(rb"active: [1-9]", await self._query_admin(f"/stats?usedonly&filter={_ACTIVE_GAUGES}")):
                await asyncio.sleep(0.002)
            await self._query_admin("/ready", f"{REQUEST_ID_HEADER}: {self._next_id}")  # It marks the end of the log.
            text = self._log.read()
            while f"{self._next_id} end\n" not in text[-1000:]:
                await asyncio.sleep(0.002)
                text += self._log.read()
        return {int(fields[0]): fields[1:] for fields in map(str.split, text.splitlines())}

    async def _query_admin(self, path: str, *headers: str) -> bytes:
        request = "\r\n".join([f"GET {path} HTTP/1.1", "host: admin", *headers, "\r\n"])
        return await self._send_requests("admin", iter([request.encode()]))

    async def _send_requests(self, socket_name: str, requests: Iterator[bytes]) -> bytes:
        """One at a time. Returns the last response."""
        streams, received = None, b""
        for request in requests:
            streams = reader, writer = streams or await asyncio.open_unix_connection(
                f"{self._socket_directory}/{socket_name}"
            )
            writer.write(request)
            response, received = ResponseParser(is_head=request.startswith(b"HEAD ")), b""
            async with asyncio.timeout(TIMEOUT):
                while not response.complete and (data := await reader.read(65536)):
                    response.parser.feed_data(data)
                    received += data
            if not (response.complete and response.keep_alive):
                writer.close()
                streams = None
        if streams:
            streams[1].close()
        return received


def _list_inputs(traffic_class: TrafficClass) -> set[str]:
    """The names of its headers and query parameters."""
    template = traffic_class.build_template()
    path, headers = template.literals[0][1:] if template.literals else (traffic_class.path, traffic_class.headers)
    query = parse_qs(path.partition("?")[2], keep_blank_values=True)
    return {":authority", "host", ":method", ":path", ":scheme", "x-forwarded-proto", *headers, *query}
