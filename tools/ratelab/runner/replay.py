"""Reads the access logs of `traffic.replay` into a schedule and traffic classes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl

from ratelab.envoy.logged_requests import RequestBuilder, list_missing_headers
from ratelab.envoy.request_inputs import get_trusted_hops, list_log_formats
from ratelab.errors import InputError
from ratelab.formatting import format_count, format_list
from ratelab.lab.timing import MAX_ALIGNED_WINDOW
from ratelab.logs.fields import METHOD, TIME
from ratelab.logs.files import LogOptions
from ratelab.logs.reader import REPLAY_TOLERANCE, SECOND, Log, LogReader
from ratelab.runner.recorded_classes import MAX_DISTINCT_REQUESTS, UNSCHEDULED, classify_requests
from ratelab.scenario.model import Scenario
from ratelab.scenario.recorded import HTTP_METHODS, RecordedLoad
from ratelab.scenario.traffic import Secret, TrafficClass

SAFE_METHODS = ("GET", "HEAD")


def load_replay(scenario: Scenario, target_headers: Mapping[str, Secret] | None) -> tuple[Scenario, list[str]]:
    """The scenario with the log's requests, and notes about them. `target_headers` is None in a lab."""
    traffic, config, is_lab = scenario.traffic, scenario.config, target_headers is None
    location, speed = scenario.locate_setting("traffic", "replay"), traffic.speed or 1
    options = LogOptions(traffic.log_format, traffic.fields or {}, list_log_formats(config), get_trusted_hops(config))
    reader = LogReader(list(map(Path, traffic.replay or ())), options)
    builder = RequestBuilder(config, reader.fields, sets_source=is_lab and bool(scenario.envoy))
    log = reader.read_requests(builder.fields, max_count=MAX_DISTINCT_REQUESTS)
    methods = traffic.methods or (HTTP_METHODS if is_lab else SAFE_METHODS)
    rows = builder.clean_fields(pl.concat(log.chunks)).with_columns(offset=_select_offset(log) / speed)
    rows = rows if METHOD in rows else rows.with_columns(pl.lit("GET").alias(METHOD))
    if (rows := rows.filter(pl.col(METHOD).is_in(methods))).is_empty():
        raise InputError(location, f"no request has the method {' or '.join(methods)}", "Set traffic.methods.")
    fields = rows.drop(TIME, "offset").columns
    distinct = rows.group_by(fields, maintain_order=True).len("count").with_row_index()
    requests = list(map(builder.build_request, distinct.iter_rows(named=True)))
    base = TrafficClass(headers=dict(target_headers or {}))
    mix, capture, class_indexes, clients = classify_requests(config, requests, distinct["count"].to_numpy(), base)
    indexes = rows.join(distinct, fields, nulls_equal=True, maintain_order="left")["index"].to_numpy()
    schedule = list(zip(rows["offset"], class_indexes[indexes].tolist(), clients[indexes].tolist(), strict=True))
    load = RecordedLoad(capture, schedule, log.summary.start / SECOND if speed == 1 else None)
    rate = min(len(schedule) / (schedule[-1][0] + REPLAY_TOLERANCE), 1_000_000)
    replayed = traffic.replace_load(load, **UNSCHEDULED, mix=mix, requests=len(schedule), rate=rate)
    notes = [*_list_notes(scenario, log, len(rows)), *builder.list_notes(list_missing_headers(config, reader.fields))]
    return scenario.model_copy(update={"traffic": replayed}), notes


def _select_offset(log: Log) -> pl.Expr:
    """In seconds. The requests of a whole second are spread over it, clear of its boundaries."""
    offset = (pl.col(TIME) - log.summary.start) / SECOND
    if log.summary.has_fractional_times:
        return offset
    share = ((pl.int_range(pl.len()) + 0.5) / pl.len()).over(TIME)
    return offset + REPLAY_TOLERANCE + (1 - 2 * REPLAY_TOLERANCE) * share


def _list_notes(scenario: Scenario, log: Log, replayed_count: int) -> Iterator[str]:
    summary = log.summary
    if skipped_count := summary.request_count - replayed_count:
        yield f"{skipped_count:,} of {summary.request_count:,} requests are not replayed, because of traffic.methods."
    if summary.unparsed_count:
        locations = format_list(line.location for line in summary.unparsed_lines)
        yield f"{format_count(summary.unparsed_count, 'line')} cannot be parsed: {locations}."
    if (speed := scenario.traffic.speed or 1) != 1:
        yield f"At {speed:g}x, each window of a limit gets {speed:g} times the logged traffic."
        return
    windows = {window.micros for rule in scenario.ruleset.rules for window in rule.windows}
    if any(
        length > MAX_ALIGNED_WINDOW * SECOND and summary.start // length != summary.end // length for length in windows
    ):
        yield "The log crosses the boundary of a window longer than a minute. The replay's boundaries fall elsewhere."
