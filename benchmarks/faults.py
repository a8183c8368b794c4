"""What each fault costs under both engines: `RATELIMIT_BINARY=PATH python benchmarks/faults.py`."""

import os
import tempfile
from pathlib import Path

from measure import print_table

from ratelab.analysis.analyzer import analyze_run
from ratelab.formatting import format_duration
from ratelab.lab.location import LabLocation
from ratelab.progress import ignore_progress
from ratelab.provision.lifecycle import provision_for_run
from ratelab.runner.experiment import run_on_lab
from ratelab.scenario import loading
from ratelab.storage.stored_run import open_run

SCENARIO = """
lab: {timeout: 20ms}
traffic:
  rate: 500/s
  duration: 36s
  mix:
    free: {headers: {x-plan: free}}
faults:
  - {kill: redis, at: 1s, for: 8s}
  - {freeze: redis, at: 16s, for: 3s}
  - {kill: ratelimit, at: 23s, for: 3s}
  - {freeze: ratelimit, at: 30s, for: 3s}
"""


def measure_fault_costs(binary: Path | None) -> list[list[str]]:
    scenario = loading.parse_scenario(SCENARIO, "faults")
    with tempfile.TemporaryDirectory() as directory:
        with provision_for_run(scenario, LabLocation(ratelimit=binary)) as fleet:
            run_on_lab(fleet.labs[0], scenario, Path(directory), "benchmarks/faults.py", ignore_progress)
        result = analyze_run(open_run(Path(directory)))
    print(result.engine, result.verdict, *(check.detail for check in result.checks if check.verdict == "fail"))
    return [
        [
            f"{fault.action} {fault.target}",
            result.engine,
            f"{fault.failed_open:,}",
            format_duration(fault.latency.p50) if fault.latency else "",
            "never" if fault.recovery_seconds is None else format_duration(fault.recovery_seconds),
            str(fault.granted_again),
            f"{fault.counted_late or 0:,}",
        ]
        for fault in result.faults
    ]


if __name__ == "__main__":
    if not (upstream := os.environ.get("RATELIMIT_BINARY")):
        print("Skipping envoyproxy/ratelimit: RATELIMIT_BINARY is not set.")
    rows = [row for binary in [*([Path(upstream)] if upstream else []), None] for row in measure_fault_costs(binary)]
    columns = ["Fault", "Engine", "Failed open", "Median latency", "Recovery", "Granted again", "Counted late"]
    print_table("500 requests a second, already over their limit", columns, sorted(rows))
