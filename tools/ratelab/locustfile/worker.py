"""Records each request of a Locust process through its `request` event, and sends the records to the master."""

import math
import socket
import time
from collections.abc import Iterator
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import gevent
from gevent.event import Event
from locust.env import Environment
from locust.rpc.protocol import Message
from locust.runners import Runner

from ratelab.load.record import ATTEMPT, RESULT, Failure, ResponseMarker, pack_failure
from ratelab.load.response import LOCAL_BODY, PolicyTable, ResponseParser
from ratelab.locustfile.channel import WorkerSettings
from ratelab.locustfile.users import adapt_user_class

REPORT_MESSAGE, CLOCK_MESSAGE, STOP_MESSAGE = "ratelab_report", "ratelab_clock", "ratelab_stop"
SETTINGS_OPTION = "ratelab_settings"
"""An attribute of the parsed options, which Locust sends to its workers."""
FLUSH_INTERVAL = 0.2


class RequestListener:
    def __init__(self, environment: Environment, runner: Runner) -> None:
        self._environment, self._runner = environment, runner
        self._settings: WorkerSettings | None = None
        self._clock = 0.0, math.inf
        """How far this clock is ahead of the master's, and the error of that estimate."""
        self._stopped = Event()
        self._user_numbers = count()
        for user_class in environment.user_classes:
            adapt_user_class(user_class, self._choose_listener)
        runner.register_message(CLOCK_MESSAGE, self._update_clock)
        # After Locust's own stop message, a worker ignores the master for the length of the stop timeout.
        runner.register_message(STOP_MESSAGE, lambda **_: runner.stop(), concurrent=True)

    def start_recording(self, **_: object) -> None:
        if not (fields := getattr(self._environment.parsed_options, SETTINGS_OPTION, None)):
            return
        self._settings = WorkerSettings(*fields)
        self._header_names = set(self._settings.headers)
        self._records, self._policies, self._foreign_count = bytearray(), PolicyTable(), 0
        self._request_ids: dict[tuple[Any, ...], int] = {}
        self._new_requests: list[tuple[Any, ...]] = []
        self._initial_cpu_seconds = time.process_time()
        self._stopped.clear()
        self._flusher = gevent.spawn(self._flush_until_stopped)

    def stop_recording(self, **_: object) -> None:
        if self._settings:
            self._settings = None
            self._stopped.set()
            self._flusher.get()

    def record_request(
        self, response: Any = None, start_time: float | None = None, response_time: float = 0, **_: object
    ) -> None:
        """The event has no `response` if it is a locustfile's own, or that of another protocol."""
        if not (self._settings and start_time and getattr(response, "request", None)):
            return
        for hop in (*getattr(response, "history", ()), response):
            request, url = hop.request, urlsplit(hop.request.url)
            if (listener := self._settings.origins.get(url.netloc)) is None:
                self._foreign_count += 1
                continue
            headers = sorted(
                (name.lower(), _decode_header(value))
                for name, value in request.headers.items()
                if name.lower() in self._header_names
            )
            key = request.method, (url.path or "/") + (f"?{url.query}" if url.query else ""), *headers
            if (request_id := self._request_ids.get(key)) is None:
                request_id = self._request_ids[key] = len(self._request_ids)
                self._new_requests.append(key)
            result = _pack_result(hop, self._policies)
            self._records += (
                ATTEMPT.pack(0, 0, listener, 0, request_id, start_time, start_time + response_time / 1000) + result
            )
            # These rows are not part of Locust's total.
            self._environment.stats.get(_describe_outcome(result), "outcome").log(round(response_time), 0)

    def _choose_listener(self) -> str | None:
        if not (self._settings and self._settings.assigns_hosts):
            return None
        number = next(self._user_numbers) + getattr(self._runner, "worker_index", 0)
        return self._settings.listeners[number % len(self._settings.listeners)]

    def _flush_until_stopped(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopped.is_set()
            report = {
                "host": socket.gethostname(),
                "time": time.time(),
                "clock": self._clock,
                "rows": bytes(self._records),
                "requests": self._new_requests,
                "policies": list(self._policies.items()),
                "foreign_count": self._foreign_count,
                "cpu_seconds": time.process_time() - self._initial_cpu_seconds if is_last else None,
            }
            self._records, self._new_requests = bytearray(), []
            self._runner.send_message(REPORT_MESSAGE, report)
            self._stopped.wait(FLUSH_INTERVAL)

    def _update_clock(self, msg: Message, **_: object) -> None:
        """The master responds to each report with its time. The fastest round trip gives the best estimate."""
        sent, received = msg.data["sent"], time.time()
        if (error := (received - sent) / 2) < self._clock[1]:
            self._clock = sent + error - msg.data["time"], error


def _decode_header(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _pack_result(response: Any, policies: PolicyTable) -> bytes:
    if not response.status_code:
        errors = list(_iterate_causes(getattr(response, "error", None)))
        if any(isinstance(error, ConnectionRefusedError) for error in errors):
            return pack_failure(Failure.UNREACHABLE)
        return pack_failure(
            Failure.TIMEOUT if any(isinstance(error, TimeoutError) for error in errors) else Failure.RESET
        )
    parser = ResponseParser(is_head=False)
    parser.status = response.status_code
    for name, value in response.headers.items():
        parser.on_header(name.encode(), _decode_header(value).encode())
    if response.headers.get("content-length") == str(len(LOCAL_BODY)):  # Any other body may be a stream.
        parser.on_body(response.content or b"")
    return parser.pack_result(policies)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = getattr(error, "original", None) or error.__cause__ or error.__context__


def _describe_outcome(result: bytes) -> str:
    """What the response alone shows. Only the analysis can tell a request that failed open from one without a limit."""
    status, _, flags, _, remaining, *_ = RESULT.unpack(result)
    if ResponseMarker.UPSTREAM & flags:
        return "allowed" if remaining >= 0 else "admitted without limit headers"
    if flags & (ResponseMarker.RATELIMITED | ResponseMarker.LOCAL) or status == 429:
        return "rate limited"
    return f"status {status} from the proxy" if status else "no response"
