"""The confirmation before `ratelab run --target`."""

import json
import sys
from argparse import Namespace

from rich.prompt import Confirm
from rich.table import Table

from ratelab.cli.terminal import stderr_console, stdout_console
from ratelab.envoy.capture import Capture, capture_traffic
from ratelab.errors import InputError
from ratelab.runner.command_injector import validate_commands
from ratelab.runner.secrets import SecretRedactor
from ratelab.runner.target import Deployment, estimate_quota_usage
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.model import Scenario


def confirm_target_run(deployment: Deployment, scenario: Scenario, args: Namespace) -> bool:
    """Print the quota that the run consumes, and return whether to start it."""
    redactor = SecretRedactor(scenario)
    stored = parse_scenario(redactor.scenario_text, scenario.name)
    _print_quota_usage(deployment, stored, redactor.scrub_capture(capture_traffic(scenario)))
    _print_commands(scenario)
    if args.dry_run:
        stdout_console.print("Nothing was sent.")
        return False
    validate_commands(scenario)
    if scenario.faults and not args.allow_commands:
        cause = "the scenario runs the commands above. Nothing was run or sent"
        raise InputError(scenario.locate_setting("faults"), cause, "To allow them, add --allow-commands.")
    confirm_remote_load(deployment.remote_listeners, args.yes)
    return True


def confirm_remote_load(remote_urls: list[str], is_confirmed: bool) -> None:
    """Raises InputError unless the user confirms."""
    if not remote_urls or is_confirmed:
        return
    try:
        if sys.stdin.isatty() and Confirm.ask(
            "Consume this quota beyond loopback?", console=stderr_console, default=False
        ):
            return
    except EOFError:
        stderr_console.print()
    cause = "is not loopback, and the run was not confirmed. Nothing was sent"
    raise InputError(", ".join(remote_urls), cause, "To confirm it, add --yes.")


def _print_commands(scenario: Scenario) -> None:
    if scenario.faults:
        stdout_console.print("\nThe faults run these commands on this machine:")
    for fault in scenario.faults:
        repair_time = f"at {fault.end:g} s" if fault.duration else "at the end"
        for when, command in (
            (f"at {fault.at:g} s", fault.run),
            (f"{repair_time}, or after an interrupt", fault.repair),
        ):
            if command:  # As JSON, which shows each argument, and escapes what a terminal would interpret.
                stdout_console.print(f"  {when}: {json.dumps(command)}")


def _print_quota_usage(deployment: Deployment, scenario: Scenario, capture: Capture) -> None:
    traffic = scenario.traffic
    rates = " rising to ".join(f"{rate:,.6g}" for rate in (traffic.rate, traffic.ramp_to) if rate)
    schedule = f"at {rates} a second for {traffic.seconds:g} s" if rates else "one at a time"
    stdout_console.print(
        f"{traffic.total:,} requests, {schedule}, to {', '.join(deployment.listeners)}. They consume real quota:"
    )
    table = Table("Class", "Request", "Count", "Counters", "Limit", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for class_name, request, request_count, counters, limit in estimate_quota_usage(scenario, capture):
        table.add_row(class_name, request, f"{request_count:,}", counters, limit)
    stdout_console.print(table, soft_wrap=False)
