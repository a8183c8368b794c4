"""Previews rules on an access log."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ratelab.formatting import format_count
from ratelab.logs.reader import REPLAY_TOLERANCE, SECOND, Log, LogSummary
from ratelab.preview.bounds import RejectionBounds
from ratelab.preview.caveats import find_caveat
from ratelab.preview.decisions import Decider
from ratelab.preview.matching import Policy
from ratelab.preview.statistics import RuleCounts, RuleStatistics, choose_bin_seconds
from ratelab.rules import Rule
from ratelab.rules.diff import RuleChange, diff_rules


class LogPolicy(NamedTuple):
    policy: Policy
    explain_missing_input: Callable[[Rule], str | None]
    """Why the log cannot produce a rule's descriptor, if it cannot."""
    notes: list[str]
    envoy: Path | None


@dataclass(frozen=True)
class RulePreview:
    rule: Rule
    counts: RuleCounts | None
    """None if the log lacks what the rule needs."""
    bounds: tuple[int, int] | None
    """On `limited_requests`. Only upstream's fixed window has them."""
    caveat: str | None


@dataclass(frozen=True)
class LogPreview:
    summary: LogSummary
    bin_seconds: int
    rules: list[RulePreview]
    limited_requests: int
    current: "CurrentPreview | None"
    notes: list[str]

    @property
    def untested_rules(self) -> list[RulePreview]:
        """The limits about which the log says too little. In a comparison, only those that change."""
        previews = [*self.rules, *(self.current.rules if self.current else ())]
        if self.current and not self.current.has_other_config:
            changed = {change.rule for change in self.current.changes}
            return [preview for preview in previews if preview.caveat and preview.rule in changed]
        return [preview for preview in previews if preview.caveat and preview.rule.windows]


@dataclass(frozen=True)
class CurrentPreview:
    changes: list[RuleChange]
    has_other_config: bool
    """Whether the Envoy config changes, which may affect any rule."""
    rules: list[RulePreview]
    limited_requests: int
    newly_limited_requests: int
    no_longer_limited_requests: int


class _Evaluation:
    def __init__(self, log: Log, log_policy: LogPolicy) -> None:
        self._summary, self._explain_missing_input = log.summary, log_policy.explain_missing_input
        self._decider = Decider(log_policy.policy, log.chunks)
        self._statistics = RuleStatistics(self._decider, choose_bin_seconds(log.summary))
        # A time in whole seconds says in which window the request was, and a replay keeps it away from the boundary.
        tolerance = round(REPLAY_TOLERANCE * SECOND) if log.summary.has_fractional_times else 0
        self._bounds = RejectionBounds(self._decider.fixed_windows, tolerance)
        self.limited_count = 0

    def find_limited(self, requests: pl.DataFrame) -> pl.Series:
        descriptors = self._decider.decide_descriptors(requests)
        with ThreadPoolExecutor(1) as executor:  # Neither half keeps two cores busy.
            bounds_future = executor.submit(self._bounds.add_descriptors, descriptors)
            outcomes = self._decider.decide_requests(descriptors, len(requests))["outcome"]
            self._statistics.add_decisions(descriptors, outcomes)
            bounds_future.result()
        is_limited = outcomes == "limited"
        self.limited_count += int(is_limited.sum())
        return is_limited

    def iterate_previews(self) -> Iterator[RulePreview]:
        counts = self._statistics.finish_counts()
        for index, rule in enumerate(self._decider.rules):
            if not counts[index].requests and (cause := self._explain_missing_input(rule)):
                yield RulePreview(rule, None, None, cause)
            else:
                bounds = None if rule.quota else self._bounds.by_rule.get(index)
                caveat = find_caveat(rule, counts[index].requests, self._summary.seconds)
                yield RulePreview(rule, counts[index], bounds, caveat)


def preview_log(log: Log, candidate: LogPolicy, current: LogPolicy | None = None) -> LogPreview:
    after, before = _Evaluation(log, candidate), _Evaluation(log, current) if current else None
    newly_limited_count = 0
    for requests in log.chunks:
        is_limited = after.find_limited(requests)
        if before:
            newly_limited_count += int((is_limited & ~before.find_limited(requests)).sum())
    comparison = None
    if current and before:
        comparison = CurrentPreview(
            diff_rules(current.policy.ruleset, candidate.policy.ruleset),
            current.envoy != candidate.envoy,
            list(before.iterate_previews()),
            before.limited_count,
            newly_limited_count,
            before.limited_count + newly_limited_count - after.limited_count,
        )
    rules = list(after.iterate_previews())
    notes = [*candidate.notes, *_list_notes(log.summary, rules)]
    return LogPreview(log.summary, choose_bin_seconds(log.summary), rules, after.limited_count, comparison, notes)


def _list_notes(summary: LogSummary, rules: list[RulePreview]) -> Iterator[str]:
    if summary.non_http_count:
        yield f"{format_count(summary.non_http_count, 'line')} without an HTTP method did not count as requests."
    windows = (window for preview in rules if preview.counts for window in preview.rule.windows)
    if not summary.has_fractional_times and any(
        window.algorithm != "fixed_window" or window.seconds % 1 for window in windows
    ):
        yield "The log has whole seconds, so the requests of one second count as simultaneous. That overstates bursts."
