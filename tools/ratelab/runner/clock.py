"""Estimates the clock offset of an external limiter from the window boundaries that its responses show."""

import re
from collections.abc import Iterator

import numpy as np

from ratelab.scenario.model import Scenario
from ratelab.storage.arrays import FloatArray
from ratelab.storage.recording import Recording, Rows
from ratelab.storage.run_directory import ClockOffset

MAX_ASSUMED_OFFSET = 2.0
"""Seconds. It applies if the responses show nothing."""
REPLICA_MARGIN = 0.025
"""Seconds by which a replica that sent few responses may differ from the others."""


def assume_clock_offset(window_lengths: list[float]) -> ClockOffset:
    """`window_lengths` are those that may end during the load. Half a window covers all its phases."""
    return ClockOffset(0, min(MAX_ASSUMED_OFFSET, max(window_lengths, default=0) / 2))


def estimate_clock_offset(scenario: Scenario, recording: Recording) -> ClockOffset | None:
    """Replicas whose clocks differ give bounds that cross, and the result then covers all of them."""
    lengths = dict(_find_fixed_windows(scenario, recording.policies))
    reset_bounds, refill_bounds = [np.empty((0, 2))], [np.empty((0, 2))]
    for rows in recording.iterate_chunks():
        for policy, length in lengths.items():
            described = rows[(rows["policy"] == policy) & (rows["reset"] >= 0)]
            if length > 1:
                reset_bounds.append(_bound_by_resets(described, length))
            else:
                refill_bounds.append(_bound_by_refills(described))
    if len(bounds := np.concatenate(reset_bounds)):
        return _combine_bounds(bounds)
    if not len(bounds := np.concatenate(refill_bounds)):
        return None
    # These are known only modulo one second, so each is moved to the second of the first.
    return _combine_bounds(bounds - np.round(bounds[:, :1] - bounds[0, 0] + np.round(bounds[0, 0])))


def _find_fixed_windows(scenario: Scenario, policies: dict[int, str]) -> Iterator[tuple[int, int]]:
    """The code of each header that certainly describes a fixed window, and its length: 60 in `3, 3;w=60`."""
    windows = (window for rule in scenario.ruleset.rules for window in rule.windows)
    other_lengths = {window.seconds for window in windows if not window.is_upstream_compatible}
    for code, header in policies.items():
        limit = header.partition(",")[0]
        lengths = {int(seconds) for number, seconds in re.findall(r"(\d+);w=(\d+)", header) if number == limit}
        if len(lengths) == 1 and not lengths & other_lengths:
            yield code, lengths.pop()


def _bound_by_resets(rows: Rows, length: int) -> FloatArray:
    """`x-ratelimit-reset` gives the second of its window that the limiter was in."""
    lower_bound = (length / 2 - rows["reset"] - rows["answered"]) % length - length / 2
    return np.column_stack([lower_bound, lower_bound + 1 + rows["answered"] - rows["sent"]])


def _bound_by_refills(rows: Rows) -> FloatArray:
    """A per-second window ended between two requests of one client if the later one had more quota remaining."""
    rows = rows[np.lexsort([rows["sent"], rows["client"], rows["class"]])]
    before, after = rows[:-1], rows[1:]
    is_same_client = (before["class"] == after["class"]) & (before["client"] == after["client"])
    is_refill = is_same_client & (before["answered"] < after["sent"]) & (after["remaining"] > before["remaining"])
    bounds = -np.column_stack([after["answered"], before["sent"]])[is_refill]
    return np.asarray(bounds[bounds[:, 1] - bounds[:, 0] < 0.5])


def _combine_bounds(bounds: FloatArray) -> ClockOffset:
    offset, error = ClockOffset.from_bounds(float(bounds[:, 0].max()), float(bounds[:, 1].min()))
    return ClockOffset(offset, error + REPLICA_MARGIN)
