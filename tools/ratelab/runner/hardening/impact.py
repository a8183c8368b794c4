"""Measures what each fault of a trial cost."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from ratelab.analysis.false_rejections import find_false_rejections
from ratelab.analysis.run_data import RunData
from ratelab.analysis.summary import summarize_latency
from ratelab.outcomes import ANSWERED
from ratelab.report import analyze_and_report
from ratelab.storage.arrays import BoolArray
from ratelab.storage.hardening import Impact
from ratelab.storage.stored_run import open_run


class TrialAnalysis:
    def __init__(self, path: Path) -> None:
        self.result, self.run = analyze_and_report(path), RunData(open_run(path))
        self._periods = [self._select_period(index) for index in range(len(self.run.scenario.faults))]

    @property
    def healthy_p99(self) -> float:
        """Outside the faults. It is 0 if they cover the whole load."""
        return self._measure_p99(~np.logical_or.reduce(self._periods)) or 0

    @property
    def problem(self) -> str | None:
        if self.result.totals.dropped:
            return f"{self.result.totals.dropped:,} requests were not sent"
        checks = {check.name: check for check in self.result.checks}
        if (events := checks["events_applied"]).verdict == "inconclusive":
            return events.detail
        return f"shared_limit failed: {limit.detail}" if (limit := checks["shared_limit"]).verdict == "fail" else None

    def measure_impacts(self, healthy_p99: float, backstop_classes: Collection[str]) -> tuple[Impact, list[Impact]]:
        """For the whole run, and for each fault."""
        false_rows, impacts = find_false_rejections(self.run, backstop_classes), []
        for index, period in enumerate(self._periods):
            costs, p99 = [cost for cost in self.result.faults if cost.index == index], self._measure_p99(period)
            impacts.append(
                Impact(
                    admitted_beyond_quota=sum(cost.admitted_beyond_quota for cost in costs),
                    failed_open=sum(cost.failed_open for cost in costs),
                    false_rejections=int(period[false_rows].sum()),
                    added_p99=None if p99 is None else max(p99 - healthy_p99, 0),
                    recovery=_get_maximum([cost.recovery_seconds for cost in costs]),
                )
            )
        total = Impact(
            admitted_beyond_quota=self.result.totals.admitted_beyond_quota,
            failed_open=self.result.totals.failed_open,
            false_rejections=len(false_rows),
            added_p99=_get_maximum([impact.added_p99 for impact in impacts]),
            recovery=_get_maximum([impact.recovery for impact in impacts]),
        )
        return total, impacts

    def _select_period(self, index: int) -> BoolArray:
        selected = np.zeros(self.run.timeline.size, np.bool_)
        for fault in (fault for fault in self.run.faults.intervals if fault.index == index):
            selected |= self.run.timeline.select_overlapping(fault.since, fault.until)
        return selected

    def _measure_p99(self, selected: BoolArray) -> float | None:
        timeline = self.run.timeline
        latency = summarize_latency(timeline.latency[selected & timeline.select_reasons(ANSWERED)])
        return latency.p99 if latency else None


def _get_maximum(values: list[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
