"""The load of a user's locustfile, with the interface of `LoadGenerator`."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

import numpy as np

from ratelab.envoy.request_inputs import list_mentioned_names
from ratelab.errors import InputError, LabError
from ratelab.formatting import format_count, sanitize_text
from ratelab.lab.host import Host
from ratelab.locustfile.channel import Channel, WorkerSettings
from ratelab.runner.client_hashing import HashingRecorder
from ratelab.runner.locust_processes import LocustProcesses
from ratelab.runner.locust_reports import ReportCollector
from ratelab.runner.recorded_classes import MAX_DISTINCT_REQUESTS
from ratelab.runner.recorder import Recorder
from ratelab.runner.workers import READY_TIMEOUT, LoadGenerator
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import ADDRESS_HEADER, LISTENER_HEADER
from ratelab.storage.recording import ROW, Rows

_STOP_TIMEOUT = 45
_ALWAYS_READ_HEADERS = ("host", "x-forwarded-for", "content-type", "authorization", ADDRESS_HEADER, LISTENER_HEADER)


class LocustfileLoad:
    """A context manager. Entering starts Locust and waits until it is ready; exiting stops it."""

    attached_channel: ClassVar[Channel | None] = None
    """Set if Locust is already running, and started this process."""

    def __init__(self, scenario: Scenario, listeners: list[str], hosts: list[Host], directory: Path) -> None:
        self._scenario, self._listeners, self._hosts, self._directory = scenario, listeners, hosts, directory
        self._collector, self._reported_count = ReportCollector(), 0
        self._ready, self._done = threading.Event(), threading.Event()
        self._status: dict[str, Any] = {}
        """The fields of the master's own messages."""
        self._processes: LocustProcesses | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._directory.mkdir(parents=True, exist_ok=True)
        with self._cleanup:
            if not (channel := self.attached_channel):
                self._processes = LocustProcesses(self._scenario.traffic, self._listeners, self._hosts)
                channel = self._cleanup.enter_context(self._processes).start_master()
            self._channel = channel
            self._cleanup.callback(self._close_channel)
            threading.Thread(target=self._read_messages, daemon=True).start()
            self._wait_until_ready()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.stop()
            self._done.wait(_STOP_TIMEOUT)

    def start(self, at: float) -> None:
        origins = {urlsplit(url).netloc: index for index, url in enumerate(self._listeners)}
        origins |= {origin.replace("127.0.0.1", "localhost"): index for origin, index in origins.items()}
        headers = [*list_mentioned_names(self._scenario.config), *_ALWAYS_READ_HEADERS]
        assigns_hosts = bool(self._processes) or not self._status["has_host"]
        self._collector.start_time = at
        self._channel.send_message(start=at, settings=WorkerSettings(self._listeners, origins, headers, assigns_hosts))

    def stop(self) -> None:
        """The users finish their current tasks."""
        self._channel.send_message(stop=True)

    def wait(self, timeout: float) -> bool:
        return self._done.wait(timeout)

    def read_new_rows(self) -> Rows:
        """Only their number is meaningful, because their classes are not known yet."""
        previous_count, self._reported_count = self._reported_count, self._collector.row_count
        return np.zeros(self._reported_count - previous_count, ROW)

    def store_requests(self, recorder: HashingRecorder) -> None:
        """After the load: capture its distinct requests, and write them as `LoadGenerator` would have."""
        collector, path = self._collector, self._scenario.traffic.locustfile
        for error in self._status.get("errors", ()):
            logging.warning("warning: a task raised an exception %s", sanitize_text(error))
        if count := collector.foreign_count:
            logging.warning(
                "warning: %s went to another host than a listener, and are not part of the run.",
                format_count(count, "request"),
            )
        if collector.row_count:
            recorder.set_traffic(collector.write_recording(self._scenario, self._directory))
        elif "done" in self._status:
            raise InputError(path, "sent no request to a listener", "Use HttpUser or FastHttpUser, with relative URLs.")
        else:
            raise LabError(f"Locust exited while it ran {path}.")

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + READY_TIMEOUT
        while not self._ready.wait(0.05):
            if not (processes := self._processes):
                if self._done.is_set():
                    raise LabError("Locust exited before the load.")
                continue
            processes.check_processes()
            if "port" in self._status:
                processes.start_workers(self._status.pop("port"), self._status["root"], self._status["files"])
            if time.monotonic() > deadline:
                raise processes.explain_failure(f"its workers did not connect within {READY_TIMEOUT} s")
        if self._processes and not (self._status["has_shape"] or self._scenario.traffic.seconds):
            raise InputError(
                self._scenario.traffic.locustfile, "has no load shape, so it would never stop", "Add --run-time."
            )

    def _read_messages(self) -> None:
        try:
            for message in self._channel.iterate_messages():
                if "worker" in message:
                    self._collector.add_report(message)
                    if self._collector.distinct_count > MAX_DISTINCT_REQUESTS * 0.9:
                        logging.warning("warning: stopping the load before its distinct requests exceed the limit.")
                        self.stop()
                    continue
                self._status |= message
                if "ready" in message:
                    self._ready.set()
                if "done" in message:
                    break
        finally:
            self._done.set()

    def _close_channel(self) -> None:
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)


Load = LoadGenerator | LocustfileLoad


def create_load(
    scenario: Scenario, listeners: list[str], hosts: list[Host], directory: Path, request_ids: bool = False
) -> Load:
    if scenario.traffic.locustfile:
        return LocustfileLoad(scenario, listeners, hosts, directory)
    return LoadGenerator(scenario.traffic, listeners, hosts, directory, request_ids)


@contextmanager
def store_after_load(load: Load, recorder: Recorder) -> Iterator[None]:
    """Store a locustfile's requests when the block ends, also after an interrupt."""
    try:
        yield
    except KeyboardInterrupt:
        with suppress(InputError, LabError):
            _store_requests(load, recorder)
        raise
    _store_requests(load, recorder)


def _store_requests(load: Load, recorder: Recorder) -> None:
    if isinstance(load, LocustfileLoad) and isinstance(recorder, HashingRecorder):
        load.store_requests(recorder)
