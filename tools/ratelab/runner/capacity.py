"""Searches for the highest request rate at which the limits hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from ratelab.errors import InputError, LabError
from ratelab.formatting import format_count
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.progress import HostProgressCallback, ProgressCallback
from ratelab.provision.lifecycle import provision_for_run
from ratelab.report import analyze_and_report
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.flow import create_run_directory, require_empty_directory
from ratelab.runner.plan import RunPlan, expand_run_id
from ratelab.runner.redis_memory import RedisMemory, flush_and_measure
from ratelab.runner.sizing import MeasuredCost, Sizing, estimate_sizing
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.model import Scenario
from ratelab.storage.result import Result
from ratelab.storage.run_directory import RunDirectory

TRIAL_SECONDS = 4
MIN_RATE, MAX_RATE = 10, 1_000_000
RESOLUTION = 1.1  # The search ends when the failed rate is within this factor of the passed rate.
SATURATION = 0.85  # The fraction of one core, or of all cores of a host.
LOAD_GENERATOR = "the load generator"
IGNORED_KEYS = ("faults", "activate", "steps", "expect", "variants", "traffic.ramp_to", "traffic.before_edge")


class Trial(BaseModel):
    rate: int
    flaw: str | None
    """Why the trial failed."""
    p99: float | None
    cores: dict[str, float]
    """The CPU usage of each process."""
    exhausted: str | None
    """The process or host whose CPU was saturated."""


class Capacity(BaseModel):
    """`capacity.json`."""

    engine: str
    rate: int | None
    trials: list[Trial]
    sizing: Sizing | None = None


@dataclass(frozen=True)
class CapacityOptions:
    max_p99: float
    max_rate: int = MAX_RATE
    goal: float | None = None


class CpuUsage(NamedTuple):
    process: str
    host: str
    cores: float


def measure_capacity(
    scenario: Scenario,
    location: LabLocation,
    options: CapacityOptions,
    output_directory: Path | None,
    command: str,
    progress: HostProgressCallback,
) -> tuple[Capacity, Path]:
    """Returns the result and the directory of its trials."""
    if scenario.traffic.is_recorded:
        cause = "replays a log or runs a locustfile, so its rate cannot be varied"
        raise InputError(scenario.locate_setting("traffic"), cause, "Give it traffic.mix instead.")
    plan = RunPlan.build_for_lab(_build_trial_scenario(scenario, MIN_RATE), location, command)
    require_empty_directory(output_directory)
    with provision_one_lab(plan.scenario, location, progress) as (lab, report_progress):
        path = create_run_directory(f"{scenario.name}-capacity", output_directory)
        capacity = _run_trials(lab, scenario, options, path, command, report_progress)
    (path / "capacity.json").write_text(capacity.model_dump_json(indent=2) + "\n")
    return capacity, path


@contextmanager
def provision_one_lab(
    scenario: Scenario, location: LabLocation, progress: HostProgressCallback
) -> Iterator[tuple[Lab, ProgressCallback]]:
    with provision_for_run(scenario, location, progress) as fleet:
        if fleet.failures:
            raise LabError("\n".join(f"{host} failed: {cause}" for host, cause in fleet.failures.items()))
        if len(fleet.labs) != 1:
            cause = f"has {len(fleet.labs)} labs; expected 1"
            raise InputError(location.inventory, cause, "Choose one with: -- --limit HOST")
        yield fleet.labs[0], fleet.create_progress_reporter(fleet.labs[0], progress)


def search_rate(run_trial: Callable[[int], bool], initial_rate: int, max_rate: int = MAX_RATE) -> int | None:
    """Double or halve the rate until one trial has passed and one has failed, then bisect."""
    passed, failed, rate = 0, 0, initial_rate
    while True:
        rate = min(max(rate, MIN_RATE), max_rate)
        passed, failed = (rate, failed) if run_trial(rate) else (passed, rate)
        if passed == max_rate or failed == MIN_RATE or 0 < failed <= max(passed * RESOLUTION, passed + 1):
            return passed or None
        rate = round((passed * failed) ** 0.5) or 2 * passed or failed // 2


def find_bottleneck(usages: list[CpuUsage], core_counts: dict[str, int]) -> str | None:
    """The process or host that saturated its CPU. Each process is single-threaded."""
    usages = sorted(usages, key=lambda usage: -usage.cores)
    if usages[0].cores >= SATURATION:
        return usages[0].process
    for host, core_count in core_counts.items():
        on_host = [usage for usage in usages if usage.host == host]
        if sum(usage.cores for usage in on_host) >= SATURATION * core_count:
            return f"the {core_count} cores of {host}, of which {on_host[0].process} used the most"
    return None


def _build_trial_scenario(scenario: Scenario, rate: int) -> Scenario:
    removals = (f"{key}=" for key in IGNORED_KEYS)
    overrides = [*removals, f"traffic.rate={rate}/s", f"traffic.duration={TRIAL_SECONDS}s"]
    return expand_run_id(parse_scenario(scenario.dump_resolved(), scenario.name, overrides))


def _run_trials(
    lab: Lab, scenario: Scenario, options: CapacityOptions, path: Path, command: str, progress: ProgressCallback
) -> Capacity:
    trials: list[Trial] = []
    memories = [RedisMemory()]
    core_counts = {name: int(host.run_command(["nproc"])) for name, host in lab.hosts.items()}

    def run_trial(rate: int) -> bool:
        trial_path, trial_scenario = path / f"{rate}-per-second", _build_trial_scenario(scenario, rate)
        run_on_lab(lab, trial_scenario, trial_path, command, lambda activity: progress(f"{rate:,}/s: {activity}"))
        result = analyze_and_report(trial_path)
        p99 = max((latency.p99 for latency in result.latency.values()), default=None)
        usages = _read_cpu_usages(RunDirectory(trial_path), max(result.seconds, TRIAL_SECONDS))
        cores = {name: round(sum(other.cores for other in usages if other.process == name), 4) for name, _, _ in usages}
        failure = _describe_failure(result, p99, options.max_p99)
        if options.goal:
            memories.append(flush_and_measure(lab))
        trials.append(
            Trial(rate=rate, flaw=failure, p99=p99, cores=cores, exhausted=find_bottleneck(usages, core_counts))
        )
        return not failure

    rate = search_rate(run_trial, round(scenario.traffic.rate or 1000), options.max_rate)
    capacity = Capacity(engine=lab.engine, rate=rate, trials=sorted(trials, key=lambda trial: trial.rate))
    if options.goal and rate:
        cost = _compute_cost(lab, next(trial for trial in trials if trial.rate == rate), max(memories))
        capacity.sizing = estimate_sizing(_build_trial_scenario(scenario, rate), cost, options.goal)
    return capacity


def _compute_cost(lab: Lab, trial: Trial, memory: RedisMemory) -> MeasuredCost:
    return MeasuredCost(
        rate=trial.rate,
        limiter_cpu=sum(trial.cores[limiter.name] for limiter in lab.get_services("ratelimit")) / trial.rate,
        redis_cpu=sum(trial.cores[primary.name] for primary in lab.find_primaries()) / trial.rate,
        bytes_per_key=memory.bytes_per_key,
    )


def _read_cpu_usages(directory: RunDirectory, seconds: float) -> list[CpuUsage]:
    manifest, (first, *_, last) = directory.read_manifest(), directory.snapshots
    return [
        CpuUsage(
            service.name, service.host, (last.cpu_seconds[service.name] - first.cpu_seconds[service.name]) / seconds
        )
        for service in manifest.services
    ] + [CpuUsage(LOAD_GENERATOR, worker.host, (worker.cpu_seconds or 0) / seconds) for worker in manifest.workers]


def _describe_failure(result: Result, p99: float | None, max_p99: float) -> str | None:
    totals = result.totals
    failures = [
        (totals.dropped, f"{totals.dropped:,} requests were never sent"),
        (totals.failed_open, f"{format_count(totals.failed_open, 'request')} failed open"),
        (totals.failed_closed, f"{format_count(totals.failed_closed, 'request')} failed closed"),
        (totals.error, f"{format_count(totals.error, 'request')} got no response"),
        *((check.verdict == "fail", f"{check.name} failed: {check.detail}") for check in result.checks),
        (p99 and p99 > max_p99, f"p99 latency was over {max_p99 * 1000:g} ms"),
    ]
    return next((description for occurred, description in failures if occurred), None)
