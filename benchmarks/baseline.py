"""Counts the false alarms and the true ones of `--baseline`: `python benchmarks/baseline.py [RUNS]`."""

import sys
import tempfile
from pathlib import Path

from measure import print_table

from ratelab.analysis.analyzer import analyze_run
from ratelab.lab.location import LabLocation
from ratelab.progress import ignore_progress
from ratelab.provision.lifecycle import provision_for_run
from ratelab.runner.baseline import load_baseline
from ratelab.runner.experiment import run_on_lab
from ratelab.scenario.loading import load_scenario
from ratelab.storage.run_directory import RunDirectory
from ratelab.storage.stored_run import open_run

OVERRIDES = ["traffic.duration=4s", "faults.0.at=500ms", "faults.0.for=1500ms", "expect="]
REGRESSIONS = {
    "both limiters are killed": ["faults.0.kill=ratelimit"],
    "a limit twice as high": ["rules.descriptors.0.rate_limit.requests_per_unit=200"],
    "Redis is 20 ms slower": ["faults=[{kill: ratelimit-2, at: 500ms, for: 1500ms}, {slow: redis, by: 20ms}]"],
}


def count_alarms(directory: Path, overrides: list[str], run_count: int) -> int:
    """The first run in `directory` is the baseline of all later ones."""
    scenario, alarm_count = load_scenario("replica-loss", [*OVERRIDES, *overrides]), 0
    with provision_for_run(scenario, LabLocation()) as fleet:
        for _ in range(run_count):
            path = directory / str(len(list(directory.iterdir())))
            run_on_lab(fleet.labs[0], scenario, path, "benchmarks/baseline.py", ignore_progress)
            RunDirectory(path).write_baseline(load_baseline([directory / "0"], scenario))
            if (check := analyze_run(open_run(path)).checks[-1]).verdict != "pass":
                alarm_count += 1
                print(f"run {path.name}: {check.detail}", flush=True)
    return alarm_count


if __name__ == "__main__":
    rerun_count = int(sys.argv[1]) if sys.argv[1:] else 20
    with tempfile.TemporaryDirectory() as parent:
        rows = [["nothing", str(rerun_count), str(count_alarms(Path(parent), [], rerun_count + 1))]]
        rows += [[name, "1", str(count_alarms(Path(parent), overrides, 1))] for name, overrides in REGRESSIONS.items()]
    print_table("replica-loss against one baseline run", ["Change", "Runs", "Alarms"], rows)
