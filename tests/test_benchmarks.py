"""The benchmarks of the limiter and the load generator name a missing tool."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(("command", "tool"), [("load.py overload", "h2load"), ("limiter.py --only ghz", "ghz")])
def test_a_missing_tool_is_named(command, tool, tmp_path):
    argv = [sys.executable, *command.split()]
    process = subprocess.run(argv, cwd=BENCHMARKS, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert process.returncode == 1
    assert f"{tool}: not found" in process.stderr
