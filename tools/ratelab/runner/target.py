"""Sends a scenario's traffic to a deployment that ratelab did not build. Only the user's commands change it."""

import ipaddress
import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from ratelab.envoy.capture import Capture
from ratelab.errors import InputError, LabError
from ratelab.lab.counters import collect_snapshot, read_envoy_counts
from ratelab.lab.host import get_controller_host
from ratelab.lab.timing import wait_for_start
from ratelab.load.plan import validate_listener_url
from ratelab.progress import ProgressCallback
from ratelab.runner.client_hashing import create_recorder
from ratelab.runner.clock import MAX_ASSUMED_OFFSET, assume_clock_offset, estimate_clock_offset
from ratelab.runner.command_injector import CommandInjector
from ratelab.runner.experiment import SAMPLE_TIMEOUT, START_DELAY, ObserverFactory, monitor_load
from ratelab.runner.fault_scheduler import FaultScheduler
from ratelab.runner.locustfile_load import create_load, store_after_load
from ratelab.scenario.model import Scenario
from ratelab.storage.recording import Recording
from ratelab.storage.run_directory import ClockOffset, RunDirectory, RunManifest, ServiceRecord, Snapshot

ROUND_TRIP_TIME = 0.05  # seconds for each request, when they are sent one at a time
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Deployment:
    listeners: list[str]
    admins: list[str]

    @classmethod
    def from_urls(cls, listeners: list[str], admins: list[str]) -> Self:
        """A URL that is passed twice is used once."""
        origins = [list(dict.fromkeys(map(validate_listener_url, urls))) for urls in (listeners, admins)]
        for url in (url for urls in origins for url in urls):
            try:
                urlsplit(url)
            except ValueError as error:
                raise InputError(url, str(error), "Write an IPv6 address as http://[::1]:8080.") from None
        return cls(*origins)

    @property
    def remote_listeners(self) -> list[str]:
        """No name is resolved, because its address may change before the load starts."""
        return [url for url in self.listeners if not _is_loopback(urlsplit(url).hostname or "")]

    def take_snapshot(self, timeout: float = 5) -> Snapshot:
        return collect_snapshot(envoys={url: partial(read_envoy_counts, url, timeout) for url in self.admins})


class QuotaUsage(NamedTuple):
    """What one class uses of one limit."""

    class_name: str
    request: str
    request_count: int
    counters: str
    limit: str


def estimate_quota_usage(scenario: Scenario, capture: Capture) -> list[QuotaUsage]:
    traffic, usages = scenario.traffic, []
    total_weight = sum(traffic_class.weight for traffic_class in traffic.mix.values())
    for name, traffic_class in traffic.mix.items():
        request_count = round(traffic.total * traffic_class.weight / total_weight)
        build_usage = partial(QuotaUsage, name, f"{traffic_class.method} {traffic_class.path}", request_count)
        first, last = (_list_counters(scenario, capture, name, client) for client in (0, traffic_class.clients - 1))
        for limit in first | last:
            counters = dict.fromkeys(client[limit] for client in (first, last) if limit in client)
            usages.append(build_usage(" to ".join(counters), limit))
        if not first and not last:
            usages.append(build_usage("none", ""))
    return usages


def run_on_target(
    deployment: Deployment,
    scenario: Scenario,
    path: Path,
    command: str,
    report_progress: ProgressCallback,
    create_observer: ObserverFactory,
) -> None:
    report_progress("starting Locust")
    load_directory = RunDirectory(path).load

    def take_sample() -> None:
        recorder.append_snapshot(deployment.take_snapshot(SAMPLE_TIMEOUT))

    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, load_directory, ignore_errors=True)  # A failed start leaves `--out` empty.
        with create_load(scenario, deployment.listeners, [get_controller_host()], load_directory) as load:
            clock = ClockOffset(0, MAX_ASSUMED_OFFSET)
            start_time, window_lengths = wait_for_start(scenario, clock, ROUND_TRIP_TIME, report_progress)
            manifest = RunManifest(engine="external", command=command, services=_list_services(deployment))
            manifest.clocks = {"ratelimit": assume_clock_offset(window_lengths)}
            recorder = create_recorder(path, scenario, manifest)
            cleanup.pop_all()
            cleanup.enter_context(store_after_load(load, recorder))
            observer = create_observer(scenario, manifest)
            recorder.append_snapshot(deployment.take_snapshot())
            try:
                with FaultScheduler(CommandInjector(recorder), scenario.faults, recorder) as faults:
                    faults.apply_initial_faults()
                    load.start(start_time := max(start_time, time.time() + START_DELAY))
                    faults.start_schedule(start_time)
                    monitor_load(load, faults, scenario.traffic.total, report_progress, take_sample, observer)
            finally:
                recorder.append_snapshot(deployment.take_snapshot(), final=load.wait(0))
    if not scenario.traffic.locustfile and (estimate := estimate_clock_offset(scenario, Recording(load_directory))):
        manifest.clocks = {"ratelimit": estimate}
        recorder.directory.write_manifest(manifest)


def validate_admin_urls(deployment: Deployment) -> None:
    responding = deployment.take_snapshot().envoys
    for url in (url for url in deployment.admins if url not in responding):
        raise LabError(f"--admin {url}: /stats does not respond. Pass an Envoy's admin address, or omit the flag.")


def _list_counters(scenario: Scenario, capture: Capture, class_name: str, client: int) -> dict[str, str]:
    """The counters that one client increments, by their limit."""
    trace = capture.trace_client(class_name, client, scenario.ruleset)
    counters = {}
    for bucket in trace.buckets:
        size = capture.local_limits[bucket.limit].max_tokens
        counters[f"{size} in each proxy"] = f"the bucket of {capture.format_bucket(bucket)}"
    for (rule, key_stem), cost in trace.increments:
        quota = " and ".join(map(str, rule.windows)) + (f", {cost} a request" if cost != 1 else "")
        counters[f"{quota} ({rule.label})"] = key_stem.removesuffix("_")
    return counters


def _list_services(deployment: Deployment) -> list[ServiceRecord]:
    return [
        ServiceRecord(
            name=f"target-{number}", kind="envoy", host=url.hostname or "", port=url.port or _DEFAULT_PORTS[url.scheme]
        )
        for number, url in enumerate(map(urlsplit, deployment.listeners), 1)
    ]


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
