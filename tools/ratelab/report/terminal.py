"""Prints a result on one screen."""

from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from ratelab.formatting import sanitize_text
from ratelab.report import summary, tables
from ratelab.report.fault_tables import build_server_table
from ratelab.report.messages import collect_messages, collect_passed_checks
from ratelab.report.run_tree import has_parts
from ratelab.report.tables import Column, Table
from ratelab.storage.result import Result

MAX_WIDTH = 100
_STYLES = {
    "pass": "green",
    "fail": "bold red",
    "inconclusive": "bold yellow",
    "expected": "magenta",
    "finding": "cyan",
    "skipped": "dim",
    "allowed": "green",
    "failed_open": "yellow",
    "failed_closed": "magenta",
    "error": "red",
    "detail": "dim",
    "total": "bold",
}
_COLUMN_GAP = 2
_MIN_TEXT_WIDTH = 20  # A text column may wrap down to this width. Numbers never wrap.


def print_result(result: Result, page: Path, settings_table: Table | None = None) -> None:
    console = _create_console()
    _print_blocks(console, _generate_blocks(result, settings_table, console.width))
    console.print(_build_text(f"Report: {page}"), soft_wrap=True)


def print_table(table: Table) -> None:
    console = _create_console()
    _print_blocks(console, _split_table(table, console.width))


def _create_console() -> Console:
    console = Console()
    console.width = min(console.width, MAX_WIDTH) if console.is_terminal else MAX_WIDTH
    return console


def _print_blocks(console: Console, blocks: Iterator[RenderableType]) -> None:
    for block in blocks:
        console.print()
        for segments in console.render_lines(block, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()  # rich pads tables with trailing spaces.
            console.print(line)


def _generate_blocks(result: Result, settings_table: Table | None, width: int) -> Iterator[RenderableType]:
    title = Text(": ").join(filter(None, [_build_text(result.scenario, "bold"), _build_text(result.description)]))
    engine = _build_text(f"Engine: {summary.format_engines(result)}.")
    if has_parts(result):
        yield Text("\n").join([title, engine])
        yield from _split_table(tables.build_run_table(result), width)
    else:
        yield Text("\n").join([title, _build_text(summary.describe_totals(result)), engine])
    if settings_table:
        yield Text("\n").join(
            _build_text(f"{name}: {command} ({date or 'not started'}). Differing settings: {settings}.")
            for name, date, command, settings in zip(*(column.cells for column in settings_table.columns), strict=True)
        )
    has_incident_table = len(result.incidents) > summary.MAX_DESCRIBED_INCIDENTS
    if result.classes and result.totals.planned:
        yield from _split_table(tables.build_class_table(result, 6 if has_incident_table else 12), width)
    if has_incident_table:
        yield from _split_table(tables.build_incident_table(result, 10), width)
    if result.redis and any(server.store for server in result.redis.servers):
        yield from _split_table(build_server_table(result.redis), width)
    lines = [_build_text(sentence) for sentence in summary.describe_events(result)] if result.classes else []
    lines += [_build_text(line, "dim") for line in summary.describe_recovery_engine(result) or () if line]
    if lines:
        yield Text("\n").join(lines)
    yield _build_message_grid(result)
    verdict = Text(result.verdict.upper(), f"bold {_STYLES[result.verdict]}")
    yield Text.assemble(verdict, "  ", _build_text(summary.format_headline(result), "bold"))


def _build_message_grid(result: Result) -> RichTable:
    grid = RichTable.grid(padding=(0, _COLUMN_GAP))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for badge, subject, text in collect_messages(result, 8):
        grid.add_row(
            _build_text(badge.label, _STYLES[badge.severity]), _build_text(f"{subject}: {text}" if subject else text)
        )
    passed = list(collect_passed_checks(result))
    if result.steps and all(step.ok for step in result.steps):
        passed.append("the eight steps")
    if passed:
        grid.add_row(_build_text("pass", _STYLES["pass"]), _build_text(", ".join(passed)))
    return grid


def _split_table(table: Table, width: int) -> Iterator[RichTable]:
    """Columns that exceed `width` continue in another table, so that no number is truncated."""
    if not table.rows:
        return
    label_column, *value_columns = table.columns
    groups = [[label_column]]
    for column in value_columns:
        if sum(_get_min_width(member) + _COLUMN_GAP for member in (*groups[-1], column)) > width + _COLUMN_GAP:
            groups.append([label_column])
        groups[-1].append(column)
    for columns in groups:
        yield _build_rich_table(Table(columns, table.row_styles), width)


def _build_rich_table(table: Table, width: int) -> RichTable:
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _COLUMN_GAP - 1))
    natural_width = sum(max(map(cell_len, (column.title, *column.cells))) + _COLUMN_GAP for column in table.columns)
    must_wrap = natural_width > width + _COLUMN_GAP
    for column in table.columns:
        fixed_width = _get_min_width(column) if must_wrap and column.content != "text" else None
        justify: JustifyMethod = "right" if column.content == "number" else "left"
        rich_table.add_column(_build_text(column.title), justify=justify, overflow="fold", width=fixed_width)
    for row_style, cells in table.rows:
        label, *values = (_build_text(cell, _get_cell_style(column, cell)) for column, cell in cells)
        rich_table.add_row(
            Text("  ") + label if row_style == "detail" else label, *values, style=_STYLES.get(row_style)
        )
    return rich_table


def _get_min_width(column: Column) -> int:
    width = max(map(cell_len, (*column.title.split(), *column.cells)))
    return min(width, _MIN_TEXT_WIDTH) if column.content == "text" else width


def _get_cell_style(column: Column, cell: str) -> str:
    return "" if cell == "0" else _STYLES.get(cell if column.content == "verdict" else column.outcome, "")


def _build_text(text: str, style: str = "") -> Text:
    return Text.assemble((sanitize_text(text), style))
