"""The contents of one run directory, indexed for the checks."""

from collections import Counter
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ratelab.analysis.bounds import Bound, Hits
from ratelab.analysis.fault_intervals import SETTLE_TIME, FaultInterval, FaultSchedule
from ratelab.analysis.increments import IncrementIndex, Increments
from ratelab.analysis.retries import bound_retries
from ratelab.analysis.store_reach import StoreReach
from ratelab.analysis.timeline import NEVER, NO_HEADER, SECOND, Timeline, convert_range, to_microseconds
from ratelab.outcomes import INDETERMINATE, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import CounterSpec, Role
from ratelab.storage.history import VIOLATIONS_FILE
from ratelab.storage.run_directory import ClockOffset, EnvoyCounts
from ratelab.storage.stored_run import StoredRun

MAX_NAMED_ROWS = 3


class CounterReset(NamedTuple):
    """Between these times, the counters behind the fault's proxies may have been lost."""

    earliest: int
    latest: int
    fault: FaultInterval
    is_complete: bool = False
    """Whether no counter of the region can have survived."""


class RunData:
    def __init__(self, run: StoredRun) -> None:
        self.clients, self.scenario, self.manifest = run.clients, run.clients.scenario, run.manifest
        self.events, self.snapshots = run.directory.events, run.directory.snapshots
        self.is_external, self.class_names = run.manifest.is_external, list(self.scenario.traffic.mix)
        self.proxies = self.manifest.get_services("envoy")
        self.limiter_count = len(self.manifest.get_services("ratelimit"))
        self.regions = np.array([proxy.region - 1 for proxy in self.proxies], np.int32)
        self.timeline = Timeline(run)
        self.start = to_microseconds(self.manifest.start or 0)
        self.end = int(self.timeline.answered.max(initial=self.start))
        self.increments = IncrementIndex(self.timeline, self.clients, self.regions)
        clock = ClockOffset.from_union(self.manifest.clocks.values())
        self.min_clock_offset, self.max_clock_offset = to_microseconds(clock.minimum), to_microseconds(clock.maximum)
        offsets = self.min_clock_offset, self.max_clock_offset
        self.reach = StoreReach(self.clients, self.timeline, self.increments, len(self.proxies), offsets)
        self.faults = FaultSchedule(self.scenario, self.manifest, self.events, self.timeline, self.reach)

    @cached_property
    def transition(self) -> tuple[int, int] | None:
        """The time range in which either rule set may have been in force."""
        if not (event := self.clients.activation):
            return None
        since, until = convert_range(event.span)
        return since, NEVER if event.error and not event.rolled_back else until

    @cached_property
    def fallback_ranges(self) -> list[tuple[int, int]]:
        """When limiters may have counted in their own memory, as `lab.fallback` allows."""
        faults = self.faults.intervals if self.scenario.lab.fallback else []
        return [
            (fault.since, fault.repaired + SETTLE_TIME)
            for fault in faults
            if fault.kind == "redis" or fault.action == "partition"
        ]

    @cached_property
    def is_in_fallback(self) -> BoolArray:
        selected = np.zeros(self.timeline.size, np.bool_)
        for since, until in self.fallback_ranges:
            selected |= self.timeline.select_overlapping(since, until)
        return selected

    @property
    def has_private_counters(self) -> bool:
        return self.scenario.lab.store == "memory" and self.limiter_count > 1

    @cached_property
    def envoy_totals(self) -> EnvoyCounts | None:
        """What all proxies counted during the run. None without their statistics."""
        series: dict[str, list[EnvoyCounts]] = {}
        for snapshot in self.snapshots:
            for name, counts in snapshot.envoys.items():
                series.setdefault(name, []).append(counts)
        totals = Counter[str]()
        for before, after in (pair for samples in series.values() for pair in pairwise(samples)):
            totals.update(after.model_dump())
            if after.requests >= before.requests:  # Otherwise the proxy restarted, and counted from zero.
                totals.subtract(before.model_dump())
        return EnvoyCounts(**totals) if totals else None

    def get_specs(self, *roles: Role) -> list[CounterSpec]:
        return [spec for spec in self.clients.specs.values() if spec.role in roles]

    def get_hits(self, spec: CounterSpec, increments: Increments, may_be_late: bool = True) -> Hits:
        """When each increment may have happened, on the clock of the service that made it.

        With `may_be_late`, a call that Envoy or the client gave up on can still be counted afterwards.
        """
        earliest, latest = self.timeline.sent[increments.row], self.timeline.answered[increments.row]
        if may_be_late:
            is_abandoned = self._is_indeterminate if spec.role == "local" else self._is_abandoned
            late = np.flatnonzero(is_abandoned[increments.row])
            latest[late] = self._get_count_deadlines(increments.row[late])
        if spec in self.increments.shared_entries and Bound(spec.window).is_bucket:
            # Under another rule the bucket refills at another rate, so assume that it did not refill.
            shared = ~increments.is_own
            latest[shared] = latest[shared].clip(min(self.transition[1] if self.transition else NEVER, self.end))
        if spec.role != "local":
            earliest += self.min_clock_offset
            latest += self.max_clock_offset + spec.delay
        elif self.is_external:
            # Older Envoys refill on a timer, which acts like a continuous refill that is up to one interval off.
            earliest -= spec.window.micros
        return Hits(increments.counter, earliest, latest, increments.cost)

    def get_possible_hits(self, spec: CounterSpec, increments: Increments) -> Hits:
        """Like `get_hits`, with each attempt that Envoy may have retried. Those can be counted late."""
        hits = self.get_hits(spec, increments)
        if spec.role == "local" or not (self.envoy_totals and self.envoy_totals.retries):
            return hits
        retry_counts = self._retry_counts[increments.row]
        attempts, rows = hits.select(retry_counts > 0), increments.row[retry_counts > 0]
        deadlines = self._get_count_deadlines(rows) + self.max_clock_offset
        attempts = attempts._replace(latest=deadlines, cost=attempts.cost * self._retry_counts[rows].astype(np.int64))
        return Hits(*map(np.concatenate, zip(hits, attempts, strict=True)))

    def select_reset(self, reset: CounterReset, spec: CounterSpec, increments: Increments) -> BoolArray:
        """Whether `reset` can have touched the counter of each increment."""
        is_reached, key_space = reset.fault.proxies[self.timeline.proxy[increments.row]], reset.fault.key_space
        return np.asarray(
            is_reached & self.reach.select_increments(key_space, spec, increments) if key_space else is_reached
        )

    def select_described(self, spec: CounterSpec, increments: Increments) -> BoolArray:
        """Whether each response's limit headers certainly describe this spec."""
        limits = self.timeline.limit[increments.row]
        is_only_window = increments.is_only_limit & (spec.rule is not None and len(spec.rule.windows) == 1)
        is_unique = self._header_limit_counts[spec.window.limit] == 1
        return np.asarray((limits != NO_HEADER) & (is_only_window | ((limits == spec.window.limit) & is_unique)))

    def find_resets(self, spec: CounterSpec) -> list[CounterReset]:
        lab, resets = self.scenario.lab, []
        store = "envoy" if spec.role == "local" else "ratelimit" if lab.store == "memory" else "redis"
        for fault in self.faults.intervals:
            may_promote = fault.kind == store == "redis" and lab.redis.replicas and fault.action != "reshard"
            if fault.kind == "command" or (not fault.is_planned and store != "envoy"):
                resets.append(CounterReset(fault.since, fault.until, fault))
            elif fault.kind == store and (fault.terminates or fault.action == "flush"):
                resets.append(
                    CounterReset(*fault.applied, fault, not (may_promote or fault.key_space or lab.redis.shards > 1))
                )
            elif may_promote:  # A replica may be promoted at any time.
                resets.append(CounterReset(fault.since, fault.until + SETTLE_TIME, fault))
            elif fault.kind == store and fault.action == "fill":  # A counter may be evicted at any time.
                resets.append(CounterReset(fault.since, fault.repaired, fault))
        return resets

    def get_offset(self, time: int) -> float:
        """Seconds from the start of the load."""
        return (time - self.start) / SECOND

    def format_time(self, time: int) -> str:
        return f"{self.get_offset(time):.3f} s"

    def format_counter(self, spec: CounterSpec, counter: int) -> str:
        index, location = divmod(counter, len(self.proxies))
        name = list(spec.counters)[index].removesuffix("_")
        if spec.role == "local":
            return f"the bucket of {name} in {self.proxies[location].name}"
        return f"{name} in region {location + 1}" if self.regions.any() else name

    def format_rows(self, rows: IntArray) -> str:
        timeline = self.timeline
        named = ", ".join(
            f"row {row} ({self.class_names[timeline.class_index[row]]} to {self.proxies[timeline.proxy[row]].name}"
            f" at {self.format_time(timeline.sent[row])})"
            for row in rows[np.argsort(timeline.sent[rows])[:MAX_NAMED_ROWS]].tolist()
        )
        unnamed_count = len(rows) - MAX_NAMED_ROWS
        return f"{named} and {unnamed_count:,} more in {VIOLATIONS_FILE}" if unnamed_count > 0 else named

    @cached_property
    def _header_limit_counts(self) -> Counter[int]:
        """How many specs can put each value into `x-ratelimit-limit`."""
        windows = (spec.window for spec in self.get_specs("enforcing", "shadow", "quota"))
        return Counter(limit for window in windows for limit in {window.limit, window.burst})

    @cached_property
    def _retry_counts(self) -> IntArray:
        policy = self.scenario.lab.retry_policy
        return bound_retries(
            self.snapshots, self.proxies, self.timeline, (policy and policy.get("num_retries", 1)) or None
        )

    @cached_property
    def _is_indeterminate(self) -> BoolArray:
        return self.timeline.select_reasons(INDETERMINATE)

    @cached_property
    def _is_abandoned(self) -> BoolArray:
        return self.timeline.select_reasons((*INDETERMINATE, *UNDECIDED))

    @cached_property
    def _last_observation(self) -> int:
        return max([self.end, *(to_microseconds(snapshot.span.latest) for snapshot in self.snapshots)])

    def _get_count_deadlines(self, rows: IntArray) -> IntArray:
        """An abandoned call may be counted until every fault that overlaps it is over. With no fault, at any time."""
        sent, carried_until, deadlines = (
            self.timeline.sent[rows],
            self.timeline.answered[rows],
            np.zeros(len(rows), np.int64),
        )
        for fault in self.faults.intervals if len(sent) else ():
            overlaps = (carried_until >= fault.since) & (sent <= fault.until)
            carried_until[overlaps] = carried_until[overlaps].clip(fault.until)
            deadlines[overlaps] = carried_until[overlaps] + SETTLE_TIME
        # A request that timed out may still be in Envoy's backlog, which can outlast any fault.
        deadlines[self.timeline.reason[rows] == Reason.TIMEOUT] = 0
        return np.where(deadlines, deadlines, NEVER).clip(max=self._last_observation + SETTLE_TIME)
