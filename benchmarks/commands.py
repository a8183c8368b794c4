"""The wall-clock time of each command.

python benchmarks/commands.py files      # on generated rules, routes and traffic, in three sizes
python benchmarks/commands.py defaults   # with no input
python benchmarks/commands.py hosts      # on 2 and on 20 systemd hosts, as root
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import generated
from measure import print_table

from support import hosts
from support.command import RATELAB


class Size(NamedTuple):
    routes: int
    """Each has ten rules."""
    classes: int
    clients: int


SIZES = {"small": Size(4, 2, 10), "medium": Size(200, 50, 100), "large": Size(2000, 500, 1000)}
FILE_COMMANDS = (
    "check rules.yaml",
    "check rules.yaml envoy.yaml",
    "check scenario.yaml",
    "explain scenario.yaml --path /v1/e1 -H x-tenant:t1",
    "init rules.yaml --envoy envoy.yaml --out derived",
    "run scenario.yaml --out run",
    "report run",
    "compare run again",
    "rules preview candidate.yaml run",
    "up scenario.yaml",
    "status",
    "logs",
    "fault kill redis",
    "reset",
    "rules activate candidate.yaml",
    "down",
)
DEFAULT_COMMANDS = (
    "--help",
    "scenarios",
    "init",
    "run",
    "up",
    "steps --out s",
    "steps --verify s/artifacts",
    "down",
    "capacity",
)
HOST_COMMANDS = ("up", "up", "status", "logs", "steps", "fault kill redis", "reset", "down")


@contextmanager
def create_workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        os.environ["RATELAB_HOME"] = f"{name}/home"
        try:
            yield Path(name)
        finally:
            subprocess.run([*RATELAB, "down"], capture_output=True)


def time_commands(commands: Iterable[str], directory: Path) -> list[str]:
    def time_command(command: str) -> float:
        start = time.perf_counter()
        process = subprocess.run([*RATELAB, *command.split()], cwd=directory, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"ratelab {command}:\n{process.stdout}{process.stderr}")
        return time.perf_counter() - start

    return [f"{time_command(command):.2f} s" for command in commands]


def time_file_commands(size: Size) -> list[str]:
    with create_workspace() as directory:
        rules = generated.write_yaml(directory / "rules.yaml", generated.generate_rules(size.routes, seed=1))
        generated.write_yaml(directory / "candidate.yaml", generated.generate_rules(size.routes, seed=2))
        generated.write_yaml(directory / "envoy.yaml", generated.generate_envoy_config(size.routes))
        generated.write_yaml(directory / "scenario.yaml", generated.generate_scenario(rules, *size))
        (directory / "again").symlink_to("run")
        return time_commands(FILE_COMMANDS, directory)


def time_host_commands(count: int) -> list[str]:
    with create_workspace() as directory, hosts.start_network([hosts.DEBIAN_12] * count) as network:
        network.write_inventory(directory / "inventory.ini", {"labs": network.machines})
        return time_commands([f"{command} -i inventory.ini" for command in HOST_COMMANDS], directory)


def benchmark_files() -> None:
    print_table(
        "On files", ["Command", *SIZES], zip(FILE_COMMANDS, *map(time_file_commands, SIZES.values()), strict=True)
    )


def benchmark_defaults() -> None:
    with create_workspace() as directory:
        print_table(
            "With no input",
            ["Command", "Time"],
            zip(DEFAULT_COMMANDS, time_commands(DEFAULT_COMMANDS, directory), strict=True),
        )


def benchmark_hosts() -> None:
    print_table(
        "On hosts",
        ["Command", "2 hosts", "20 hosts"],
        zip(HOST_COMMANDS, time_host_commands(2), time_host_commands(20), strict=True),
    )


if __name__ == "__main__":
    {"files": benchmark_files, "defaults": benchmark_defaults, "hosts": benchmark_hosts}[sys.argv[1]]()
