"""Reconciles the fixed-window keys in Redis with the history."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ratelab.analysis.bounds import Usage
from ratelab.analysis.fault_intervals import FaultInterval
from ratelab.analysis.increments import POSSIBLY_SHARED_KEY, SHARED_KEY, Increments
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import SECOND, convert_range
from ratelab.outcomes import DECIDED, INDETERMINATE, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import CounterSpec
from ratelab.storage.run_directory import RedisCounts

_DECIDED = (*DECIDED, Reason.UNMARKED)


class _KeyDump(NamedTuple):
    """The keys of one Redis, read between `since` and `until`."""

    since: int
    until: int
    store: RedisCounts
    values: dict[str, dict[int, int]]
    """By key stem, then by window start."""


def describe_mismatch(observation: str, lower_bound: int, upper_bound: int) -> str:
    expected = f"{lower_bound:,}" if lower_bound == upper_bound else f"{lower_bound:,} to {upper_bound:,}"
    return f"{observation}, but the history has {expected}"


class RedisReconciliation:
    def __init__(self, run: RunData) -> None:
        self._run, lab = run, run.scenario.lab
        self.compared_count = 0
        self.mismatches: list[str] = []
        self.unexpected_keys: list[str] = []
        """Keys that no request of the history should have created."""
        self.late_counts = Counter[FaultInterval]()
        """Requests without a decision that Redis counted. Only faults after which keys were read have an entry."""
        self._late_by_key: dict[tuple[int, int, int], int] = {}
        # With either setting, a limiter may reject a request without counting it.
        self._skips_rejections = lab.modes.stop_when_over or lab.is_enabled("LOCAL_CACHE_SIZE_IN_BYTES")
        specs = run.get_specs("enforcing", "quota", "shadow", "transition")
        specs = [spec for spec in specs if spec.window.is_upstream_compatible]
        key_stems = {key_stem for spec in specs for key_stem in spec.counters}
        dumps = [
            _KeyDump(*convert_range(snapshot.span), store, self._parse_keys(store.counters, key_stems))
            for snapshot in run.snapshots[1:]
            for store in snapshot.stores.values()
            if store.counters is not None
        ]
        reasons = (*_DECIDED, *UNDECIDED, *INDETERMINATE)
        may_count = run.timeline.select_reasons(reasons)
        may_count_early = run.timeline.select_reasons((*reasons, Reason.LOCAL, Reason.NOT_COUNTED))
        # Under a fault, it is unknown which of a request's several calls were counted.
        for spec in specs if dumps and (not run.faults.intervals or run.clients.has_one_call_per_request) else ():
            own_stems = [key_stem if key_stem in key_stems else None for key_stem in spec.counters]
            key_stems.difference_update(spec.counters)  # A key that several rules share is compared once.
            self._late_by_key.clear()
            selected = may_count_early if spec.precedes_local_limit or spec.delay else may_count
            for increments in run.increments.iterate(spec, selected, include_shared=True):
                for dump in dumps:
                    self._compare_keys(spec, own_stems, increments, dump)

    def _parse_keys(self, counters: dict[str, int], key_stems: set[str]) -> dict[str, dict[int, int]]:
        prefix, values = self._run.scenario.lab.redis_prefix, defaultdict[str, dict[int, int]](dict)
        for key, value in counters.items():
            name, _, start = key.removeprefix(prefix).rpartition("_")
            if key.startswith(prefix) and f"{name}_" in key_stems:
                values[f"{name}_"][int(start) * SECOND] = value
            else:
                self.unexpected_keys.append(key)
        return values

    def _compare_keys(
        self, spec: CounterSpec, key_stems: list[str | None], increments: Increments, dump: _KeyDump
    ) -> None:
        run, now = self._run, dump.until + self._run.max_clock_offset
        # The current window's key cannot have expired, so it is compared even if Redis lacks it.
        current = {spec.window.get_bounds(now)[0]: 0} if dump.store.complete else {}
        # Windows of two lengths can write the same key, which then fits neither.
        shared = (increments.relation == POSSIBLY_SHARED_KEY) & (not run.transition or self._changes_unit(spec))
        keys = [
            (counter, start, value)
            for counter in np.setdiff1d(increments.counter, increments.counter[shared]).tolist()
            if counter % len(run.proxies) + 1 == dump.store.region
            if (key_stem := key_stems[counter // len(run.proxies)])
            for start, value in (current | dump.values.get(key_stem, {})).items()
        ]
        if not keys:
            return
        counter, start, value = np.array(keys).T
        lower_bound, decided, upper_bound = self._bound_values(spec, increments, dump, counter, start)
        self.compared_count += len(keys)
        for index in np.flatnonzero((value < lower_bound) | (value > upper_bound)):
            key_stem = key_stems[counter[index] // len(run.proxies)]
            observation = (
                f"Redis holds {value[index]:,} in {run.scenario.lab.redis_prefix}{key_stem}{start[index] // SECOND}"
            )
            self.mismatches.append(describe_mismatch(observation, lower_bound[index], upper_bound[index]))
        self._record_late_counts(spec, dump, counter, start, (value - decided).clip(0))

    def _changes_unit(self, spec: CounterSpec) -> bool:
        lengths = {
            other.window.seconds
            for other in self._run.get_specs("transition", "enforcing", "quota", "shadow")
            if other.window.is_upstream_compatible and not other.counters.keys().isdisjoint(spec.counters.keys())
        }
        return len(lengths) > 1

    def _bound_values(
        self, spec: CounterSpec, increments: Increments, dump: _KeyDump, counter: IntArray, start: IntArray
    ) -> tuple[IntArray, IntArray, IntArray]:
        """For each key: a lower bound, an upper bound from the decided requests alone, and an upper bound."""
        run, timeline, rows, end = self._run, self._run.timeline, increments.row, start + spec.window.micros - 1
        if spec.window.is_calendar_month:
            end = np.array([spec.window.get_bounds(time)[1] - 1 for time in start.tolist()])

        def build_usage(selected: BoolArray) -> Usage:
            return Usage(run.get_possible_hits(spec, increments[selected]))

        in_region = run.regions == dump.store.region - 1
        resets = [reset for reset in run.find_resets(spec) if (reset.fault.proxies & in_region).any()]
        resets = [reset for reset in resets if reset.earliest <= dump.until]
        reset_since = max((reset.earliest for reset in resets if reset.is_complete), default=0)
        counted = [Reason.WITHIN_LIMIT] if spec.role == "enforcing" and not spec.is_partial else []
        if not (self._skips_rejections or spec.delay):
            counted = [*DECIDED, Reason.LOCAL]
        is_certain = np.isin(timeline.reason[rows], counted) & ~run.is_in_fallback[rows]
        is_certain &= timeline.select_contained(0, dump.since - spec.delay, rows)
        for reset in resets:
            is_certain &= (timeline.sent[rows] >= reset.latest) | ~run.select_reset(reset, spec, increments)
        is_certainly_shared = (increments.relation == SHARED_KEY) & (not self._skips_rejections)
        is_certain &= np.where(increments.is_own, spec.role != "transition", is_certainly_shared)
        lower_bound = Usage(run.get_hits(spec, increments[is_certain])).get_lower_bound(counter, start, end)
        for fault in run.faults.intervals:  # A key can expire during a fault, and be created again by a late call.
            overlaps = (end - run.min_clock_offset >= fault.since) & (start - run.max_clock_offset <= fault.until)
            lower_bound[overlaps & (end < dump.until + run.max_clock_offset)] = 0
        is_decided = np.isin(timeline.reason[rows], _DECIDED)
        is_kept = timeline.select_overlapping(reset_since, dump.until, rows)
        decided = build_usage(is_decided & is_kept).get_upper_bound(counter, start, end)
        undecided = build_usage(~is_decided & timeline.select_overlapping(0, dump.until, rows))
        return lower_bound, decided, decided + undecided.get_upper_bound(counter, start, end)

    def _record_late_counts(
        self, spec: CounterSpec, dump: _KeyDump, counter: IntArray, start: IntArray, surplus: IntArray
    ) -> None:
        """The growth of the surplus since the previous dump belongs to the latest fault that could delay a call."""
        run = self._run
        faults = [fault for fault in run.faults.intervals if fault.since < dump.since and fault.kind != "echo"]
        faults = [fault for fault in faults if fault.proxies[run.regions == dump.store.region - 1].any()]
        if faults and spec.role != "transition":
            self.late_counts[faults[-1]] += 0
            for index in np.flatnonzero(surplus).tolist():
                key = (dump.store.region, counter[index], start[index])
                requests = int(surplus[index] // spec.entries[:, 2].max().clip(1))
                self.late_counts[faults[-1]] += max(requests - self._late_by_key.get(key, 0), 0)
                self._late_by_key[key] = requests
