"""The changes between two rule sets, as text, JSON and Markdown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from ratelab.formatting import format_count, sanitize_text
from ratelab.report.rendering import escape_markdown
from ratelab.report.tables import Column, Table
from ratelab.rules.diff import ChangeKind, RuleChange, format_limit


def summarize_changes(changes: Sequence[RuleChange]) -> str:
    counts = Counter(change.kind for change in changes)
    kinds = ", ".join(f"{counts[kind]:,} {kind}" for kind in get_args(ChangeKind) if counts[kind])
    return (
        f"{format_count(len(changes), 'limit changes', 'limits change')}: {kinds}." if changes else "No limit changes."
    )


def build_change_table(changes: Sequence[RuleChange]) -> Table:
    cells: dict[str, list[str]] = {
        "Rule": [change.rule.label for change in changes],
        "Change": [change.kind for change in changes],
        "Before": [format_limit(change.before) for change in changes],
        "After": [format_limit(change.after) for change in changes],
        "Note": [change.detail for change in changes],
    }
    return Table([Column(title, values, "text") for title, values in cells.items() if any(values) or title == "Rule"])


def list_warnings(changes: Sequence[RuleChange]) -> Iterator[str]:
    for change in changes:
        if change.lifts_limit_by_shadow:
            yield (
                f"{change.rule.label}: shadow_mode lifts the enforced limit of {format_limit(change.before)}, so this "
                "rule rejects nothing. To enforce the old limit while the new one is in shadow, keep the old rule, and "
                "put the new one under a second descriptor that starts with {key: generic_key, value: trial}. "
                "In Envoy, repeat the route's rate_limits item with generic_key: {descriptor_value: trial} first."
            )


def format_text(changes: Sequence[RuleChange]) -> str:
    """One line for each change, so that it can be searched."""
    width = max((len(change.kind) for change in changes), default=0)
    lines = [
        f"  {change.kind:{width}}  "
        + sanitize_text(f"{change.rule.label}: {' -> '.join(dict.fromkeys(change.limits))}")
        + (f" ({sanitize_text(change.detail)})" if change.detail else "")
        for change in changes
    ]
    return "\n".join([summarize_changes(changes), *lines])


def format_markdown(changes: Sequence[RuleChange]) -> str:
    paragraphs = [f"**{summarize_changes(changes)}**"]
    if changes:
        columns = [
            [column.title, "---", *map(escape_markdown, column.cells)] for column in build_change_table(changes).columns
        ]
        paragraphs.append("\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)))
    return "\n\n".join([*paragraphs, *(f"> {escape_markdown(warning)}" for warning in list_warnings(changes))])


def serialize_changes(changes: Sequence[RuleChange]) -> list[dict[str, str | None]]:
    return [
        {
            "rule": change.rule.label,
            "change": change.kind,
            "before": format_limit(change.before) if change.before else None,
            "after": format_limit(change.after) if change.after else None,
            "detail": change.detail or None,
            "location": change.rule.where,
        }
        for change in changes
    ]
