"""Reads several log files as one sequence of requests, in order of time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ratelab.errors import InputError
from ratelab.formatting import format_count, sanitize_text, truncate_text
from ratelab.logs.external_sort import ExternalSort
from ratelab.logs.fields import ADDRESS, FORWARDED_FOR, METHOD, TIME, extract_address, normalize_name
from ratelab.logs.files import Block, LogFile, LogOptions, open_log_file

MAX_UNPARSED_SHARE = 0.01
MAX_LISTED_LINES = 10
SECOND = 1_000_000
REPLAY_TOLERANCE = 0.1
"""The seconds by which a limiter may see a request earlier or later than its time in the log."""
_THREAD_COUNT = 2


class UnparsedLine(NamedTuple):
    location: str
    text: str

    def __str__(self) -> str:
        return f"{self.location}: {truncate_text(sanitize_text(self.text), 120)}"


@dataclass
class LogSummary:
    request_count: int = 0
    start: int = 2**62
    """In Unix microseconds, as is `end`."""
    end: int = 0
    has_fractional_times: bool = False
    non_http_count: int = 0
    """The lines without a method, such as those of a TCP proxy."""
    unparsed_count: int = 0
    unparsed_lines: list[UnparsedLine] = field(default_factory=list)
    """The first few."""

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / SECOND + (not self.has_fractional_times)


class Log(NamedTuple):
    chunks: Iterable[pl.DataFrame]
    """In order of time. A value that a request lacks is null."""
    summary: LogSummary


class LogReader:
    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        self._location, self._hop_count = ", ".join(map(str, paths)), options.trusted_hop_count
        files = [open_log_file(path, options) for path in {path.resolve(): path for path in paths}.values()]
        self._files = [file for file in files if file.fields]
        if not self._files:
            raise InputError(self._location, "is empty", "Name a log that has requests.")
        columns = dict.fromkeys(normalize_name(column) for file in self._files for column in file.fields.values())
        for column in (column for column in options.renames if normalize_name(column) not in columns):
            raise InputError("--field", f"the log has no field {column}", f"Use one of: {', '.join(columns)}.")
        self.fields = set.intersection(*map(_list_fields, self._files))
        """The fields that every file has."""

    def read_requests(self, fields: Iterable[str], max_count: float = math.inf) -> Log:
        """Read the time and those of `fields` that the log has. It can be called once."""
        selected = sorted(self.fields.intersection(fields))
        requests, summary = ExternalSort(TIME), LogSummary()
        for file in self._files:
            line_count = 0
            for block in _prefetch_blocks(file.iterate_tasks(_list_sources(file, selected))):
                for index, text in block.unparsed.head(MAX_LISTED_LINES - len(summary.unparsed_lines)).iter_rows():
                    summary.unparsed_lines.append(UnparsedLine(f"{file.path}:{line_count + index + 1}", text))
                summary.unparsed_count += len(block.unparsed)
                line_count += len(block.requests)
                requests.add_rows(_clean_requests(block.requests, summary, self._hop_count).select(TIME, *selected))
                if summary.request_count > max_count:
                    cause = f"has more than {max_count:,} requests, the most that can be replayed"
                    raise InputError(self._location, cause, "Use a part of it, or `ratelab rules preview --log`.")
        self._validate_summary(summary)
        return Log(requests, summary)

    def _validate_summary(self, summary: LogSummary) -> None:
        line_count = summary.request_count + summary.non_http_count + summary.unparsed_count
        if summary.unparsed_count > MAX_UNPARSED_SHARE * line_count:
            cause = f"{summary.unparsed_count:,} of {format_count(line_count, 'line')} cannot be parsed, more than 1%"
            fix = "Remove them, or give the format with --log-format. The first are:"
            raise InputError(self._location, cause, "\n  ".join([fix, *map(str, summary.unparsed_lines)]))
        if not summary.request_count:
            raise InputError(self._location, "has no HTTP request", "Name a log that has requests.")


def _list_fields(file: LogFile) -> set[str]:
    return (file.fields.keys() - {TIME}) | ({ADDRESS} if FORWARDED_FOR in file.fields else set())


def _list_sources(file: LogFile, fields: list[str]) -> list[str]:
    sources = {*fields, METHOD, *([FORWARDED_FOR] if ADDRESS in fields and ADDRESS not in file.fields else [])}
    return sorted(sources & file.fields.keys())


def _clean_requests(rows: pl.DataFrame, summary: LogSummary, hop_count: int) -> pl.DataFrame:
    """Drop the rows that are not requests, and add the others to `summary`."""
    values = pl.exclude(TIME)
    parsed = rows.drop_nulls(TIME).with_columns(pl.when((values != "-") & (values != "")).then(values))
    requests = parsed.drop_nulls(METHOD) if METHOD in parsed else parsed
    summary.non_http_count += len(parsed) - len(requests)
    summary.request_count += len(requests)
    if len(requests):
        times = requests[TIME].to_numpy()
        summary.start, summary.end = min(summary.start, int(times.min())), max(summary.end, int(times.max()))
        summary.has_fractional_times = summary.has_fractional_times or bool((times % SECOND).any())
    if source := next((name for name in (ADDRESS, FORWARDED_FOR) if name in requests), None):
        requests = requests.with_columns(extract_address(requests[source], hop_count).alias(ADDRESS))
    return requests


def _prefetch_blocks(tasks: Iterator[Callable[[], Block]]) -> Iterator[Block]:
    """Unlike `Executor.map`, this keeps few blocks in memory."""
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        futures = deque[Future[Block]]()
        for task in tasks:
            futures.append(executor.submit(task))
            if len(futures) > _THREAD_COUNT:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
