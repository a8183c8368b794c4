"""Aggregates the responses of the current load into counts, and into marks or a chart."""

import math
import time
from collections.abc import Set

import numpy as np
from pydantic import BaseModel, Field

from ratelab.envoy.capture import capture_traffic
from ratelab.load.record import ABSENT
from ratelab.outcomes import OUTCOME_BY_REASON, OUTCOMES, Reason
from ratelab.scenario.model import Scenario
from ratelab.storage.arrays import IntArray
from ratelab.storage.classification import OUTCOME_INDEX, ResponseClassifier
from ratelab.storage.client_index import ClientIndex
from ratelab.storage.recording import Rows

MAX_MARKS = 300
_CHART_SECONDS = 60
_REASON_LABELS = {reason: reason.name.lower().replace("_", " ") for reason in Reason} | {
    Reason.LOCAL: "local limit",
    Reason.GLOBAL: "global limit",
    Reason.UNCHECKED: "no decision",
    Reason.TURNED_AWAY: "rejected before the limits",
}


class Mark(BaseModel):
    outcome: str
    details: str


class FaultRegion(BaseModel):
    label: str
    start: float = Field(serialization_alias="from")
    end: float | None = Field(default=None, serialization_alias="to")


class ChartData(BaseModel):
    """The input of `OutcomeChart` in chart.js."""

    times: list[float] = []
    rates: dict[str, list[float]] = {}
    faults: list[FaultRegion] = []


class LoadResults(BaseModel):
    title: str
    planned_count: int
    start_time: float = Field(default_factory=time.time)
    is_running: bool = True
    counts: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
    marks: dict[int, Mark] = {}
    """By request number. A load of more than MAX_MARKS requests has a chart instead."""
    chart: ChartData | None = None


class ResultAggregator:
    def __init__(self, title: str, scenario: Scenario, proxy_names: list[str]) -> None:
        traffic = scenario.traffic
        self._class_names, self._proxy_names = list(traffic.mix), proxy_names
        self._classifier = ResponseClassifier(ClientIndex(scenario, capture_traffic(scenario)))
        self._rate = traffic.rate or 1
        self._counts_by_second = np.zeros((math.ceil(traffic.total / self._rate), len(OUTCOMES)), np.int64)
        self._schedule_start: float | None = None
        chart = ChartData() if traffic.total > MAX_MARKS else None
        self.results = LoadResults(title=title, planned_count=traffic.total, chart=chart)

    def add_rows(self, rows: Rows) -> None:
        if not len(rows):
            return
        reasons, _ = self._classifier.classify_rows(rows)
        offsets = rows["number"] / self._rate
        self._schedule_start = float(rows["planned"][0] - offsets[0])
        np.add.at(self._counts_by_second, (offsets.astype(np.int64), OUTCOME_INDEX[reasons]), 1)
        self.results.counts = dict(zip(OUTCOMES, self._counts_by_second.sum(0).tolist(), strict=True))
        if self.results.chart:
            self.results.chart = self._build_chart(self.results.chart.faults)
        else:
            self.results.marks = self.results.marks | self._build_marks(rows, reasons)

    def add_event(self, label: str) -> None:
        if self.results.chart and (now := self._get_elapsed_time()):
            self.results.chart.faults.append(FaultRegion(label=label, start=now, end=now))

    def set_active_faults(self, labels: Set[str]) -> None:
        """Open a region for each new label, and close the regions of the labels that are absent."""
        if self.results.chart and (now := self._get_elapsed_time()):
            regions = self.results.chart.faults
            open_regions = {region.label: region for region in regions if region.end is None}
            for label in open_regions.keys() - labels:
                open_regions[label].end = now
            regions += [FaultRegion(label=label, start=now) for label in sorted(labels - open_regions.keys())]

    def _get_elapsed_time(self) -> float | None:
        return time.time() - self._schedule_start if self._schedule_start and self.results.is_running else None

    def _build_marks(self, rows: Rows, reasons: IntArray) -> dict[int, Mark]:
        marks = {}
        for row, reason in zip(rows, map(Reason, reasons), strict=True):
            details = [self._class_names[row["class"]], f"client {row['client']}", self._proxy_names[row["proxy"]]]
            details.append(f"{row['status'] or 'no response'}: {_REASON_LABELS[reason]}")
            if row["remaining"] != ABSENT:
                details.append(f"{row['remaining']} remaining")
            marks[int(row["number"])] = Mark(outcome=OUTCOME_BY_REASON[reason], details=" · ".join(details))
        return marks

    def _build_chart(self, faults: list[FaultRegion]) -> ChartData:
        end = int(np.flatnonzero(self._counts_by_second.any(1))[-1]) + 1
        start = max(0, end - _CHART_SECONDS)
        counts = self._counts_by_second[start:end].astype(float)
        # An incomplete last second is drawn narrower, so that its height is still a rate.
        last_width = counts[-1].sum() / self._rate
        counts[-1] /= last_width
        columns = zip(OUTCOMES, counts.round().T.tolist(), strict=True)
        rates = {outcome: [*column, column[-1]] for outcome, column in columns if any(column)}
        return ChartData(times=[*range(start, end), end - 1 + last_width], rates=rates, faults=faults)
