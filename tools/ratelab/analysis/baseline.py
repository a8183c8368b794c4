"""Compares a run with a baseline. Each measurement has a noise, which comes from the run's own timing."""

import math
from collections.abc import Iterator

import numpy as np

from ratelab.analysis.fault_events import FaultInterval
from ratelab.analysis.retries import iterate_increases
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND
from ratelab.formatting import format_duration
from ratelab.outcomes import ALLOWED, LIMITED
from ratelab.storage.baseline import Baseline, Measurement
from ratelab.storage.result import Check, Limit, Result

_TIMER_RESOLUTION = 0.001
_MIN_BLOCK_SIZE, _MAX_BLOCK_COUNT = 100, 60
_DESCRIPTION = "Leak, recovery time, latency and admitted counts are no worse than the baseline's, beyond noise."


def compare_with_baseline(run: RunData, result: Result, baseline: Baseline) -> Check:
    check = Check(name="baseline", description=_DESCRIPTION, verdict="inconclusive", detail="")
    if result.totals.dropped or not result.totals.planned:
        check.detail = "the load is incomplete, so its counts cannot be compared"
        return check
    measurements = measure_run(run, result)
    pairs = {
        name: (before, measurements[name]) for name, before in baseline.measurements.items() if name in measurements
    }
    regressions = [_describe_regression(name, *pair) for name, pair in pairs.items() if is_regression(*pair)]
    check.verdict = "fail" if regressions else "pass"
    check.detail = (
        "; ".join(regressions) or f"{len(pairs)} measurements are no worse than in {', '.join(baseline.runs)}"
    )
    return check


def is_regression(before: Measurement, after: Measurement) -> bool:
    change = after.value - before.value
    return (abs(change) if before.is_two_sided else change) > before.noise + after.noise


def measure_run(run: RunData, result: Result) -> dict[str, Measurement]:
    totals, stall = result.totals, (result.lag.max if result.lag else 0) + _TIMER_RESOLUTION
    request_interval = result.seconds / totals.planned
    outage_noise = 0.0  # The requests that a slightly shorter or longer outage would have decided otherwise.
    for fault, cost in zip(run.faults.intervals, result.faults, strict=True):
        failure_count = cost.failed_open + cost.failed_closed + cost.errors
        seconds = _get_overhead(run, fault) + (fault.recovery_time or 0) / SECOND / 2 + stall
        share = min(seconds / max(cost.unenforced_seconds, request_interval), 1)
        outage_noise += failure_count * share + 1.5 * math.sqrt(failure_count) + stall / request_interval
    noises = {limit.name + limit.quota: _get_quota_noise(limit, result, stall) for limit in result.limits}
    leak_noise = outage_noise + (sum(noises.values()) if result.faults else 0)
    measurements = {
        "failed open": Measurement(value=totals.failed_open, noise=outage_noise),
        "failed closed": Measurement(value=totals.failed_closed, noise=outage_noise),
        "admitted beyond quota": Measurement(value=totals.admitted_beyond_quota, noise=leak_noise),
    }
    for name, counts in result.classes.items():
        quota_noise = sum(noises[limit.name + limit.quota] for limit in result.limits if name in limit.classes)
        noise = quota_noise + outage_noise * counts.allowed / totals.planned
        measurements[f"allowed in class {name}"] = Measurement(value=counts.allowed, noise=noise, is_two_sided=True)
    for fault in run.faults.intervals:
        delay = fault.until - fault.repaired if fault.is_unrecovered else fault.recovery_time
        name = f"recovery from {fault.action} {fault.target}"
        if delay is not None and fault.is_planned and delay / SECOND >= getattr(measurements.get(name), "value", 0):
            noise = (
                (delay / SECOND + _get_overhead(run, fault)) / 2 + 2 * stall + 4 * request_interval * len(run.proxies)
            )
            measurements[name] = Measurement(value=delay / SECOND, noise=noise, is_duration=True)
    return measurements | dict(_measure_latency(run, result))


def _get_overhead(run: RunData, fault: FaultInterval) -> float:
    """The seconds of a fault that the plan does not fix, such as a process start or an election."""
    planned = run.scenario.faults[fault.index].duration if fault.index is not None and not fault.failover else 0
    end = fault.failover or fault.repaired
    return abs((end - fault.since) / SECOND - (planned or 0)) if end < run.end else 0


def _get_quota_noise(limit: Limit, result: Result, stall: float) -> float:
    """What a limit admits depends on where its windows begin, relative to the load and to each fault."""
    edge_count, start = 1 + len(result.faults), result.started or 0
    if limit.algorithm.endswith("_window") and start // limit.window != (start + result.seconds) // limit.window:
        return limit.burst * limit.counters * edge_count / 2
    refill = limit.rate * limit.counters * (stall + sum(cost.unenforced_seconds for cost in result.faults) / 2)
    return 0 if limit.algorithm == "fixed_window" else refill + limit.counters / 2


def _measure_latency(run: RunData, result: Result) -> Iterator[tuple[str, Measurement]]:
    """The median over consecutive blocks of requests, so that one stall of the machine does not count."""
    rows = run.timeline.find_rows((*ALLOWED, *LIMITED))  # A request without a decision counts as a leak.
    if not len(rows):
        return
    latencies = run.timeline.latency[rows[np.argsort(run.timeline.sent[rows])]]
    blocks = np.array_split(latencies, min(max(len(rows) // _MIN_BLOCK_SIZE, 1), _MAX_BLOCK_COUNT))
    waits = iterate_increases(
        run.snapshots, lambda snapshot: {name: round(wait * SECOND) for name, wait in snapshot.cpu_wait_seconds.items()}
    )
    cpu_wait = sum(waits) / SECOND / len(rows)
    for name, quantile, lag in (("median", 0.5, "p90"), ("p99", 0.99, "p99")):
        lower, median, upper = np.quantile([np.quantile(block, quantile) for block in blocks], [0.25, 0.5, 0.75])
        noise = upper - lower + getattr(result.lag, lag, 0) + cpu_wait + _TIMER_RESOLUTION / 2
        if len(blocks) == 1:  # There is no spread to measure.
            noise += median / 2
        yield f"{name} latency", Measurement(value=float(median), noise=float(noise), is_duration=True)


def _describe_regression(name: str, before: Measurement, after: Measurement) -> str:
    format_value = format_duration if before.is_duration else "{:,.0f}".format
    change = after.value - before.value
    percent = f", {change / before.value:+,.0%}" if before.value else ""
    return (
        f"{name} {'rose' if change > 0 else 'fell'} by {format_value(abs(change))} from {format_value(before.value)}"
        f" to {format_value(after.value)} (noise {format_value(before.noise + after.noise)}{percent})"
    )
