"""Chooses the start of a load, so that what a limit admits does not depend on the time of day."""

import math
import time

from ratelab.lab.lab import Lab
from ratelab.progress import ProgressCallback, ignore_progress
from ratelab.scenario.model import Scenario
from ratelab.storage.run_directory import ClockOffset

PREPARATION_TIME = 0.5  # seconds to read the counters and apply the first faults
MAX_ALIGNED_WINDOW = 60  # seconds; a replay does not wait for its position in a longer window


def measure_limiter_clock(lab: Lab) -> ClockOffset:
    """An offset whose range covers the clocks of all limiter hosts."""
    hosts = lab.group_by_host(lab.get_services("ratelimit"))
    return ClockOffset.from_union(host.measure_clock_offset() for host in hosts)


def wait_for_window(
    window_length: float, duration: float, clock: ClockOffset, report_progress: ProgressCallback = ignore_progress
) -> None:
    """Wait for the next window if the current one may end within `duration` seconds."""
    boundary = (math.floor((time.time() + clock.minimum) / window_length) + 1) * window_length
    if time.time() + clock.maximum + duration >= boundary:
        _sleep_until(boundary - clock.minimum, report_progress)


def wait_for_start(
    scenario: Scenario, clock: ClockOffset, round_trip_time: float, report_progress: ProgressCallback
) -> tuple[float, list[float]]:
    """Return the earliest time for the first request, and the lengths of the windows that may end under load."""
    traffic, windows = scenario.traffic, [window for rule in scenario.ruleset.rules for window in rule.windows]
    lengths = sorted({window.seconds for window in windows if window.algorithm.endswith("_window")})
    if traffic.before_edge is not None:
        shortest, lead = min((window.seconds for window in windows), default=1), traffic.before_edge + clock.offset
        start = math.ceil((time.time() + PREPARATION_TIME + lead) / shortest) * shortest - lead
        _sleep_until(start - PREPARATION_TIME, report_progress)
        return start, lengths
    duration = 2 + (traffic.seconds or traffic.total * round_trip_time)
    if (load := traffic.recorded_load) and (log_start := load.log_start):
        # The boundaries that the log crosses fall at the same requests, and the replay crosses no other.
        crossed = [length for length in lengths if log_start % length + load.schedule[-1][0] >= length]
        period = max((length for length in crossed if length <= MAX_ALIGNED_WINDOW), default=0)
        for length in (length for length in lengths if length > period and length not in crossed):
            wait_for_window(length, duration + period, clock, report_progress)
        start = time.time() + PREPARATION_TIME
        start += (log_start - clock.offset - start) % period if period else 0
        _sleep_until(start - PREPARATION_TIME, report_progress)
        return start, [length for length in lengths if length in crossed or length < duration + period]
    short_lengths = [length for length in lengths if length < 3 * (duration + 2 * clock.error)]
    for length in lengths[len(short_lengths) :]:
        wait_for_window(length, duration, clock, report_progress)
    return time.time(), short_lengths


def _sleep_until(deadline: float, report_progress: ProgressCallback) -> None:
    while (remaining := deadline - time.time()) > 0:
        report_progress(f"waiting {math.ceil(remaining)} s for the window boundary")
        time.sleep(min(remaining, 0.5))
