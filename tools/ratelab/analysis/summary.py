"""Aggregates the history into the counts, latencies and limits of a result."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND
from ratelab.outcomes import ADMITTED, OUTCOMES, Reason
from ratelab.rules import Window
from ratelab.storage.arrays import IntArray, split_batches
from ratelab.storage.client_index import CounterSpec, Phase
from ratelab.storage.result import Latency, Limit, OutcomeCounts, Scope


def count_outcomes(run: RunData, beyond_quota_rows: IntArray) -> dict[str, dict[str, OutcomeCounts]]:
    """By proxy, then by class."""
    timeline, shape = run.timeline, (len(run.proxies), len(run.class_names), len(Reason))
    counts, beyond_quota = np.zeros(shape, np.int64), np.zeros(shape[:2], np.int64)
    for rows in split_batches(timeline.size):
        cells = np.ravel_multi_index((timeline.proxy[rows], timeline.class_index[rows], timeline.reason[rows]), shape)
        counts += np.bincount(cells, minlength=counts.size).reshape(shape)
    np.add.at(beyond_quota, (timeline.proxy[beyond_quota_rows], timeline.class_index[beyond_quota_rows]), 1)
    fields = {outcome: counts[:, :, list(reasons)].sum(2) for outcome, reasons in OUTCOMES.items()}
    fields |= {"planned": counts.sum(2), "admitted_beyond_quota": beyond_quota}
    return {
        proxy.name: {
            name: OutcomeCounts(**{field: int(values[proxy_index, class_index]) for field, values in fields.items()})
            for class_index, name in enumerate(run.class_names)
        }
        for proxy_index, proxy in enumerate(run.proxies)
    }


def count_reasons(run: RunData) -> dict[str, int]:
    """A rejection by a named window or rule is counted under `global`, and again under `global: NAME`."""
    named = run.timeline.history.filter(pl.col("reason") == "global", pl.col("window").is_not_null())
    by_window = named.group_by("window").len().sort("window").collect(engine="streaming").rows()
    counts = {reason.name.lower(): count for reason in Reason if (count := run.timeline.count_reasons([reason]))}
    return counts | {f"global: {name}": count for name, count in by_window}


def summarize_latency(seconds: NDArray[np.float32]) -> Latency | None:
    if not len(seconds):
        return None
    quantiles = np.quantile(seconds, [0.5, 0.9, 0.99, 1], method="inverted_cdf", overwrite_input=True).tolist()
    return Latency(**{name: round(value, 6) for name, value in zip(Latency.model_fields, quantiles, strict=True)})


def summarize_latencies(run: RunData) -> dict[str, Latency]:
    timeline = run.timeline
    groups = {"admitted": ADMITTED} | {name: reasons for name, reasons in OUTCOMES.items() if name != "dropped"}
    return {
        name: latency
        for name, reasons in groups.items()
        if (latency := summarize_latency(timeline.latency[timeline.select_reasons(reasons)]))
    }


def summarize_lag(run: RunData) -> Latency | None:
    seconds = run.timeline.read_column((pl.col("sent") - pl.col("planned")).to_physical() / SECOND, np.float32)
    return summarize_latency(seconds[~np.isnan(seconds)].clip(0))


def summarize_limits(run: RunData) -> list[Limit]:
    limits: dict[object, Limit] = {}
    class_indexes = np.array(run.clients.class_indexes)
    for spec in sorted(run.get_specs("enforcing", "quota", "shadow", "local"), key=lambda spec: spec.phase):
        limit = _summarize_limit(run, spec, class_indexes)
        if (earlier := limits.setdefault((spec.name, spec.window, spec.role), limit)) is not limit:
            earlier.until = None  # The activation kept this rule.
    return list(limits.values())


def get_scope(spec: CounterSpec) -> Scope:
    return "per_proxy" if spec.role == "local" else "shared"


def format_quota(window: Window) -> str:
    quota = str(replace(window, algorithm="fixed_window"))
    if window.algorithm == "token_bucket":
        return quota if window.burst == window.limit else f"{quota}, burst {window.burst}"
    return quota if window.algorithm == "fixed_window" else f"{quota}, {window.algorithm.replace('_', ' ')}"


def collect_api_arrivals(run: RunData) -> list[tuple[float, int]]:
    """A restarted API has lost its counts, so they are also read before each of its faults."""
    latest = {
        (name, tick): count
        for snapshot in run.snapshots
        for name, api in snapshot.apis.items()
        for tick, count in api.arrivals
    }
    start, totals = run.start / SECOND, Counter[float]()
    for (_, tick), count in latest.items():
        if tick > start - 0.1:
            totals[round(tick - start, 3)] += count
    return sorted(totals.items())


def _summarize_limit(run: RunData, spec: CounterSpec, class_indexes: IntArray) -> Limit:
    window, (clients, counters, costs, _) = spec.window, spec.entries.T
    if any(traffic_class.seed for traffic_class in run.scenario.traffic.mix.values()):  # A seed is no request's cost.
        own_costs = costs[[not run.clients.is_seeded(client) for client in clients.tolist()]]
        costs = own_costs if len(own_costs) else costs
    store_count = len(run.proxies) if spec.role == "local" else len(set(run.regions))
    classes, counter_counts = np.unique(np.unique(counters << 16 | class_indexes[clients]) & 0xFFFF, return_counts=True)
    phases = list(Phase) if spec.role == "local" else [spec.phase]
    activation = run.clients.activation
    activated = run.get_offset(run.transition[1]) if run.transition and activation and not activation.error else None
    return Limit(
        name=spec.name,
        scope=get_scope(spec),
        quota=format_quota(window),
        algorithm=window.algorithm,
        rate=window.limit / window.seconds,
        burst=window.burst,
        window=window.seconds,
        cost=int(costs[0]) if costs.min() == costs.max() else None,
        counters=len(spec.counters) * store_count,
        class_counters={
            run.class_names[index]: int(count) * store_count
            for index, count in zip(classes, counter_counts, strict=True)
        },
        shadow=spec.role == "shadow",
        classes=[run.class_names[index] for index in classes],
        partial=len(clients) < sum(run.clients.client_counts[index, phase] for index in classes for phase in phases),
        since=activated if spec.phase is Phase.ACTIVATED else None,
        until=activated if spec.phase is Phase.INITIAL and spec.role != "local" else None,
    )
