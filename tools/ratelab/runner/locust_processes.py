"""Starts Locust on a user's locustfile: one process, or a master here and workers on the load hosts."""

import base64
import json
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ratelab.errors import InputError
from ratelab.lab.host import Host, get_controller_host
from ratelab.locustfile.channel import Channel
from ratelab.runner.workers import EXIT_TIMEOUT, READY_TIMEOUT
from ratelab.scenario.traffic import Traffic

_LOOPBACK = "127.0.0.1"
_LOG_LINE_COUNT = 15


class LocustProcesses(ExitStack):
    """Locust's output may hold client values, so it goes to a private directory that is removed on exit."""

    def __init__(self, traffic: Traffic, listeners: list[str], hosts: list[Host]) -> None:
        super().__init__()
        self._traffic, self._path = traffic, Path(traffic.locustfile or "")
        self._hosts = [hosts[index % len(hosts)] for index in range(traffic.workers or len(hosts))]
        self._is_distributed = len(self._hosts) > 1 or not _is_local(self._hosts[0])
        self._common_arguments = ["--host", listeners[0], "--only-summary"]
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ratelab-")))
        self._processes: list[subprocess.Popen[bytes]] = []

    def start_master(self) -> Channel:
        traffic, users = self._traffic, self._traffic.users or 1
        arguments = [
            "-f",
            str(self._path),
            "--headless",
            "--users",
            str(users),
            "--spawn-rate",
            str(traffic.spawn_rate or users),
        ]
        arguments += ["--run-time", str(max(round(traffic.seconds), 1))] if traffic.seconds else []
        if self._is_distributed:
            arguments += ["--master", "--master-bind-host", _LOOPBACK, "--master-bind-port", "0"]
            arguments += ["--expect-workers", str(len(self._hosts))]
        path = str(self._directory / "socket")
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(path)
            server.listen()
            server.settimeout(0.05)
            self._spawn_process(get_controller_host(), arguments=arguments, socket=path)
            deadline = time.monotonic() + READY_TIMEOUT
            while time.monotonic() < deadline:
                self.check_processes()
                with suppress(TimeoutError):
                    return Channel(self.enter_context(server.accept()[0]))
        raise self.explain_failure(f"Locust did not start within {READY_TIMEOUT} s")

    def start_workers(self, port: int, root: str, files: dict[str, bytes]) -> None:
        """A worker on another host gets a copy of the `files` under `root`."""
        encoded = {name: base64.b64encode(content).decode() for name, content in files.items()}
        ports = {host: host.forward_remote_port(port) for host in dict.fromkeys(self._hosts)}
        for host in self._hosts:
            path = self._path if _is_local(host) else self._path.relative_to(root)
            arguments = ["-f", str(path), "--worker", "--master-host", _LOOPBACK, "--master-port", str(ports[host])]
            self._spawn_process(host, arguments=arguments, files=None if _is_local(host) else encoded)

    def check_processes(self) -> None:
        if any(process.poll() is not None for process in self._processes):
            raise self.explain_failure("Locust exited before the load")

    def explain_failure(self, cause: str) -> InputError:
        index = next((index for index, process in enumerate(self._processes) if process.poll() is not None), 0)
        lines = (self._directory / f"{index}.log").read_text(errors="replace").splitlines()
        return InputError(self._path, cause, "\n".join(["Its output ends with:", *lines[-_LOG_LINE_COUNT:]]))

    def _spawn_process(self, host: Host, arguments: list[str], **command: object) -> None:
        with (self._directory / f"{len(self._processes)}.log").open("wb") as log:
            process = host.spawn_process([*host.python_command, "-m", "ratelab.locustfile"], log, log)
        self._processes.append(process)
        self.callback(_terminate_process, process)
        assert process.stdin
        with suppress(BrokenPipeError):  # `check_processes` reports it.
            process.stdin.write(
                json.dumps({"arguments": arguments + self._common_arguments, **command}).encode() + b"\n"
            )
            process.stdin.flush()


def _is_local(host: Host) -> bool:
    return type(host) is Host


def _terminate_process(process: subprocess.Popen[bytes]) -> None:
    """It gets a moment to run the locustfile's `quitting` listeners and to write its own reports."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_TIMEOUT)
    with suppress(subprocess.TimeoutExpired, BrokenPipeError):
        process.communicate(timeout=EXIT_TIMEOUT)
    process.kill()
    process.wait()
