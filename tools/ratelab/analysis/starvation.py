"""Identifies timeouts that coincide with CPU starvation of the lab's own processes."""

from itertools import pairwise

import numpy as np

from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND, to_microseconds
from ratelab.outcomes import DECIDED, UNDECIDED
from ratelab.storage.arrays import BoolArray, IntArray

TIMER_ACCURACY = 0.9  # Envoy's timers count whole milliseconds, so one can fire slightly early.
OVERLOAD_SHARE = 0.5
"""Processes that wait for a CPU for this share of the time can build a backlog, which delays every request."""


def select_starved(run: RunData, rows: IntArray) -> BoolArray:
    """Which of the undecided `rows` timed out while the services waited long enough for a CPU to explain it."""
    timeline, timeout = run.timeline, run.faults.call_timeout * TIMER_ACCURACY * SECOND
    snapshots = [snapshot for snapshot in run.snapshots if snapshot.cpu_wait_seconds]
    if len(snapshots) < 2:
        return np.zeros(len(rows), np.bool_)
    names = [service.name for service in run.manifest.services if service.kind != "echo"]
    waits = [
        sum(max(after.cpu_wait_seconds.get(name, 0) - before.cpu_wait_seconds.get(name, 0), 0) for name in names)
        for before, after in pairwise(snapshots)
    ]
    times = np.array([to_microseconds(snapshot.span.latest) for snapshot in snapshots])
    first = (np.searchsorted(times, timeline.sent[rows]) - 1).clip(0, len(times) - 2)
    last = np.searchsorted(times, timeline.answered[rows]).clip(first + 1, len(times) - 1)

    def count_sent(sent: IntArray) -> IntArray:
        counts = np.searchsorted(np.sort(sent), times)
        return np.asarray(counts[last] - counts[first])

    total_wait = np.cumsum([0, *waits]) * SECOND
    wait = total_wait[last] - total_wait[first]
    # A stall delays only the requests that arrive during it, so it must also be in proportion to the failures.
    call_count = count_sent(timeline.sent[timeline.select_reasons((*DECIDED, *UNDECIDED))])
    failure_share = count_sent(timeline.sent[rows]) / call_count.clip(1)
    is_proportionate = wait / (times[last] - times[first]) >= failure_share * OVERLOAD_SHARE
    return np.asarray((timeline.answered[rows] - timeline.sent[rows] >= timeout) & (wait >= timeout) & is_proportionate)
