"""The two service managers. Neither restarts a service automatically, because that would undo a fault."""

from __future__ import annotations

import os
import socket
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from .directory import LabDirectory, ServiceRecord
from .system import STOP_TIMEOUT, HostError, is_port_free, run_command, stop_processes, wait_until, walk_process_tree

_ERROR_LOG_LINES = 15
_ERROR_LOG_WIDTH = 300  # Envoy logs lines of thousands of characters at startup.


class ServiceManager(ABC):
    def __init__(self, directory: str) -> None:
        self.directory = LabDirectory(directory)

    def get_pids(self, names: list[str]) -> dict[str, list[int]]:
        """Return each service's live processes, the main one first."""
        main_pids = self._get_main_pids(names) if names else {}
        return {name: list(walk_process_tree(main_pids.get(name, 0))) for name in names}

    def start_services(self, ports: dict[str, list[int]]) -> None:
        """Check the ports first: with SO_REUSEPORT a service would silently share one with another process."""
        for name in ports:
            if busy_ports := [port for port in ports[name] if not is_port_free(port)]:
                raise HostError(f"{name} cannot start: another process listens on its port {busy_ports[0]}.")
        try:
            self._start_units(list(ports))
        except HostError as error:
            name = next((name for name in ports if not self.is_active(name)), next(iter(ports)))
            raise self.build_error(name, "did not start") from error

    def stop_services(self, names: list[str]) -> None:
        stop_processes([pid for pids in self.get_pids(names).values() for pid in pids])

    def remove_services(self, records: dict[str, ServiceRecord]) -> None:
        self._remove_units(list(records))
        for record in records.values():
            if record["cleanup"]:
                run_command(record["cleanup"])

    def build_error(self, name: str, cause: str) -> HostError:
        log = "\n".join(line[:_ERROR_LOG_WIDTH] for line in self.read_logs(name, _ERROR_LOG_LINES).splitlines())
        return HostError(f"{name} {cause}. " + (f"Its last log lines:\n{log}" if log else "Its log is empty."))

    @abstractmethod
    def get_unit_path(self, name: str) -> Path: ...

    @abstractmethod
    def is_enabled(self, name: str) -> bool: ...

    @abstractmethod
    def is_active(self, name: str) -> bool: ...

    @abstractmethod
    def enable_units(self, names: list[str]) -> None:
        """Load new or changed unit files."""

    @abstractmethod
    def read_logs(self, name: str, line_count: int) -> str: ...

    @abstractmethod
    def _start_units(self, names: list[str]) -> None: ...

    @abstractmethod
    def _remove_units(self, names: list[str]) -> None: ...

    @abstractmethod
    def _get_main_pids(self, names: list[str]) -> dict[str, int]: ...


class Systemd(ServiceManager):
    UNIT_DIRECTORY = Path("/etc/systemd/system")

    def get_unit_path(self, name: str) -> Path:
        return self.UNIT_DIRECTORY / f"ratelab-{name}.service"

    def is_enabled(self, name: str) -> bool:
        return (self.UNIT_DIRECTORY / "multi-user.target.wants" / self.get_unit_path(name).name).exists()

    def is_active(self, name: str) -> bool:
        return self._run_systemctl("show --value --property=ActiveState", [name]).strip() == "active"

    def enable_units(self, names: list[str]) -> None:
        self._run_systemctl("enable", names)

    def read_logs(self, name: str, line_count: int) -> str:
        options = [f"--lines={line_count}", f"--unit={self.get_unit_path(name).name}"]
        return run_command(["journalctl", "--quiet", "--output=short-iso-precise", *options])

    def _start_units(self, names: list[str]) -> None:
        # `start` does nothing until systemd has noticed that the process exited.
        self._run_systemctl("restart", names)

    def _remove_units(self, names: list[str]) -> None:
        if installed := [name for name in names if self.get_unit_path(name).exists()]:
            self._run_systemctl("disable --now --no-reload", installed)
            with suppress(HostError):  # A unit that had not failed is already unloaded.
                self._run_systemctl("reset-failed", installed)
            for name in installed:
                self.get_unit_path(name).unlink()
            self._run_systemctl("daemon-reload", [])

    def _get_main_pids(self, names: list[str]) -> dict[str, int]:
        pids = self._run_systemctl("show --value --property=MainPID", names).split()
        return {name: int(pids[index]) for index, name in enumerate(names)}

    def _run_systemctl(self, arguments: str, names: list[str]) -> str:
        return run_command(["systemctl", *arguments.split(), *(self.get_unit_path(name).name for name in names)])


class Supervisord(ServiceManager):
    def get_unit_path(self, name: str) -> Path:
        return self.directory.private / "units" / f"{name}.conf"

    def is_enabled(self, name: str) -> bool:
        return name in self._get_main_pids([name])

    def is_active(self, name: str) -> bool:
        return bool(self.get_pids([name])[name])

    def enable_units(self, names: list[str]) -> None:
        self._unload_units(names)
        self._call_rpc("reloadConfig")
        for name in names:
            self._call_rpc("addProcessGroup", name)

    def read_logs(self, name: str, line_count: int) -> str:
        self._call_rpc("getState")  # Wakes the event loop, which copies pending output to the logs.
        path = self.directory.private / "logs" / f"{name}.log"
        return run_command(["tail", f"-n{line_count}", str(path)]) if path.exists() else ""

    def _start_units(self, names: list[str]) -> None:
        self._wait_until_reaped(names)
        for name in names:
            self._call_rpc("startProcess", name, False)

    def _remove_units(self, names: list[str]) -> None:
        self.stop_services(names)
        self._unload_units(names)
        for name in names:
            self.get_unit_path(name).unlink(missing_ok=True)

    def _get_main_pids(self, names: list[str]) -> dict[str, int]:
        return {info["name"]: info["pid"] for info in self._call_rpc("getAllProcessInfo") if info["name"] in names}

    def _wait_until_reaped(self, names: list[str]) -> None:
        wait_until(lambda: not any(self._get_main_pids(names).values()), STOP_TIMEOUT)

    def _unload_units(self, names: list[str]) -> None:
        self._wait_until_reaped(names)
        for name in self._get_main_pids(names):
            self._call_rpc("removeProcessGroup", name)

    def _call_rpc(self, method: str, *args: object) -> Any:
        from xmlrpc import client  # Slow to import, and unused under systemd.

        body = client.dumps(args, f"supervisor.{method}").encode()  # type: ignore[arg-type]
        # A socket path is limited to 107 bytes, so address it through the directory's descriptor.
        descriptor = os.open(self.directory.private, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as response:
                connection.settimeout(30)
                # supervisord may still be starting.
                wait_until(lambda: connection.connect_ex(f"/proc/self/fd/{descriptor}/supervisord.sock") == 0, 15, 0.01)
                connection.sendall(b"POST /RPC2 HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
                return client.loads(response.read().partition(b"\r\n\r\n")[2])[0][0]
        except (OSError, client.Fault) as error:
            log_directory = self.directory.private / "logs"
            raise HostError(f"supervisord's {method} failed: {error}. Its logs are in {log_directory}.") from error
        finally:
            os.close(descriptor)


MANAGERS: dict[str, type[ServiceManager]] = {"systemd": Systemd, "supervisord": Supervisord}
