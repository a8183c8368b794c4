"""The fleet report of `ratelab steps`: a row for each lab."""

from pathlib import Path

from ratelab.report.rendering import PAGE, render_page, replace_file
from ratelab.storage.run_directory import StepResult


def write_step_report(results: dict[str, list[StepResult]], failures: dict[str, str], output_directory: Path) -> Path:
    """`failures` has the error of each host that could not be graded."""
    verdicts = {name: "pass" if all(step.ok for step in steps) else "fail" for name, steps in results.items()}
    verdict = "fail" if "fail" in verdicts.values() else "inconclusive" if failures else "pass"
    html = render_page("report/steps.html.j2", results=results, failures=failures, verdicts=verdicts, verdict=verdict)
    replace_file(output_directory / PAGE, html)
    return output_directory / PAGE
