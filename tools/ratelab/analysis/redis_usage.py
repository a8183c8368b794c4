"""The load on each Redis server, and the counters that got the most requests."""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from ratelab.analysis.retries import iterate_increases
from ratelab.analysis.run_data import RunData
from ratelab.outcomes import DECIDED, UNDECIDED
from ratelab.services import PER_SECOND_STORE, get_initial_slots
from ratelab.storage.arrays import split_batches
from ratelab.storage.client_index import CounterSpec
from ratelab.storage.result import HotKey, RedisUsage, ServerLoad
from ratelab.storage.run_directory import RedisCounts, ServiceRecord

HOT_KEY_COUNT = 10


def summarize_redis(run: RunData) -> RedisUsage | None:
    servers = [_summarize_server(run, server) for server in run.manifest.get_services("redis")]
    if not any(server.peak_memory for server in servers):
        return None
    return RedisUsage(
        peak_memory=max(server.peak_memory for server in servers),
        evictions=sum(server.evictions for server in servers),
        servers=servers,
        hot_keys=heapq.nlargest(HOT_KEY_COUNT, _list_hot_keys(run), key=lambda key: key.requests),
    )


def _summarize_server(run: RunData, server: ServiceRecord) -> ServerLoad:
    name, snapshots = server.name, [snapshot for snapshot in run.snapshots if server.name in snapshot.stores]

    def sum_increases(get_count: Callable[[RedisCounts], int]) -> int:
        return sum(iterate_increases(snapshots, lambda snapshot: {name: get_count(snapshot.stores[name])}))

    cpu_increases = iterate_increases(
        snapshots, lambda snapshot: {name: round(snapshot.cpu_seconds.get(name, 0) * 1000)}
    )
    return ServerLoad(
        name=name,
        store=server.store,
        commands=sum_increases(lambda counts: counts.commands),
        cpu_seconds=sum(cpu_increases) / 1000,
        peak_key_count=max((snapshot.stores[name].key_count for snapshot in snapshots), default=0),
        peak_memory=max((snapshot.stores[name].used_memory for snapshot in snapshots), default=0),
        evictions=sum_increases(lambda counts: counts.evicted_keys),
    )


def _list_hot_keys(run: RunData) -> Iterator[HotKey]:
    timeline, client_count = run.timeline, len(run.clients.class_indexes)
    is_call, call_counts = timeline.select_reasons((*DECIDED, *UNDECIDED)), np.zeros(client_count, np.int64)
    for rows in split_batches(timeline.size):
        call_counts += np.bincount(timeline.client[rows][is_call[rows]], minlength=client_count)
    for spec in run.get_specs("enforcing", "quota", "shadow"):
        counts, key_stems = np.bincount(spec.entries[:, 1], call_counts[spec.entries[:, 0]]), list(spec.counters)
        for index in np.argsort(-counts, kind="stable")[:HOT_KEY_COUNT].tolist():
            if counts[index]:
                yield HotKey(
                    key=run.scenario.lab.redis_prefix + key_stems[index].removesuffix("_"),
                    quota=str(spec.window),
                    requests=int(counts[index]),
                    store=_find_store(run, spec, key_stems[index]),
                )


def _find_store(run: RunData, spec: CounterSpec, key_stem: str) -> str:
    """Empty if the key has no one shard that is known."""
    shard_count = run.scenario.lab.redis.shards
    if run.reach.is_per_second(spec):
        return PER_SECOND_STORE
    if shard_count == 1 or run.manifest.has_stand_ins or any(fault.reshard for fault in run.scenario.faults):
        return ""
    slot, last_slot = (run.reach.get_slot(key_stem, spec.window, time) for time in (run.start, run.end))
    index = next(index for index in range(shard_count) if slot in get_initial_slots(index, shard_count))
    return f"shard-{index + 1}" if slot == last_slot else ""
