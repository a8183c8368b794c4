"""Loads a limiter directly over gRPC, and searches for the highest rate within a latency bound."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from pydantic import BaseModel

from ratelab.analysis.decision_counts import ADMITTED, REJECTED, find_miscounts
from ratelab.lab.host import get_controller_host
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.progress import HostProgressCallback, ProgressCallback
from ratelab.rules import RuleSet
from ratelab.runner.bench_requests import BenchClass, build_bench_classes
from ratelab.runner.capacity import SATURATION, provision_one_lab, search_rate
from ratelab.runner.redis_memory import RedisMemory, flush_and_measure
from ratelab.runner.workers import LoadGenerator
from ratelab.scenario.loading import build_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import Traffic
from ratelab.storage.recording import Recording, Rows
from ratelab.yaml_document import Map, Seq, parse_documents

TRIAL_SECONDS = 3
INITIAL_RATE = 1000
START_DELAY = 0.1
RESPONSE_TIMEOUT = 5
CLOCK_ERROR = 0.1  # the most that a limiter's clock is assumed to differ from the controller's
_SCENARIO = "{name: bench, rules: [], routes: [{prefix: /}], traffic: {requests: 1}}"


class BenchTrial(BaseModel):
    """Latencies are in seconds from the planned time. CPU times are in seconds for each decision."""

    rate: int
    decisions: int
    rejected: int
    latency: dict[str, float]
    round_trip: float | None
    """The median from the actual send time, without the generator's lag."""
    limiter_cpu: float | None = None
    redis_cpu: float | None = None
    is_generator_saturated: bool
    miscounts: list[str]
    failure: str | None


class Bench(BaseModel):
    """One item of `bench.json`."""

    engine: str
    rate: int | None
    bytes_per_counter: float | None
    trials: list[BenchTrial]

    @property
    def best_trial(self) -> BenchTrial | None:
        return next((trial for trial in self.trials if trial.rate == self.rate), None)


@dataclass(frozen=True)
class BenchOptions:
    max_p99: float
    max_rate: int
    counter_count: int
    workers: int | None


def build_bench_scenario(rule_documents: Sequence[Map], overrides: Sequence[str]) -> Scenario:
    (document,) = parse_documents(_SCENARIO, "ratelab bench")
    assert isinstance(document, Map)
    cast(Seq, document["rules"]).extend(rule_documents)
    return build_scenario([document], Path(), overrides)


def bench_lab(
    scenario: Scenario, location: LabLocation, options: BenchOptions, progress: HostProgressCallback
) -> Bench:
    with provision_one_lab(scenario, location, progress) as (lab, report_progress):
        flush_and_measure(lab)
        urls = [f"http://{limiter.address}:{limiter.port}" for limiter in lab.get_services("ratelimit")]
        return bench_limiters(scenario.ruleset, urls, options, report_progress, lab)


def bench_limiters(
    ruleset: RuleSet, urls: list[str], options: BenchOptions, progress: ProgressCallback, lab: Lab | None = None
) -> Bench:
    """Only a `lab` has CPU and memory figures."""
    trials: list[BenchTrial] = []
    memories = [RedisMemory()]

    def run_trial(rate: int) -> bool:
        progress(f"{rate:,}/s")
        trials.append(_run_trial(build_bench_classes(ruleset, options.counter_count), urls, rate, options, lab))
        if lab:
            memories.append(flush_and_measure(lab))
        return not trials[-1].failure

    return Bench(
        engine=lab.engine if lab else urls[0],
        rate=search_rate(run_trial, INITIAL_RATE, options.max_rate),
        bytes_per_counter=max(memories).bytes_per_key,
        trials=sorted(trials, key=lambda trial: trial.rate),
    )


def _run_trial(
    classes: list[BenchClass], urls: list[str], rate: int, options: BenchOptions, lab: Lab | None
) -> BenchTrial:
    mix = {str(index): {"clients": item.counter_count} for index, item in enumerate(classes)}
    schedule = {"rate": rate, "duration": TRIAL_SECONDS, "timeout": RESPONSE_TIMEOUT, "workers": options.workers}
    traffic = Traffic.model_validate(schedule | {"protocol": "grpc", "mix": mix})
    hosts, messages = lab.load_hosts if lab else [get_controller_host()], [item.message for item in classes]
    with tempfile.TemporaryDirectory() as directory:
        with LoadGenerator(traffic, urls, hosts, Path(directory), limiter_requests=messages) as load:
            initial_cpu = _read_cpu_seconds(lab)
            load.start(time.time() + START_DELAY)
            load.wait(2 * (TRIAL_SECONDS + RESPONSE_TIMEOUT))
            final_cpu = _read_cpu_seconds(lab)
        recording = Recording(Path(directory))
        rows = np.concatenate(list(recording.iterate_chunks()))
    decided = rows[np.isin(rows["status"], (ADMITTED, REJECTED))]
    percentiles = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9} if len(decided) else {}
    latency = {
        name: np.percentile(decided["answered"] - decided["planned"], rank) for name, rank in percentiles.items()
    }
    miscounts = [
        miscount
        for index, item in enumerate(classes)
        for miscount in find_miscounts(rows[rows["class"] == index], item.rule, item.is_exclusive, CLOCK_ERROR)
    ]
    cpu = {name: (final_cpu[name] - initial_cpu[name]) / len(decided) for name in final_cpu if len(decided)}
    return BenchTrial(
        rate=rate,
        decisions=len(decided),
        rejected=int((decided["status"] == REJECTED).sum()),
        latency=latency,
        round_trip=np.median(decided["answered"] - decided["sent"]) if len(decided) else None,
        is_generator_saturated=any(
            (worker.cpu_seconds or 0) > SATURATION * TRIAL_SECONDS for worker in recording.workers
        ),
        miscounts=miscounts,
        failure=next(iter(miscounts), None) or _describe_failure(rows, len(decided), latency, options.max_p99),
        **cpu,
    )


def _read_cpu_seconds(lab: Lab | None) -> dict[str, float]:
    """Keyed by the fields of BenchTrial."""
    if not lab:
        return {}
    usage = lab.read_cpu_usage()
    groups = {"limiter_cpu": lab.get_services("ratelimit"), "redis_cpu": lab.get_services("redis")}
    return {name: sum(usage[service.name][0] for service in group) for name, group in groups.items() if group}


def _describe_failure(rows: Rows, decision_count: int, latency: dict[str, float], max_p99: float) -> str | None:
    if unsent_count := int(np.isnan(rows["sent"]).sum()):
        return f"{unsent_count:,} requests were never sent"
    if decision_count < len(rows):
        return f"{len(rows) - decision_count:,} requests got no decision"
    return f"p99 latency was over {max_p99 * 1000:g} ms" if latency["p99"] > max_p99 else None
