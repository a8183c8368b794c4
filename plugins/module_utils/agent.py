"""Operations on a running lab. The controller calls them in process for a local lab, and over SSH on other hosts."""

from __future__ import annotations

import glob
import os
import signal
import stat
import time
from pathlib import Path

from . import probes, system
from .change_set import collect_files
from .directory import refuse_overwrite
from .managers import ServiceManager

_MAX_ACCESS_LOG_READ = 8 * 2**20
_MAX_COLLECTED_FILE_SIZE = 2**20


class Agent:
    """Arguments and results are JSON values."""

    def __init__(self, manager: ServiceManager) -> None:
        self._manager, self._directory = manager, manager.directory
        self.get_pids, self.read_logs = manager.get_pids, manager.read_logs

    get_time = staticmethod(time.time)
    run_command = staticmethod(system.run_command)
    stop_processes = staticmethod(system.stop_processes)
    kill_processes = staticmethod(system.kill_processes)
    freeze_processes = staticmethod(system.freeze_processes)
    exchange_text = staticmethod(probes.exchange_text)
    open_upstream_connections = staticmethod(probes.open_upstream_connections)

    def get_state(self, name: str) -> str:
        pids = self.get_pids([name])[name]
        return "stopped" if not pids else "frozen" if any(map(system.is_frozen, pids)) else "running"

    def read_cpu_usage(self, names: list[str]) -> dict[str, tuple[float, float]]:
        return {
            name: (sum(map(system.read_cpu_seconds, pids)), max(map(system.read_run_queue_seconds, pids), default=0))
            for name, pids in self.get_pids(names).items()
        }

    def read_version(self, name: str) -> str:
        return system.run_command(self._directory.read_records()[name]["version"])

    def read_access_log(self, name: str, offset: int) -> str:
        """Decode as Latin-1, which preserves every byte."""
        with self._directory.get_stdout_path(name).open("rb") as log:
            log.seek(offset)
            return log.read(_MAX_ACCESS_LOG_READ).decode("latin-1")

    def truncate_access_log(self, name: str) -> None:
        if (path := self._directory.get_stdout_path(name)).exists():
            os.truncate(path, 0)

    def read_file(self, path: str) -> str | None:
        return system.read_text(self._directory.path / path)

    def write_file(self, path: str, text: str, mode: int) -> None:
        system.write_text(self._directory.path / path, text, mode)

    def read_configs(self) -> dict[str, str]:
        """Exclude the private directory, which holds the secrets."""
        paths = sorted({*self._directory.list_owned_paths(), *self._directory.list_rule_files()})
        return {
            str(path.relative_to(self._directory.path)): text
            for path in paths
            if self._directory.private not in path.parents and (text := system.read_text(path)) is not None
        }

    def list_drift(self) -> list[str]:
        """Compare the host with what provisioning last wrote. Rule files are excluded: rollouts change them."""
        calls = self._directory.read_calls()
        calls.pop("confirm", None)
        drift = [
            f"{path} {'was changed' if path.exists() else 'is missing'}"
            for parameters in calls.values()
            for path, file in collect_files(self._manager, {**parameters, "rule_files": {}}).items()
            if not file.matches(path)
        ]
        for name, record in self._directory.read_records().items():
            if not record["revision"]:
                drift.append(f"the last change of {name} did not finish")
            elif not self._manager.is_enabled(name):
                drift.append(f"{name} is disabled")
        return sorted(drift)

    def read_overrides(self) -> list[str]:
        """Return the inventory's overrides of the deployed scenario."""
        return list(self._directory.read_calls().get("confirm", {}).get("overrides", []))

    def replace_rule_file(self, relative_path: str, text: str | None) -> None:
        """Delete the file if `text` is None."""
        path = self._directory.path / relative_path
        refuse_overwrite(path, self._directory.list_owned_paths())
        if text is None:
            path.unlink()
        for name, record in self._directory.read_records().items():
            if record["role"] == "ratelimit":
                paths = set(record["paths"])
                record["paths"] = sorted(paths - {relative_path} if text is None else paths | {relative_path})
                self._directory.write_record(name, record)
        if text is not None:
            # envoyproxy/ratelimit would count a temporary file in the rules directory as a reload.
            system.write_text(staged_path := self._directory.private / f"rules-{os.getpid()}", text)
            staged_path.replace(path)

    def collect_files(self, pattern: str, names: list[str]) -> dict[str, dict[str, str]]:
        """Read the files `names` in each directory that matches the glob `pattern`."""
        directories = [pattern] if Path(pattern).is_dir() else sorted(glob.glob(pattern))  # noqa: PTH207
        return {
            directory: {name: text for name in names if (text := _read_untrusted(f"{directory}/{name}")) is not None}
            for directory in directories
            if Path(directory).is_dir()
        }

    def resume_services(self, addresses: dict[str, str]) -> None:
        """Continue frozen services and start stopped ones. Return when they accept connections."""
        pids = self.get_pids(list(addresses))
        system.send_signal([pid for tree in pids.values() for pid in tree], signal.SIGCONT)
        records = self._directory.read_records()
        if ports := {name: records[name]["ports"] for name in addresses if not pids[name]}:
            self._manager.start_services(ports)
            for name, new_pids in self.get_pids(list(ports)).items():
                self._wait_for_port(name, new_pids, addresses[name], ports[name][0])

    def confirm_limiting(self, listeners: dict[str, tuple[str, int]], limiter_count: int) -> None:
        for name, (address, port) in listeners.items():
            if not probes.wait_until_limiting(address, port, limiter_count):
                records = self._directory.read_records()
                names = [name, *(limiter for limiter in records if records[limiter]["role"] == "ratelimit")]
                logs = "\n".join(f"{service}:\n{self.read_logs(service, 10).rstrip()}" for service in names)
                raise system.HostError(
                    f"{name} ({address}:{port}) did not rate limit the probe request in {probes.STARTUP_TIMEOUT} s, "
                    f"so it gets no response from a limiter. The last log lines on this host:\n{logs}"
                )

    def _wait_for_port(self, name: str, pids: list[int], address: str, port: int) -> None:
        def is_running() -> bool:
            return any(map(system.is_alive, pids))

        system.wait_until(lambda: probes.is_listening(address, port) or not is_running(), probes.STARTUP_TIMEOUT)
        if not (is_running() and probes.is_listening(address, port)):
            raise self._manager.build_error(name, f"does not listen on {address}:{port} after its restart")


def _read_untrusted(path: str) -> str | None:
    """Root reads another user's file here, so ignore anything but a regular file."""
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            return file.read(_MAX_COLLECTED_FILE_SIZE).decode(errors="replace") if is_regular else None
    except OSError:
        return None
