"""Runs one scenario on one lab, from a reset to a complete run directory."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ratelab.lab.counters import take_snapshot
from ratelab.lab.lab import Lab
from ratelab.lab.timing import measure_limiter_clock, wait_for_start
from ratelab.progress import ProgressCallback, ignore_progress
from ratelab.runner.client_hashing import create_recorder
from ratelab.runner.fault_scheduler import FaultScheduler
from ratelab.runner.lab_injector import LabInjector
from ratelab.runner.locustfile_load import Load, create_load, store_after_load
from ratelab.runner.observer import LoadObserver
from ratelab.runner.recorder import Recorder
from ratelab.runner.seeding import seed_counters
from ratelab.scenario.model import Scenario
from ratelab.scenario.random_faults import expand_random_faults
from ratelab.storage.recording import Rows
from ratelab.storage.run_directory import ClockOffset, RunManifest, ServiceRecord
from ratelab.tutorial import find_incompatibility, run_steps

RowsCallback = Callable[[Rows], object]
"""Receives the requests as they are recorded."""
ObserverFactory = Callable[[Scenario, RunManifest], LoadObserver | None]

START_DELAY = 0.15  # seconds from the start command to the first request
SAMPLE_TIMEOUT = 0.3
LATE_CALL_TIME = 1.0  # seconds after a repair by which delayed calls have been counted
ACCESS_LOG_TIMEOUT = 0.3  # seconds; Envoy flushes every 100 ms
ROUND_TRIP_TIME = 0.01  # seconds for each request, when they are sent one at a time
LOG_LINE_COUNT = 2000


def run_on_lab(
    lab: Lab,
    scenario: Scenario,
    path: Path,
    command: str,
    report_progress: ProgressCallback,
    on_rows: RowsCallback = ignore_progress,
    create_observer: ObserverFactory = lambda *_: None,
) -> None:
    scenario = expand_random_faults(scenario)
    recorder = create_recorder(path, scenario, _build_manifest(lab, scenario, command))
    if lab.cluster_servers:
        recorder.manifest.has_stand_ins |= recorder.directory.scenario.read_text("utf-8") != scenario.dump_resolved()
        recorder.directory.write_manifest(recorder.manifest)
    for name, text in lab.read_configs().items():
        recorder.write_file(f"configs/{name}", text)
    try:
        if scenario.steps and not find_incompatibility(scenario):
            _record_steps(lab, recorder, report_progress)
        report_progress("resetting the counters")
        lab.reset()
        _run_load(lab, scenario, recorder, report_progress, on_rows, create_observer(scenario, recorder.manifest))
    finally:
        for service in lab.services:
            recorder.write_file(f"logs/{service.name}.log", lab.read_logs(service, LOG_LINE_COUNT))


def monitor_load(
    load: Load,
    faults: FaultScheduler,
    total: int,
    report_progress: ProgressCallback,
    take_sample: Callable[[], None],
    observer: LoadObserver | None,
    on_rows: RowsCallback = ignore_progress,
) -> None:
    """Sample once a second until the load has drained. After an interrupt, pending responses are still awaited."""
    recorded_count, next_sample_time = 0, time.monotonic() + 1
    try:
        while not load.wait(0.2):
            on_rows(rows := load.read_new_rows())
            recorded_count += len(rows)
            if observer and observer.observe_rows(rows, faults):
                load.stop()
            labels = [fault.label for fault in list(faults.active_faults.values())]
            report_progress(
                ", ".join([f"load: {recorded_count:,}{f' of {total:,}' if total else ''} requests", *labels])
            )
            if time.monotonic() > next_sample_time:
                take_sample()
                next_sample_time = time.monotonic() + 1
    finally:
        load.stop()
        load.wait(2)
        on_rows(load.read_new_rows())


def _record_steps(lab: Lab, recorder: Recorder, report_progress: ProgressCallback) -> None:
    """The artifacts include configs, so they reach the run directory only through the redactor."""
    with tempfile.TemporaryDirectory(prefix="ratelab-") as directory:
        artifacts = Path(directory, "artifacts")
        recorder.manifest.steps = run_steps(lab, artifacts, True, report_progress)
        for path in filter(Path.is_file, artifacts.rglob("*")):
            recorder.write_file(path.relative_to(directory), path.read_text(encoding="utf-8"))
    recorder.directory.write_manifest(recorder.manifest)


def _run_load(
    lab: Lab,
    scenario: Scenario,
    recorder: Recorder,
    report_progress: ProgressCallback,
    on_rows: RowsCallback,
    observer: LoadObserver | None,
) -> None:
    report_progress("starting Locust")
    traffic, injector, keys_read_time = scenario.traffic, LabInjector(lab, recorder), 0.0

    def take_sample() -> None:
        """The Redis keys are read once after each repair."""
        nonlocal keys_read_time
        with_keys = not faults.active_faults and keys_read_time < faults.last_repair_time < time.time() - LATE_CALL_TIME
        keys_read_time = time.time() if with_keys else keys_read_time
        recorder.append_snapshot(take_snapshot(lab, SAMPLE_TIMEOUT, with_keys))
        recorder.copy_access_logs(lab)

    load = create_load(scenario, lab.listeners, lab.load_hosts, recorder.directory.load, request_ids=True)
    with (
        store_after_load(load, recorder),
        load,
        FaultScheduler(injector, scenario.faults, recorder) as faults,
    ):
        earliest_start, _ = wait_for_start(scenario, measure_limiter_clock(lab), ROUND_TRIP_TIME, report_progress)
        seed_counters(lab, scenario)
        recorder.append_snapshot(take_snapshot(lab, timeout=5))
        faults.apply_initial_faults()
        start_time = max(earliest_start, time.time() + START_DELAY)
        load.start(start_time)
        faults.start_schedule(start_time)
        if activation := scenario.activate:
            faults.schedule_action(activation.at, lambda: injector.activate_rules(activation))
        monitor_load(load, faults, traffic.total, report_progress, take_sample, observer, on_rows)
        deadline = time.monotonic() + ACCESS_LOG_TIMEOUT
    report_progress("reading the counters")
    recorder.append_snapshot(take_snapshot(lab, timeout=10, with_keys=True, with_arrivals=True), final=True)
    recorder.copy_access_logs(lab)
    while recorder.access_log_line_count < traffic.total and time.monotonic() < deadline:
        time.sleep(0.02)
        recorder.copy_access_logs(lab)


def _build_manifest(lab: Lab, scenario: Scenario, command: str) -> RunManifest:
    limiters = lab.get_services("ratelimit")
    host_clocks = {host: host.measure_clock_offset() for host in lab.group_by_host(limiters)}
    skews = {service: skew for name, skew in scenario.lab.clock_ahead.items() for service in lab.resolve_target(name)}
    clocks = {limiter: host_clocks[lab.get_host(limiter)] for limiter in limiters}
    return RunManifest(
        engine=lab.engine,
        command=command,
        versions=lab.versions,
        services=[ServiceRecord.model_validate(service, from_attributes=True) for service in lab.services],
        clocks={
            limiter.name: ClockOffset(offset + skews.get(limiter, 0), error)
            for limiter, (offset, error) in clocks.items()
        },
    )
