"""Counts what each rule rejects: how many requests and clients, when, and whose."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from ratelab.logs.external_sort import ExternalSort
from ratelab.logs.reader import SECOND, LogSummary
from ratelab.preview.decisions import Decider

MAX_LISTED_CLIENTS = 10
_MAX_BINS = 150
_BIN_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_DAY = 86400


class ClientCounts(NamedTuple):
    client: str
    requests: int
    limited_requests: int


@dataclass
class RuleCounts:
    """For a rule in shadow mode, `limited` is what it would reject if it were enforced."""

    requests: int = 0
    clients: int = 0
    limited_requests: int = 0
    limited_clients: int = 0
    first_limited: int | None = None
    """In Unix microseconds, as is `last_limited`."""
    last_limited: int | None = None
    top_clients: list[ClientCounts] = field(default_factory=list)
    timeline: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The requests and the limited requests, by the start of each bin in Unix seconds."""


def choose_bin_seconds(summary: LogSummary) -> int:
    minimum = summary.seconds / _MAX_BINS
    return next((width for width in _BIN_SECONDS if width >= minimum), (int(minimum) // _DAY + 1) * _DAY)


def hash_clients() -> pl.Expr:
    """A sort key for a client of a rule."""
    return (pl.struct("rule", "client").hash() // 4).cast(pl.Int64)


class RuleStatistics:
    def __init__(self, decider: Decider, bin_seconds: int) -> None:
        self._bin_seconds = bin_seconds
        self._quota_rules = decider.matcher.find_rules(lambda rule: rule.quota and not rule.shadow)
        self._clients = ExternalSort("key")
        self._counts = defaultdict[int, RuleCounts](RuleCounts)

    def add_decisions(self, descriptors: pl.DataFrame, outcomes: pl.Series) -> None:
        is_rejected = pl.lit(outcomes == "limited").gather(pl.col("row"))
        is_limited = pl.col("is_exceeded") & (~pl.col("rule").is_in(self._quota_rules) | is_rejected)
        rows = descriptors.drop_nulls("rule").select(
            "row", "rule", "client", "time", key=hash_clients(), limited=is_limited
        )
        if (rows["row"].diff() == 0).any():  # A request counts once, however many of its descriptors match.
            rows = rows.sort("limited", descending=True).unique(["row", "key"], keep="first")
        totals = {"requests": pl.len().cast(pl.Int64), "limited": pl.sum("limited").cast(pl.Int64)}
        clients = rows.group_by("key").agg(pl.first("rule", "client"), **totals)
        self._clients.add_rows(clients.with_columns(client=pl.when(pl.col("limited") > 0).then("client")))
        bin_start = pl.col("time") // (self._bin_seconds * SECOND) * self._bin_seconds
        for rule, start, requests, limited in rows.group_by("rule", start=bin_start).agg(**totals).iter_rows():
            timeline = self._counts[rule].timeline
            previous_requests, previous_limited = timeline.get(start, (0, 0))
            timeline[start] = previous_requests + requests, previous_limited + limited
        spans = rows.filter("limited").group_by("rule").agg(first=pl.min("time"), last=pl.max("time"))
        for rule, first, last in spans.iter_rows():
            counts = self._counts[rule]
            counts.first_limited, counts.last_limited = counts.first_limited or first, last

    def finish_counts(self) -> dict[int, RuleCounts]:
        """By rule index. Call it once, after the last decisions."""
        for clients in self._iterate_clients():
            totals = clients.group_by("rule").agg(pl.sum("requests", "limited"), pl.len(), pl.count("client"))
            for rule, requests, limited, client_count, limited_client_count in totals.iter_rows():
                counts = self._counts[rule]
                counts.requests += requests
                counts.limited_requests += limited
                counts.clients += client_count
                counts.limited_clients += limited_client_count
            ranked = clients.drop_nulls("client").sort("limited", "client", descending=[True, False])
            top_rows = ranked.group_by("rule").head(MAX_LISTED_CLIENTS).select("rule", "client", "requests", "limited")
            for rule, *fields in top_rows.iter_rows():
                self._counts[rule].top_clients.append(ClientCounts(*fields))
        for counts in self._counts.values():
            counts.top_clients.sort(key=lambda client: (-client.limited_requests, client.client))
            del counts.top_clients[MAX_LISTED_CLIENTS:]
        return self._counts

    def _iterate_clients(self) -> Iterator[pl.DataFrame]:
        for chunk in self._clients:
            yield chunk.group_by("key").agg(
                pl.first("rule"), pl.col("client").first(ignore_nulls=True), pl.sum("requests", "limited")
            )
