"""The load generator beside vegeta and Locust's FastHttpUser, against an Envoy direct response, one core each.

python benchmarks/load.py speed overload http2 [--vegeta PATH]
python benchmarks/load.py memory [--minutes 10] [--rate 2000]
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from measure import OTHER_CORE, SUBJECT_CORE, get_cpu_seconds, print_table, require_programs, start_pinned

from ratelab.lab.host import get_controller_host
from ratelab.load.request import expand_placeholders
from ratelab.runner.workers import LoadGenerator
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.traffic import Traffic
from ratelab.storage.recording import Recording
from support.envoy import Envoy, build_direct_route, build_listener, start_envoy

WARM_UP, MEASURED = 1, 4
START_TIMEOUT = 30
HTTP2_RATE = 10_000
RATES = 20_000, 40_000
CLIENTS = 10_000
MIX = {
    name: {"weight": weight, "path": path, "clients": CLIENTS, "headers": {"x-plan": name, "x-user": "u{client}"}}
    for name, weight, path in [("free", 5, "/"), ("pro", 4, "/"), ("local", 1, "/local")]
}
FAST_HTTP_USER = """
from itertools import cycle
from locust import FastHttpUser, task

REQUESTS = cycle({requests!r})

class Caller(FastHttpUser):
    @task
    def call(self):
        path, headers = next(REQUESTS)
        self.client.get(path, headers=headers)
