"""Time and memory to analyze a large run: `python benchmarks/analysis.py [MILLIONS] [CLIENTS] [DIRECTORY]`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from measure import print_table

from ratelab.load.record import ABSENT, ResponseMarker
from ratelab.scenario.loading import parse_scenario
from ratelab.storage.recording import STORED, Rows
from ratelab.storage.run_directory import Event, RunDirectory, TimeRange
from support.recorded import START, write_recorded_run

RATE = 40_000
OUTAGE = range(10, 13)
LIMITS = np.array([1, 5000])
LOG_ENTRIES = {
    int(ResponseMarker.UPSTREAM): "- via_upstream",
    int(ResponseMarker.RATELIMITED): "RL request_rate_limited",
    int(ResponseMarker.LOCAL): "RL local_rate_limited",
}
SCENARIO = """
rules:
  domain: edge
  descriptors:
    - {key: user, rate_limit: {unit: second, requests_per_unit: 1}}
    - {key: plan, rate_limit: {unit: second, requests_per_unit: 5000}}
routes:
  - {prefix: /local, token_bucket: {max_tokens: 100, tokens_per_fill: 100, fill_interval: 1s}}
  - prefix: /
    rate_limits:
      - actions: [{request_headers: {header_name: x-user, descriptor_key: user}}]
      - actions: [{request_headers: {header_name: x-plan, descriptor_key: plan}}]
traffic:
  rate: 40000/s
  mix:
    users: {weight: 5, headers: {x-user: "u{client}"}}
    pro: {weight: 4, headers: {x-plan: pro}}
    local: {weight: 1, path: /local}
faults: [{stop: ratelimit, at: 10s, for: 3s}]
"""
PROGRAM = """
import pathlib, sys
from ratelab.analysis.analyzer import analyze_run
from ratelab.storage.stored_run import open_run
print(analyze_run(open_run(pathlib.Path(sys.argv[1]))).verdict)
"""


def generate_records(duration: int, client_count: int) -> Iterator[Rows]:
    """The responses of a correct stack: many small counters, one hot counter, local buckets and an outage."""
    random, number = np.random.default_rng(1), np.arange(RATE)
    class_index = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1, 2])[number // 2 % 10]
    for second in range(duration):
        rows = np.zeros(RATE, STORED)
        rows["number"], rows["planned"] = second * RATE + number, second + number / RATE
        rows["proxy"], rows["class"] = number % 2, class_index
        rows["client"] = random.integers(client_count, size=RATE) * (class_index == 0)
        rows["sent"] = START + rows["planned"] + 1e-6
        rows["answered"] = rows["sent"] + random.exponential(0.001, RATE)
        counter = np.where(class_index == 0, rows["client"], client_count + class_index)
        order = np.argsort(counter, kind="stable")
        prior_count = np.empty(RATE, int)
        prior_count[order] = number - np.searchsorted(counter[order], counter[order])
        is_counted, limit = (class_index < 2) & (second not in OUTAGE), LIMITS[class_index % 2]
        rows["limit"] = np.where(is_counted, limit, ABSENT)
        rows["remaining"] = np.where(is_counted, np.maximum(limit - prior_count - 1, 0), ABSENT)
        # Each proxy gets 2,000 local requests a second: the first 100 pass, and then one in twenty.
        position = second * 2000 + prior_count // 2
        lacks_token = (class_index == 2) & (100 + position // 20 <= np.minimum(position, 100 + (position - 1) // 20))
        markers = [ResponseMarker.RATELIMITED, ResponseMarker.LOCAL]
        rows["flags"] = np.select([is_counted & (prior_count >= limit), lacks_token], markers, ResponseMarker.UPSTREAM)
        rows["status"] = np.where(rows["flags"] == ResponseMarker.UPSTREAM, 200, 429)
        yield rows


def generate_run(path: Path, millions: float, client_count: int) -> Path:
    duration = round(millions * 1e6 / RATE)
    overrides = [f"traffic.duration={duration}s", f"traffic.mix.users.clients={client_count}"]
    applied, repaired = (TimeRange(START + time - 0.001, START + time) for time in (OUTAGE.start, OUTAGE.stop))
    events = [
        Event(type="applied", fault=0, services=["ratelimit"], span=applied),
        Event(type="repaired", fault=0, services=["ratelimit"], span=repaired),
    ]
    scenario = parse_scenario(SCENARIO, "large", overrides)
    write_recorded_run(path, scenario, generate_records(duration, client_count), events)
    for proxy_index, proxy in enumerate(["envoy-a", "envoy-b"]):
        with RunDirectory(path).get_access_log_path(proxy).open("wb") as log:
            for rows in generate_records(duration, client_count):
                lines = pl.DataFrame({name: rows[name][proxy_index::2].copy() for name in ("number", "flags")})
                lines = lines.with_columns(pl.col("flags").replace_strict(LOG_ENTRIES))
                lines.write_csv(log, include_header=False, separator=" ", quote_style="never")
    return path


def measure_analysis(path: Path) -> list[str]:
    """In a process of its own, including its start-up."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", PROGRAM, path], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        verdict, usage = process.stdout.read().strip(), os.wait4(process.pid, 0)[2]
    return [f"{time.perf_counter() - started:.1f} s", f"{usage.ru_maxrss / 1024:,.0f} MiB", verdict]


def main(millions: str = "10", client_count: str = "10000", output_directory: str = "") -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = generate_run(Path(output_directory or temporary_directory), float(millions), int(client_count))
        rows = [["merge and analyze", *measure_analysis(path)], ["analyze again", *measure_analysis(path)]]
    print_table(
        f"{millions} million requests from {int(client_count):,} clients", ["", "Time", "Peak memory", "Verdict"], rows
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
