"""Connects Locust's master, or its only process, to the controller of a run."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import gevent
from gevent.event import AsyncResult
from locust import events
from locust.env import Environment
from locust.event import EventHook
from locust.rpc.protocol import Message
from locust.runners import STATE_MISSING, MasterRunner, Runner, WorkerRunner

from ratelab.locustfile.channel import Channel
from ratelab.locustfile.worker import CLOCK_MESSAGE, REPORT_MESSAGE, SETTINGS_OPTION, STOP_MESSAGE, RequestListener

DEFAULT_STOP_TIMEOUT = 10
"""Locust's default of 0 abandons the requests in flight, which Envoy would count and the run would lack."""
_REPORT_TIMEOUT = 30
_POLL_INTERVAL = 0.02


class ControllerLink:
    """Each test, from its start to its stop, is one run."""

    def __init__(
        self,
        environment: Environment,
        runner: Runner,
        connect: Callable[[Environment], Channel],
        on_done: Callable[[Environment], None],
    ) -> None:
        self._environment, self._runner, self._connect, self._on_done = environment, runner, connect, on_done
        self._options: Any = environment.parsed_options
        self._channel: Channel | None = None
        self._finished_workers, self._is_loading = set[str](), False
        runner.register_message(REPORT_MESSAGE, self._forward_report)

    def open_run(self, **_: object) -> None:
        """Return when the controller has prepared the lab, and the load is due."""
        if self._channel:
            return
        self._channel = channel = self._connect(self._environment)
        self._finished_workers.clear()
        start: AsyncResult[dict[str, Any] | None] = AsyncResult()
        command_handler = gevent.spawn(self._handle_commands, channel, start)
        if isinstance(runner := self._runner, MasterRunner) and self._options.headless:
            _wait_until(lambda: runner.worker_count >= self._options.expect_workers or start.ready(), math.inf)
        environment = self._environment
        has_host = bool(environment.host or any(user_class.host for user_class in environment.user_classes))
        channel.send_message(ready=True, has_host=has_host, has_shape=bool(environment.shape_class))
        if command := start.get():
            setattr(self._options, SETTINGS_OPTION, command["settings"])
            environment.stop_timeout = environment.stop_timeout or DEFAULT_STOP_TIMEOUT
            gevent.sleep(max(command["start"] - time.time(), 0))
        if command_handler.dead:  # No load is sent that would get no verdict.
            self.close_run()
            raise SystemExit(environment.process_exit_code)
        self._is_loading = True

    def close_run(self, **_: object) -> None:
        if not (channel := self._channel):
            return
        if isinstance(runner := self._runner, MasterRunner) and self._is_loading:
            self._stop_workers(runner)
        self._channel, self._is_loading = None, False
        errors = [f"{error['count']} times: {error['msg']}" for error in runner.exceptions.values()]
        channel.send_message(done=True, errors=errors)
        self._on_done(self._environment)

    def stop_test(self, **_: object) -> None:
        """After Ctrl-C, Locust chooses its exit code before it stops the test."""
        if self._channel:
            self._runner.quit()
            self.close_run()

    def _stop_workers(self, runner: MasterRunner) -> None:
        """Wait for their last reports. When Locust quits, it would wait only half a second."""

        def list_live_workers() -> set[str]:
            return {worker.id for worker in runner.clients.all if worker.state != STATE_MISSING}

        worker_ids = list_live_workers()
        for worker_id in worker_ids - self._finished_workers:
            runner.send_message(STOP_MESSAGE, client_id=worker_id)
        timeout = self._environment.stop_timeout + _REPORT_TIMEOUT
        _wait_until(lambda: worker_ids & list_live_workers() <= self._finished_workers, timeout)

    def _handle_commands(self, channel: Channel, start: "AsyncResult[dict[str, Any] | None]") -> None:
        for command in channel.iterate_messages():
            if "start" not in command:
                break
            start.set(command)
        if not start.ready():
            start.set(None)
        elif self._channel is channel and self._is_loading:
            logging.info("The run was stopped.")
            self._runner.quit() if self._options.headless else self._runner.stop()

    def _forward_report(self, msg: Message, **_: object) -> None:
        self._runner.send_message(CLOCK_MESSAGE, {"sent": msg.data["time"], "time": time.time()}, msg.node_id)
        if self._channel:
            self._channel.send_message(worker=msg.node_id, **msg.data)
        if msg.data["cpu_seconds"] is not None:
            self._finished_workers.add(msg.node_id)


def register_listeners(connect: Callable[[Environment], Channel], on_done: Callable[[Environment], None]) -> None:
    """`connect` gives the channel for each run, and `on_done` follows its end."""
    links: list[ControllerLink] = []

    def attach_to_environment(environment: Environment, runner: Runner, **_: object) -> None:
        # The order matters in a single process: a run is opened first and closed last.
        if not isinstance(runner, WorkerRunner):
            links.append(link := ControllerLink(environment, runner, connect, on_done))
            add_listener(events.test_start, link.open_run)
            add_listener(events.quitting, link.stop_test)
        if not isinstance(runner, MasterRunner):
            listener = RequestListener(environment, runner)
            add_listener(events.test_start, listener.start_recording)
            add_listener(events.request, listener.record_request)
            add_listener(events.test_stop, listener.stop_recording)
        for link in links:
            add_listener(events.test_stop, link.close_run)

    def open_headless_run(environment: Environment, **_: object) -> None:
        if links and getattr(environment.parsed_options, "headless", False):
            links[0].open_run()  # Before Locust starts to count --run-time.

    add_listener(events.init, attach_to_environment)
    # The parser is built after the locustfile is loaded, so this follows the locustfile's own listeners.
    add_listener(events.init_command_line_parser, lambda **_: add_listener(events.init, open_headless_run))


def add_listener(event: EventHook, listener: Callable[..., object]) -> None:
    event.add_listener(listener)  # type: ignore[no-untyped-call]


def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        gevent.sleep(_POLL_INTERVAL)
