"""Which requests each fault could reach, and when service recovered."""

from functools import cached_property

import numpy as np

from ratelab.analysis.fault_events import SETTLE_TIME as SETTLE_TIME
from ratelab.analysis.fault_events import FaultInterval as FaultInterval
from ratelab.analysis.fault_events import get_call_timeout, read_intervals
from ratelab.analysis.store_reach import StoreReach
from ratelab.analysis.timeline import NEVER, Timeline
from ratelab.outcomes import ADMITTED, ANSWERED, DECIDED, UNDECIDED, Reason
from ratelab.scenario.model import Scenario
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.run_directory import Event, RunManifest

# The failures that a fault of each service can cause, nearest to the client first. A dead API shows as an admission.
_CONSEQUENCES = {
    "envoy": (*UNDECIDED, Reason.UNREACHABLE, Reason.RESET, Reason.TIMEOUT),
    "command": (*UNDECIDED, Reason.UNREACHABLE, Reason.RESET, Reason.TIMEOUT),
    "ratelimit": UNDECIDED,
    "redis": UNDECIDED,
    "echo": (Reason.TIMEOUT,),
    "sentinel": (),
    "unknown": UNDECIDED,
}
_CALL_PATH = ("envoy", "command", "ratelimit", "redis")
_HIDDEN_BY = dict.fromkeys(_CALL_PATH, _CALL_PATH) | {"envoy": ("envoy",), "echo": ("echo",), "sentinel": ()}


