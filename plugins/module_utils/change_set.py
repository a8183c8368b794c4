"""How a role's declared services are compared with the host, and converged."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

from . import system
from .directory import ServiceRecord, refuse_overwrite
from .entry_point import Parameters, Result
from .managers import ServiceManager
from .probes import STARTUP_TIMEOUT, Probe, run_probe
from .system import HostError

_SECRET_MODE = 0o600


class File(NamedTuple):
    content: str
    mode: int = 0o644

    def matches(self, path: Path) -> bool:
        return system.read_text(path) == self.content and path.stat().st_mode & 0o777 == self.mode


def collect_files(manager: ServiceManager, parameters: Parameters) -> dict[Path, File]:
    """Return the files that a call of ratelab_service declares."""
    root = manager.directory.path
    files = {
        manager.directory.private / "bin" / name: File(text, 0o755) for name, text in parameters["scripts"].items()
    }
    for service in parameters["services"]:
        files[manager.get_unit_path(service["name"])] = File(service["unit"])
        files.update(
            {root / path: File(text) for path, text in {**service["files"], **parameters["rule_files"]}.items()}
        )
        files.update({root / path: File(text, _SECRET_MODE) for path, text in parameters["secret_files"].items()})
    return files


class ChangeSet:
    """The difference between a role's declared services and the state of the host."""

    def __init__(self, manager: ServiceManager, parameters: Parameters) -> None:
        self.manager, self.directory, self.parameters = manager, manager.directory, parameters
        self.services = {service["name"]: service for service in parameters["services"]}
        self.records = {name: self._build_record(service) for name, service in self.services.items()}
        all_records = self.directory.read_records()
        self.old_records = {
            name: record for name, record in all_records.items() if record["role"] == parameters["role"]
        }
        self.removals = {name: record for name, record in self.old_records.items() if name not in self.services}

        files = collect_files(manager, parameters)
        old_paths = {self.directory.path / path for record in self.old_records.values() for path in record["paths"]}
        if self.old_records and parameters["rule_files"]:
            old_paths |= self.directory.list_activated_rule_files()
        self._check_ownership(set(files), old_paths | set(map(manager.get_unit_path, self.old_records)))
        self.writes = {path: file for path, file in files.items() if not file.matches(path)}
        self.deletions = sorted(path for path in old_paths - set(files) if path.is_file())

        self.pids = manager.get_pids(list(self.services))
        self.frozen = [name for name, pids in self.pids.items() if any(map(system.is_frozen, pids))]
        self.starts = [name for name in self.services if self._needs_start(name)]
        self.enables = [
            name for name in self.services if manager.get_unit_path(name) in self.writes or not manager.is_enabled(name)
        ]

    def _build_record(self, service: Parameters) -> ServiceRecord:
        secret_files = self.parameters["secret_files"]
        inputs = [service["revision"], _stat_executable(service["executable"]), service["unit"], service["files"]]
        return ServiceRecord(
            role=self.parameters["role"],
            revision=hashlib.sha256(json.dumps([*inputs, secret_files]).encode()).hexdigest(),
            paths=sorted([*service["files"], *secret_files, *self.parameters["rule_files"]]),
            ports=service["ports"],
            version=service["version"],
            cleanup=service["cleanup"],
        )

    def _check_ownership(self, paths: set[Path], owned_paths: set[Path]) -> None:
        if self.services and self.parameters["rule_files"]:  # Limiters would load another file there as rules.
            paths.update(self.directory.list_rule_files())
        for path in sorted(paths):
            if self.directory.private not in path.parents:
                refuse_overwrite(path, owned_paths)

    def _needs_start(self, name: str) -> bool:
        service, manager = self.services[name], self.manager
        if name not in self.old_records or self.old_records[name]["revision"] != self.records[name]["revision"]:
            return True
        inputs = [self.directory.path / path for path in [*service["files"], *self.parameters["secret_files"]]]
        if not self.writes.keys().isdisjoint([manager.get_unit_path(name), *inputs]):
            return True
        if not (self.pids[name] or manager.is_active(name)):
            return True
        return bool(name not in self.frozen and service["restart_unless"] and run_probe(service["restart_unless"]))

    def build_result(self) -> Result:
        actions = [
            *(f"remove {name}" for name in self.removals),
            *(f"delete {path}" for path in self.deletions),
            *(f"write {path}" for path in self.writes),
            *(f"enable {name}" for name in self.enables),
            *(f"continue {name}" for name in self.frozen),
            *(f"{'restart' if self.pids[name] else 'start'} {name}" for name in self.starts),
        ]
        public_contents = {path: file.content for path, file in self.writes.items() if file.mode != _SECRET_MODE}
        public_contents.update({path: "" for path in self.deletions if path.stat().st_mode & 0o004})
        diff = [
            {
                "before_header": str(path),
                "before": system.read_text(path) or "",
                "after_header": str(path),
                "after": text,
            }
            for path, text in public_contents.items()
        ]
        return {"changed": bool(actions), "actions": actions, "diff": diff}

    def is_ready(self) -> bool:
        return not any(run_probe(probe) for service in self.services.values() for probe in service["probes"])

    def validate_configs(self) -> None:
        for name in self.starts:
            if command := self.services[name]["validate"]:
                with tempfile.TemporaryDirectory() as staging_directory:
                    for path, text in self.services[name]["files"].items():
                        system.write_text(Path(staging_directory, path), text)
                    try:
                        system.run_command(command, cwd=staging_directory)
                    except HostError as error:
                        raise HostError(
                            f"{name} keeps its old configuration: the new one is invalid. {error}"
                        ) from None

    def apply_changes(self) -> None:
        self._update_files()
        system.send_signal([pid for name in self.frozen for pid in self.pids[name]], signal.SIGCONT)
        self.manager.stop_services([name for name in self.starts if self.pids[name]])
        if self.enables:
            self.manager.enable_units(self.enables)
        if self.starts:
            self.manager.start_services({name: self.services[name]["ports"] for name in self.starts})
            self.pids = self.manager.get_pids(list(self.services))
        for name, service in self.services.items():
            for probe in service["probes"]:
                self._wait_for_probe(name, probe)
            if name in self.starts:
                self.directory.write_record(name, self.records[name])

    def _update_files(self) -> None:
        """A path is recorded for as long as its file exists, so that an interrupted run orphans nothing."""
        if self.removals:
            self.manager.remove_services(self.removals)
        for path in self.deletions:
            path.unlink()
        for name, record in self.records.items():
            if name in self.starts:  # Without a revision, the next run restarts it again.
                self.directory.write_record(name, {**record, "revision": ""})
            elif record != self.old_records[name]:
                self.directory.write_record(name, record)
        for name in self.removals:
            self.directory.delete_record(name)
        for path, file in self.writes.items():
            system.write_text(path, file.content, file.mode)
        for name in self.starts:
            if self.services[name]["capture_stdout"]:
                # Envoy reopens /dev/stdout as its dynamic user. The directory's mode keeps other users out.
                path = self.directory.get_stdout_path(name)
                path.parent.mkdir(mode=0o700, exist_ok=True)
                path.touch()
                path.chmod(0o622)

    def _wait_for_probe(self, name: str, probe: Probe) -> None:
        def has_exited() -> bool:
            return not any(map(system.is_alive, self.pids[name]))

        if not system.wait_until(lambda: has_exited() or not run_probe(probe), STARTUP_TIMEOUT, 0.01):
            raise self.manager.build_error(name, f"is not ready after {STARTUP_TIMEOUT} s: {run_probe(probe)}")
        if has_exited():
            raise self.manager.build_error(name, "exited during startup")


def _stat_executable(path: str | None) -> tuple[int, int] | None:
    if not path:
        return None
    if not (Path(path).is_file() and os.access(path, os.X_OK)):
        raise HostError(f"{path} is not an executable file on this host.")
    return Path(path).stat().st_size, Path(path).stat().st_mtime_ns
