"""`ratelab steps`."""

from argparse import Namespace

from rich.table import Table
from rich.text import Text

from ratelab.cli.arguments import get_location
from ratelab.cli.lab import report_failures, show_host_progress
from ratelab.cli.terminal import stdout_console
from ratelab.runner.steps import grade_directories, run_steps_on_labs
from ratelab.storage.run_directory import StepResult

_STATUS_LABELS = {True: Text("ok", "green"), False: Text("FAIL", "bold red")}


def run_steps(args: Namespace) -> int:
    if args.verify is not None:
        grades = grade_directories(get_location(args), args.verify, args.out, is_first_pass=not args.no_reset)
    else:
        with show_host_progress() as progress:
            grades = run_steps_on_labs(get_location(args), args.out, not args.no_reset, progress)
    failed_steps = [(name, step) for name, steps in grades.results.items() for step in steps if not step.ok]
    if len(grades.results) == 1:
        stdout_console.print(_build_step_table(*grades.results.values()), soft_wrap=False)
    elif grades.results:
        stdout_console.print(_build_lab_table(grades.results), soft_wrap=False)
        for name, step in failed_steps:
            stdout_console.print(f"{name}, step {step.number}: {_format_observation(step)}")
    if grades.results and grades.output_directory:
        stdout_console.print(f"The artifacts are in {grades.output_directory}")
        if len(grades.results) + len(grades.failures) > 1 and grades.output_directory.exists():
            from ratelab.report.step_grades import write_step_report  # Importing the reports is slow.

            page = write_step_report(grades.results, grades.failures, grades.output_directory)
            stdout_console.print(f"Report: {page}")
    return report_failures(grades.failures) or int(bool(failed_steps))


def _format_observation(step: StepResult) -> str:
    return step.observed + (f"\n  expected: {step.expected}" if step.expected and not step.ok else "")


def _build_step_table(steps: list[StepResult]) -> Table:
    table = Table("", "Step", "Observed", "", box=None)
    for step in steps:
        table.add_row(str(step.number), step.title, _format_observation(step), _STATUS_LABELS[step.ok])
    return table


def _build_lab_table(results: dict[str, list[StepResult]]) -> Table:
    table = Table("Lab", *"12345678", "Passed", box=None)
    table.columns[0].overflow = "fold"  # Directories differ only near their ends.
    for name, steps in results.items():
        score = f"{sum(step.ok for step in steps)} of {len(steps)}"
        table.add_row(name, *(_STATUS_LABELS[step.ok] for step in steps), score)
    return table
