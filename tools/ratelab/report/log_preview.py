"""A preview on an access log, as sentences, tables and JSON."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from ratelab.formatting import format_count
from ratelab.logs.reader import SECOND, LogSummary
from ratelab.preview.caveats import format_span
from ratelab.preview.logs import LogPreview, RulePreview
from ratelab.preview.suggest import Suggestion
from ratelab.report.rule_changes import list_warnings, serialize_changes
from ratelab.report.tables import Column, Table
from ratelab.rules.diff import format_limit

FormatClient = Callable[[str], str]
_COUNTS = {
    "Requests": "requests",
    "Rate limited": "limited_requests",
    "Clients": "clients",
    "Clients limited": "limited_clients",
}


def format_time(microseconds: int) -> str:
    return datetime.fromtimestamp(microseconds // SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def describe_log(summary: LogSummary) -> str:
    requests = format_count(summary.request_count, "request")
    return f"{requests} in {format_span(summary.seconds)}, from {format_time(summary.start)}."


def format_headline(preview: LogPreview) -> str:
    total, current = format_count(preview.summary.request_count, "request"), preview.current
    changed_count = preview.limited_requests
    text = f"{changed_count:,} of {total} would have been rate limited"
    if current:
        changed_count = current.newly_limited_requests + current.no_longer_limited_requests
        text += (
            f", against {current.limited_requests:,} now: {current.newly_limited_requests:,} newly, "
            f"and {current.no_longer_limited_requests:,} no longer"
        )
    if not (untested_count := len({rule.rule.label for rule in preview.untested_rules})):
        return f"{text}."
    gap = f"the log cannot fully test {format_count(untested_count, 'changed rule' if current else 'rule')}"
    return f"{text}, but {gap}." if changed_count else f"Inconclusive: {gap}."


def list_caveats(preview: LogPreview) -> Iterator[str]:
    missing_inputs = [rule for rule in preview.rules if not rule.counts and rule.rule.windows]
    for rule in {rule.rule.label: rule for rule in [*preview.untested_rules, *missing_inputs]}.values():
        yield f"{rule.rule.label} is {'not fully tested' if rule.counts else 'not previewed'}: {rule.caveat}."


def describe_rejections(rule: RulePreview) -> str:
    counts = rule.counts
    if not (counts and counts.first_limited and counts.last_limited):
        return "No request is over the limit."
    text = f"{format_count(counts.limited_requests, 'request')} of {format_count(counts.limited_clients, 'client')}"
    text += " in shadow" if rule.rule.shadow else ""
    text += f", from {format_time(counts.first_limited)} to {format_time(counts.last_limited)}."
    if rule.bounds and rule.bounds[0] != rule.bounds[1]:
        text += f" Requests near a window boundary make it {rule.bounds[0]:,} to {rule.bounds[1]:,}."
    return text


def build_rule_table(preview: LogPreview) -> Table:
    after = {rule.rule.label: rule for rule in preview.rules}
    before = {rule.rule.label: rule for rule in preview.current.rules} if preview.current else after
    labels = list(after | before)

    def build_cells(format_cell: Callable[[RulePreview], str], absent: str) -> list[str]:
        pairs = (
            [format_cell(side[label]) if label in side else absent for side in (before, after)] for label in labels
        )
        return [" -> ".join(dict.fromkeys(pair)) for pair in pairs]

    def build_count_cells(name: str) -> list[str]:
        return build_cells(lambda rule: f"{getattr(rule.counts, name):,}" if rule.counts else "unknown", "0")

    limits = build_cells(lambda rule: format_limit(rule.rule), "none")
    counts = (Column(title, build_count_cells(name)) for title, name in _COUNTS.items())
    return Table([Column("Rule", labels, "text"), Column("Limit", limits, "text"), *counts])


def build_client_table(rule: RulePreview, format_client: FormatClient) -> Table:
    clients = rule.counts.top_clients if rule.counts else []
    return Table(
        [
            Column("Most limited", [format_client(client.client) for client in clients], "text"),
            Column("Requests", [f"{client.requests:,}" for client in clients]),
            Column("Rate limited", [f"{client.limited_requests:,}" for client in clients]),
        ]
    )


def serialize_preview(
    preview: LogPreview, suggestions: Sequence[Suggestion], format_client: FormatClient
) -> dict[str, Any]:
    summary, current = preview.summary, preview.current
    by_label = {suggestion.rule.label: suggestion for suggestion in suggestions}
    document: dict[str, Any] = {
        "requests": summary.request_count,
        "limited_requests": preview.limited_requests,
        "start": format_time(summary.start),
        "end": format_time(summary.end),
        "unparsed_lines": summary.unparsed_count,
        "unparsed_locations": [line.location for line in summary.unparsed_lines],
        "rules": [
            _serialize_rule(rule, format_client) | _serialize_suggestion(by_label.get(rule.rule.label))
            for rule in preview.rules
        ],
        "warnings": [*list_warnings(current.changes if current else ()), *list_caveats(preview), *preview.notes],
    }
    if current:
        document |= {
            "changes": serialize_changes(current.changes),
            "newly_limited_requests": current.newly_limited_requests,
            "no_longer_limited_requests": current.no_longer_limited_requests,
            "current": {
                "limited_requests": current.limited_requests,
                "rules": [_serialize_rule(rule, format_client) for rule in current.rules],
            },
        }
    return document


def _serialize_rule(rule: RulePreview, format_client: FormatClient) -> dict[str, Any]:
    counts = rule.counts
    return {
        "rule": rule.rule.label,
        "limit": format_limit(rule.rule),
        "shadow": rule.rule.shadow,
        **{name: counts and getattr(counts, name) for name in _COUNTS.values()},
        "limited_requests_bounds": rule.bounds,
        "first_limited": counts and counts.first_limited and format_time(counts.first_limited),
        "last_limited": counts and counts.last_limited and format_time(counts.last_limited),
        "top_clients": [
            client._asdict() | {"client": format_client(client.client)}
            for client in (counts.top_clients if counts else ())
        ],
        "caveat": rule.caveat,
    }


def _serialize_suggestion(suggestion: Suggestion | None) -> dict[str, Any]:
    if suggestion is None:
        return {}
    curve = [{"limit": limit, "limited_clients": count} for limit, count in suggestion.curve]
    return {"suggested_limit": suggestion.limit, "allowed_clients": suggestion.allowed_clients, "curve": curve}
