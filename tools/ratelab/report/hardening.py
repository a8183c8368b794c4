"""Renders the result of `ratelab harden`."""

from collections.abc import Iterator
from pathlib import Path

from ratelab.formatting import format_count, format_duration
from ratelab.report.rendering import PAGE, render_page, replace_file
from ratelab.report.tables import Column, Table
from ratelab.storage.hardening import Hardening, Impact, Trial
from ratelab.storage.result import Verdict

PATCH_FILE = "harden.patch"


def write_hardening(report: Hardening, directory: Path) -> None:
    replace_file(directory / "harden.json", report.model_dump_json(indent=2) + "\n")
    if report.patch:
        (directory / PATCH_FILE).write_bytes(report.patch.encode())
    page = render_page(
        "report/hardening.html.j2",
        report=report,
        table=build_impact_table(report),
        headline=format_headline(report),
        sentences=list(describe_outcome(report)),
        verdict=get_verdict(report),
    )
    replace_file(directory / PAGE, page)


def get_verdict(report: Hardening) -> Verdict:
    return "inconclusive" if not report.goal else "fail" if report.recommendation is None else "pass"


def build_impact_table(report: Hardening) -> Table:
    """A row for each trial, followed by one for each of its faults."""
    trials = [(trial.name, trial) for trial in report.trials] + [
        (f"new lab: {trial.name}", trial) for trial in report.verifications
    ]
    rows: list[tuple[str, Impact, str, str]] = []
    for name, trial in trials:
        rows.append((name, trial.total, "total", _describe_goal(report, trial)))
        rows += [
            (label, impact, "detail", "")
            for label, impact in zip(report.faults, trial.faults, strict=True)
            if report.faults[1:]
        ]
    columns = [
        Column(
            "Mitigation and fault" if report.faults[1:] else f"Under {report.faults[0]}",
            [row[0] for row in rows],
            "text",
        ),
        Column("Admitted beyond quota", [f"{row[1].admitted_beyond_quota:,}" for row in rows]),
        Column("Failed open", [f"{row[1].failed_open:,}" for row in rows], outcome="failed_open"),
        Column("Valid requests rejected", [f"{row[1].false_rejections:,}" for row in rows], outcome="failed_closed"),
        Column("Added p99 latency", [_format_seconds(row[1].added_p99) for row in rows]),
        Column("Recovery", [_format_seconds(row[1].recovery) for row in rows]),
        Column("Goal", [row[3] for row in rows], "text"),
    ]
    return Table(columns, {index: row[2] for index, row in enumerate(rows)})


def format_headline(report: Hardening) -> str:
    if not report.goal:
        return "The search ended before its last trial."
    if report.recommendation is None:
        return (
            "No candidate met the goal again in a new lab." if report.verifications else "No candidate meets the goal."
        )
    return (
        f"Recommended: {' + '.join(report.recommendation)}." if report.recommendation else "No change is recommended."
    )


def describe_outcome(report: Hardening) -> Iterator[str]:
    if goal := report.goal:
        yield f"The goal is at most {_format_counts(goal.max_failed_open, goal.max_false_rejections)}."
    if report.recommendation is not None:
        yield from (report.descriptions[name] for name in report.recommendation)
        before, after = report.trials[0].total, report.verifications[-1].total
        yield (
            f"In a new lab, {after.failed_open:,} failed open (as it is: {before.failed_open:,}), and"
            f" {after.false_rejections:,} valid requests were rejected (as it is: {before.false_rejections:,})."
        )
    elif goal:
        yield "The trade-off, from the fewest failed open to the fewest valid requests rejected:"
        for trial in find_pareto_front(report.trials):
            yield f"{trial.name}: {_format_counts(trial.total.failed_open, trial.total.false_rejections)}."
    yield from (f"Not in the patch: {step}" for step in report.manual_steps)
    yield from (f"Not tried: {name}, because {reason.rstrip('.')}." for name, reason in report.skipped.items())
    yield from (
        f"The run {trial.directory} does not count: {trial.problem}."
        for trial in report.trials + report.verifications
        if trial.problem
    )


def find_pareto_front(trials: list[Trial]) -> Iterator[Trial]:
    """The trials that no other beats in both counts."""
    fewest_rejections = None
    for trial in sorted(trials, key=lambda trial: (trial.total.failed_open, trial.total.false_rejections)):
        if not trial.problem and (fewest_rejections is None or trial.total.false_rejections < fewest_rejections):
            fewest_rejections = trial.total.false_rejections
            yield trial


def _describe_goal(report: Hardening, trial: Trial) -> str:
    return (
        ""
        if not report.goal
        else "invalid"
        if trial.problem
        else "met"
        if report.goal.is_met(trial.total)
        else "missed"
    )


def _format_counts(failed_open: int, false_rejections: int) -> str:
    return f"{failed_open:,} failed open and {format_count(false_rejections, 'valid request')} rejected"


def _format_seconds(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)
