"""Writes a run directory while the run is in progress, with every secret redacted."""

from pathlib import Path

from ratelab.envoy.capture import CAPTURE_FILE, capture_traffic
from ratelab.envoy.proxy import list_changes
from ratelab.lab.lab import Lab
from ratelab.runner.secrets import SecretRedactor
from ratelab.scenario.model import Scenario
from ratelab.storage.run_directory import Event, RunDirectory, RunManifest, Snapshot


class Recorder:
    def __init__(self, path: Path, scenario: Scenario, manifest: RunManifest) -> None:
        self.directory, self.manifest, self._redactor = RunDirectory(path), manifest, SecretRedactor(scenario)
        self.access_log_line_count = 0
        path.mkdir(parents=True, exist_ok=True)
        self.directory.scenario.write_text(self._redactor.scenario_text, encoding="utf-8")
        if not manifest.has_parts:
            capture = self._redactor.scrub_capture(capture_traffic(scenario))
            (path / CAPTURE_FILE).write_text(capture.dump_json(), encoding="utf-8")
            manifest.config_changes = [] if manifest.is_external else list_changes(scenario)
        manifest.command = self._redactor.scrub(manifest.command)
        self.directory.write_manifest(manifest)

    def write_file(self, relative_path: str | Path, text: str) -> None:
        path = self.directory.path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._redactor.scrub(text), encoding="utf-8")

    def append_event(self, event: Event) -> None:
        event.error = event.error and self._redactor.scrub(event.error)
        self.directory.append_record(event)

    def append_snapshot(self, snapshot: Snapshot, final: bool = False) -> None:
        snapshot.final = final
        for store in snapshot.stores.values():
            if store.counters:
                store.counters = {self._redactor.scrub(key): value for key, value in store.counters.items()}
        self.directory.append_record(snapshot)

    def copy_access_logs(self, lab: Lab) -> None:
        """Append what each proxy has logged since the last call. A line holds nothing of the request but its id."""
        for proxy in lab.get_services("envoy"):
            with self.directory.get_access_log_path(proxy.name).open("ab") as file:
                while data := lab.read_access_log(proxy, file.tell()):
                    file.write(data)
                    self.access_log_line_count += data.count(b"\n")
