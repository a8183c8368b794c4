"""`ratelab compare`."""

from argparse import Namespace
from pathlib import Path

from ratelab.report import terminal
from ratelab.report.comparison import write_comparison
from ratelab.report.settings import build_settings_table
from ratelab.storage.result import EXIT_CODES


def run_compare(args: Namespace) -> int:
    output_file = args.out or Path("comparison.html")
    result, root_directory = write_comparison(args.runs, output_file)
    terminal.print_result(result, output_file, build_settings_table(result, root_directory, 4))
    return EXIT_CODES[result.verdict]
