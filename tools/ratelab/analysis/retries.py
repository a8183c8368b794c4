"""Envoy's retries of limiter calls. A call that is retried may have been counted already."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ratelab.analysis.timeline import Timeline, convert_range
from ratelab.storage.arrays import IntArray
from ratelab.storage.run_directory import ServiceRecord, Snapshot

_MAX_RETRIES = 255


def bound_retries(
    snapshots: list[Snapshot], proxies: list[ServiceRecord], timeline: Timeline, limit: int | None
) -> IntArray:
    """For each request, how often it may have been retried. Envoy's statistics give only a count for each period."""
    retry_counts = np.zeros(timeline.size, np.uint8)
    for name in {name for snapshot in snapshots for name, counts in snapshot.envoys.items() if counts.retries}:
        indexes = [index for index, proxy in enumerate(proxies) if proxy.name == name]  # None with --admin.
        is_candidate = np.isin(timeline.proxy, indexes) | (not indexes)
        for before, after in pairwise(snapshot for snapshot in snapshots if name in snapshot.envoys):
            first, last = before.envoys[name], after.envoys[name]
            # A proxy that restarted has lost its last statistics.
            if count := last.retries - first.retries if last.requests >= first.requests else _MAX_RETRIES:
                rows = is_candidate & timeline.select_overlapping(
                    convert_range(before.span)[0], convert_range(after.span)[1]
                )
                retry_counts[rows] = retry_counts[rows].clip(min(count, limit or _MAX_RETRIES))
    return retry_counts


def count_repeated_calls(snapshots: list[Snapshot], filter_call_count: int) -> int:
    """A lower bound: the limiters' calls beyond one for each request. A killed limiter loses its last count."""
    limiter_call_count = sum(iterate_increases(snapshots, lambda snapshot: snapshot.limiter_calls))
    return max(limiter_call_count - filter_call_count, 0)


def iterate_increases(snapshots: list[Snapshot], get_counts: Callable[[Snapshot], dict[str, int]]) -> Iterator[int]:
    """For each snapshot, by how much the services' counts grew since the last. A restarted service counts from zero."""
    previous: dict[str, int] = {}
    for snapshot in snapshots:
        counts = get_counts(snapshot)
        increases = [count - previous.get(name, count) for name, count in counts.items()]
        yield sum(
            count if increase < 0 else increase for count, increase in zip(counts.values(), increases, strict=True)
        )
        previous |= counts
