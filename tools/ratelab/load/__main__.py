"""A Locust process that the controller starts. Its first command makes it a worker or the master.

Commands arrive on stdin, one JSON object per line; end of file means that the controller has finished or died.
Reports go to stdout as msgpack maps.
"""

import locust  # noqa: F401  # isort: skip  # It monkey-patches the standard library, so it is imported first.

import gc
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from ssl import SSLError
from typing import Any, cast

import gevent
import msgpack
from gevent.event import AsyncResult, Event
from gevent.fileobject import FileObjectPosix
from gevent.os import make_nonblocking, nb_write
from locust.env import Environment

from ratelab.load.plan import LoadPlan
from ratelab.load.record import WRITE_ERROR_EXIT_BASE
from ratelab.load.scheduled_user import LoadJob, ScheduledUser

LOOPBACK = "127.0.0.1"
SHUTDOWN_DRAIN_TIMEOUT = 1.0


def write_report(**fields: object) -> None:
    remainder = memoryview(msgpack.packb(fields))
    try:
        while remainder:
            remainder = remainder[nb_write(sys.stdout.fileno(), remainder) :]
    except OSError as error:
        os._exit(WRITE_ERROR_EXIT_BASE + (error.errno or 0))


class WorkerJob(LoadJob):
    """Starts on the controller's command, and streams its records to the controller."""

    def __init__(self, plan: LoadPlan) -> None:
        super().__init__(plan)
        self.finished = Event()
        self._start_time: AsyncResult[float] = AsyncResult()
        self._initial_cpu_seconds = 0.0
        self._reported_policy_count = 0

    def handle_commands(self, commands: Iterator[dict[str, Any]]) -> None:
        for command in commands:
            if "start" in command:
                self._start_time.set(command["start"])
            else:
                self.scheduler.stop()
        self.shut_down()

    def shut_down(self) -> None:
        self.scheduler.stop(SHUTDOWN_DRAIN_TIMEOUT)
        if not self._start_time.ready():
            self.finished.set()

    def wait_for_start(self, connect_errors: dict[str, OSError]) -> float:
        gc.freeze()  # A full collection over Locust's modules would stall the schedule.
        unreachable = [(url, str(error), isinstance(error, SSLError)) for url, error in connect_errors.items()]
        write_report(pid=os.getpid(), unreachable=unreachable)
        start_time = cast(float, self._start_time.get())
        self._initial_cpu_seconds = time.process_time()
        return start_time

    def write_records(self, records: bytes) -> None:
        if len(policies := self.scheduler.policies) > self._reported_policy_count:
            self._reported_policy_count = len(policies)
            write_report(policies=list(policies.items()))
        write_report(rows=records)

    def run(self) -> None:
        try:
            super().run()
            write_report(cpu_seconds=time.process_time() - self._initial_cpu_seconds)
        finally:
            self.finished.set()


def run_worker(plan: LoadPlan, master_port: int | None, commands: Iterator[dict[str, Any]]) -> None:
    job = WorkerJob(plan)
    gevent.spawn(job.handle_commands, commands)
    gevent.signal_handler(signal.SIGTERM, job.shut_down)
    # The master may move a dead worker's user here. That user gets no job, so no request is sent twice.
    jobs = iter([job])
    ScheduledUser.get_job = lambda _: next(jobs, None)
    environment = Environment(user_classes=[ScheduledUser])
    if master_port:
        gevent.spawn(environment.create_worker_runner, LOOPBACK, master_port)
    else:
        environment.create_local_runner().start(user_count=1, spawn_rate=1)
    job.finished.wait()


def run_master(worker_count: int) -> None:
    """Start one user on each worker. Plans contain secrets, so they do not use Locust's unauthenticated channel."""
    runner = Environment(user_classes=[ScheduledUser]).create_master_runner(LOOPBACK, 0)
    write_report(port=runner.server.port)
    while runner.worker_count < worker_count:
        gevent.sleep(0.01)
    runner.start(user_count=worker_count, spawn_rate=worker_count)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The controller handles Ctrl-C.
    make_nonblocking(sys.stdout.fileno())
    commands = map(json.loads, FileObjectPosix(sys.stdin.fileno(), "rb"))
    match next(commands, None):
        case {"plan": plan, "master_port": master_port}:
            run_worker(LoadPlan.from_dict(plan), master_port, commands)
        case {"workers": worker_count}:
            gevent.spawn(run_master, worker_count)
            next(commands, None)
    os._exit(0)  # ZeroMQ would block the exit on heartbeats that are queued for a dead peer.


if __name__ == "__main__":
    main()
