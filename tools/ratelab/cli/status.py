"""`ratelab status`."""

from argparse import Namespace
from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from ratelab.cli.arguments import get_location
from ratelab.cli.lab import print_lab_directories, report_failures
from ratelab.cli.terminal import stdout_console
from ratelab.errors import InputError
from ratelab.lab.drift import find_drift
from ratelab.lab.status import LabStatus, ReplicaStatus, get_lab_status
from ratelab.provision import lifecycle
from ratelab.scenario import loading


def run_status(args: Namespace) -> int:
    if args.set and not args.scenario:
        raise InputError("--set", "needs a SCENARIO to override", "Name the scenario to compare the labs with.")
    scenario = loading.load_scenario(args.scenario, args.set) if args.scenario else None
    with lifecycle.attach_labs(get_location(args)) as fleet:
        statuses = fleet.run_on_labs(get_lab_status)
        drift = fleet.run_on_labs(lambda lab: find_drift(lab, scenario))
    if statuses:
        table = _build_table(statuses.values())
        # At full width, because a truncated digest or address is useless.
        table.width = stdout_console.measure(table, options=stdout_console.options.update_width(1000)).maximum
        stdout_console.print(table)
        print_lab_directories(fleet)
    problems = [f"{name}: {problem}" for name, lab_status in statuses.items() for problem in lab_status.problems]
    problems += [f"{name}: drift: {difference}" for name, differences in drift.items() for difference in differences]
    if problems:
        stdout_console.print("", *problems, sep="\n", style="red")
    if any(drift.values()):
        stdout_console.print("`ratelab up` removes the drift.")
    return report_failures(fleet.failures) or int(bool(problems))


def _build_table(lab_statuses: Iterable[LabStatus]) -> Table:
    columns = "Host", "Service", "State", "Address", "Loopback ports", "Rules", "Store", "Mode", "Health", "Clock skew"
    table = Table(*columns, box=None, pad_edge=False)
    for lab_status in lab_statuses:
        for row in lab_status.services:
            service = row.service
            state = Text(row.state, "green" if row.state == "running" else "red")
            ports = ", ".join(f"{name} {port}" for name, port in service.ports.items() if port != service.port)
            replica_cells = _format_replica(row.replica) if row.replica else ()
            table.add_row(service.host, service.name, state, f"{service.address}:{service.port}", ports, *replica_cells)
    return table


def _format_replica(replica: ReplicaStatus) -> list[str | Text]:
    health = Text(replica.health.partition(":")[0], "green" if replica.health == "OK" else "red")
    skew = f"{round(replica.skew.offset * 1000):+,} ±{replica.skew.error * 1000:.0f} ms"
    return [replica.digest, replica.store, replica.mode, health, skew]
