"""The outcomes, latency and faults of a load so far."""

import math

import numpy as np

from ratelab.formatting import OUTCOME_LABELS, format_duration
from ratelab.outcomes import OUTCOMES
from ratelab.scenario.faults import Fault
from ratelab.scenario.model import Scenario
from ratelab.storage.arrays import IntArray
from ratelab.storage.classification import OUTCOME_INDEX
from ratelab.storage.recording import Rows

LATENCY_BOUNDS = [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, math.inf]


class LiveTotals:
    def __init__(self, scenario: Scenario, proxy_names: list[str]) -> None:
        self.proxy_names, self.class_names = proxy_names, list(scenario.traffic.mix)
        self.planned_count = scenario.traffic.total
        self.counts = np.zeros((len(proxy_names), len(self.class_names), len(OUTCOMES)), np.int64)
        self.latency_counts, self.latency_sum = np.zeros(len(LATENCY_BOUNDS), np.int64), 0.0
        self.fault_states = {fault.label: False for fault in scenario.faults}

    def add_rows(self, rows: Rows, reasons: IntArray) -> None:
        np.add.at(self.counts, (rows["proxy"], rows["class"], OUTCOME_INDEX[reasons]), 1)
        latencies = (rows["answered"] - rows["planned"])[rows["status"] > 0]
        self.latency_counts += np.bincount(np.searchsorted(LATENCY_BOUNDS, latencies), minlength=len(LATENCY_BOUNDS))
        self.latency_sum += float(latencies.sum())

    def set_active_faults(self, faults: list[Fault]) -> None:
        self.fault_states = dict.fromkeys(self.fault_states, False) | {fault.label: True for fault in faults}

    def count_outcomes(self) -> dict[str, int]:
        return dict(zip(OUTCOMES, self.counts.sum((0, 1)).tolist(), strict=True))

    def describe_progress(self) -> str:
        counts, cumulative = self.count_outcomes(), self.latency_counts.cumsum()
        outcomes = ", ".join(
            f"{counts[outcome]:,} {label}" for outcome, label in OUTCOME_LABELS.items() if counts[outcome]
        )
        bound = LATENCY_BOUNDS[np.searchsorted(cumulative, 0.99 * cumulative[-1])]
        latency = (
            f"up to {format_duration(bound)}" if bound < math.inf else f"over {format_duration(LATENCY_BOUNDS[-2])}"
        )
        return (
            f"{sum(counts.values()):,} of {self.planned_count:,} requests: {outcomes or 'none'}; p99 latency {latency}"
        )
