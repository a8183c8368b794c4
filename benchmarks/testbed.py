"""A limiter with its Redis, and the clients that load it, for benchmarks/limiter.py."""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import redis
from grpc_load import LoadResult, generate_data_frames, run_load
from measure import CORES, OTHER_CORE, SUBJECT_CORE, start_pinned
from redis.backoff import NoBackoff
from redis.retry import Retry

from ratelab.lab.host import get_controller_host
from ratelab.limiter.messages_pb2 import RateLimitRequest
from ratelab.provision.artifacts import fetch_redis
from ratelab.runner.workers import LoadGenerator
from ratelab.scenario.traffic import Traffic
from ratelab.storage.recording import Recording
from support.envoy import build_cluster, build_direct_route, build_listener, build_typed_config, start_envoy
from support.waiting import reserve_ports, wait_until

# The best that was found. REDIS_PIPELINE_WINDOW applies only to a cluster.
UPSTREAM_TUNING = {"DISABLE_STATS": "true", "GOGC": "800", "REDIS_POOL_SIZE": "1", "EXPIRATION_JITTER_MAX_SECONDS": "0"}
KEYS = ("user", "team", "path")
FIXED = "unit: hour, requests_per_unit: 1000000"


@dataclass(frozen=True)
class Case:
    name: str
    upstream: bool = False
    limit: str = FIXED
    store: str = "redis"
    descriptors: int = 1
    clients: int | None = 10_000  # None if no counter repeats
    is_behind_envoy: bool = False
    other_rules: int = 0
    in_flight: int = 128
    decision_log: bool = False


class Testbed:
    """A Redis and a limiter, which start and stop independently."""

    def __init__(self, case: Case, directory: Path) -> None:
        self.case, self.directory = case, directory
        self.redis_port, self.grpc_port, *self._ports = reserve_ports(5)
        rules = [f"- {{key: {key}, rate_limit: {{{case.limit}}}}}" for key in KEYS]
        rules += [
            f"- {{key: user, value: v{index}{'*' * (index % 2)}, rate_limit: {{{FIXED}}}}}"
            for index in range(case.other_rules)
        ]
        (directory / "config").mkdir()
        (directory / "config" / "rules.yaml").write_text("\n".join(["domain: bench", "descriptors:", *rules]))

    @contextmanager
    def start_redis(self) -> Iterator[psutil.Popen]:
        options = ["--port", str(self.redis_port), "--bind", "127.0.0.1", "--save", "", "--dir", str(self.directory)]
        with start_pinned([str(fetch_redis("redis") / "bin/redis-server"), *options], OTHER_CORE) as process:
            with redis.Redis(port=self.redis_port, retry=Retry(NoBackoff(), 0)) as client:
                wait_until(client.ping, interval=0.001)
            yield process

    @contextmanager
    def start_service(self) -> Iterator[psutil.Popen]:
        case, (port, debug_port, metrics_port) = self.case, self._ports
        environment = dict.fromkeys(("HOST", "GRPC_HOST", "DEBUG_HOST"), "127.0.0.1") | {
            "PORT": str(port),
            "GRPC_PORT": str(self.grpc_port),
            "DEBUG_PORT": str(debug_port),
            "PROMETHEUS_ADDR": f"127.0.0.1:{metrics_port}",
            **(UPSTREAM_TUNING if case.upstream else {"USE_PROMETHEUS": "true"}),
            "USE_STATSD": "false",
            "REDIS_SOCKET_TYPE": "tcp",
            "REDIS_URL": f"127.0.0.1:{self.redis_port}",
            "RUNTIME_ROOT": str(self.directory),
            "RUNTIME_SUBDIRECTORY": ".",
            "RUNTIME_WATCH_ROOT": "false",
            "BACKEND_TYPE": case.store,
            "DECISION_LOG": str(case.decision_log),
        }
        command = [os.environ["RATELIMIT_BINARY"]] if case.upstream else [sys.executable, "-m", "ratelab.limiter"]
        with start_pinned(command, SUBJECT_CORE, environment) as process:
            yield process

    def is_deciding(self) -> bool:
        return run_load(self.grpc_port, build_bodies(1, 1), 1, 0, connections=1).decisions > 0

    def measure_time_to_decision(self) -> float:
        started = time.perf_counter()
        wait_until(self.is_deciding, interval=0.001)
        return time.perf_counter() - started

    def sum_counters(self) -> int:
        with redis.Redis(port=self.redis_port) as client:
            return sum(int(value or 0) for value in client.mget(client.keys("bench_*")))


def encode_request(descriptor_count: int) -> bytes:
    descriptors = [{"entries": [{"key": key, "value": "client-{client}"}]} for key in KEYS[:descriptor_count]]
    return RateLimitRequest(domain="bench", descriptors=descriptors).SerializeToString()


def build_bodies(clients: int | None, descriptors: int) -> Iterator[bytes]:
    numbers = range(max(clients // descriptors, 1)) if clients else itertools.count()
    bodies = generate_data_frames(encode_request(descriptors), b"{client}", numbers)
    return itertools.cycle(list(bodies)) if clients else bodies


def run_generator(
    testbed: Testbed, traffic: Traffic, urls: list[str], limiter_requests: Sequence[bytes] = ()
) -> tuple[LoadResult, float]:
    """Returns the result, and the generator's CPU seconds."""
    directory = testbed.directory / "load"
    with LoadGenerator(traffic, urls, [get_controller_host()], directory, limiter_requests=limiter_requests) as load:
        load.start(time.time())
        load.wait(60)
    (rows,) = (recording := Recording(directory)).iterate_chunks()
    result = LoadResult((rows["answered"] - rows["sent"]).tolist(), int((rows["status"] == 200).sum()))
    return result, recording.workers[0].cpu_seconds or 0


def start_envoys(stack: ExitStack, grpc_port: int) -> list[str]:
    """Two proxies that fail closed. They and their load need more than one core, so they may use any."""
    stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
    os.sched_setaffinity(0, CORES)
    actions = [{"request_headers": {"header_name": "x-user", "descriptor_key": "user"}}]
    route = {"match": {"prefix": "/"}, "route": {"cluster": "api", "rate_limits": [{"actions": actions}]}}
    service = {"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}}}
    options = {"domain": "bench", "timeout": "5s", "failure_mode_deny": True, "rate_limit_service": service}
    limit_filter = {
        "name": "limit",
        "typed_config": build_typed_config("filters.http.ratelimit.v3.RateLimit", **options),
    }
    api = stack.enter_context(start_envoy(build_listener([build_direct_route()])))
    clusters = build_cluster("limiter", grpc_port, http2_protocol_options={}), build_cluster("api", api.ports[0])
    listener = build_listener([route], (limit_filter,))
    return [stack.enter_context(start_envoy(listener, clusters=clusters)).urls[0] for _ in range(2)]


@contextmanager
def start_testbed(case: Case) -> Iterator[tuple[Testbed, psutil.Process, psutil.Process]]:
    with (
        tempfile.TemporaryDirectory() as directory,
        (testbed := Testbed(case, Path(directory))).start_redis() as store,
        testbed.start_service() as service,
    ):
        wait_until(testbed.is_deciding)
        yield testbed, service, store
