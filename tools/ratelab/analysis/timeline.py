"""The history as arrays, with one element for each planned request. Times are Unix microseconds."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ratelab.envoy.seeds import list_seeds
from ratelab.outcomes import Reason
from ratelab.storage.arrays import BATCH_SIZE, BoolArray, IntArray, split_batches
from ratelab.storage.client_index import CONNECTION_SHIFT, SEEDED, ClientIndex
from ratelab.storage.history import scan_history
from ratelab.storage.run_directory import TimeRange
from ratelab.storage.stored_run import StoredRun

SECOND = 1_000_000
NEVER = 2**62
NO_HEADER = 2**32 - 1
_ALL_ROWS = slice(None)


def to_microseconds(seconds: float) -> int:
    return round(seconds * SECOND)


def convert_range(span: TimeRange) -> tuple[int, int]:
    return to_microseconds(span.earliest), to_microseconds(span.latest)


class Timeline:
    """`sent` and `answered` are widened by the workers' clock error, so each decision lies between the two."""

    def __init__(self, run: StoredRun) -> None:
        self.history = scan_history(run.directory.history)
        self.size: int = self.history.select(pl.len()).collect().item()
        self._reason_bytes = bytearray(self.read_column(pl.col("reason").to_physical(), np.uint8))
        self._reason_counts = [self._reason_bytes.count(reason) for reason in Reason]
        self.reason = np.frombuffer(self._reason_bytes, np.uint8)
        self.proxy = self.read_column(pl.col("proxy").to_physical(), np.uint16)
        self.reached_api: BoolArray = self.read_column(pl.col("reached_api"), np.bool_)
        self.limit = self.read_column(pl.col("limit").fill_null(NO_HEADER), np.uint32)
        self.remaining = self.read_column(pl.col("remaining").fill_null(NO_HEADER), np.uint32)
        self.sent = self.read_column(pl.coalesce("sent", "planned").to_physical(), np.int64)
        self.answered = self.read_column(pl.coalesce("answered", "planned").to_physical(), np.int64)
        self.class_index = self.read_column(pl.col("class").to_physical(), np.uint16)
        self.client = self.read_column(pl.col("client"), np.int32)
        """An index into the run's `ClientIndex`."""
        variants = self._read_variants(run.clients)
        for batch in split_batches(self.size):
            phases = run.clients.get_phases(self.sent[batch], self.answered[batch])
            self.client[batch] = run.clients.resolve_clients(
                self.class_index[batch], self.client[batch], phases, None if variants is None else variants[batch]
            )
        clock_error = to_microseconds(max((worker.clock_error for worker in run.manifest.workers), default=0))
        self.sent -= clock_error
        self.answered += clock_error

    def _read_variants(self, clients: ClientIndex) -> IntArray | None:
        """None if the scenario has no means to distinguish the requests of one client."""
        scenario = clients.scenario
        if not (scenario.envoy or any(value.seed for value in scenario.traffic.mix.values())):
            return None
        connection = pl.col("connection").cast(pl.Int64) * 2**CONNECTION_SHIFT
        variants = self.read_column((connection + pl.col("skipped_filters")).fill_null(0), np.int64)
        for index, (name, traffic_class) in enumerate(scenario.traffic.mix.items()):
            if not traffic_class.seed:
                continue
            rows = np.flatnonzero(self.class_index == index)
            rows = rows[np.lexsort([self.sent[rows], self.reason[rows] != Reason.WITHIN_LIMIT])]
            first_rows: dict[tuple[str, ...], int] = {}
            for row in rows[np.sort(np.unique(self.client[rows], return_index=True)[1])].tolist():
                trace = clients.capture.trace_client(name, int(self.client[row]), scenario.ruleset)
                first_rows.setdefault(tuple(list_seeds(trace, traffic_class.seed)), row)
            variants[list(first_rows.values())] |= SEEDED
        return variants

    @cached_property
    def latency(self) -> NDArray[np.float32]:
        """In seconds, from the planned time to the response."""
        return self.read_column((pl.col("answered") - pl.col("planned")).to_physical() / SECOND, np.float32)

    def read_column(self, expression: pl.Expr, dtype: type[np.generic]) -> NDArray[Any]:
        query = self.history.select(expression)
        if self.size <= BATCH_SIZE:
            return query.collect().to_series().to_numpy().astype(dtype)
        values, position = np.empty(self.size, dtype), 0
        for frame in query.collect_batches(chunk_size=BATCH_SIZE):  # So that the column is not in memory twice.
            values[position : position + len(frame)] = frame.to_series().to_numpy()
            position += len(frame)
        return values

    def select_reasons(self, reasons: Iterable[Reason]) -> BoolArray:
        table = bytearray(256)  # bytes.translate is several times faster than indexing an array.
        for reason in reasons:
            table[reason] = True
        return np.frombuffer(self._reason_bytes.translate(table), np.bool_)

    def find_rows(self, reasons: Iterable[Reason]) -> IntArray:
        return np.flatnonzero(self.select_reasons(reasons))

    def count_reasons(self, reasons: Iterable[Reason]) -> int:
        return sum(self._reason_counts[reason] for reason in reasons)

    def select_overlapping(self, since: int, until: int, rows: IntArray | slice = _ALL_ROWS) -> BoolArray:
        return (self.answered[rows] >= since) & (self.sent[rows] <= until)

    def select_contained(self, since: int, until: int, rows: IntArray | slice = _ALL_ROWS) -> BoolArray:
        return (self.sent[rows] >= since) & (self.answered[rows] <= until)
