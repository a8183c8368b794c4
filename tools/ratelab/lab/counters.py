"""Reads the counters that the services keep themselves."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, cast

import redis
import requests

from ratelab.echo import ARRIVALS_PATH, STATS_PATH
from ratelab.errors import LabError
from ratelab.lab.http import fetch_metrics, fetch_url
from ratelab.lab.lab import Lab
from ratelab.lab.service import Service
from ratelab.services import PROBE_DOMAIN
from ratelab.storage.run_directory import ApiCounts, EnvoyCounts, RedisCounts, Snapshot, TimeRange

KEY_BATCH_SIZE = 2000  # Each command blocks Redis, which may be under load.
_DATA_COMMAND = re.compile(r"cmdstat_(incr.*|decr.*|p?expire.*|eval.*|get|set|[hz](?!ello).+)")
_ENVOY_STATS = {
    "requests": r"http\.(?!admin\.).+\.downstream_rq_total",
    "ok": r"cluster\..+\.ratelimit\.(.+\.)?ok",
    "over_limit": r"cluster\..+\.ratelimit\.(.+\.)?over_limit",
    "error": r"cluster\..+\.ratelimit\.(.+\.)?error",
    "failed_open": r"cluster\..+\.ratelimit\.(.+\.)?failure_mode_allowed",
    "timeouts": r"cluster\..*rate_?limit.*\.upstream_rq_timeout",
    "retries": r"cluster\..*rate_?limit.*\.upstream_rq_retry",
    "local_checked": r".+\.http_local_rate_limit\.enabled",
    "local_over": r".+\.http_local_rate_limit\.rate_limited",
    "local_refused": r".+\.http_local_rate_limit\.enforced",
}


def take_snapshot(lab: Lab, timeout: float, with_keys: bool = False, with_arrivals: bool = False) -> Snapshot:
    """The Redis keys and the API's arrivals take long to read, so they are optional."""
    api_path = ARRIVALS_PATH if with_arrivals else STATS_PATH
    cpu_usage, primaries = lab.read_cpu_usage(), _find_primaries(lab) if with_keys else []
    snapshot = collect_snapshot(
        envoys={
            proxy.name: partial(read_envoy_counts, lab.get_url(proxy, "admin"), timeout)
            for proxy in lab.get_services("envoy")
        },
        apis={
            api.name: partial(_read_api_counts, lab.get_url(api, "http") + api_path, timeout)
            for api in lab.get_services("echo")
        },
        stores={
            store.name: partial(_read_redis_counts, lab, store, store in primaries, timeout)
            for store in lab.get_services("redis")
        },
        fallback_decisions={
            limiter.name: partial(_read_fallback_count, lab.get_url(limiter, "metrics"), timeout)
            for limiter in lab.get_services("ratelimit")
            if lab.scenario.lab.fallback
        },
        limiter_calls={
            limiter.name: partial(_read_call_count, lab.get_url(limiter, "metrics"), timeout)
            for limiter in lab.get_services("ratelimit")
            if lab.may_retry
        },
    )
    _merge_keys(snapshot, primaries)
    for name, (cpu_seconds, wait_seconds) in cpu_usage.items():
        snapshot.cpu_seconds[name], snapshot.cpu_wait_seconds[name] = cpu_seconds, wait_seconds
    return snapshot


def collect_snapshot(**readers: Mapping[str, Callable[[], object]]) -> Snapshot:
    """Call the readers of each field concurrently, so that the snapshot is close to one instant."""
    started = time.time()
    with ThreadPoolExecutor(16) as pool:
        futures = {(field, name): pool.submit(read) for field in readers for name, read in readers[field].items()}
    snapshot = Snapshot(span=TimeRange(started, time.time()))
    for (field, name), future in futures.items():
        if not isinstance(future.exception(), requests.RequestException | redis.RedisError | LabError):
            getattr(snapshot, field)[name] = future.result()
    return snapshot


def read_envoy_counts(admin_url: str, timeout: float) -> EnvoyCounts:
    text = fetch_url(f"{admin_url}/stats?usedonly&filter=downstream_rq_total|rate_?limit", timeout).text
    return EnvoyCounts(
        **{
            name: sum(int(match["count"]) for match in re.finditer(rf"(?m)^{pattern}: (?P<count>\d+)$", text))
            for name, pattern in _ENVOY_STATS.items()
        }
    )


def _read_api_counts(url: str, timeout: float) -> ApiCounts:
    return ApiCounts.model_validate_json(fetch_url(url, timeout).content)


def _read_redis_counts(lab: Lab, service: Service, with_keys: bool, timeout: float) -> RedisCounts:
    with lab.connect_redis(service, timeout) as client:
        info = cast(dict[str, Any], client.info("all"))
        counts = RedisCounts(region=service.region, used_memory=info["used_memory"], evicted_keys=info["evicted_keys"])
        counts.commands, counts.key_count = _count_data_commands(info), info.get("db0", {}).get("keys", 0)
        if with_keys:
            counts.counters, counts.complete = dict(_scan_fixed_windows(client, service in lab.cluster_servers)), True
    return counts


def _count_data_commands(info: dict[str, Any]) -> int:
    """Excludes the commands of monitoring, replication and resharding."""
    return sum(stats["calls"] for name, stats in info.items() if _DATA_COMMAND.fullmatch(name))


def _find_primaries(lab: Lab) -> list[Service]:
    with suppress(LabError):
        return lab.find_primaries()
    return []


def _merge_keys(snapshot: Snapshot, primaries: list[Service]) -> None:
    """The shards and the per-second Redis each hold a part of a region's keys. The first gets all of them."""
    if any(primary.store for primary in primaries):
        stores = [store for store in snapshot.stores.values() if store.counters is not None]
        counters = {key: value for store in stores for key, value in (store.counters or {}).items()}
        for index, store in enumerate(stores):
            store.counters, store.complete = None if index else counters, len(stores) == len(primaries)


def _scan_fixed_windows(client: redis.Redis, is_cluster: bool) -> Iterator[tuple[str, int]]:
    all_keys = client.scan_iter(count=KEY_BATCH_SIZE, _type="string")
    keys = (key for key in all_keys if key.rpartition("_")[2].isdecimal() and PROBE_DOMAIN not in key)
    while batch := list(islice(keys, KEY_BATCH_SIZE)):
        values = _read_values(client, batch) if is_cluster else cast(list[str | None], client.mget(batch))
        yield from ((key, int(value)) for key, value in zip(batch, values, strict=True) if value and value.isdecimal())


def _read_values(client: redis.Redis, keys: list[str]) -> list[str | None]:
    """In a cluster, one MGET cannot name keys of several slots."""
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.get(key)
    return pipeline.execute()


def _read_call_count(url: str, timeout: float) -> int:
    samples = (
        sample for sample in fetch_metrics(url, timeout) if sample.name.startswith("ratelimit_service_total_requests")
    )
    return round(sum(sample.value for sample in samples if "ShouldRateLimit" in sample.labels.values()))


def _read_fallback_count(url: str, timeout: float) -> int:
    samples = (sample for sample in fetch_metrics(url, timeout) if sample.name == "ratelab_decisions_total")
    return round(
        sum(
            value for _, labels, value, *_ in samples if labels["store"] == "fallback" and labels["decision"] != "error"
        )
    )
