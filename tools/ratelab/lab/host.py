"""A machine that runs part of a lab, as the controller reaches it."""

import json
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from ansible_collections.ratelab.stack.plugins.module_utils.agent import Agent
from ansible_collections.ratelab.stack.plugins.module_utils.managers import MANAGERS
from ansible_collections.ratelab.stack.plugins.module_utils.system import HostError, run_command
from ratelab.errors import LabError
from ratelab.lab.python_command import build_python_command
from ratelab.lab.service import LOOPBACK
from ratelab.storage.run_directory import ClockOffset

Stream = int | IO[Any] | None


class _AgentProxy:
    def __init__(self, call_agent: Callable[..., object]) -> None:
        self._call_agent = call_agent

    def __getattr__(self, method: str) -> Callable[..., object]:
        return partial(self._call_agent, method)


class Host:
    """This machine, with the user's own privileges."""

    def __init__(self, name: str, directory: str, manager: str = "supervisord", python: str = sys.executable) -> None:
        self.name = name
        self.lab_directory = PurePosixPath(directory)
        self.python_command = build_python_command(python, directory, manager, "load")
        """On a load host, the command under which ratelab.load and Locust import."""
        self.agent = cast(Agent, _AgentProxy(self._call_agent))
        """Runs on the host, with the privileges to manage the lab. Takes positional arguments and raises LabError."""
        self._local_agent = Agent(MANAGERS[manager](directory))

    def run_command(self, argv: Sequence[object]) -> str:
        return self.agent.run_command(list(map(str, argv)))

    def read_file(self, path: object) -> str | None:
        """Return None if the file does not exist. A relative `path` starts at the lab directory."""
        return self.agent.read_file(str(path))

    def collect_files(self, pattern: str, names: list[str]) -> dict[str, dict[str, str]]:
        """Read the files `names` in each matching directory. A relative `pattern` starts at the lab directory."""
        return self.agent.collect_files(str(self.lab_directory / pattern), names)

    def spawn_process(
        self, argv: Sequence[object], stdout: Stream = None, stderr: Stream = None
    ) -> subprocess.Popen[bytes]:
        """Start a command as the login user. It must exit when its standard input closes."""
        command = self._wrap_command(list(map(str, argv)))
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True)

    def forward_local_port(self, address: str, port: int) -> tuple[str, int]:
        """Return the controller's endpoint for `address:port` on the host."""
        return address, port

    def forward_remote_port(self, port: int) -> int:
        """Return the port on the host's loopback that leads to `port` on the controller's."""
        return port

    def measure_clock_offset(self) -> ClockOffset:
        return ClockOffset(0, 0)

    def _call_agent(self, method: str, *args: object) -> object:
        try:
            return getattr(self._local_agent, method)(*args)
        except (HostError, OSError) as error:
            raise LabError(str(error)) from error

    def _wrap_command(self, argv: list[str]) -> list[str]:
        return argv


@dataclass(frozen=True)
class HostAccess:
    """The connection and the agent that Ansible opened, so that its passwords, keys and bastions all apply."""

    index: int
    """The host's position in the inventory."""
    control_socket: str
    """Of the SSH connection. Empty with `ansible_connection=local`."""
    port: int
    directory: str
    manager: str
    python: str


class InventoryHost(Host):
    def __init__(self, name: str, access: HostAccess, token: str) -> None:
        super().__init__(name, access.directory, access.manager, access.python)
        self._access, self._token = access, token
        self._lock = threading.RLock()
        self._tunnels: dict[tuple[str, int], int] = {}
        self._stream: IO[bytes] | None = None
        self._pending_count = 0

    def forward_local_port(self, address: str, port: int) -> tuple[str, int]:
        if not self._access.control_socket:
            return address, port
        with self._lock:
            if (address, port) not in self._tunnels:
                with socket.create_server((LOOPBACK, 0)) as listener:
                    local_port = listener.getsockname()[1]
                self._request_forwarding("-L", f"{LOOPBACK}:{local_port}:{address}:{port}")
                self._tunnels[address, port] = local_port
            return LOOPBACK, self._tunnels[address, port]

    def forward_remote_port(self, port: int) -> int:
        if not self._access.control_socket:
            return port
        return int(self._request_forwarding("-R", f"{LOOPBACK}:0:{LOOPBACK}:{port}"))

    def measure_clock_offset(self) -> ClockOffset:
        with self._lock:
            samples = [(time.time(), self.agent.get_time(), time.time()) for _ in range(20)]
        # Each sample bounds the offset, which therefore lies in the intersection of the bounds.
        lower_bound = max(host_time - received for _, host_time, received in samples)
        upper_bound = min(host_time - sent for sent, host_time, _ in samples)
        return ClockOffset.from_bounds(lower_bound, upper_bound)

    def close(self) -> None:
        if self._stream:
            with suppress(OSError):
                self._stream.close()

    def _call_agent(self, method: str, *args: object) -> object:
        with self._lock:
            try:
                response = self._send_request(json.dumps([method, args]).encode() + b"\n")
            except (OSError, ValueError) as error:
                advice = "Check that the host is up, and that its sshd allows TCP forwarding."
                raise LabError(f"{self.name}: the connection was lost during {method}. {advice}") from error
        if "error" in response:
            raise LabError(f"{self.name}: {response['error']}")
        return response["result"]

    def _send_request(self, request: bytes) -> Any:
        if not self._stream:
            with socket.create_connection(self.forward_local_port(LOOPBACK, self._access.port)) as connection:
                self._stream = cast(IO[bytes], connection.makefile("rwb"))
            self._stream.write(self._token.encode())
        self._stream.write(request)
        self._stream.flush()
        self._pending_count += 1
        while self._pending_count:  # More than once if Ctrl-C interrupted an earlier call.
            line = self._stream.readline()
            self._pending_count -= 1
        return json.loads(line)

    def _wrap_command(self, argv: list[str]) -> list[str]:
        control_socket = self._access.control_socket
        return [*_build_ssh_command(control_socket), shlex.join(argv)] if control_socket else argv

    def _request_forwarding(self, *options: str) -> str:
        try:
            return run_command(_build_ssh_command(self._access.control_socket, "-O", "forward", *options))
        except HostError as error:
            raise LabError(f"{self.name}: cannot forward {options[-1]}. {error}") from error


def get_controller_host() -> Host:
    """Return the controller as a host. It needs no lab."""
    return Host("this machine", str(Path.cwd()))


def close_ssh_connections(socket_directory: Path) -> None:
    for control_socket in filter(Path.is_socket, socket_directory.iterdir()):
        subprocess.run(_build_ssh_command(str(control_socket), "-O", "exit"), capture_output=True)
        control_socket.unlink(missing_ok=True)  # ssh removes it too, but at a later time.


def _build_ssh_command(control_socket: str, *options: str) -> list[str]:
    # The proxy command keeps ssh from opening a new connection once the shared one is gone.
    return ["ssh", "-F", "none", "-S", control_socket, "-o", "ProxyCommand=false", *options, "lab"]
