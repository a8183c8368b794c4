"""Runs the eight steps on every lab, or grades the artifacts that learners produced."""

from dataclasses import dataclass
from pathlib import Path

from ratelab.errors import InputError, require_writable
from ratelab.lab.host import get_controller_host
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.progress import HostProgressCallback
from ratelab.provision.lifecycle import attach_labs
from ratelab.runner.flow import create_run_directory, require_empty_directory
from ratelab.storage.run_directory import StepResult
from ratelab.tutorial import run_steps
from ratelab.tutorial.artifacts import ARTIFACT_NAMES, write_artifacts
from ratelab.tutorial.grading import grade_artifacts


@dataclass
class StepGrades:
    results: dict[str, list[StepResult]]
    """By lab, followed by the learner's directory if the lab has several."""
    failures: dict[str, str]
    """The error of each host that failed."""
    output_directory: Path | None


def run_steps_on_labs(
    location: LabLocation, output_directory: Path | None, reset: bool, progress: HostProgressCallback
) -> StepGrades:
    require_empty_directory(output_directory)
    with attach_labs(location) as fleet:
        path = create_run_directory("steps", output_directory)

        def run_lab(lab: Lab) -> list[StepResult]:
            lab_path = path / lab.name if fleet.has_multiple_labs else path
            return run_steps(lab, lab_path / "artifacts", reset, fleet.create_progress_reporter(lab, progress))

        return StepGrades(fleet.run_on_labs(run_lab), fleet.failures, path)


def grade_directories(
    location: LabLocation, pattern: str, output_directory: Path | None, is_first_pass: bool
) -> StepGrades:
    """Grade each directory that matches the glob `pattern`, and copy its artifacts to `output_directory`."""
    require_empty_directory(output_directory)
    artifacts_by_lab, failures = _collect_artifacts(location, pattern)
    if location.inventory and len(artifacts_by_lab) + len(failures) > 1:  # The fleet report needs a directory.
        output_directory = create_run_directory("steps", output_directory)
    results = {}
    for lab_name, directories in artifacts_by_lab.items():
        if not directories:  # A lab without a submission fails every step.
            results[lab_name] = grade_artifacts({}, is_first_pass)
        for directory, artifacts in directories.items():
            label = f"{lab_name}{directory}" if len(directories) > 1 else lab_name
            results[label] = grade_artifacts(artifacts, is_first_pass)
            if output_directory:
                parts = [part for part in label.split("/") if part != ".."]
                with require_writable():
                    write_artifacts(artifacts, output_directory.joinpath(*parts, "artifacts"))
    return StepGrades(results, failures, output_directory)


def _collect_artifacts(
    location: LabLocation, pattern: str
) -> tuple[dict[str, dict[str, dict[str, str]]], dict[str, str]]:
    """Return the artifacts by lab and directory, and the error of each host that failed."""
    names = list(ARTIFACT_NAMES)
    if location.inventory:
        with attach_labs(location) as fleet:
            artifacts_by_lab = fleet.run_on_labs(
                lambda lab: lab.get_host(lab.get_services("envoy")[0]).collect_files(pattern, names)
            )
        failures = fleet.failures
    else:
        directories = get_controller_host().collect_files(pattern, names)
        prefix = f"{Path.cwd()}/"
        artifacts_by_lab = {"": {path.removeprefix(prefix): artifacts for path, artifacts in directories.items()}}
        failures = {}
    if not (failures or any(artifacts_by_lab.values())):
        raise InputError("--verify", f"{pattern} matches no directory", "Name the directory that holds the artifacts.")
    return artifacts_by_lab, failures
