"""Compares the analysis of a simulated run with what the simulation knows.

Whether a history proves a bug is decided here by brute force over pairs of requests, without the analysis's code.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import get_args

from ratelab.analysis.analyzer import analyze_run
from ratelab.rules import Window
from ratelab.storage.result import FaultCost, Result
from ratelab.storage.stored_run import open_run
from support.simulator import DURATION, Bug, SimulatedFault, SimulatedRequest, Simulation

BUGS: list[Bug] = list(get_args(Bug))
_OUTCOMES_BY_COST = {
    "failed_open": ["failed_open"],
    "failed_closed": ["failed_closed"],
    "errors": ["unreachable", "reset"],
}


def verify_seed(seed: int, path: Path) -> tuple[str, list[str]]:
    """Even seeds are correct stacks. Returns the category of the run, and every error of its analysis."""
    bug = BUGS[seed // 2 % len(BUGS)] if seed % 2 else None
    simulation = Simulation(seed, bug)
    result = analyze_run(open_run(simulation.write_run(path)))
    if not bug:
        return f"correct: {result.verdict}", list(_find_errors(simulation, result))
    if not _is_proven(simulation):
        return f"{bug}: not proven by brute force, {'detected' if result.verdict == 'fail' else 'undetected'}", []
    return f"{bug}: proven", [] if result.verdict == "fail" else [f"the verdict is {result.verdict}"]


def _find_errors(simulation: Simulation, result: Result) -> Iterator[str]:
    yield from (f"{check.name}: {check.detail}" for check in result.checks if check.verdict == "fail")
    may_be_inconclusive = ("limit_exercised", "events_applied" if simulation.activation_fails else "")
    for check in result.checks:
        if check.verdict == "inconclusive" and check.name not in may_be_inconclusive and "recovery" not in check.detail:
            yield f"{check.name}: {check.detail}"
    requests, (lower_bound, upper_bound) = simulation.requests, result.beyond_quota_bounds
    beyond_quota, reported = sum(request.is_beyond_quota for request in requests), result.totals.admitted_beyond_quota
    if not lower_bound <= beyond_quota <= upper_bound:
        yield f"{beyond_quota} were admitted beyond quota, outside the bounds {result.beyond_quota_bounds}"
    is_exact = not simulation.max_latency and (not simulation.transition or len(set(simulation.transition)) == 1)
    # Among two limits of one request, a fault shifts later decisions in ways that only the bounds cover.
    is_exact &= all(_is_independent(request) for request in requests) or not simulation.faults
    if is_exact and reported != beyond_quota:
        yield f"{beyond_quota} were admitted beyond quota, not {reported}"
    attributed = sum(fault.admitted_beyond_quota for fault in result.faults)
    if attributed > reported or (is_exact and attributed != reported):
        yield f"the faults account for {attributed} of the {reported} admitted beyond quota"
    if (
        sum(fault.counted_late or 0 for fault in result.faults)
        > 2 * simulation.late_count + _count(requests, "reset") * 2
    ):
        yield f"more are counted late than the {simulation.late_count} that were"
    if sum(fault.api_errors for fault in result.faults) != sum(request.is_api_error for request in requests):
        yield "api_errors is wrong"
    for name, outcomes in _OUTCOMES_BY_COST.items():
        if sum(getattr(incident, name) for incident in result.incidents) != _count(requests, *outcomes):
            yield f"{name} of the incidents does not add up to the total"
    for cost in result.faults:
        yield from _verify_fault(
            simulation, next(fault for fault in simulation.faults if fault.target == cost.target), cost
        )


def _count(requests: list[SimulatedRequest], *outcomes: str) -> int:
    return sum(request.outcome in outcomes for request in requests)


def _verify_fault(simulation: Simulation, fault: SimulatedFault, cost: FaultCost) -> Iterator[str]:
    def overlaps(request: SimulatedRequest, other: SimulatedFault, margin: float) -> bool:
        is_reachable = other.target == request.proxy or other.target in ("redis", "ratelimit")
        return is_reachable and request.answered >= other.since - 1e-4 and request.sent <= other.recovered + margin

    others = [other for other in simulation.faults if other is not fault]
    possible = [request for request in simulation.requests if overlaps(request, fault, 1.5)]
    certain = [
        request
        for request in possible
        if fault in request.causes and not any(overlaps(request, other, 1.5) for other in others)
    ]
    for name, outcomes in _OUTCOMES_BY_COST.items():
        if not _count(certain, *outcomes) <= getattr(cost, name) <= _count(possible, *outcomes):
            yield f"{name} of {fault.target} is {getattr(cost, name)}"
    if cost.recovery_seconds is not None and not others and fault.target != "echo":
        failures = [request.sent for request in simulation.requests if request.causes]
        successes = [
            request.sent
            for request in possible
            if request.outcome in ("allowed", "global") and request.sent > fault.recovered
        ]
        if (
            not max(failures, default=0) - 1e-5
            <= fault.repaired + cost.recovery_seconds
            <= min(successes, default=DURATION) + 1e-5
        ):
            yield f"the recovery of {fault.target} is {cost.recovery_seconds}"
    if cost.granted_again and fault.action != "kill":
        yield f"{fault.target} lost no counters, but granted {cost.granted_again} again"


def _is_proven(simulation: Simulation) -> bool:
    if simulation.bug == "silent fail-open":
        return any(
            _is_unexplained(simulation, request) for request in simulation.requests if request.outcome == "failed_open"
        )
    # Only up to the first event that changes what a counter means.
    changes = [fault.since for fault in simulation.faults if fault.target == "redis"] + list(
        simulation.transition or ()
    )
    requests = [request for request in simulation.requests if request.answered < min(changes, default=math.inf) - 1e-3]
    if simulation.bug == "wrong limit":
        return any(_has_wrong_header(request) for request in requests if request.outcome in ("allowed", "global"))
    if simulation.bug == "double count":
        return any(_had_quota(simulation, request) for request in requests if request.outcome == "global")
    admitted = defaultdict[tuple[str, Window], list[tuple[SimulatedRequest, int]]](list)
    for request in (request for request in requests if request.outcome == "allowed"):
        for key, cost in _list_increments(request).items():
            admitted[key].append((request, cost))
    return any(_exceeds_limit(window, hits) for (_, window), hits in admitted.items())


def _list_increments(request: SimulatedRequest) -> dict[tuple[str, Window], int]:
    increments = request.limit_request.increments if request.limit_request else []
    return {(key_stem, window): cost for rule, key_stem, cost in increments for window in rule.windows}


def _is_independent(request: SimulatedRequest) -> bool:
    call = request.limit_request
    assert call
    return len(call.increments) == 1 or (
        not call.modes.stop_when_over and all(rule.counts_rejections for rule, _, _ in call.increments)
    )


def _has_wrong_header(request: SimulatedRequest) -> bool:
    return all(window.limit != request.headers[0] for _, window in _list_increments(request))


def _is_unexplained(simulation: Simulation, request: SimulatedRequest) -> bool:
    """No fault had begun, or its proxy had since worked for over a second without any failure anywhere."""
    earlier = [
        fault for fault in simulation.faults if fault.since <= request.answered + 1e-3 and fault.target != "echo"
    ]
    if not earlier:
        return True
    repaired = max(fault.repaired for fault in earlier)
    failures = [other.sent for other in simulation.requests if other.outcome not in ("allowed", "global", "local")]
    successes = [
        other.sent
        for other in simulation.requests
        if other.outcome in ("allowed", "global") and other.proxy == request.proxy
    ]
    times = sorted({repaired, *(time for time in failures if repaired < time <= request.sent)})
    return any(end - start > 1.001 and any(start < time < end for time in successes) for start, end in pairwise(times))


def _had_quota(simulation: Simulation, rejected: SimulatedRequest) -> bool:
    """Even if every request that can affect its counters was counted, all of them had room."""
    for (key_stem, window), _ in _list_increments(rejected).items():
        since = -math.inf if window.algorithm.endswith("_bucket") else rejected.sent - 2 * window.seconds
        used = sum(
            cost
            for other in simulation.requests
            if other.sent <= rejected.answered
            and (other.answered >= since or other.outcome not in ("allowed", "global"))
            for (other_stem, other_window), cost in _list_increments(other).items()
            if (other_stem, other_window.tag) == (key_stem, window.tag)
        )
        if used > (1 if window.algorithm == "leaky_bucket" else window.limit):
            return False
    return True


def _exceeds_limit(window: Window, hits: list[tuple[SimulatedRequest, int]]) -> bool:
    """Whether some interval certainly contains more cost than the algorithm can admit in it."""
    hits.sort(key=lambda hit: hit[0].answered)
    rate = window.limit / window.seconds
    for since in {request.sent for request, _ in hits}:
        used = 0
        for request, cost in (hit for hit in hits if hit[0].sent >= since):
            used, length = used + cost, request.answered - since + 1e-5
            capacity = {
                "sliding_log": window.limit * math.ceil(length / window.seconds),
                "token_bucket": window.burst + rate * length,
                "leaky_bucket": 2 + rate * (length + window.max_delay),
            }.get(window.algorithm, window.limit * ((since + length) // window.seconds - since // window.seconds + 1))
            if used > capacity:
                return True
    return False
