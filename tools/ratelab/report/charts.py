"""Aggregates `history.parquet` into the data that `chart.js` draws."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ratelab.analysis.timeline import SECOND, to_microseconds
from ratelab.formatting import format_list
from ratelab.report.summary import find_window_boundaries, format_fault, get_fault_end
from ratelab.storage.history import scan_history
from ratelab.storage.result import Limit, Result
from ratelab.storage.run_directory import RunDirectory

ChartData = dict[str, Any]
FloatArray = NDArray[np.float64]

_MAX_BINS = 150
_BIN_WIDTHS: list[int] = [digit * 10**power for power in range(3, 13) for digit in (1, 2, 5)]
_MIN_REQUESTS_FOR_RATES = 200
_MIN_REQUESTS_PER_BIN = 25  # With fewer, a constant rate looks noisy.
_MIN_WINDOWS_FOR_RATES = 3
_WINDOW_TOLERANCE = 0.02  # A bin that lacks only this fraction counts as complete.
_TRAILING_BINS = 8  # Without them, a burst at the end of a cumulative chart is too narrow to see.
_MAX_FAULT_LABELS = 24
_API_TICK = SECOND // 10


class ChartBuilder:
    """Integer times are microseconds from the start of the load."""

    def __init__(self, run: Result, run_directory: Path) -> None:
        self._run, self._history = run, scan_history(RunDirectory(run_directory).history)
        self._start, self._duration = to_microseconds(run.started or 0), max(to_microseconds(run.seconds), 1)
        self.is_cumulative = run.totals.planned < _MIN_REQUESTS_FOR_RATES

    def build_traffic_chart(self) -> ChartData:
        requests = self._scan_requests("sent")
        if self.is_cumulative:
            return self._build_cumulative_chart("All traffic", requests)
        width = self._choose_bin_width(min(_MAX_BINS, self._run.totals.planned // _MIN_REQUESTS_PER_BIN))
        counts = _count_requests(requests, 0, width, bin_count := max(round(self._duration / width), 1), clip=True)
        return self._build_rate_chart("All traffic", counts, np.append(width * np.arange(bin_count), self._duration))

    def build_api_chart(self) -> ChartData:
        ticks = [(to_microseconds(time), count) for time, count in self._run.api_arrivals]
        origin = ticks[0][0] % _API_TICK
        tick_count = max((self._duration - origin) // _API_TICK, 1)
        width = _API_TICK * math.ceil(tick_count / _MAX_BINS)
        # The midpoint of a tick cannot be rounded into the adjacent bin.
        arrivals = pl.LazyFrame(ticks, ["time", "count"], orient="row").with_columns(
            pl.col("time") + _API_TICK // 2, outcome=pl.lit("allowed")
        )
        counts = _count_requests(arrivals, origin, width, bin_count := tick_count * _API_TICK // width)
        chart = self._build_rate_chart("At the API", counts, origin + width * np.arange(bin_count + 1))
        return chart | {"labels": {"allowed": "arrived"}}

    def build_limit_chart(self, limit: Limit, zoom: bool = True) -> ChartData:
        """The classes that match `limit`, with its line. `zoom` crops traffic that is ten times above the line."""
        # A leaky bucket admits a request at the end of its delay.
        requests = self._scan_requests("answered" if limit.algorithm == "leaky_bucket" else "sent")
        requests = requests.filter(pl.col("class").is_in(limit.classes))
        title = format_list(limit.classes, 3)
        if self._run.seconds < _MIN_WINDOWS_FOR_RATES * limit.window:
            chart = self._build_cumulative_chart(title, requests)
            line, suffix = self._compute_cumulative_quota(limit, np.array(chart["times"]))
            nominal = float(limit.burst)
            chart["boundaries"] = find_window_boundaries(self._run, limit, _MIN_WINDOWS_FOR_RATES)
        else:
            chart = self._build_window_chart(title, requests, limit)
            line, suffix, nominal = np.full(len(chart["times"]), limit.rate), "/s", limit.rate
            if limit.algorithm.endswith("_bucket"):
                line[0] += limit.burst / chart["times"][1]
        scale, peak = limit.counters / (limit.cost or math.inf), _get_peak(chart)
        if not limit.cost or nominal * scale > 4 * peak:  # A line far above the traffic would flatten it.
            return chart
        bin_ends, values = [*chart["times"][1:], math.inf], (line * scale).round(3).tolist()
        chart["limit"] = {
            "label": f"{'shadow ' if limit.shadow else ''}limit {nominal * scale:,.2f}".removesuffix(".00") + suffix,
            "rate": [
                value if end > (limit.since or 0) and start <= (limit.until or math.inf) else None
                for start, end, value in zip(chart["times"], bin_ends, values, strict=True)
            ],
        }
        if zoom and 0 < 10 * max(values) < peak:
            chart |= {"ceiling": 3 * max(values), "is_cropped": True}
        return chart

    def _build_window_chart(self, title: str, requests: pl.LazyFrame, limit: Limit) -> ChartData:
        """Each bin is a whole number of windows: in a part of one, a correct limiter can exceed its rate."""
        window = to_microseconds(limit.window)
        width = math.ceil(self._duration / _MAX_BINS / window) * window
        origin = -self._start % window if limit.algorithm.endswith("_window") else 0
        if origin > (1 - _WINDOW_TOLERANCE) * window:
            origin -= window
        bin_count = int((self._duration - origin) / width + _WINDOW_TOLERANCE)
        counts = _count_requests(requests, origin, width, bin_count)
        return self._build_rate_chart(title, counts, origin + width * np.arange(bin_count + 1))

    def _compute_cumulative_quota(self, limit: Limit, times: FloatArray) -> tuple[FloatArray, str]:
        """The most that one counter can have admitted by the end of each bin, and the suffix of the line's label."""
        elapsed = np.minimum(times + times[1], self._run.seconds)
        if limit.algorithm.endswith("_window"):
            elapsed += (self._run.started or 0) % limit.window
        if limit.algorithm in ("fixed_window", "sliding_log"):
            quota, suffix = limit.burst * (1 + elapsed // limit.window), " per window"
        else:
            refill_time = (elapsed - limit.window).clip(0) if limit.algorithm == "sliding_window" else elapsed
            quota, suffix = limit.burst + np.floor(limit.rate * refill_time), " plus refill"
        return quota, suffix if quota[-1] > limit.burst else ""

    def _scan_requests(self, time_column: str) -> pl.LazyFrame:
        time = (pl.coalesce(time_column, "planned").to_physical() - self._start).clip(0)
        return self._history.select("class", "outcome", time=time, count=1)

    def _choose_bin_width(self, max_bins: int) -> int:
        return next(width for width in _BIN_WIDTHS if width * max_bins >= self._duration)

    def _build_rate_chart(self, title: str, counts: dict[str, FloatArray], edges: NDArray[Any]) -> ChartData:
        rates = {outcome: values * SECOND / np.diff(edges) for outcome, values in counts.items()}
        return self._build_chart(rates, edges) | {"title": title, "unit": "/s", "caption": "requests per second"}

    def _build_cumulative_chart(self, title: str, requests: pl.LazyFrame) -> ChartData:
        width = self._choose_bin_width(_MAX_BINS)
        counts = _count_requests(requests, 0, width, bin_count := self._duration // width + _TRAILING_BINS, clip=True)
        totals = {outcome: values.cumsum() for outcome, values in counts.items()}
        chart = self._build_chart(totals, width * np.arange(bin_count + 1))
        return chart | {"title": title, "unit": "", "caption": "cumulative requests"}

    def _build_chart(self, series: dict[str, FloatArray], edges: NDArray[Any]) -> ChartData:
        run = self._run
        bands = [(format_fault(fault), fault.began, get_fault_end(fault)) for fault in run.faults]
        bands += [("failover", fault.failover, fault.failover) for fault in run.faults if fault.failover is not None]
        if activation := run.activation:
            label = "activation failed" if activation.error else "new rules activated"
            bands.append((label, activation.began, activation.ended))
        has_labels = len(bands) <= _MAX_FAULT_LABELS
        return {
            "times": (edges.clip(0) / SECOND).tolist(),
            "rates": {outcome: np.append(values, values[-1]).round(3).tolist() for outcome, values in series.items()},
            "faults": [{"label": label if has_labels else "", "from": start, "to": end} for label, start, end in bands],
        }


def build_comparison_charts(runs: dict[str, Result], root_directory: Path) -> dict[str, list[ChartData]]:
    """The charts of each run. Those of the same classes share one y axis, so their heights are comparable."""
    charts, groups = defaultdict[str, list[ChartData]](list), defaultdict[tuple[str, str], list[ChartData]](list)
    has_limit_charts = all(0 < len(run.limits) <= 2 for run in runs.values() if run.totals.planned)
    for name, run in runs.items():
        if run.totals.planned:
            builder = ChartBuilder(run, root_directory / name)
            limits = [limit for limit in run.limits if has_limit_charts and not limit.partial]
            charts[name] = [builder.build_limit_chart(limit) for limit in limits] or [builder.build_traffic_chart()]
        for chart in charts[name]:
            groups[chart["title"], chart["unit"]].append(chart)
    for group in groups.values():
        ceiling = max(chart.get("ceiling") or 1.05 * max(_get_peak(chart), *_get_line(chart), 1) for chart in group)
        for chart in group:
            chart |= {"ceiling": ceiling, "is_cropped": _get_peak(chart) > ceiling}
    return charts


def _count_requests(
    requests: pl.LazyFrame, origin: int, width: int, bin_count: int, clip: bool = False
) -> dict[str, FloatArray]:
    """The count in each bin, by outcome. Requests outside the bins go to the nearest with `clip`, or are omitted."""
    index = (pl.col("time") - origin) // width
    bins = requests.group_by("outcome", index=index.clip(0, bin_count - 1) if clip else index).agg(pl.sum("count"))
    frame = bins.collect(engine="streaming").filter(pl.col("index").is_between(0, bin_count - 1)).sort("outcome")
    return {
        str(outcome): np.bincount(rows["index"], rows["count"], bin_count).astype(np.float64)
        for (outcome,), rows in frame.group_by("outcome", maintain_order=True)
    } or {"allowed": np.zeros(bin_count)}


def _get_peak(chart: ChartData) -> float:
    return float(np.sum(list(chart["rates"].values()), axis=0).max())


def _get_line(chart: ChartData) -> Iterable[float]:
    return filter(None, chart["limit"]["rate"]) if "limit" in chart else ()
