"""Renders a result as terminal output, HTML, Markdown, JUnit and JSON."""

from pathlib import Path

from ratelab.analysis.analyzer import analyze_run
from ratelab.report.junit import render_junit
from ratelab.report.rendering import PAGE, render_html, render_markdown, replace_file
from ratelab.storage.history import VIOLATIONS_FILE, write_violations
from ratelab.storage.result import Result
from ratelab.storage.run_directory import RunDirectory
from ratelab.storage.stored_run import open_run

__all__ = ["PAGE", "analyze_and_report", "write_reports"]


def analyze_and_report(run_directory: Path) -> Result:
    result = analyze_run(open_run(run_directory))
    write_reports(result, run_directory)
    return result


def write_reports(result: Result, run_directory: Path) -> None:
    """Each variant or host also gets its reports, in its own subdirectory."""
    for name, part in result.parts.items():
        write_reports(part, run_directory / name)
    replace_file(run_directory / "result.json", result.model_dump_json(indent=2) + "\n")
    replace_file(run_directory / "junit.xml", render_junit(result))
    replace_file(run_directory / "summary.md", render_markdown(result))
    (run_directory / VIOLATIONS_FILE).unlink(missing_ok=True)
    write_violations(RunDirectory(run_directory), result.checks)
    replace_file(run_directory / PAGE, render_html(result, run_directory, run_directory))
