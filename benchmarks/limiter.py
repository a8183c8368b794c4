"""The bundled limiter beside envoyproxy/ratelimit (RATELIMIT_BINARY), over gRPC.

The service has one core. Redis and the client share another. Upstream is tuned (see testbed.py), and ours has its
metrics on. The engines alternate within each round, and each value is the median of the rounds.
"""

import argparse
import json
import os
import signal
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from grpc_load import LoadResult, run_load
from measure import OTHER_CORE, get_cpu_seconds, print_table, require_programs, start_pinned
from testbed import FIXED, Case, Testbed, build_bodies, encode_request, run_generator, start_envoys, start_testbed

from ratelab.limiter.requests import SHOULD_RATE_LIMIT
from ratelab.rules import load_rules
from ratelab.scenario.traffic import Traffic

PROXY_RATE = 2000
DIRECT_RATES = 3000, 10_000
GHZ_PROTO = """
syntax = "proto3";
package envoy.service.ratelimit.v3;
message Entry { string key = 1; string value = 2; }
message Descriptor { repeated Entry entries = 1; }
message Request { string domain = 1; repeated Descriptor descriptors = 2; }
message Response { int32 overall_code = 1; }
service RateLimitService { rpc ShouldRateLimit(Request) returns (Response); }
"""
ALGORITHMS = {
    "fixed window": FIXED,
    "sliding log": f"{FIXED}, algorithm: sliding_log",
    "sliding window": f"{FIXED}, algorithm: sliding_window",
    "token bucket": f"{FIXED}, algorithm: token_bucket",
    "leaky bucket": f"{FIXED}, algorithm: leaky_bucket, max_delay: 200ms",
    "two windows": f"windows: {{burst: {{unit: second, requests_per_unit: 1000}}, sustained: {{{FIXED}}}}}",
}


class Measurement(NamedTuple):
    rate: float
    service_cpu: float  # microseconds for each decision, like the next two
    redis_cpu: float
    latency: float

    @property
    def cpu(self) -> float:
        return self.service_cpu + self.redis_cpu


UPSTREAM = Case("tuned upstream", upstream=True)
COMPARISONS = {
    "one": [UPSTREAM, Case("bundled")],
    "unique": [replace(UPSTREAM, clients=None), Case("bundled", clients=None)],
    "envoy": [replace(UPSTREAM, is_behind_envoy=True), Case("bundled", is_behind_envoy=True)],
    "three": [replace(UPSTREAM, descriptors=3), Case("bundled", descriptors=3)],
    "latency": [replace(UPSTREAM, in_flight=2), Case("bundled", in_flight=2)],
    "redis": [UPSTREAM, *(Case(name, limit=limit) for name, limit in ALGORITHMS.items())],
    "memory": [UPSTREAM, *(Case(name, limit=limit, store="memory") for name, limit in ALGORITHMS.items())],
    "harder": [
        UPSTREAM,
        Case("10,000 more rules", other_rules=10_000),
        Case("decision log on", decision_log=True),
        Case("200,000 counters", clients=200_000),
        Case("one counter", clients=1),
    ],
}


def send_through_envoys(testbed: Testbed, urls: list[str], seconds: float) -> LoadResult:
    mix = {"all": {"clients": testbed.case.clients, "headers": {"x-user": "client-{client}"}}}
    traffic = Traffic.model_validate({"rate": PROXY_RATE, "duration": seconds, "arrivals": "poisson", "mix": mix})
    return run_generator(testbed, traffic, urls)[0]


def measure_case(case: Case, seconds: float) -> Measurement:
    with start_testbed(case) as (testbed, service, store), ExitStack() as stack:
        bodies = build_bodies(case.clients, case.descriptors)
        warm_up = run_load(testbed.grpc_port, bodies, 128, 0.6)
        urls = start_envoys(stack, testbed.grpc_port) if case.is_behind_envoy else []
        before = get_cpu_seconds(service), get_cpu_seconds(store)
        if urls:
            seconds = (case.clients or 0) / PROXY_RATE
            warm_up.decisions += send_through_envoys(testbed, urls, 1).decisions
            before = get_cpu_seconds(service), get_cpu_seconds(store)
            result = send_through_envoys(testbed, urls, seconds)
        else:
            result = run_load(testbed.grpc_port, bodies, case.in_flight, seconds)
        cpu_used = get_cpu_seconds(service) - before[0], get_cpu_seconds(store) - before[1]
        if result.decisions != len(result.latencies):
            raise SystemExit(f"{case.name}: {len(result.latencies) - result.decisions} requests got no decision")
        expected_hits = 1 + (warm_up.decisions + result.decisions) * case.descriptors
        if (case.store, case.limit) == ("redis", FIXED) and testbed.sum_counters() != expected_hits:
            raise SystemExit(f"{case.name}: Redis counted {testbed.sum_counters()} of {expected_hits} hits")
    service_cpu, redis_cpu = (cpu_seconds / result.decisions * 1e6 for cpu_seconds in cpu_used)
    return Measurement(result.decisions / seconds, service_cpu, redis_cpu, median(result.latencies) * 1e6)


