"""Finds the lowest limit of each rule at which few enough clients are rate limited."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Self

import polars as pl

from ratelab.errors import InputError
from ratelab.logs.external_sort import ExternalSort
from ratelab.logs.reader import Log
from ratelab.preview.counters import tabulate_windows
from ratelab.preview.decisions import Decider
from ratelab.preview.matching import Policy, RuleMatcher
from ratelab.preview.statistics import hash_clients
from ratelab.preview.totals import WindowTotals
from ratelab.rules import Rule
from ratelab.rules.model import MAX_COUNT

_MAX_CURVE_POINTS = 200


class ClientGoal(NamedTuple):
    """The most clients of one rule that may be rate limited."""

    value: Fraction
    is_share: bool

    @classmethod
    def parse_text(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"(\d{1,2}(?:\.\d+)?|\.\d+) ?%|(\d{1,12})", text.strip())):
            fix = "Write a share below 100%, such as 0.1%, or a whole number of clients."
            raise InputError("--max-limited-clients", f"{text} is not a goal", fix)
        return cls(Fraction(match[1]) / 100, True) if match[1] else cls(Fraction(match[2]), False)

    def get_client_count(self, total: int) -> int:
        return math.floor(self.value * total if self.is_share else self.value)


@dataclass(frozen=True)
class Suggestion:
    rule: Rule
    """With its present limit."""
    limit: int | None
    """For the first window. None if no limit meets the goal."""
    allowed_clients: int
    curve: list[tuple[int, int]]
    """Limits, each with the number of clients that it rate limits."""


def suggest_limits(log: Log, policy: Policy, goal: ClientGoal) -> list[Suggestion]:
    """Rules that no request met, that are unlimited or that block everything get no suggestion."""
    suggestions = []
    for index, peaks in sorted(_count_peaks(log, policy).items()):
        rule, allowed_count = policy.ruleset.rules[index], goal.get_client_count(peaks.total())
        if not all(window.limit for window in rule.windows):
            continue
        curve = _accumulate_peaks(peaks)
        limit: int | None = min(limit for limit, count in curve.items() if count <= allowed_count)
        if not rule.counts_rejections:
            limit, curve = _search_limit(partial(_count_limited_clients, log, policy, rule), limit or 1, allowed_count)
        points = sorted(curve.items())
        shown = {
            *points[:: len(points) // _MAX_CURVE_POINTS + 1],
            points[-1],
            *(point for point in points if point[0] == limit),
        }
        suggestions.append(Suggestion(rule, limit, allowed_count, sorted(shown)))
    return suggestions


def scale_rule(rule: Rule, limit: int) -> Rule:
    """Give the first window this limit. Bursts and other windows keep their proportion to it."""

    def scale_count(count: int) -> int:
        return min(math.ceil(Fraction(count * limit, rule.windows[0].limit)), MAX_COUNT)

    windows = (
        replace(window, limit=scale_count(window.limit), burst=scale_count(window.burst)) for window in rule.windows
    )
    return replace(rule, windows=tuple(windows))


def _count_peaks(log: Log, policy: Policy) -> dict[int, Counter[int]]:
    """By rule index: how many clients have each peak, the highest total of a fixed window at their requests."""
    matcher, totals, peaks = RuleMatcher(policy), WindowTotals(), ExternalSort("key")
    windows = tabulate_windows(policy.ruleset.rules).filter(pl.col("window") == 0).select("rule", "length")
    aggregates = pl.first("rule"), pl.max("peak")
    for requests in log.chunks:
        rows = matcher.match_requests(requests).join(windows, "rule", maintain_order="left")
        peaks.add_rows(
            rows.with_columns(key=hash_clients(), peak=totals.add_costs(rows)).group_by("key").agg(aggregates)
        )
    counts = defaultdict[int, Counter[int]](Counter)
    for chunk in peaks:
        for rule, peak, count in chunk.group_by("key").agg(aggregates).group_by("rule", "peak").len().iter_rows():
            counts[rule][peak] += count
    return counts


def _accumulate_peaks(peaks: Counter[int]) -> dict[int, int]:
    """The number of clients whose peak exceeds each limit at which that number changes."""
    curve, remaining = {1: peaks.total()}, peaks.total()
    for peak, count in sorted(peaks.items()):
        remaining -= count
        curve[max(peak, 1)] = remaining
    return curve


def _search_limit(
    count_clients: Callable[[int], int], guess: int, allowed_count: int
) -> tuple[int | None, dict[int, int]]:
    """Bisect, because a higher limit never rate limits more clients. Also returns the points that were evaluated."""
    curve: dict[int, int] = {}

    def meets_goal(limit: int) -> bool:
        if limit not in curve:
            curve[limit] = count_clients(limit)
        return curve[limit] <= allowed_count

    upper = 2 * guess
    while not meets_goal(upper := min(upper, MAX_COUNT)):
        if upper == MAX_COUNT:
            return None, curve
        upper *= 4
    return bisect_left(range(upper), True, lo=1, key=meets_goal), curve


def _count_limited_clients(log: Log, policy: Policy, rule: Rule, limit: int) -> int:
    rules = tuple(
        scale_rule(rule, limit) if other is rule else replace(other, windows=()) for other in RuleMatcher(policy).rules
    )
    decider, clients = Decider(policy, log.chunks, rules), pl.Series(dtype=pl.UInt64)
    for requests in log.chunks:
        clients = pl.concat(
            [clients, decider.decide_descriptors(requests).filter("is_exceeded")["client"].hash()]
        ).unique()
    return len(clients)
