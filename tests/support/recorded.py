"""Run directories written without a lab, for histories that a lab cannot produce on demand."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random

import msgpack
import numpy as np

from ratelab.algorithms.decision import CounterState, LimitRequest
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.envoy.capture import capture_traffic
from ratelab.load.record import ABSENT, ResponseMarker
from ratelab.load.schedule import Schedule
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.model import Scenario
from ratelab.storage.recording import STORED, LoadManifest, Rows, WorkerState, get_reports_path
from ratelab.storage.run_directory import ClockOffset, Event, RunDirectory, RunManifest, ServiceRecord, Snapshot

START = 1_800_000_000.0  # on an hour boundary
SERVICE_NAMES = ("envoy-a", "envoy-b", "ratelimit", "redis", "echo")


def build_schedule(scenario: Scenario) -> Schedule:
    return build_load_plan(scenario.traffic, ["http://127.0.0.1:1", "http://127.0.0.1:2"]).schedule


def write_recorded_run(
    path: Path,
    scenario: Scenario,
    chunks: Iterable[Rows],
    records: Sequence[Event | Snapshot] = (),
    worker_died: bool = False,
    service_names: Sequence[str] = SERVICE_NAMES,
    clock_offset: float = 0,
) -> Path:
    """The directory as a worker and the controller leave it, before the records are merged."""
    directory = RunDirectory(path)
    directory.load.mkdir(parents=True)
    directory.scenario.write_text(scenario.dump_resolved())
    services = [ServiceRecord(name=name, kind=name.partition("-")[0], host="local", port=1) for name in service_names]
    clocks = {"local": ClockOffset(clock_offset, 0)}
    directory.write_manifest(RunManifest(engine="bundled", command="ratelab run", services=services, clocks=clocks))
    for record in records:
        directory.append_record(record)
    LoadManifest(build_schedule(scenario), [WorkerState("local", 0, 0)], START).write(directory.load)
    with get_reports_path(directory.load, 0).open("wb") as reports:
        for rows in chunks:
            msgpack.pack({"rows": rows.tobytes()}, reports)
        if not worker_died:
            msgpack.pack({"cpu_seconds": 1.0}, reports)
    return path


def get_limit_headers(request: LimitRequest, states: Sequence[CounterState]) -> tuple[int, int]:
    """The limit and the remaining quota that Envoy reports: those of the rule with the least remaining."""
    pairs = zip(states, request.increments, strict=True)
    headers = [(max(state[0], 0), rule.windows[state[3]].limit) for state, (rule, _, _) in pairs]
    remaining, limit = min(headers, key=lambda header: header[0], default=(ABSENT, ABSENT))
    return limit, remaining


def simulate_responses(deployed: Scenario, max_latency: float = 0.001, reset_time: float | None = None) -> Rows:
    """Decide the traffic with the limiter's code, each request at a random time while it is in flight."""
    random, names, capture, flights = Random(0), list(deployed.traffic.mix), capture_traffic(deployed), []
    for planned in build_schedule(deployed).iterate_requests():
        outbound, inbound = (random.random() ** 3 * max_latency / 2 for _ in range(2))
        flights.append((planned[1] + outbound, planned[1] + outbound + inbound, planned))
    store, rows = MemoryStore(), []
    for decided, answered, planned in sorted(flights):
        if reset_time and decided > reset_time:
            store, reset_time = MemoryStore(), None
        trace = capture.trace_client(names[planned[3]], planned[4], deployed.ruleset)
        request = LimitRequest(trace.matches, [descriptor.cost for descriptor in trace.descriptors], deployed.lab.modes)
        states = store.consume(request, START + decided)
        is_rejected = request.is_rejected(states)
        response = (429, 0, ResponseMarker.RATELIMITED) if is_rejected else (200, 0, ResponseMarker.UPSTREAM)
        rows.append(
            (*planned, START + planned[1], START + answered, *response, *get_limit_headers(request, states), 0, 0)
        )
    return np.array(sorted(rows), STORED)
