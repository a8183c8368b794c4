"""Renders `report.html` and `summary.md` from the templates."""

import os
import re
from operator import attrgetter
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ratelab import formatting
from ratelab.errors import InputError
from ratelab.paths import DATA
from ratelab.report import charts, fault_tables, messages, run_tree, settings, summary, tables
from ratelab.storage.result import Result

PAGE = "report.html"
_TEMPLATES = DATA / "templates"
# Inline markup, an underscore outside a word, a list marker at the start of a line, and an autolink.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&#$@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)")
# The end of the title in base.html.j2, which has been the same in every release.
_PAGE_MARKER = re.compile(rb'<!doctype html>\n.* \xc2\xb7 ratelab</title>\n<link rel="icon" href="data:,">', re.DOTALL)
_MAX_HEAD_BYTES = 16_384


def render_html(result: Result, root_directory: Path, output_directory: Path) -> str:
    """Links to the reports under `root_directory` are relative to `output_directory`."""
    if not run_tree.has_parts(result):
        return _HTML.get_template("report/run.html.j2").render(result=result, directory=root_directory)
    pages = {name: root_directory / name / PAGE for name in run_tree.collect_runs(result)}
    links = {name: quote(os.path.relpath(page, output_directory)) for name, page in pages.items() if page.exists()}
    return _HTML.get_template("report/comparison.html.j2").render(result=result, directory=root_directory, links=links)


def render_page(template_name: str, **context: object) -> str:
    return _HTML.get_template(template_name).render(context)


def render_markdown(result: Result) -> str:
    return _MARKDOWN.get_template("report/summary.md.j2").render(result=result)


def is_generated_page(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return bool(_PAGE_MARKER.match(file.read(_MAX_HEAD_BYTES)))


def replace_file(path: Path, text: str) -> None:
    """A link at `path` is replaced, so the file that it points to is never written."""
    try:
        path.unlink(missing_ok=True)
        path.write_text(text, encoding="utf-8")
    except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
        raise InputError(path, f"cannot be written: {error.strerror}", "Use an existing, writable directory.") from None


def escape_markdown(value: object) -> str:
    line = formatting.sanitize_text(str(value))
    if isinstance(value, Markup):
        return line
    return re.sub(r"^(\d+)(?=[.)] )", r"\1\\", _MARKDOWN_SYNTAX.sub(r"\\\g<0>", line))


_HTML = Environment(
    loader=FileSystemLoader(_TEMPLATES),
    undefined=StrictUndefined,
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=["jinja2.ext.do"],
)
_HTML.globals |= {
    "charts": charts,
    "fault_tables": fault_tables,
    "formatting": formatting,
    "messages": messages,
    "run_tree": run_tree,
    "settings": settings,
    "summary": summary,
    "tables": tables,
    "read_asset": lambda name: Markup((_TEMPLATES / name).read_text(encoding="utf-8")),
}
_HTML.filters |= {
    "number": "{:,}".format,
    "duration": formatting.format_duration,
    "select_fields": lambda models, *names: list(map(attrgetter(*names), models)),
}
_MARKDOWN = _HTML.overlay(autoescape=False, keep_trailing_newline=True, finalize=escape_markdown)
