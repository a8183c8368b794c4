"""Benchmark utilities: processes pinned to a core, CPU time, and result tables."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

# The benchmarks use the tests' servers, hosts and browser, and import this module before those.
sys.path.append(str(Path(__file__).parents[1] / "tests"))

CORES = sorted(os.sched_getaffinity(0))
SUBJECT_CORE, OTHER_CORE = CORES[-1], CORES[0]  # the measured process has a dedicated core


def require_programs(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise SystemExit(f"This benchmark needs {' and '.join(missing)}: not found on PATH.")


@contextmanager
def start_pinned(
    command: Sequence[str], core: int, environment: Mapping[str, str] | None = None
) -> Iterator[psutil.Popen]:
    require_programs("taskset", command[0])
    pinned = ["taskset", "--cpu-list", str(core), *command]
    devnull = subprocess.DEVNULL
    process = psutil.Popen(
        pinned, env={"PATH": os.environ["PATH"], **(environment or {})}, stdout=devnull, stderr=devnull
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def get_cpu_seconds(process: psutil.Process) -> float:
    """The time on a core of all threads, including those of running children. Finer than the tick-based times."""
    paths = (Path(f"/proc/{member.pid}/task") for member in (process, *process.children(recursive=True)))
    return sum(int(file.read_text().split()[0]) for path in paths for file in path.glob("*/schedstat")) / 1e9


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, with a description of the machine."""
    machine = f"{platform.machine()}, {len(CORES)} cores, Python {platform.python_version()}"
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=160, markup=False).print(f"{title} ({machine})", table)
