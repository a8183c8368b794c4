"""Joins the history with the counters that each request incremented."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ratelab.analysis.timeline import Timeline
from ratelab.storage.arrays import BATCH_SIZE, BoolArray, IntArray
from ratelab.storage.client_index import ClientIndex, CounterSpec

# How a client relates to a counter of a spec. The first two are the values of `is_only_limit`.
ONE_OF_SEVERAL, ONLY_LIMIT, SHARED_KEY, POSSIBLY_SHARED_KEY = range(4)


@dataclass(frozen=True)
class Increments:
    """Requests that incremented counters of one spec."""

    row: IntArray
    counter: IntArray
    """The spec's counter index times the number of proxies, plus the region or, for a bucket, the proxy."""
    cost: IntArray
    relation: IntArray

    def __getitem__(self, selection: BoolArray | IntArray | slice) -> Self:
        return type(self)(self.row[selection], self.counter[selection], self.cost[selection], self.relation[selection])

    def __len__(self) -> int:
        return len(self.row)

    @property
    def is_only_limit(self) -> BoolArray:
        return np.asarray(self.relation == ONLY_LIMIT)

    @property
    def is_own(self) -> BoolArray:
        """False where the request matched another rule, which has the same Redis key."""
        return np.asarray(self.relation <= ONLY_LIMIT)


class IncrementIndex:
    def __init__(self, timeline: Timeline, clients: ClientIndex, regions: IntArray) -> None:
        self._timeline, self._regions = timeline, regions
        keys = timeline.client.astype(np.int64) << 32
        keys |= np.arange(len(keys), dtype=np.int32)
        keys.sort()
        self._rows_by_client = keys.astype(np.int32)
        self._client_offsets = np.searchsorted(keys, np.arange(len(clients.class_indexes) + 1) << 32)
        self.shared_entries = _find_shared_entries(list(clients.specs.values()))
        """For each spec, the entries of other specs that name its Redis keys, such as those of an earlier rule."""
        self._partitions: dict[tuple[CounterSpec, bool], list[IntArray]] = {}

    def iterate(self, spec: CounterSpec, selected: BoolArray, include_shared: bool = False) -> Iterator[Increments]:
        """The increments of the `selected` rows, in batches. All increments of one counter are in the same batch."""
        shared_entries = self.shared_entries.get(spec, []) if include_shared else []
        if (key := (spec, bool(shared_entries))) not in self._partitions:
            self._partitions[key] = self._partition_entries(np.concatenate([spec.entries, *shared_entries]))
        offsets, proxy_count = self._client_offsets, len(self._regions)
        locations = np.arange(proxy_count, dtype=np.int32) if spec.role == "local" else self._regions
        for client, counter, cost, relation in self._partitions[key]:
            sizes = offsets[client + 1] - offsets[client]
            starts = np.cumsum(sizes) - sizes
            # Concatenates each client's slice of `_rows_by_client`.
            positions = np.repeat((offsets[client] - starts).astype(np.int32), sizes)
            rows = self._rows_by_client[np.add(positions, np.arange(len(positions), dtype=np.int32), out=positions)]
            del positions
            is_selected = selected[rows]
            if len(rows := rows[is_selected]):
                counts = np.add.reduceat(is_selected, starts, dtype=np.int32)
                counters = np.repeat(counter * proxy_count, counts)
                if locations.any():
                    counters += locations[self._timeline.proxy[rows]]
                yield Increments(rows, counters, np.repeat(cost, counts), np.repeat(relation.astype(np.int8), counts))

    def _partition_entries(self, entries: IntArray) -> list[IntArray]:
        """Sort by counter, and split between counters about once in every `BATCH_SIZE` requests."""
        entries = entries[np.argsort(entries[:, 1], kind="stable")]
        sizes = self._client_offsets[entries[:, 0] + 1] - self._client_offsets[entries[:, 0]]
        entries, batches = entries[sizes > 0], np.cumsum(sizes[sizes > 0]) // BATCH_SIZE
        splits = np.searchsorted(entries[:, 1], entries[np.flatnonzero(np.diff(batches)) + 1, 1])
        return [part.T.astype(np.int32) for part in np.split(entries, np.unique(splits)) if len(part)]


def _find_shared_entries(specs: list[CounterSpec]) -> dict[CounterSpec, list[IntArray]]:
    """A counter is its Redis key. The key of a fixed window names no unit and no limit, and any other key no limit."""
    first_owners: dict[str, dict[str, CounterSpec]] = defaultdict(dict)
    overlaps: dict[tuple[str, str], list[CounterSpec]] = {}
    for spec in specs:
        if spec.role not in ("local", "pool"):
            key_format = "" if spec.window.is_upstream_compatible else spec.window.tag
            owners = first_owners[key_format]
            for key_stem in spec.counters:
                if (owner := owners.setdefault(key_stem, spec)) is not spec:
                    overlaps.setdefault((key_format, key_stem), [owner]).append(spec)
    counter_maps: dict[tuple[CounterSpec, CounterSpec], dict[int, int]] = defaultdict(dict)
    for (_, key_stem), sharing in overlaps.items():
        for spec, other in ((spec, other) for spec in sharing for other in sharing if spec is not other):
            counter_maps[spec, other][other.counters[key_stem]] = spec.counters[key_stem]
    shared_entries = defaultdict(list)
    for (spec, other), counter_map in counter_maps.items():
        entries = other.entries[np.isin(other.entries[:, 1], list(counter_map))]
        entries[:, 1] = [counter_map[counter] for counter in entries[:, 1].tolist()]
        is_certain = other.role != "transition" and other.window.seconds == spec.window.seconds
        entries[:, 3] = SHARED_KEY if is_certain else POSSIBLY_SHARED_KEY
        shared_entries[spec].append(entries)
    return dict(shared_entries)
