"""Compares the limit headers of the responses with the rules."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import NO_HEADER
from ratelab.formatting import format_duration
from ratelab.storage.arrays import IntArray
from ratelab.storage.client_index import CounterSpec


class Drift(NamedTuple):
    spec: CounterSpec
    detail: str
    rows: IntArray


def find_drifts(run: RunData) -> list[Drift]:
    """The limits with responses whose headers fit none of the rules that the request matches."""
    timeline, specs = run.timeline, run.get_specs("enforcing", "quota", "shadow")
    lengths = timeline.read_column(pl.col("window_seconds").fill_null(0), np.uint32)
    is_mismatch = timeline.limit != NO_HEADER
    for spec in specs:
        window = spec.window
        for increments in run.increments.iterate(spec, is_mismatch):
            limit, length = timeline.limit[increments.row], lengths[increments.row]
            fits = (limit == window.limit) | (limit == window.burst)
            if window.is_upstream_compatible:
                fits &= (length == 0) | (length == window.seconds)
            is_mismatch[increments.row[fits]] = False
    drifts = []
    for spec in specs if is_mismatch.any() else ():
        batches = list(run.increments.iterate(spec, is_mismatch))
        if batches:
            rows = np.concatenate([increments.row for increments in batches])
            deployed = f"{timeline.limit[rows[0]]:,}"
            deployed += f" per {format_duration(lengths[rows[0]])}" if lengths[rows[0]] else ""
            subject = spec.name if batches[0].is_only_limit[0] else f"{spec.name}, or of another rule for that request,"
            drifts.append(Drift(spec, f"the deployed limit of {subject} is {deployed}, not {spec.window}", rows))
    return drifts
