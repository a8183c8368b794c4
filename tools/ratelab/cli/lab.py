"""`ratelab up`, `down`, `logs` and `reset`, and the progress and failure output that other commands share."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn
from rich.table import Table
from rich.text import Text

from ratelab.cli.arguments import get_location
from ratelab.cli.terminal import stderr_console, stdout_console
from ratelab.errors import InputError, LabError
from ratelab.lab.fleet import Fleet, group_failures
from ratelab.lab.lab import Lab
from ratelab.progress import HostProgressCallback
from ratelab.provision import bundle, lifecycle, local
from ratelab.provision.inventory import SPREAD_LAB_NAME
from ratelab.provision.layout import enable_relays
from ratelab.scenario import loading


@contextmanager
def show_host_progress() -> Iterator[HostProgressCallback]:
    """Show each host's current activity on one line. Without a terminal, print a line for each new activity."""
    rows: dict[str, TaskID] = {}
    steps: dict[str, str] = {}
    columns = SpinnerColumn(), TextColumn("{task.fields[host]}", "bold", markup=False)
    spinners = Progress(
        *columns, TextColumn("{task.description}", markup=False), console=stderr_console, transient=True
    )

    def show_activity(host: str, activity: str) -> None:
        if not stderr_console.is_terminal:
            if steps.get(host) != (step := re.sub(r"[\d,.]", "", activity)):  # Ignore changes in a counter.
                stderr_console.print(f"{host}: {activity}")
            steps[host] = step
            return
        if not rows:
            spinners.start()  # Any earlier, it would draw over Ansible's password prompts.
        if host not in rows:
            rows[host] = spinners.add_task(activity, host=host)
        spinners.update(rows[host], description=activity)

    try:
        yield show_activity
    finally:
        spinners.live.stop()


def report_failures(failures: dict[str, str]) -> int:
    """Print each failed host with the cause, and return the exit code."""
    for names, cause in group_failures(failures):
        stderr_console.print(Text.assemble((f"{names} failed: ", "bold red"), cause))
    if hosts := [host for host in failures if host not in (local.HOST_NAME, SPREAD_LAB_NAME)]:
        stderr_console.print(f"To retry only these hosts, end the command with: -- --limit {','.join(hosts)}")
    return LabError.exit_code if failures else 0


def run_up(args: argparse.Namespace) -> int:
    scenario = loading.load_scenario(args.scenario, args.set)
    if args.serial and not re.fullmatch(r"[1-9][0-9]*|([1-9][0-9]?|100)%", args.serial):
        raise InputError("--serial", f"is {args.serial}; expected a positive number of hosts, or 1% to 100%")
    if args.bundle:
        stderr_console.print(f"Imported the programs for {' and '.join(bundle.import_bundle(args.bundle))}.")
    if not args.inventory:
        scenario = enable_relays(scenario)
    location = get_location(args)
    with show_host_progress() as progress, lifecycle.provision_labs(scenario, location, progress, args.serial) as fleet:
        pass
    if fleet.labs:
        stdout_console.print(_build_overview(fleet), soft_wrap=False)
        print_lab_directories(fleet)
    for lab in fleet.labs:
        for notice in lab.notices:
            stderr_console.print(notice)
    return report_failures(fleet.failures)


def _build_overview(fleet: Fleet) -> Table:
    table = Table("Lab", "Engine", "Services", "Listeners (verified to rate limit)", box=None, pad_edge=False)
    for lab in fleet.labs:
        listeners = "\n".join(
            f"{proxy.name}  {url}" for proxy, url in zip(lab.get_services("envoy"), lab.listeners, strict=True)
        )
        table.add_row(lab.name, lab.engine, str(len(lab.services)), listeners)
    return table


def run_down(args: argparse.Namespace) -> int:
    with show_host_progress() as progress:
        failures = lifecycle.remove_labs(get_location(args), progress)
    stdout_console.print(
        "No lab is up now, except possibly on the hosts that failed." if failures else "No lab is up now."
    )
    return report_failures(failures)


def run_logs(args: argparse.Namespace) -> int:
    def read_logs(lab: Lab) -> dict[str, str]:
        services = [service for target in args.services for service in lab.resolve_target(target)] or lab.services
        return {service.name: lab.read_logs(service, args.lines) for service in services}

    with lifecycle.attach_labs(get_location(args)) as fleet:
        for name, texts in fleet.run_on_labs(read_logs).items():
            for service, text in texts.items():
                stdout_console.print(f"==> {name}: {service} <==", style="bold")
                stdout_console.print(text.rstrip() or "(nothing logged)", end="\n\n")
    return report_failures(fleet.failures)


def run_reset(args: argparse.Namespace) -> int:
    with lifecycle.attach_labs(get_location(args)) as fleet:
        for name in fleet.run_on_labs(Lab.reset):
            stdout_console.print(f"{name}: the counters are deleted, and the buckets are full")
        if any(lab.name in fleet.failures for lab in fleet.labs):
            stderr_console.print("A reset keeps each lab's files. To restore those too, run `ratelab up`.")
    return report_failures(fleet.failures)


def print_lab_directories(fleet: Fleet) -> None:
    directories = dict.fromkeys(str(host.lab_directory) for lab in fleet.labs for host in lab.hosts.values())
    stdout_console.print(f"\nLab directory: {', '.join(directories)} (redis-cli is in its .ratelab/bin)")
