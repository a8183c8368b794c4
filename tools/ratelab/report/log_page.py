"""The HTML report of a preview on an access log."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ratelab.envoy_config.secrets import is_credential_name
from ratelab.formatting import format_count
from ratelab.logs.fields import ADDRESS, resolve_field
from ratelab.logs.reader import SECOND
from ratelab.preview.caveats import format_span
from ratelab.preview.logs import LogPreview, RulePreview
from ratelab.preview.suggest import Suggestion
from ratelab.report import log_preview, rule_changes
from ratelab.report.rendering import render_page
from ratelab.report.tables import Table

_MAX_RULE_SECTIONS = 50


def render_preview(
    preview: LogPreview, suggestions: Sequence[Suggestion], format_client: log_preview.FormatClient
) -> str:
    mask_text = _build_masker(preview, format_client)

    def mask_table(table: Table) -> Table:
        return Table(
            [
                column._replace(cells=[*map(mask_text, column.cells)]) if column.content == "text" else column
                for column in table.columns
            ]
        )

    by_label = {suggestion.rule.label: suggestion for suggestion in suggestions}
    met_rules = [(rule, rule.counts) for rule in preview.rules if rule.counts and rule.counts.requests]
    sections = [
        {
            "label": mask_text(rule.rule.label),
            "text": log_preview.describe_rejections(rule),
            "charts": [*_build_curve(by_label.get(rule.rule.label)), _build_timeline(preview, rule)],
            "clients": log_preview.build_client_table(rule, format_client),
        }
        for rule, _ in sorted(met_rules, key=lambda pair: -pair[1].limited_requests)[:_MAX_RULE_SECTIONS]
    ]
    changes = preview.current.changes if preview.current else []
    warnings = [*rule_changes.list_warnings(changes), *log_preview.list_caveats(preview), *preview.notes]
    if preview.summary.unparsed_count:
        locations = ", ".join(line.location for line in preview.summary.unparsed_lines)
        warnings.append(f"{format_count(preview.summary.unparsed_count, 'line')} cannot be parsed: {locations}.")
    return render_page(
        "preview/report.html.j2",
        title="Suggested limits" if suggestions else "Rule preview",
        description=log_preview.describe_log(preview.summary),
        headline=log_preview.format_headline(preview),
        tone="inconclusive" if preview.untested_rules else "finding",
        warnings=list(map(mask_text, warnings)),
        changes=changes and mask_table(rule_changes.build_change_table(changes)),
        rules=mask_table(log_preview.build_rule_table(preview)),
        sections=sections,
        omitted_count=len(met_rules) - len(sections),
    )


def _build_masker(preview: LogPreview, format_client: log_preview.FormatClient) -> Callable[[str], str]:
    """A rule's label holds a client value if the rule names a credential or an address."""
    rules = [*preview.rules, *(preview.current.rules if preview.current else ())]
    replacements = {
        f"{key}_{value}": format_client(f"{key}={value}").replace("=", "_", 1)
        for rule in rules
        for key, value in rule.rule.path
        if value and "*" not in value and (is_credential_name(key) or resolve_field(key) == ADDRESS)
    }
    pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)")
    return lambda text: pattern.sub(lambda match: replacements[match[0]], text)


def _build_timeline(preview: LogPreview, rule: RulePreview) -> dict[str, Any]:
    width, timeline = preview.bin_seconds, rule.counts.timeline if rule.counts else {}
    starts = range(preview.summary.start // SECOND // width * width, preview.summary.end // SECOND + 1, width)
    requests, limited = zip(*(timeline.get(start, (0, 0)) for start in [*starts, starts[-1]]), strict=True)
    return {
        "title": "When",
        "caption": f"requests per {format_span(width).replace('.0', '')}, UTC",
        "is_time": True,
        "x": [*starts, starts[-1] + width],
        "series": [
            {"label": "requests", "color": "allowed", "values": requests},
            {"label": "rate limited", "color": "failed_open", "values": limited},
        ],
    }


def _build_curve(suggestion: Suggestion | None) -> list[dict[str, Any]]:
    if suggestion is None:
        return []
    limits, counts = zip(*suggestion.curve, (2 * suggestion.curve[-1][0], suggestion.curve[-1][1]), strict=True)
    chart = {
        "title": "Clients limited",
        "caption": f"by limit; the goal is at most {suggestion.allowed_clients:,}",
        "is_time": False,
        "x": limits,
        "series": [{"label": "clients limited", "color": "failed_open", "values": counts}],
        "mark": suggestion.limit,
    }
    return [chart]
