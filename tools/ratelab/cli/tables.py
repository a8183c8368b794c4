"""Prints a table of a preview."""

from rich.console import Console
from rich.table import Column as RichColumn
from rich.table import Table as RichTable

from ratelab.cli.terminal import stdout_console
from ratelab.formatting import sanitize_text
from ratelab.report.tables import Table


def print_table(table: Table) -> None:
    columns = (
        RichColumn(column.title, justify="right" if column.content == "number" else "left", overflow="fold")
        for column in table.columns
    )
    rich_table = RichTable(*columns, box=None, pad_edge=False)
    for _, cells in table.rows:
        rich_table.add_row(*(sanitize_text(cell) for _, cell in cells))
    # A file or a pipe has no width, and a folded name could not be searched for.
    console = stdout_console if stdout_console.is_terminal else Console(width=1000, markup=False, emoji=False)
    console.print(rich_table, "", soft_wrap=False)
