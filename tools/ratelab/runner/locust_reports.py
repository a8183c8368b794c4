"""Collects the reports of a locustfile's workers, and converts them to the recording of a scheduled load."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np

from ratelab.load.request import LiteralRequest
from ratelab.runner.recorded_classes import UNSCHEDULED, classify_requests
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.model import Scenario
from ratelab.scenario.recorded import RecordedLoad
from ratelab.scenario.traffic import TrafficClass
from ratelab.storage.recording import CHUNK_ROWS, STORED, LoadManifest, Rows, WorkerState, get_reports_path


@dataclass
class _Worker:
    request_ids: list[int] = field(default_factory=list)
    """The collector's id for each of the worker's own."""
    records: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    last_report: dict[str, Any] = field(default_factory=dict)

    def iterate_rows(self) -> Iterator[Rows]:
        """`client` is the collector's id of the request."""
        request_ids = np.array(self.request_ids)
        self.records.seek(0)
        while data := self.records.read(CHUNK_ROWS * STORED.itemsize):
            rows = np.frombuffer(data, STORED).copy()
            rows["client"] = request_ids[rows["client"]]
            yield rows

    @property
    def state(self) -> WorkerState:
        offset, error = self.last_report["clock"]
        # A worker that died before the master's first response has no estimate, and has reported no request.
        return WorkerState(
            self.last_report["host"], offset, error if np.isfinite(error) else 0, self.last_report["cpu_seconds"]
        )


class ReportCollector:
    """The requests themselves stay in memory, because they hold credentials."""

    def __init__(self) -> None:
        self.start_time, self.row_count = 0.0, 0
        self._workers: dict[str, _Worker] = {}
        self._request_ids: dict[tuple[Any, ...], int] = {}

    @property
    def distinct_count(self) -> int:
        return len(self._request_ids)

    @property
    def foreign_count(self) -> int:
        return sum(worker.last_report["foreign_count"] for worker in self._workers.values())

    def add_report(self, report: dict[str, Any]) -> None:
        worker = self._workers.get(report["worker"]) or self._workers.setdefault(report["worker"], _Worker())
        for method, path, *headers in report["requests"]:
            key = method, path, *map(tuple, headers)
            worker.request_ids.append(self._request_ids.setdefault(key, len(self._request_ids)))
        worker.records.write(report["rows"])
        worker.last_report = report
        self.row_count += len(report["rows"]) // STORED.itemsize

    def write_recording(self, scenario: Scenario, directory: Path) -> Scenario:
        """Return the scenario with the classes of the recorded requests."""
        workers = list(self._workers.values())
        counts, end_time = np.zeros(self.distinct_count, np.int64), self.start_time
        for worker in workers:
            for rows in worker.iterate_rows():
                counts += np.bincount(rows["client"], minlength=len(counts))
                end_time = max(end_time, rows["sent"].max() - worker.state.clock_offset)
        requests = [LiteralRequest(method, path, dict(headers)) for method, path, *headers in self._request_ids]
        mix, capture, class_indexes, clients = classify_requests(scenario.config, requests, counts, TrafficClass())
        row_count = 0
        for index, worker in enumerate(workers):
            with get_reports_path(directory, index).open("wb") as file, worker.records:
                for rows in worker.iterate_rows():
                    rows["number"] = row_count + np.arange(len(rows))
                    rows["planned"] = rows["sent"] - worker.state.clock_offset - self.start_time
                    rows["class"], rows["client"] = class_indexes[rows["client"]], clients[rows["client"]]
                    row_count += len(rows)
                    file.write(msgpack.packb({"rows": rows.tobytes()}))
                file.write(msgpack.packb({name: worker.last_report[name] for name in ("policies", "cpu_seconds")}))
        rate = row_count / max(float(end_time) - self.start_time, 1)
        traffic = scenario.traffic.replace_load(
            RecordedLoad(capture, []), **UNSCHEDULED, mix=mix, requests=row_count, rate=rate, spread=[]
        )
        schedule = build_load_plan(traffic, []).schedule
        LoadManifest(schedule, [worker.state for worker in workers], self.start_time).write(directory)
        return scenario.model_copy(update={"traffic": traffic})
