"""Reads the output of the load workers, during or after a run.

The directory contains `load.json`, and for each worker a log and a stream of msgpack reports.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from ratelab.load.record import FIELDS, RESULT, Failure, pack_failure
from ratelab.load.schedule import Schedule

CHUNK_ROWS = 250_000
STORED = np.dtype([(name, f"<{code}") for name, code in FIELDS.items()])
ROW = np.dtype([*STORED.descr, ("worker", "<u2")])
_PLANNED = np.dtype(STORED.descr[:5])

Rows = NDArray[np.void]


@dataclass
class WorkerState:
    host: str
    clock_offset: float
    """How far its clock is ahead of the controller's. The rows are already corrected by it."""
    clock_error: float
    cpu_seconds: float | None = None
    """The CPU time for the schedule, from the worker's final report."""

    @property
    def finished(self) -> bool:
        """Whether it recorded every request that it sent."""
        return self.cpu_seconds is not None


@dataclass
class LoadManifest:
    schedule: Schedule
    workers: list[WorkerState] = field(default_factory=list)
    start: float | None = None

    def write(self, directory: Path) -> None:
        temporary_file = directory / "load.json.new"
        temporary_file.write_text(json.dumps(asdict(self)))
        temporary_file.replace(directory / "load.json")

    def convert_records(self, worker: int, records: bytes) -> Rows:
        """Convert a worker's records to rows, with times on the controller's clock."""
        stored = np.frombuffer(records, np.uint8).reshape(-1, STORED.itemsize)
        rows = np.empty(len(stored), ROW)
        rows.view(np.uint8).reshape(-1, ROW.itemsize)[:, : STORED.itemsize] = stored  # Faster than field by field.
        rows["worker"] = worker
        rows["planned"] += self.start or 0
        rows["sent"] -= self.workers[worker].clock_offset
        rows["answered"] -= self.workers[worker].clock_offset
        return rows


class ReportReader:
    """Each iteration yields the new reports. An incomplete last report is left for the next iteration."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as stream:
            origin = stream.seek(self.position)
            unpacker = msgpack.Unpacker(stream, read_size=1 << 20)
            for report in unpacker:
                if not isinstance(report, dict):
                    return  # Such as the zeros that a crash of the machine leaves at the end of a file.
                self.position = origin + unpacker.tell()
                yield report


def get_reports_path(directory: Path, worker: int) -> Path:
    return directory / f"worker-{worker + 1}.records"


class Recording:
    """The records of a load that has ended, normally or not."""

    def __init__(self, directory: Path) -> None:
        manifest = json.loads((directory / "load.json").read_text())
        self.directory = directory
        self.start: float | None = manifest["start"]
        self.workers = [WorkerState(**worker) for worker in manifest["workers"]]
        self.policies: dict[int, str] = {}
        """The text of `x-ratelimit-limit` for each code in the `policy` column."""
        self._manifest = LoadManifest(Schedule(**manifest["schedule"]), self.workers, self.start)
        for index, worker in enumerate(self.workers):
            for report in ReportReader(get_reports_path(directory, index)):
                self.policies.update(report.get("policies", ()))
                worker.cpu_seconds = report.get("cpu_seconds")

    def iterate_chunks(self) -> Iterator[Rows]:
        """Yield one row for every planned request, in any order. Yields nothing if the load never started."""
        if self.start is None:
            return
        missing = np.ones(self._manifest.schedule.total, np.bool_)
        for worker in range(len(self.workers)):
            reports = ReportReader(get_reports_path(self.directory, worker))
            for records in _join_batches(report.get("rows", b"") for report in reports):
                rows = self._manifest.convert_records(worker, records)
                missing[rows["number"]] = False
                yield rows
        if missing.any():
            for worker in range(len(self.workers)):
                yield from self._reconstruct_unrecorded(worker, missing.data)

    def _reconstruct_unrecorded(self, worker: int, missing: memoryview) -> Iterator[Rows]:
        share = self._manifest.schedule.iterate_requests(worker, len(self.workers))
        requests = (request for request in share if missing[request[0]])
        result = RESULT.unpack(pack_failure(Failure.NONE if self.workers[worker].finished else Failure.UNRECORDED))
        blank = np.array((0, 0, 0, 0, 0, np.nan, np.nan, *result), STORED)
        while len(planned := np.fromiter(islice(requests, CHUNK_ROWS), _PLANNED)):
            stored = np.full(len(planned), blank)
            stored[list(FIELDS)[:5]] = planned
            yield self._manifest.convert_records(worker, stored.tobytes())


def _join_batches(pieces: Iterable[bytes]) -> Iterator[bytes]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= CHUNK_ROWS * STORED.itemsize:
            yield b"".join(batch)
            batch, size = [], 0
    if size:
        yield b"".join(batch)