"""


def build_traffic(rate: float, seconds: float, protocol: str = "http1") -> Traffic:
    return Traffic.model_validate({"rate": rate, "duration": seconds, "protocol": protocol, "mix": MIX})


def list_requests() -> list[tuple[str, dict[str, str]]]:
    """The requests of MIX, expanded for the other generators."""
    plan = build_load_plan(build_traffic(CLIENTS, 2), ["http://proxy"])
    selected = ((plan.templates[class_index], client) for *_, class_index, client in plan.schedule.iterate_requests())
    return [
        (item.path, {name: expand_placeholders(text, client) for name, text in item.headers.items()})
        for item, client in selected
    ]


@contextmanager
def start_load(url: str, traffic: Traffic, directory: Path) -> Iterator[psutil.Process]:
    with LoadGenerator(traffic, [url], [get_controller_host()], directory) as load:
        load.start(time.time() + 0.1)
        yield psutil.Process(load.pids[0])
        load.wait((traffic.seconds or 0) + 10)


class CpuCost(NamedTuple):
    name: str
    rate: float
    microseconds: float
    lag: str = ""


def measure_cost(name: str, generator: psutil.Process, proxy: Envoy) -> CpuCost:
    """The CPU for each request that Envoy counted, in steady state."""

    def take_sample() -> tuple[float, float, int]:
        return time.monotonic(), get_cpu_seconds(generator), proxy.get_stat("http.edge.downstream_rq_total")

    started_at, _, idle_count = take_sample()
    while take_sample()[2] == idle_count:
        if time.monotonic() > started_at + START_TIMEOUT:
            raise SystemExit(f"{name}: no request arrived within {START_TIMEOUT} s.")
        time.sleep(0.25)  # Infrequent, because a sample takes a core from the generator or from Envoy.
    time.sleep(WARM_UP)
    before = take_sample()
    time.sleep(MEASURED)
    seconds, cpu, requests = (last - first for first, last in zip(before, take_sample(), strict=True))
    return CpuCost(name, requests / seconds, cpu / requests * 1e6)


def measure_command(name: str, command: list[str], proxy: Envoy) -> CpuCost:
    with start_pinned(command, SUBJECT_CORE) as process:
        return measure_cost(name, process, proxy)


def measure_ratelab(name: str, url: str, rate: int, proxy: Envoy, directory: Path, protocol: str = "http1") -> CpuCost:
    with start_load(url, build_traffic(rate, WARM_UP + MEASURED + 1, protocol), directory) as worker:
        worker.cpu_affinity([SUBJECT_CORE])
        measured = measure_cost(f"{name} at {rate:,}/s", worker, proxy)
    rows = np.concatenate(list(Recording(directory).iterate_chunks()))
    median, p99 = np.nanpercentile(rows["sent"] - rows["planned"], [50, 99]) * 1000
    return measured._replace(lag=f"{median:.2f} / {p99:.2f} ms, {np.isnan(rows['sent']).sum():,} dropped")


def measure_vegeta(vegeta: str, rate: int, proxy: Envoy, directory: Path, url: str, *options: str) -> CpuCost:
    lines = ([f"GET {url}{path}", *map(": ".join, headers.items()), "\n"] for path, headers in list_requests())
    (targets := directory / "targets").write_text("".join(map("\n".join, lines)))
    attack = [vegeta, "attack", f"-targets={targets}", f"-output={directory}/results", "-duration=30s"]
    return measure_command(f"vegeta at {rate:,}/s", [*attack, "-max-workers=64", f"-rate={rate}", *options], proxy)


def measure_ceiling(proxy: Envoy) -> CpuCost:
    return measure_command(
        "h2load, unthrottled: Envoy's ceiling", ["h2load", "--h1", "-c64", "-D30", proxy.urls[0]], proxy
    )


def compare_speed(vegeta: str, proxy: Envoy, directory: Path) -> Iterator[CpuCost]:
    url, varied_url = proxy.urls
    (locustfile := directory / "fast.py").write_text(FAST_HTTP_USER.format(requests=list_requests()))
    swarm = [sys.executable, "-m", "locust", "-f", str(locustfile), "-H", url, "--headless", "-u32", "-r32", "-t30"]
    yield measure_command("FastHttpUser, unthrottled", swarm, proxy)
    for rate in RATES:
        yield measure_vegeta(vegeta, rate, proxy, directory, url)
        yield measure_ratelab("ratelab", url, rate, proxy, directory)
    yield measure_ratelab("ratelab, distinct responses,", varied_url, RATES[0], proxy, directory)


def compare_overload(vegeta: str, proxy: Envoy, directory: Path) -> Iterator[CpuCost]:
    yield (ceiling := measure_ceiling(proxy))
    rate = round(2 * ceiling.rate)
    yield measure_vegeta(vegeta, rate, proxy, directory, proxy.urls[0])
    yield measure_ratelab("ratelab", proxy.urls[0], rate, proxy, directory)


def compare_http2(vegeta: str, proxy: Envoy, directory: Path) -> Iterator[CpuCost]:
    for url, suffix in zip(proxy.urls, ("", ", distinct responses"), strict=True):
        cost = measure_vegeta(vegeta, HTTP2_RATE, proxy, directory, url, "-h2c")
        yield cost._replace(name=cost.name + suffix)
        cost = measure_ratelab("ratelab", url, HTTP2_RATE, proxy, directory, "http2")
        yield cost._replace(name=cost.name + suffix)


COMPARISONS = {"speed": compare_speed, "overload": compare_overload, "http2": compare_http2}


def run_comparison(name: str, vegeta: str, proxy: Envoy, directory: Path) -> None:
    for thread in psutil.Process(proxy.process.pid).threads():
        os.sched_setaffinity(thread.id, {OTHER_CORE})
    costs = COMPARISONS[name](vegeta, proxy, directory)
    rows = [(item.name, f"{item.rate:,.0f}/s", f"{item.microseconds:.1f} µs", item.lag) for item in costs]
    print_table(name, ["Generator", "Delivered", "CPU per request", "Send lag, median / p99"], rows)


def benchmark_memory(minutes: int, rate: int, proxy: Envoy, directory: Path) -> None:
    with start_load(proxy.urls[1], build_traffic(rate, minutes * 60 + 5), directory) as worker:
        for minute in range(1, minutes + 1):
            time.sleep(60)
            print(f"minute {minute:2}: {worker.memory_info().rss / 2**20:.1f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*COMPARISONS, "memory"])
    parser.add_argument("--vegeta", default="vegeta")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--rate", type=int, default=2000)
    args = parser.parse_args()
    if set(args.parts) != {"memory"}:
        require_programs(args.vegeta, *(["h2load"] if "overload" in args.parts else []))
    unique = {"header": {"key": "x-ratelimit-remaining", "value": "%STREAM_ID%"}}
    identical = build_listener([build_direct_route()], generate_request_id=False)
    varied = build_listener([build_direct_route(response_headers_to_add=[unique])])
    with start_envoy(identical, varied) as proxy, tempfile.TemporaryDirectory() as directory:
        for part in args.parts:
            if part == "memory":
                benchmark_memory(args.minutes, args.rate, proxy, Path(directory))
            else:
                run_comparison(part, args.vegeta, proxy, Path(directory))


if __name__ == "__main__":
    main()
