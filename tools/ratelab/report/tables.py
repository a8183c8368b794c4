"""Tables of formatted cells, which the terminal, HTML and Markdown output each lay out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import polars as pl

from ratelab.formatting import OUTCOME_LABELS, format_duration, truncate_text
from ratelab.report.run_tree import collect_runs
from ratelab.report.summary import count_verified_limits, format_incident, format_limit
from ratelab.storage.history import scan_history
from ratelab.storage.result import Check, FaultCost, Latency, OutcomeCounts, Result
from ratelab.storage.run_directory import RunDirectory

FIGURE_LABELS = {
    "limiter_calls": "Limiter calls",
    "limiter_errors": "Limiter errors",
    "limiter_retries": "Limiter calls retried",
    "counted_twice": "Counted twice",
    "api_peak_rate": "API peak per s",
    "would_refuse": "Rejected in shadow",
    "admitted_early": "Admitted early",
    "decided_by_fallback": "Decided in fallback",
    "granted_again": "Granted again",
}
_BEYOND_QUOTA = "Admitted beyond quota"
_MAX_CLASS_COLUMNS = _MAX_LIMITS_PER_CLASS = 4
_MAX_NAME_LENGTH = 40


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    content: Literal["number", "text", "verdict"] = "number"
    outcome: str = ""


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    """The first one labels the rows."""
    row_styles: dict[int, str] = field(default_factory=dict)
    """By row index: `total`, or `detail` for a breakdown of the row above."""

    @property
    def rows(self) -> list[tuple[str, list[tuple[Column, str]]]]:
        return [
            (self.row_styles.get(index, ""), [(column, column.cells[index]) for column in self.columns])
            for index in range(len(self.columns[0].cells))
        ]


class _ClassRow(NamedTuple):
    name: str
    counts: OutcomeCounts
    style: str = ""
    limits: str = ""


def build_class_table(run: Result, max_rows: int) -> Table:
    """Each class at each proxy if that fits `max_rows`. Otherwise the classes, followed by the proxies."""
    rows = list(_generate_class_rows(run, max_rows))
    columns = [
        Column("Class", [truncate_text(row.name, _MAX_NAME_LENGTH) for row in rows], "text"),
        Column("Limit", [row.limits for row in rows], "text"),
        *_build_outcome_columns([row.counts for row in rows]),
    ]
    if any(row.counts.admitted_beyond_quota for row in rows):
        columns.append(_build_count_column(_BEYOND_QUOTA, (row.counts.admitted_beyond_quota for row in rows)))
    return Table(columns, {index: row.style for index, row in enumerate(rows)})


def build_run_table(result: Result) -> Table:
    """One row for each run. A figure has a column only if a scenario has a threshold for it."""
    named_runs = collect_runs(result)
    runs = list(named_runs.values())
    thresholds = {expectation.name for run in runs for expectation in run.expectations}
    columns = [
        Column("Verdict", [run.verdict for run in runs], "verdict"),
        *_select_varying([Column("Engine", [run.engine for run in runs], "text")]),
        Column("Limits verified", [f"{count_verified_limits(run):,} of {len(run.coverage):,}" for run in runs]),
        *_build_outcome_columns([run.totals for run in runs]),
        _build_count_column(_BEYOND_QUOTA, (run.totals.admitted_beyond_quota for run in runs)),
        *_select_varying(_build_class_columns(runs)),
        _build_duration_column("Recovery", (_get_max_recovery(run.faults) for run in runs)),
        *_build_latency_columns([run.latency.get("admitted") for run in runs]),
        *(
            _build_count_column(label, (run.figures.get(name) for run in runs))
            for name, label in FIGURE_LABELS.items()
            if name in thresholds
        ),
    ]
    return Table([Column("Run", list(named_runs), "text"), *(column for column in columns if any(column.cells))])


def build_incident_table(run: Result, max_rows: int) -> Table:
    """The incidents that affected the most requests, in order of time."""
    ranked = sorted(
        run.incidents, key=lambda cost: -(cost.failed_open + cost.failed_closed + cost.errors + cost.api_errors)
    )
    incidents = sorted(ranked[:max_rows], key=lambda incident: incident.began)
    faults = [[run.faults[index] for index in incident.faults] for incident in incidents]
    titles = {
        "failed_open": "Failed open",
        "failed_closed": "Failed closed",
        "errors": "Error",
        "api_errors": "API error",
        "admitted_beyond_quota": _BEYOND_QUOTA,
    }
    columns = [
        Column("At", [f"{incident.began:,.1f} s" for incident in incidents]),
        *(
            _build_count_column(title, counts)
            for name, title in titles.items()
            if any(counts := [getattr(incident, name) for incident in incidents])
        ),
        _build_duration_column("Recovery", map(_get_max_recovery, faults)),
        *_build_latency_columns([incident.latency for incident in incidents]),
    ]
    title = f"Fault ({max_rows} costliest of {len(ranked):,})" if len(ranked) > max_rows else "Fault"
    names = Column(title, [format_incident(run, incident) for incident in incidents], "text")
    return Table([names, *(column for column in columns if any(column.cells))])


def build_excess_table(run: Result, max_rows: int) -> Table:
    shares = run.beyond_quota[:max_rows]
    return Table(
        [
            Column("Class", [share.traffic_class for share in shares], "text"),
            Column("Rule", [share.rule for share in shares], "text"),
            _build_count_column(_BEYOND_QUOTA, (share.requests for share in shares)),
        ]
    )


def build_violation_table(run: Result, run_directory: Path, check: Check, max_rows: int) -> Table:
    history = scan_history(RunDirectory(run_directory).history).with_row_index("row")
    frame = history.filter(pl.col("row").is_in(list(check.rows[:max_rows]))).sort("sent").collect(engine="streaming")
    sent_times = [f"{time.timestamp() - (run.started or 0):,.3f} s" if time else "" for time in frame["sent"]]
    columns = [
        Column(name.capitalize(), frame[name].cast(pl.String).fill_null("").to_list(), "text")
        for name in ("row", "class", "client", "proxy", "status", "reason", "limit", "remaining")
    ]
    return Table([*columns, Column("Sent", sent_times)])


def _generate_class_rows(run: Result, max_rows: int) -> Iterator[_ClassRow]:
    is_nested = len(run.proxies) > 1 and len(run.classes) * (1 + len(run.proxies)) <= max_rows
    limits = defaultdict[str, list[str]](list)
    for limit in run.limits:
        for name in limit.classes:
            limits[name].append(format_limit(run, limit, name))
    for name, counts in _merge_smallest(run.classes, max_rows, "classes").items():
        texts = limits[name]
        if len(texts) > _MAX_LIMITS_PER_CLASS:
            texts[_MAX_LIMITS_PER_CLASS - 1 :] = [f"{len(texts) - _MAX_LIMITS_PER_CLASS + 1:,} more"]
        yield _ClassRow(name, counts, limits=("; ".join(texts) or "none") if name in run.classes else "")
        if is_nested:
            yield from (_ClassRow(proxy, classes[name], "detail") for proxy, classes in run.proxies.items())
    if len(run.classes) > 1:
        yield _ClassRow("Total", run.totals, "total")
    if not is_nested and len(run.proxies) > 1:
        totals = {proxy: OutcomeCounts.from_sum(classes.values()) for proxy, classes in run.proxies.items()}
        for proxy, counts in _merge_smallest(totals, max_rows, "proxies").items():
            yield _ClassRow(proxy, counts, "detail")


def _merge_smallest(counts: dict[str, OutcomeCounts], max_rows: int, plural: str) -> dict[str, OutcomeCounts]:
    if len(counts) <= max_rows:
        return counts
    names = sorted(counts, key=lambda name: -counts[name].planned)
    kept, merged = names[: max_rows - 1], names[max_rows - 1 :]
    remainder = OutcomeCounts.from_sum(counts[name] for name in merged)
    return {name: counts[name] for name in kept} | {f"{len(merged):,} more {plural}": remainder}


def _build_outcome_columns(rows: list[OutcomeCounts]) -> list[Column]:
    columns = [_build_count_column("Offered", (row.planned for row in rows))]
    for outcome, label in OUTCOME_LABELS.items():
        counts = [getattr(row, outcome) for row in rows]
        if any(counts) or outcome in ("allowed", "limited"):
            columns.append(_build_count_column(label.capitalize(), counts)._replace(outcome=outcome))
    return columns


def _build_class_columns(runs: list[Result]) -> Iterator[Column]:
    names = dict.fromkeys(name for run in runs for name in run.classes)
    if 1 < len(names) <= _MAX_CLASS_COLUMNS:
        for name in names:
            counts = (run.classes[name].allowed if name in run.classes else None for run in runs)
            yield _build_count_column(f"Allowed {truncate_text(name, _MAX_NAME_LENGTH)}", counts)


def _build_latency_columns(latencies: list[Latency | None]) -> list[Column]:
    return [
        _build_duration_column("Median latency", (latency.p50 if latency else None for latency in latencies)),
        _build_duration_column("p99 latency", (latency.p99 if latency else None for latency in latencies)),
    ]


def _build_count_column(title: str, counts: Iterable[int | None]) -> Column:
    return Column(title, ["" if count is None else f"{count:,}" for count in counts])


def _build_duration_column(title: str, durations: Iterable[float | None]) -> Column:
    return Column(title, ["" if seconds is None else format_duration(seconds) for seconds in durations])


def _select_varying(columns: Iterable[Column]) -> list[Column]:
    return [column for column in columns if len(set(column.cells)) > 1]


def _get_max_recovery(faults: list[FaultCost]) -> float | None:
    return max((fault.recovery_seconds for fault in faults if fault.recovery_seconds is not None), default=None)
