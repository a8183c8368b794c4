"""The open-model scheduler: sends each request at its planned time, regardless of pending responses."""

import math
import resource
from collections.abc import Generator, Iterator
from time import time

import gevent
from gevent.event import AsyncResult, Event

from ratelab.load.plan import LoadPlan
from ratelab.load.pool import MAX_SEND_LAG
from ratelab.load.protocol_pools import Http1Pool, Http2Pool
from ratelab.load.recorder import RequestRecorder
from ratelab.load.response import PolicyTable
from ratelab.load.schedule import ScheduledRequest

MAX_CONNECTIONS = 12_000
"""Per listener. Beyond 14,000, Linux has to search for a free port and connecting becomes very slow."""
RESERVED_DESCRIPTORS = 64
INITIAL_POOL_SECONDS = 0.05
"""The initial connections suffice for a response latency of this many seconds."""
MAX_INITIAL_CONNECTIONS = 1000
MAX_BATCH_SIZE = 2048
"""The number of overdue requests that are sent before the event loop reads responses."""
TIMER_RESOLUTION = 0.0005
"""Requests that are due within this many seconds are sent together, because a wakeup costs more than a send."""
EXPIRY_INTERVAL = STOP_CHECK_INTERVAL = 0.05


class RequestScheduler:
    def __init__(self, plan: LoadPlan, recorder: RequestRecorder) -> None:
        self.policies = PolicyTable()
        self._plan, self._recorder = plan, recorder
        self._stopping = Event()
        self._drain_deadline = math.inf
        size = min(MAX_CONNECTIONS, (_raise_descriptor_limit() - RESERVED_DESCRIPTORS) // len(plan.listeners))
        pool_class = Http1Pool if plan.protocol == "http1" else Http2Pool
        self._pools = [pool_class(url, plan, size, recorder, self.policies) for url in plan.listeners]

    def open_connections(self) -> dict[str, OSError]:
        """Open the initial connections. Returns the error of each listener that accepted none."""
        schedule = self._plan.schedule
        steady_count = (schedule.rate or 0) * INITIAL_POOL_SECONDS
        greenlets = []
        for pool, weight in zip(self._pools, schedule.spread, strict=True):
            share = weight / sum(schedule.spread) / self._plan.workers
            count = int(max(schedule.burst * share, min(steady_count * share, MAX_INITIAL_CONNECTIONS))) + 1
            greenlets.append(gevent.spawn(pool.open_connections, count))
        gevent.joinall(greenlets)
        return {pool.url: pool.connect_error for pool in self._pools if pool.connect_error and not pool.connections}

    def run_schedule(self, start_time: float) -> None:
        """Send this worker's requests from the wall time `start_time`. Returns when all are recorded."""
        plan = self._plan
        for pool in self._pools:
            pool.start_time = start_time
        finished = Event()
        expirer, flusher = gevent.spawn(self._expire_requests), gevent.spawn(self._recorder.flush_until, finished)
        try:
            send_requests = self._send_on_schedule if plan.schedule.rate else self._send_sequentially
            send_requests(plan.schedule.iterate_requests(plan.worker, plan.workers), start_time)
            while any(pool.is_busy for pool in self._pools) and time() < self._drain_deadline:
                gevent.sleep(0.005)
        finally:
            expirer.kill()
            for pool in self._pools:
                pool.close()
            finished.set()
            flusher.get()

    def stop(self, drain_timeout: float = math.inf) -> None:
        """Stop sending. `run_schedule` waits up to `drain_timeout` seconds for pending responses."""
        self._drain_deadline = min(self._drain_deadline, time() + drain_timeout)
        self._stopping.set()
        if self._recorder.record_added is not None:
            self._recorder.record_added.set()

    def _send_on_schedule(self, requests: Iterator[ScheduledRequest], start_time: float) -> None:
        """Runs in timer callbacks, because waking a greenlet would cost as much as several requests."""
        loop, delays = gevent.get_hub().loop, self._send_batches(requests, start_time)
        result: AsyncResult[None] = AsyncResult()

        def send_batch() -> None:
            try:
                if self._stopping.is_set() or (delay := next(delays, None)) is None:
                    result.set(None)
                else:
                    loop.timer(min(delay, STOP_CHECK_INTERVAL)).start(send_batch, update=True)
            except Exception as error:
                result.set_exception(error)

        send_batch()
        try:
            result.get()
        finally:
            delays.close()

    def _send_batches(self, requests: Iterator[ScheduledRequest], start_time: float) -> Generator[float, None, None]:
        """Send the requests that are due, and yield the seconds until the next are."""
        senders = [pool.send_request for pool in self._pools]
        elapsed, batch_size = -math.inf, 0
        for request in requests:
            offset = request[1]
            while offset > elapsed or batch_size == MAX_BATCH_SIZE:
                # Even the shortest wait lets the event loop read responses.
                wakeup = offset if batch_size == MAX_BATCH_SIZE else max(offset, elapsed + TIMER_RESOLUTION)
                yield max(start_time + wakeup - time(), 1e-6)
                elapsed, batch_size = time() - start_time, 0
            batch_size += 1
            if elapsed - offset <= MAX_SEND_LAG:
                senders[request[2]](request)
            else:
                self._recorder.add_dropped([request])

    def _send_sequentially(self, requests: Iterator[ScheduledRequest], start_time: float) -> None:
        record_added = self._recorder.record_added = Event()
        while time() < start_time and not self._stopping.is_set():
            self._stopping.wait(start_time - time())
        for number, _, listener, class_index, client in requests:
            if self._stopping.is_set():
                return
            record_added.clear()
            self._pools[listener].send_request((number, time() - start_time, listener, class_index, client))
            record_added.wait()

    def _expire_requests(self) -> None:
        while True:
            gevent.sleep(min(EXPIRY_INTERVAL, self._plan.timeout / 4))
            for pool in self._pools:
                pool.expire_requests(sent_before=time() - self._plan.timeout)


def _raise_descriptor_limit() -> int:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit
