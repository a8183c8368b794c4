"""Executes a plan into one run directory: each variant on each lab, or the traffic on a target."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path

from ratelab.errors import InputError, require_writable
from ratelab.lab.fleet import Fleet
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.progress import HostProgressCallback, ignore_progress
from ratelab.provision.lifecycle import provision_for_run, provision_labs
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.observer import LiveOptions, LoadObserver
from ratelab.runner.plan import RunPlan
from ratelab.runner.recorder import Recorder
from ratelab.runner.target import Deployment, run_on_target, validate_admin_urls
from ratelab.scenario.model import Scenario
from ratelab.storage.baseline import Baseline
from ratelab.storage.run_directory import RunDirectory, RunManifest

RUNS = Path("runs")
_RUN_NAME = re.compile(r"\d{8}-\d{6}(-\d+)?")


class RunExecution:
    """Its attributes stay valid when an interrupt ends a method early."""

    def __init__(
        self,
        plan: RunPlan,
        output_directory: Path | None,
        live: LiveOptions | None = None,
        baselines: Sequence[Path] = (),
    ) -> None:
        require_empty_directory(output_directory)
        self._plan, self._output_directory, self._live = plan, output_directory, live or LiveOptions(ignore_progress)
        self._path: Path | None = None
        self.failures: dict[str, str] = {}
        """The error of each host that failed."""
        self._baselines: dict[str, Baseline] = {}
        if baselines:  # Read now, because `latest` is about to point to this run.
            from ratelab.runner.baseline import load_baseline  # Importing the analysis delays the start.

            for name, scenario in (plan.variants or {"": plan.scenario}).items():
                self._baselines[name] = load_baseline(baselines, scenario, name)

    @property
    def recorded_path(self) -> Path | None:
        """The run directory, once it has a record."""
        return self._path if self._path and RunDirectory(self._path).exists else None

    def run_on_target(self, deployment: Deployment, progress: HostProgressCallback) -> None:
        validate_admin_urls(deployment)
        self._path = create_run_directory(self._plan.scenario.name, self._output_directory)
        plan, prepare_load = self._plan, partial(self._prepare_load, self._path, "", "")
        run_on_target(deployment, plan.scenario, self._path, plan.command, partial(progress, "target"), prepare_load)

    def run_in_labs(
        self, location: LabLocation, progress: HostProgressCallback, show_notice: Callable[[str], None]
    ) -> None:
        plan = self._plan
        with provision_for_run(plan.scenarios[0], location, progress) as fleet:
            for notice in (notice for lab in fleet.labs for notice in lab.notices):
                show_notice(notice)
            self.failures = fleet.failures
            if not fleet.labs:
                return
            self._path = path = create_run_directory(plan.scenario.name, self._output_directory)
            if not plan.variants:
                self._run_on_fleet("", fleet, path, progress)
                return
            self._record_parts(plan.scenario, fleet, path, list(plan.variants))
            for index, (name, variant) in enumerate(plan.variants.items()):
                variant_progress = partial(_report_variant_progress, progress, name)
                if index == 0:  # The fleet is provisioned for the first variant.
                    self._run_on_fleet(name, fleet, path / name, variant_progress)
                    continue
                if self._live.has_stopped:
                    return
                with provision_labs(variant, location, variant_progress) as variant_fleet:
                    self._run_on_fleet(name, variant_fleet, path / name, variant_progress)
                    self.failures |= variant_fleet.failures

    def _run_on_fleet(self, variant: str, fleet: Fleet, path: Path, progress: HostProgressCallback) -> None:
        scenario = self._plan.variants.get(variant, self._plan.scenario)

        def run_lab(lab: Lab) -> None:
            lab_path = path / lab.name if has_multiple_labs else path
            report_progress = fleet.create_progress_reporter(lab, progress)
            prepare_load = partial(self._prepare_load, lab_path, variant, lab.name if has_multiple_labs else "")
            run_on_lab(lab, scenario, lab_path, self._plan.command, report_progress, create_observer=prepare_load)

        if has_multiple_labs := fleet.has_multiple_labs:
            self._record_parts(scenario, fleet, path, [lab.name for lab in fleet.labs])
        fleet.run_on_labs(run_lab)
        if has_multiple_labs:
            directory = RunDirectory(path)
            directory.write_manifest(directory.read_manifest().model_copy(update={"failures": fleet.failures}))

    def _prepare_load(
        self, path: Path, variant: str, lab_name: str, scenario: Scenario, manifest: RunManifest
    ) -> LoadObserver | None:
        if baseline := self._baselines.get(variant):
            RunDirectory(path).write_baseline(baseline)
        return self._live.create_observer(
            "/".join(filter(None, [scenario.name, variant, lab_name])), scenario, manifest
        )

    def _record_parts(self, scenario: Scenario, fleet: Fleet, path: Path, parts: list[str]) -> None:
        Recorder(path, scenario, RunManifest(engine=fleet.labs[0].engine, command=self._plan.command, parts=parts))


def require_empty_directory(path: Path | None) -> None:
    with require_writable():
        if path and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(path, "is not an empty directory, and a run is never overwritten", "Change --out.")


def create_run_directory(name: str, output_directory: Path | None) -> Path:
    """`output_directory`, or else `runs/<name>/<time>`, which `latest` then points to."""
    with require_writable():
        if output_directory:
            require_empty_directory(output_directory)
            output_directory.mkdir(parents=True, exist_ok=True)
            return output_directory
        parent = RUNS / (re.sub(r"^\.|[^\w.-]", "_", name)[:100] or "_")
        parent.mkdir(parents=True, exist_ok=True)
        path = _create_timestamped_directory(parent)
        _update_latest_link(path)
        return path


def _create_timestamped_directory(parent: Path) -> Path:
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    names = chain([timestamp], (f"{timestamp}-{number}" for number in count(2)))
    while True:
        with suppress(FileExistsError):
            (path := parent / next(names)).mkdir()
            return path


def _update_latest_link(path: Path) -> None:
    """Anything named `latest` other than a link to a run belongs to the user, and is kept."""
    latest = path.with_name("latest")
    if not os.path.lexists(latest) or (latest.is_symlink() and _RUN_NAME.fullmatch(str(latest.readlink()))):
        (new_link := path.with_name(f".{path.name}")).symlink_to(path.name)
        new_link.replace(latest)


def _report_variant_progress(progress: HostProgressCallback, variant: str, host: str, activity: str) -> None:
    progress(host, f"{variant}: {activity}")
