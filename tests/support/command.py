"""The `ratelab` command, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from support.waiting import GENEROUS_TIMEOUTS

RATELAB = [str(Path(sys.executable).with_name("ratelab"))]
TIMEOUT_FLAGS = [f"--set={override}" for override in GENEROUS_TIMEOUTS]


def run_ratelab(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*RATELAB, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def read_result(run_directory: Path) -> Any:
    return json.loads((run_directory / "result.json").read_text())


def find_processes(variable: str, value: object) -> list[psutil.Process]:
    """The live processes that have `variable` set to `value`, or `value` in their command line."""
    return [
        process
        for process in psutil.process_iter(["environ", "cmdline", "status"])
        if process.info["status"] != psutil.STATUS_ZOMBIE
        and (
            (process.info["environ"] or {}).get(variable) == str(value)
            or str(value) in " ".join(process.info["cmdline"] or ())
        )
    ]
