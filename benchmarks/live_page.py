"""The live page in headless Chromium: the latency from a click to its effect, and responsiveness under a heavy load.

python benchmarks/live_page.py [--rate 5000] [--rounds 3]
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from measure import print_table
from playwright.sync_api import Page

from support.browser import launch_chromium, open_page
from support.live_page import PRO_RULE, fill_form, start_live_page, submit_form, toggle_service
from support.waiting import wait_until

WARMUP_TIME, MEASUREMENT_TIME, SETTLE_TIME, POLL_INTERVAL = 4, 10, 0.6, 0.03  # seconds
Timing = tuple[str, float]

READ_COUNT_SCRIPT = """(outcome) =>
  Number(document.querySelector(`#counts div.${outcome} dd`)?.textContent.replaceAll(",", "") ?? 0)"""
MEASURE_FRAMES_SCRIPT = """async (seconds) => {
  const [frames, updates] = [[], []];
  const observer = new MutationObserver(() => updates.push(performance.now()));
  observer.observe(document.querySelector("#counts"), {childList: true});
  while (!(frames.at(-1) > frames[0] + seconds * 1000)) frames.push(await new Promise(requestAnimationFrame));
  const getMaxGap = (times) => Math.max(...times.slice(1).map((time, index) => time - times[index]));
  return [updates.length / seconds, getMaxGap(updates), getMaxGap(frames)];
}"""


def read_count(page: Page, outcome: str) -> int:
    time.sleep(POLL_INTERVAL)  # Polling without a delay would take a core from the lab.
    return int(page.evaluate(READ_COUNT_SCRIPT, outcome))


def wait_for_outcome(page: Page, outcome: str) -> None:
    initial_count = read_count(page, outcome)
    wait_until(lambda: read_count(page, outcome) != initial_count)


def measure_stop(page: Page, service: str, outcome: str) -> Timing:
    """Until the diagram shows the service as stopped, and the count of `outcome` rises."""
    start_time = time.perf_counter()
    toggle_service(page, service)
    wait_for_outcome(page, outcome)
    return f"stop {service}", time.perf_counter() - start_time


def measure_start(page: Page, service: str, outcome: str) -> Timing:
    """Until the diagram shows the service as running, and the count of `outcome` rises for the last time."""
    start_time = time.perf_counter()
    toggle_service(page, service)
    last_count, last_change_time = read_count(page, outcome), time.perf_counter()
    while time.perf_counter() < last_change_time + SETTLE_TIME:
        if (count := read_count(page, outcome)) != last_count:
            last_count, last_change_time = count, time.perf_counter()
    return f"start {service}", last_change_time - start_time


def measure_policy(page: Page, label: str, outcome: str, **values: object) -> Timing:
    """Until the form shows the policy as applied, and the count of `outcome` rises."""
    fill_form(page, "policy", **values)
    start_time = time.perf_counter()
    submit_form(page, "policy")
    wait_for_outcome(page, outcome)
    return label, time.perf_counter() - start_time


def run_round(page: Page) -> Iterator[Timing]:
    yield measure_policy(page, "limit", "limited", requests=1)
    yield measure_policy(page, "algorithm and limit", "allowed", algorithm="sliding_log", requests=1000)
    yield measure_stop(page, "envoy-b", "error")
    yield measure_start(page, "envoy-b", "error")
    yield measure_stop(page, "ratelimit-2", "failed_open")
    yield measure_start(page, "ratelimit-2", "failed_open")
    yield measure_stop(page, "redis", "failed_open")
    yield measure_policy(page, "fail closed", "failed_closed", failure_mode="closed")
    yield measure_policy(page, "fallback", "allowed", store="fallback")
    yield measure_policy(page, "fallback", "failed_open", store="redis", failure_mode="open")
    yield measure_start(page, "redis", "failed_open")
    yield measure_policy(page, "store", "allowed", store="memory")
    yield measure_policy(page, "store", "allowed", store="redis", algorithm="fixed_window")


def benchmark_commands(page: Page, round_count: int) -> None:
    fill_form(page, "policy", rule=PRO_RULE)
    submit_form(page, "traffic", shape="steady", traffic_class="pro", rate=100, seconds=600)
    wait_for_outcome(page, "allowed")
    timings = defaultdict(list)
    for _ in range(round_count):
        for label, seconds in run_round(page):
            timings[label].append(seconds)
    rows = [(label, f"{median(times):.2f} s", f"{max(times):.2f} s") for label, times in timings.items()]
    print_table("From a click to its effect on the page, at 100 requests/s", ("Change", "Median", "Maximum"), rows)


def benchmark_load(page: Page, rate: int) -> None:
    def count_decisions() -> int:
        return read_count(page, "allowed") + read_count(page, "limited")

    submit_form(page, "policy", rule=PRO_RULE, requests=50)
    submit_form(page, "traffic", shape="steady", traffic_class="pro", rate=rate, seconds=60, clients=20)
    time.sleep(WARMUP_TIME)
    initial_count, start_time = count_decisions(), time.perf_counter()
    update_rate, max_update_gap, max_frame_time = page.evaluate(MEASURE_FRAMES_SCRIPT, MEASUREMENT_TIME)
    rows = [
        ("decisions", f"{(count_decisions() - initial_count) / (time.perf_counter() - start_time):,.0f}/s"),
        *((outcome, f"{read_count(page, outcome):,}") for outcome in ("failed_open", "error", "dropped")),
        ("updates of the counts", f"{update_rate:.1f}/s"),
        ("longest gap between updates", f"{max_update_gap:.0f} ms"),
        ("longest frame", f"{max_frame_time:.0f} ms"),
    ]
    print_table(f"The page at {rate:,} requests/s, for {MEASUREMENT_TIME} s", ("", "Measured"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_live_page(Path(directory)) as (_, url),
        launch_chromium() as browser,
        open_page(browser, url) as page,
    ):
        benchmark_commands(page, args.rounds)
        benchmark_load(page, args.rate)


if __name__ == "__main__":
    main()
