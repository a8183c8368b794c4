"""Counts the wrong verdicts on healthy labs.

python benchmarks/stability.py healthy [RUNS] | scenarios [REPEATS [NAME...]] | soak [MINUTES]
"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from measure import CORES, print_table, start_pinned

from ratelab.analysis.analyzer import analyze_run
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.lab.rollout import activate_rules
from ratelab.progress import ProgressCallback, ignore_progress
from ratelab.provision.lifecycle import provision_for_run
from ratelab.runner.experiment import run_on_lab
from ratelab.scenario.loading import list_bundled_scenarios, load_scenario
from ratelab.scenario.model import Scenario
from ratelab.storage.result import Result
from ratelab.storage.stored_run import open_run

OUTPUT_DIRECTORY = Path(tempfile.mkdtemp(prefix="ratelab-stability-"))


def run_scenario(
    lab: Lab, scenario: Scenario, name: str, report_progress: ProgressCallback = ignore_progress
) -> Result:
    if scenario.activate:  # The previous run left its activated rules in force.
        activate_rules(lab, scenario)
    path = OUTPUT_DIRECTORY / name
    run_on_lab(lab, scenario, path, "benchmarks/stability.py", report_progress)
    result = analyze_run(open_run(path))
    for check in result.checks:
        if check.verdict in ("fail", "inconclusive") and not check.expected:
            print(f"{path}: {check.name}: {check.verdict}: {check.detail}", flush=True)
    return result


def measure_healthy_runs(run_count: str = "50") -> None:
    """Runs with per-second windows, every second one with a busy loop on each core."""
    overrides = ["faults=", "traffic.rate=1000/s", "traffic.duration=3s"]
    overrides += ["traffic.mix.pro.clients=3", "traffic.mix.local.weight=2"]
    verdicts = {"idle": Counter[str](), "busy": Counter[str]()}
    with provision_for_run(load_scenario("sustained", overrides), LabLocation()) as fleet:
        for seed in range(int(run_count)):
            with ExitStack() as loops:
                for core in CORES if seed % 2 else ():
                    loops.enter_context(start_pinned([sys.executable, "-c", "while True: pass"], core))
                scenario = load_scenario("sustained", [*overrides, f"traffic.seed={seed}"])
                verdicts["busy" if seed % 2 else "idle"][run_scenario(fleet.labs[0], scenario, str(seed)).verdict] += 1
    rows = [
        [name, *(str(counts[key]) for key in ("pass", "inconclusive", "fail"))] for name, counts in verdicts.items()
    ]
    print_table("A healthy lab", ["Cores", "Pass", "Inconclusive", "Fail"], rows)


def measure_scenarios(repeat_count: str = "10", *names: str) -> None:
    """Each bundled scenario and variant, repeated on one lab."""
    rows = []
    for name in names or list_bundled_scenarios():
        for variant in load_scenario(name).variants or [None]:
            scenario, label = load_scenario(name, variant=variant), f"{name}/{variant}" if variant else name
            with provision_for_run(scenario, LabLocation()) as fleet:
                results = [
                    run_scenario(fleet.labs[0], scenario, f"{label}/{index}") for index in range(int(repeat_count))
                ]
            allowed = [result.totals.allowed for result in results]
            pass_count = sum(result.verdict == "pass" for result in results)
            rows.append([label, str(pass_count), f"{min(allowed):,} to {max(allowed):,}"])
    print_table("The bundled scenarios", ["Scenario", f"Passes of {repeat_count}", "Allowed"], rows)


def measure_soak(minutes: str = "20") -> None:
    """Repeats the faults of `sustained` every minute, and records the peak memory of each process."""
    faults = [
        fault.model_copy(update={"at": fault.at + 60 * minute}).model_dump_json(by_alias=True, exclude_none=True)
        for minute in range(int(minutes))
        for fault in load_scenario("sustained").faults
    ]
    overrides = ["traffic.rate=1000/s", f"traffic.duration={minutes}m", f"faults=[{', '.join(faults)}]"]
    scenario, peaks = load_scenario("sustained", overrides), defaultdict[str, Counter[int]](Counter)
    with provision_for_run(scenario, LabLocation()) as fleet:
        lab, started, controller = fleet.labs[0], time.monotonic(), psutil.Process()

        def sample_memory(_: str) -> None:
            if int(time.monotonic() * 5) % 25:  # About every five seconds.
                return
            pids = {service.name: lab.get_pids(service) for service in lab.services} | {"ratelab": [controller.pid]}
            with suppress(psutil.NoSuchProcess):
                pids["worker"] = [child.pid for child in controller.children() if "ratelab.load" in child.cmdline()]
                for name, group in pids.items():
                    mebibytes = sum(psutil.Process(pid).memory_info().rss for pid in group) >> 20
                    peaks[name] |= Counter({int(time.monotonic() - started) // 60 + 1: mebibytes})

        result = run_scenario(lab, scenario, "soak", sample_memory)
    shown_minutes = range(2, int(minutes) + 1, max(int(minutes) // 5, 1))
    title = f"Peak MiB: {result.totals.planned:,} requests, {len(result.faults)} faults, verdict {result.verdict}"
    rows = [[name, *(str(peak[minute]) for minute in shown_minutes)] for name, peak in peaks.items()]
    print_table(title, ["Process", *(f"Minute {minute}" for minute in shown_minutes)], rows)


MODES: dict[str, Callable[..., None]] = {
    "healthy": measure_healthy_runs,
    "scenarios": measure_scenarios,
    "soak": measure_soak,
}

if __name__ == "__main__":
    MODES[sys.argv[1]](*sys.argv[2:])
