"""The checks, unverified limits and findings of one or more runs, as a list in order of severity."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ratelab.formatting import format_list, sanitize_text, truncate_text
from ratelab.report.run_tree import collect_failures, collect_runs
from ratelab.storage.result import Check, LimitCoverage, Result, get_worst_verdict

_SEVERITIES = ("fail", "inconclusive", "expected", "finding", "skipped", "pass")
_COVERAGE_LABELS = {"pass": "verified", "fail": "fail", "inconclusive": "not verified", "skipped": "not exercised"}
_MAX_TEXT_LENGTH = 700


class Badge(NamedTuple):
    severity: str
    label: str


class ReportMessage(NamedTuple):
    badge: Badge
    subject: str
    text: str


def get_check_badge(check: Check, run: Result) -> Badge:
    if check.expected is None or check.expected == check.verdict == "pass":
        return Badge(check.verdict, check.verdict)
    if check.expected == check.verdict:
        return Badge("expected", f"{check.verdict}, as expected")
    return Badge(run.verdict, f"{check.verdict}, expected {check.expected}")


def get_limit_badge(limit: LimitCoverage, run: Result) -> Badge:
    """A limit's verdict is worse than the run's only if `expect.checks` requires that."""
    label = _COVERAGE_LABELS[limit.verdict]
    if get_worst_verdict([limit.verdict, run.verdict]) != run.verdict:
        return Badge("expected", f"{label}, as expected")
    return Badge(limit.verdict, label)


def collect_messages(result: Result, max_count: int) -> list[ReportMessage]:
    """Everything but passed and skipped checks. A message names its runs, unless it applies to all of them."""
    runs = collect_runs(result)
    run_names = defaultdict[ReportMessage, list[str]](list)
    for name, run in runs.items():
        for message in _generate_messages(run):
            run_names[message].append(name)
    messages = [
        ReportMessage(Badge("inconclusive", "not run"), name, error) for name, error in collect_failures(result).items()
    ]
    for (badge, subject, text), names in run_names.items():
        scope = format_list(names, 3) if len(names) < len(runs) else ""
        messages.append(ReportMessage(badge, " in ".join(filter(None, [subject, scope])), text))
    messages.sort(key=lambda message: _SEVERITIES.index(message.badge.severity))
    if omitted := messages[max_count:]:
        messages[max_count:] = [ReportMessage(Badge("skipped", "and"), "", f"{len(omitted):,} more in result.json")]
    return [
        ReportMessage(badge, subject, truncate_text(sanitize_text(text), _MAX_TEXT_LENGTH))
        for badge, subject, text in messages
    ]


def collect_passed_checks(result: Result) -> dict[str, str]:
    """The description of each check that passed in every run to which it applied, by name."""
    severities, descriptions = defaultdict[str, set[str]](set), {}
    for run in collect_runs(result).values():
        for check in run.checks:
            severities[check.name].add(get_check_badge(check, run).severity)
            descriptions[check.name] = check.description
    return {name: text for name, text in descriptions.items() if severities[name] - {"skipped"} == {"pass"}}


def _generate_messages(run: Result) -> Iterator[ReportMessage]:
    for check in run.checks:
        badge = get_check_badge(check, run)
        if badge.severity not in ("pass", "skipped"):
            yield ReportMessage(badge, check.name, f"{check.detail.rstrip('.')}. To pass: {check.description}")
    for step in run.steps:
        if not step.ok:
            detail = f"expected {step.expected}, observed {step.observed}"
            yield ReportMessage(Badge("fail", "fail"), f"step {step.number}", detail)
    for finding in run.findings:
        yield ReportMessage(Badge("finding", "finding"), "", finding)
    # A check's message already names each failed or inconclusive limit.
    limit_names = defaultdict[str, list[str]](list)
    for limit in run.coverage:
        if limit.verdict == "skipped" and run.totals.planned:
            limit_names[limit.detail].append(f"{limit.name} ({limit.quota})")
    for detail, names in limit_names.items():
        yield ReportMessage(Badge("skipped", _COVERAGE_LABELS["skipped"]), format_list(names, 3), detail)
