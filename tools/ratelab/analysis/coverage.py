"""Decides for each limit of the scenario whether the run verified it."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import polars as pl

from ratelab.analysis.bounds import Bound, Hits
from ratelab.analysis.rejections import RejectionAnalysis
from ratelab.analysis.run_data import RunData
from ratelab.analysis.summary import format_quota, get_scope
from ratelab.outcomes import ERRORS, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import CounterSpec
from ratelab.storage.result import CheckVerdict, LimitCoverage

_PRECEDENCE = ("fail", "pass", "inconclusive", "skipped")


def assess_coverage(
    run: RunData, rejections: RejectionAnalysis, failures: Mapping[CounterSpec, str]
) -> list[LimitCoverage]:
    """`failures` has the reason for each limit that failed a check."""
    assessor = _Assessor(run, rejections)
    entries = list(_list_unmatched_limits(run))
    for spec in run.get_specs("enforcing", "quota", "shadow", "local"):
        verdict, detail = assessor.assess_limit(spec, failures.get(spec))
        quota = format_quota(spec.window) + (", in shadow mode" if spec.role == "shadow" else "")
        entries.append(
            LimitCoverage(name=spec.name, scope=get_scope(spec), quota=quota, verdict=verdict, detail=detail)
        )
    # A rule that an activation keeps has an entry for each phase.
    coverage: dict[tuple[str, str], LimitCoverage] = {}
    for entry in sorted(entries, key=lambda entry: _PRECEDENCE.index(entry.verdict)):
        coverage.setdefault((entry.name, entry.quota), entry)
    omitted = dict(run.scenario.left_out)
    for entry in coverage.values():
        if entry.name in run.scenario.left_out and entry.verdict == "skipped":
            entry.verdict, entry.detail = "inconclusive", f"left out: {run.scenario.left_out[entry.name]}"
        omitted.pop(entry.name, None)
    return list(coverage.values()) + [
        LimitCoverage(name=name, scope="shared", quota="", verdict="inconclusive", detail=f"left out: {reason}")
        for name, reason in omitted.items()
    ]


def _list_unmatched_limits(run: RunData) -> Iterator[LimitCoverage]:
    specs, detail = run.clients.specs, "no request matched it"
    matched_rules = {spec.rule for spec in specs.values()}
    for rule in (rule for ruleset in run.scenario.rulesets for rule in ruleset.rules if rule not in matched_rules):
        for window in rule.windows:
            quota = format_quota(window) + (", in shadow mode" if rule.shadow or run.scenario.lab.modes.shadow else "")
            yield LimitCoverage(name=rule.label, scope="shared", quota=quota, verdict="skipped", detail=detail)
    for index, limit in enumerate(run.clients.capture.local_limits):
        if specs.keys().isdisjoint([(index, False), (index, True)]):
            quota = format_quota(limit.window)
            yield LimitCoverage(name=limit.name, scope="per_proxy", quota=quota, verdict="skipped", detail=detail)


class _Assessor:
    def __init__(self, run: RunData, rejections: RejectionAnalysis) -> None:
        self._run, self._rejections = run, rejections

    def assess_limit(self, spec: CounterSpec, failure: str | None) -> tuple[CheckVerdict, str]:
        """A limit is verified by a rejection that nothing else can have caused."""
        timeline, rejections = self._run.timeline, self._rejections
        if failure:
            return "fail", failure
        if spec in rejections.sole_causes and spec in rejections.exhausted_by_run:
            return "pass", "it rejected requests once it was exhausted, and not before"
        if spec in rejections.sole_causes:
            return "inconclusive", "its quota was spent before the run. Put {run} into the clients' keys"
        if spec.role == "shadow" and self._exceeds_limit(spec, self._is_allowed, timeline.sent):
            return "pass", "it rejected nothing, although the traffic exceeded it"
        if not self._exceeds_limit(spec, self._all_rows, self._planned):
            return "skipped", "the traffic was not planned to exceed it"
        if not self._exceeds_limit(spec, self._is_unaffected, self._planned):
            return "skipped", "the traffic that exceeds it got no decisions, as the scenario planned"
        if rejections.explained_counts[spec] or self._has_other_rejections(spec):
            return "inconclusive", "another limit masked it. Spread its traffic over more of that limit's counters"
        return "inconclusive", "the traffic was planned to exceed it, but it rejected nothing"

    @cached_property
    def _planned(self) -> IntArray:
        return self._run.timeline.read_column(pl.col("planned").to_physical(), np.int64)

    @cached_property
    def _all_rows(self) -> BoolArray:
        return np.ones(self._run.timeline.size, np.bool_)

    @cached_property
    def _is_allowed(self) -> BoolArray:
        return self._run.timeline.select_reasons([Reason.WITHIN_LIMIT, Reason.UNMARKED])

    @cached_property
    def _is_rejected(self) -> BoolArray:
        return self._run.timeline.select_reasons([Reason.LOCAL, Reason.GLOBAL, Reason.UNKNOWN_LIMIT])

    @cached_property
    def _is_unaffected(self) -> BoolArray:
        """False for the failures that the scenario asks for, by a fault or under `expect`."""
        run, expect = self._run, self._run.scenario.expect
        expected = [Reason.NO_DECISION] if expect.failed_closed else []
        is_unaffected = ~run.timeline.select_reasons([*expected, Reason.UNCHECKED] if expect.failed_open else expected)
        failed_rows = run.timeline.find_rows((*UNDECIDED, *ERRORS))
        is_unaffected[np.setdiff1d(failed_rows, run.faults.find_unexplained(failed_rows))] = False
        return is_unaffected & ~run.is_in_fallback

    def _has_other_rejections(self, spec: CounterSpec) -> bool:
        return any(self._run.increments.iterate(spec, self._is_rejected))

    def _exceeds_limit(self, spec: CounterSpec, selected: BoolArray, times: IntArray) -> bool:
        for increments in self._run.increments.iterate(spec, selected):
            time = times[increments.row] + (0 if spec.role == "local" else self._run.min_clock_offset)
            if Bound(spec.window).find_peak_usage(Hits(increments.counter, time, time, increments.cost)).excess.any():
                return True
        return False