class FaultSchedule:
    """The faults of a run, in the order in which they began."""

    def __init__(
        self, scenario: Scenario, manifest: RunManifest, events: list[Event], timeline: Timeline, reach: StoreReach
    ) -> None:
        self._scenario, self._manifest, self._timeline, self._reach = scenario, manifest, timeline, reach
        self.call_timeout = get_call_timeout(scenario)
        self.intervals = read_intervals(scenario, manifest, events)
        for interval in self.intervals:
            self._measure_recovery(interval)
        if manifest.is_external:
            self.intervals = sorted(self.intervals + self._infer_outages(), key=lambda interval: interval.since)

    @cached_property
    def is_api_error(self) -> BoolArray:
        """Admitted requests that Envoy could not forward, other than for lack of a route."""
        return self._timeline.select_reasons(ADMITTED) & ~self._timeline.reached_api

    def attribute_failures(self, rows: IntArray) -> IntArray:
        """For each row, the index of the one fault that explains its failure, or -1."""
        timeline, indexes = self._timeline, np.full(len(rows), -1)
        by_distance = sorted(self.intervals, key=lambda interval: list(_CONSEQUENCES).index(interval.kind))
        # An active outage outranks the recovery from another, which outranks mere added latency.
        candidates = [(interval, min(interval.repaired, interval.until)) for interval in by_distance]
        candidates += [(interval, interval.until) for interval in sorted(by_distance, key=lambda last: -last.repaired)]
        pending = np.arange(len(rows))
        for interval, until in sorted(candidates, key=lambda candidate: not candidate[0].is_outage):
            overlapping = pending[timeline.select_overlapping(interval.since, until, rows[pending])]
            explained = overlapping[self._select_failures(interval, rows[overlapping])]
            indexes[explained] = self.intervals.index(interval)
            pending = pending[indexes[pending] < 0]
        return indexes

    def find_unexplained(self, rows: IntArray) -> IntArray:
        """Those of the failed `rows` that no planned fault explains."""
        is_planned = np.array([*(interval.is_planned for interval in self.intervals), False])
        return np.asarray(rows[~is_planned[self.attribute_failures(rows)]])

    def select_dependent(self, interval: FaultInterval, rows: IntArray) -> BoolArray:
        """Which of `rows` depend on the faulty service."""
        is_dependent = interval.proxies[self._timeline.proxy[rows]]
        return np.asarray(
            is_dependent & self._reach.select_rows(interval.key_space)[rows] if interval.key_space else is_dependent
        )

    def _select_failures(self, interval: FaultInterval, rows: IntArray) -> BoolArray:
        reasons = self._timeline.reason[rows]
        is_consequence = np.isin(reasons, _CONSEQUENCES[interval.kind])
        if self._scenario.traffic.timeout <= self._scenario.lab.timeout:  # The client gives up before Envoy does.
            is_consequence |= reasons == Reason.TIMEOUT
        return np.asarray(is_consequence & self.select_dependent(interval, rows))

    def _measure_recovery(self, interval: FaultInterval) -> None:
        if interval.repaired != NEVER:
            interval.until = self._follow_recovery(interval, interval.repaired)
        # After a failover, repairing the old primary ends no outage, unless it causes one.
        if interval.failover and not interval.is_unrecovered and not interval.recovery_time:
            self._follow_recovery(interval, interval.failover)

    def _follow_recovery(self, interval: FaultInterval, restored: int) -> int:
        """Set the interval's recovery, and return the send time of its last failure."""
        timeline = self._timeline
        others = [
            other for other in self.intervals if other is not interval and other.is_outage and other.repaired > restored
        ]
        # From the start of an outage that hides this one, a proxy's requests show nothing about it.
        cutoffs = np.where(interval.proxies, NEVER, 0)
        for other in (other for other in others if other.kind in _HIDDEN_BY[interval.kind]):
            cutoffs[other.proxies] = np.minimum(cutoffs[other.proxies], other.since)
        rows = np.flatnonzero((timeline.sent > restored) & (timeline.sent < cutoffs.max()))
        rows = rows[timeline.answered[rows] < cutoffs[timeline.proxy[rows]]]
        rows = rows[self.select_dependent(interval, rows)]
        is_failure = self._select_failures(interval, rows)
        for other in others:
            failed = rows[is_failure]
            is_failure[is_failure] = ~self._select_failures(other, failed) | (timeline.answered[failed] < other.since)
        if interval.kind == "echo":
            is_failure, is_success = is_failure | self.is_api_error[rows], timeline.reached_api[rows]
        else:
            is_success = np.isin(timeline.reason[rows], ANSWERED if interval.kind == "envoy" else DECIDED) & ~is_failure
        failures, successes = timeline.sent[rows[is_failure]], np.sort(timeline.sent[rows[is_success]])
        last_failure = int(_find_episode_ends(np.append(restored, np.sort(failures)), successes)[0])
        if (next_success := np.searchsorted(successes, last_failure, "right")) < len(successes):
            interval.recovery_time = int(successes[next_success]) - restored if last_failure > restored else 0
            interval.recovered = restored + interval.recovery_time
        else:
            interval.is_unrecovered = last_failure > restored and bool(cutoffs.max() == NEVER)
        return last_failure

    def _infer_outages(self) -> list[FaultInterval]:
        """On an external deployment, each series of requests without a decision and a fault is an outage."""
        timeline = self._timeline
        if not len(failures := np.sort(timeline.sent[self.find_unexplained(timeline.find_rows(UNDECIDED))])):
            return []
        ends = _find_episode_ends(failures, np.sort(timeline.sent[timeline.select_reasons(DECIDED)]))
        starts = failures[np.append(0, np.searchsorted(failures, ends[:-1], "right"))]
        proxies = np.ones(len(self._manifest.services), np.bool_)
        return [
            FaultInterval(
                "outage", "unknown", "unknown", proxies, (start, start), repaired=end, until=end, recovered=end
            )
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]


def _find_episode_ends(failures: IntArray, successes: IntArray) -> IntArray:
    """The failures after which service had recovered, and the last failure."""
    has_success = np.diff(np.searchsorted(successes, failures)) > 0
    return np.compress(np.append((np.diff(failures) >= SETTLE_TIME) & has_success, True), failures)
