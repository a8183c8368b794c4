"""`ratelab harden`."""

import json
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from ratelab.cli.arguments import format_command, get_location
from ratelab.cli.init import print_findings
from ratelab.cli.terminal import stderr_console, stdout_console
from ratelab.errors import InputError
from ratelab.formatting import sanitize_text
from ratelab.importer.builder import ScenarioBuilder
from ratelab.report import PAGE, hardening, terminal
from ratelab.runner.flow import create_run_directory, require_empty_directory
from ratelab.runner.hardening.search import HardeningRequest, HardeningSearch, TrialCallback
from ratelab.scenario.loading import DEFAULT_SCENARIO, find_scenario, load_scenario
from ratelab.storage.hardening import Hardening
from ratelab.storage.result import EXIT_CODES
from ratelab.yaml_document import split_location


def run_harden(args: Namespace) -> int:
    require_empty_directory(args.out)
    search = HardeningSearch(_build_request(args))
    directory = create_run_directory(f"{search.report.scenario}-harden", args.out)
    try:
        with _show_progress_bar() as show_progress:
            search.run_trials(directory, show_progress)
    finally:
        if search.report.trials:
            hardening.write_hardening(search.report, directory)
            _print_report(search.report, directory)
    return EXIT_CODES[hardening.get_verdict(search.report)]


def _build_request(args: Namespace) -> HardeningRequest:
    limits = {"--max-failed-open": args.max_failed_open, "--max-false-rejections": args.max_false_rejections}
    for flag, limit in limits.items():
        if limit is not None and limit < 0:
            raise InputError(flag, f"is {limit}; expected a number of requests, 0 or more")
    if args.scenario and (args.rules or args.envoy):
        raise InputError(
            args.scenario, "cannot be hardened with --rules or --envoy, which derive a scenario", "Remove one."
        )
    scenario_path = None
    if args.rules or args.envoy:
        print_findings(builder := ScenarioBuilder.load_files(args.rules or [], args.envoy, args.drop_filter))
        scenario = builder.build_scenario(args.set)
    else:
        scenario_path = find_scenario(args.scenario or DEFAULT_SCENARIO)
        overrides = [] if args.scenario else ["faults="]
        overrides += [f"drop_filters={json.dumps(args.drop_filter)}"] if args.drop_filter else []
        scenario = load_scenario(scenario_path, [*overrides, *args.set])
    envoy_path = Path(split_location(scenario.envoy.where)[0]) if scenario.envoy else None
    flags = [f"{flag}={limit}" for flag, limit in limits.items() if limit is not None]
    flags += [f"--closed-route={path}" for path in args.closed_route]
    command = f"{format_command(args, 'harden')} {shlex.join(flags)}".strip()
    return HardeningRequest(
        scenario,
        get_location(args),
        command,
        scenario_path,
        envoy_path,
        args.max_failed_open,
        args.max_false_rejections,
        args.closed_route,
    )


@contextmanager
def _show_progress_bar() -> Iterator[TrialCallback]:
    """Without a terminal, print a line for each run."""
    activity_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    bar = Progress(
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        activity_column,
        console=stderr_console,
        transient=True,
        expand=True,
    )
    task, last_line = bar.add_task(""), ""

    def show_progress(run_count: int, total: int, activity: str) -> None:
        nonlocal last_line
        if stderr_console.is_terminal:
            bar.start()  # Any earlier, it would draw over Ansible's password prompts.
            bar.update(task, completed=run_count, total=total, description=activity)
        elif last_line != (line := f"run {run_count + 1} of about {total}: {activity.partition(': ')[0]}"):
            stderr_console.print(last_line := line)

    try:
        yield show_progress
    finally:
        bar.live.stop()


def _print_report(report: Hardening, directory: Path) -> None:
    terminal.print_table(hardening.build_impact_table(report))
    stdout_console.print(f"\n{sanitize_text(hardening.format_headline(report))}", style="bold")
    for sentence in hardening.describe_outcome(report):
        stdout_console.print(sanitize_text(sentence))
    if report.patch:
        stdout_console.print("\n" + re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", report.patch))
        stdout_console.print(f"Patch: {directory / hardening.PATCH_FILE}")
    stdout_console.print(f"Report: {directory / PAGE}")