def measure_ghz(ghz: str, rate: int, seconds: float) -> tuple[int, float]:
    """The calls that Redis counted, and the CPU seconds for them."""
    with start_testbed(Case("bundled")) as (testbed, _, _):
        (proto := testbed.directory / "rls.proto").write_text(GHZ_PROTO)
        data = {"domain": "bench", "descriptors": [{"entries": [{"key": "user", "value": "c{{.RequestNumber}}"}]}]}
        options = [f"--proto={proto}", f"--call={SHOULD_RATE_LIMIT[1:]}", f"--data={json.dumps(data)}", "--insecure"]
        command = [ghz, *options, f"--rps={rate}", "--duration=60s", f"127.0.0.1:{testbed.grpc_port}"]
        with start_pinned(command, OTHER_CORE) as process:
            time.sleep(seconds)
            cpu_seconds = get_cpu_seconds(process)
        return testbed.sum_counters(), cpu_seconds


def compare_generators(ghz: str, rate: int, seconds: int = 6) -> None:
    """The CPU for a direct call, of ghz and of `ratelab bench`'s generator. Each call has another value."""
    with start_testbed(Case("bundled")) as (testbed, _, _):
        mix = {"all": {"clients": rate * seconds}}
        traffic = Traffic.model_validate({"rate": rate, "duration": seconds, "protocol": "grpc", "mix": mix})
        result, own_cpu = run_generator(
            testbed, traffic, [f"http://127.0.0.1:{testbed.grpc_port}"], [encode_request(1)]
        )
    ghz_count, ghz_cpu = measure_ghz(ghz, rate, seconds)
    rows = [
        [name, f"{count / seconds:,.0f}", f"{cpu / count * 1e6:.1f} µs ({cpu / count / (ghz_cpu / ghz_count):.2f})"]
        for name, count, cpu in (("ghz", ghz_count, ghz_cpu), ("ratelab", result.decisions, own_cpu))
    ]
    print_table(f"Direct gRPC load at {rate:,}/s", ["Generator", "Calls/s", "CPU for a call"], rows)


def compare_cases(title: str, cases: Sequence[Case], seconds: float, rounds: int) -> None:
    runs = [[measure_case(case, seconds) for case in cases] for _ in range(rounds)]
    measurements = [Measurement(*map(median, zip(*case_runs, strict=True))) for case_runs in zip(*runs, strict=True)]

    def format_cell(value: Callable[[Measurement], float], measurement: Measurement) -> str:
        return f"{value(measurement):,.1f} µs" + (
            f" ({value(measurement) / value(measurements[0]):.2f})" if cases[0].upstream else ""
        )

    values: list[Callable[[Measurement], float]] = [
        lambda values: values.service_cpu,
        lambda values: values.redis_cpu,
        lambda values: values.cpu,
        lambda values: values.latency,
    ]
    rows = [
        [case.name, f"{measurement.rate:,.0f}", *(format_cell(value, measurement) for value in values)]
        for case, measurement in zip(cases, measurements, strict=True)
    ]
    columns = ["Service", "Decisions/s", "Service CPU", "Redis CPU", "Both", "Median latency"]
    load = f"{PROXY_RATE:,}/s through two Envoys" if cases[0].is_behind_envoy else f"{cases[0].in_flight} in flight"
    print_table(f"{title}: {load}, descriptors: {cases[0].descriptors}", columns, rows)


def measure_recovery(case: Case, outage: float = 8) -> list[str]:
    """The time to a first decision: after the service's start, and after Redis is back."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        testbed = Testbed(case, Path(directory))
        with testbed.start_redis() as store:
            stack.enter_context(testbed.start_service())
            times = [testbed.measure_time_to_decision()]
            store.send_signal(signal.SIGSTOP)
            time.sleep(outage / 4)
            store.send_signal(signal.SIGCONT)
            times.append(testbed.measure_time_to_decision())
        killed = time.monotonic()
        run_load(testbed.grpc_port, build_bodies(1, 1), 32, 0)  # so that the service notices
        time.sleep(max(0, killed + outage - time.monotonic()))
        with testbed.start_redis():
            times.append(testbed.measure_time_to_decision())
    return [case.name, *(f"{seconds * 1000:,.0f} ms" for seconds in times)]


def measure_rule_loading(count: int, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        config = Testbed(Case("bundled", other_rules=count), Path(directory)).directory / "config"
        times = timeit.repeat(lambda: load_rules([config]).digest, "gc.enable()", number=1, repeat=rounds)
    return [f"{count:,}", f"{median(times):.2f} s"]


def main() -> None:
    parts = [*COMPARISONS, "recovery", "rules", "ghz"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=["one", "unique", "envoy", "latency", "recovery"])
    parser.add_argument("--ghz", default="ghz", metavar="PATH")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    require_programs(*([arguments.ghz] if "ghz" in arguments.only else []))
    os.sched_setaffinity(0, {OTHER_CORE})
    if not (has_upstream := "RATELIMIT_BINARY" in os.environ):
        print("RATELIMIT_BINARY is not set, so upstream is left out.")
    for part in arguments.only:
        cases = [case for case in COMPARISONS.get(part, COMPARISONS["one"]) if has_upstream or not case.upstream]
        if part == "recovery":
            columns = ["Service", "Start", "Redis thawed", "Redis restarted"]
            print_table("Time to the first decision", columns, map(measure_recovery, cases))
        elif part == "ghz":
            for rate in DIRECT_RATES:
                compare_generators(arguments.ghz, rate)
        elif part == "rules":
            print_table("Loading rules", ["Rules", "Time"], [measure_rule_loading(10_000, arguments.rounds)])
        else:
            compare_cases(part, cases, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
