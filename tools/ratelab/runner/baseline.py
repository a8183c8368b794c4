"""Measures the runs of `--baseline` before a new run starts."""

from collections.abc import Sequence
from pathlib import Path

from ratelab.analysis.analyzer import analyze_run
from ratelab.analysis.baseline import measure_run
from ratelab.analysis.run_data import RunData
from ratelab.errors import InputError
from ratelab.formatting import format_list
from ratelab.scenario.model import Scenario
from ratelab.storage.baseline import Baseline, Measurement
from ratelab.storage.stored_run import StoredRun, open_run


def load_baseline(paths: Sequence[Path], scenario: Scenario, variant: str = "") -> Baseline:
    """Each lab of a run on several hosts counts as one more baseline run."""
    runs: dict[str, dict[str, Measurement]] = {}
    for path in paths:
        stored = open_run(path)
        if list(stored.clients.scenario.variants) and variant not in stored.parts:
            cause = (
                f"has the variants {format_list(stored.parts or ['none'])}; expected {variant or 'a run without any'}"
            )
            raise InputError(path, cause, "Name the directory of one variant.")
        stored = stored.parts.get(variant, stored)
        for run in stored.parts.values() if stored.manifest.has_parts else [stored]:
            runs[str(run.directory.path.resolve())] = _measure_stored_run(run, scenario)
    return Baseline.from_runs(runs)


def _measure_stored_run(stored: StoredRun, scenario: Scenario) -> dict[str, Measurement]:
    path, result = stored.directory.path, analyze_run(stored)
    if result.totals.dropped or not result.totals.planned:
        raise InputError(path, "did not send all its requests, so it is no baseline", "Name a complete run.")
    before, after = (
        f"{traffic.total:,} requests of {format_list(sorted(traffic.mix))}"
        for traffic in (stored.clients.scenario.traffic, scenario.traffic)
    )
    if before != after:
        raise InputError(path, f"has {before}, and this run {after}", "Name a run with the same traffic.")
    return measure_run(RunData(stored), result)
