"""Opens a run directory for analysis."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ratelab.envoy.capture import CAPTURE_FILE, Capture, capture_stand_ins
from ratelab.errors import InputError
from ratelab.scenario.loading import load_scenario
from ratelab.scenario.model import Scenario
from ratelab.storage.client_index import ClientIndex
from ratelab.storage.history import merge_records
from ratelab.storage.run_directory import RunDirectory, RunManifest


@dataclass(frozen=True)
class StoredRun:
    directory: RunDirectory
    manifest: RunManifest
    clients: ClientIndex
    parts: dict[str, "StoredRun"]
    """The variants or hosts that were started. A run with parts has no history of its own."""


def open_run(path: Path) -> StoredRun:
    """The first call merges the workers' records into the history, also for a run that was killed."""
    directory = RunDirectory(path)
    manifest = directory.read_manifest()
    activation = next((event for event in directory.events if event.type == "activated"), None)
    scenario, clients = load_scenario(directory.scenario), None
    capture = _read_capture(path, scenario) if not manifest.has_parts else Capture(local_limits=[], classes={})
    if not manifest.has_parts and not directory.history.exists():
        clients = ClientIndex(scenario, capture, activation, manifest.is_external)
        merge_records(directory, clients)
    # The merge traces each client without its variant, which must not appear in the analysis.
    if clients is None or scenario.envoy or any(value.seed for value in scenario.traffic.mix.values()):
        clients = ClientIndex(scenario, capture, activation, manifest.is_external)
    parts = {name: open_run(part_path) for name, part_path in directory.list_parts().items()}
    return StoredRun(directory, directory.read_manifest(), clients, parts)


def _read_capture(run_directory: Path, scenario: Scenario) -> Capture:
    """A run of release 0.1.0 has none, so it is captured from the stored routes."""
    if not (path := run_directory / CAPTURE_FILE).exists():
        capture = capture_stand_ins(scenario)
        with suppress(OSError):  # A read-only run opens too.
            (temporary_path := path.with_suffix(".new")).write_text(capture.dump_json(), encoding="utf-8")
            temporary_path.replace(path)
        return capture
    try:
        return Capture.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(path, "is corrupt, or was written by a later release", "Restore it, or run again.") from None
