"""`ratelab report`."""

from argparse import Namespace
from pathlib import Path

from ratelab.report import PAGE, analyze_and_report, terminal
from ratelab.storage.result import EXIT_CODES


def run_report(args: Namespace) -> int:
    return publish_result(args.run)


def publish_result(run_directory: Path) -> int:
    """Analyze a run, write its reports and print its result. Returns the exit code."""
    result = analyze_and_report(run_directory)
    terminal.print_result(result, run_directory / PAGE)
    return EXIT_CODES[result.verdict]
