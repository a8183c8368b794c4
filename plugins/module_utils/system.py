"""Commands, files, processes and ports."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

MIN_GLIBC = (2, 31)  # What the Envoy build needs.
STOP_TIMEOUT = 8  # A limiter drains for up to 5 s.
_SIGNAL_POLL_INTERVAL = 0.0005  # Bounds the uncertainty of a fault's recorded time.


class HostError(Exception):
    """An operation on the host failed. The message is written for the user."""


def run_command(argv: list[str], cwd: str | None = None) -> str:
    process = subprocess.run(argv, stdin=subprocess.DEVNULL, cwd=cwd, capture_output=True)
    if process.returncode:
        output = (process.stderr or process.stdout).decode(errors="replace").strip()
        raise HostError(f"{Path(argv[0]).name} exited with status {process.returncode}: {output}")
    return process.stdout.decode(errors="replace")


def read_text(path: str | Path) -> str | None:
    """Return None if the file does not exist."""
    try:
        return Path(path).read_bytes().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return None


def write_text(path: Path, text: str, mode: int = 0o644) -> None:
    """Replace a file atomically. The temporary file is hidden, so that limiters do not load it as rules."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".ratelab-{os.urandom(8).hex()}")
    try:
        temporary_path.touch(mode, exist_ok=False)
        temporary_path.chmod(mode)
        temporary_path.write_bytes(text.encode())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_login_uid() -> int:
    return os.geteuid() or int(os.environ.get("SUDO_UID", 0))


def wait_until(condition: Callable[[], object], timeout: float, interval: float = 0.002) -> bool:
    """Return False on timeout."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True


def _read_stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat from the state on. A missing process has the state X."""
    return (read_text(f"/proc/{pid}/stat") or ") X").rpartition(")")[2].split()


def _read_thread_files(pid: int, name: str) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            if text := read_text(thread / name):
                yield text


def is_alive(pid: int) -> bool:
    state, *fields = _read_stat_fields(pid)
    # The main thread is a zombie as soon as it exits, while other threads may still hold the ports.
    return state != "X" and (state != "Z" or int(fields[16]) > 1)


def is_frozen(pid: int) -> bool:
    return _read_stat_fields(pid)[0] == "T"


def read_cpu_seconds(pid: int) -> float:
    return sum(map(int, _read_stat_fields(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def read_run_queue_seconds(pid: int) -> float:
    """Return the longest total run-queue wait among the threads of a process."""
    return max((int(text.split()[1]) / 1e9 for text in _read_thread_files(pid, "schedstat")), default=0)


def walk_process_tree(pid: int) -> Iterator[int]:
    if pid and is_alive(pid):
        yield pid
        for children in _read_thread_files(pid, "children"):
            for child in children.split():
                yield from walk_process_tree(int(child))


def send_signal(pids: Iterable[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def freeze_processes(pids: list[int]) -> None:
    send_signal(pids, signal.SIGSTOP)
    wait_until(lambda: all(is_frozen(pid) or not is_alive(pid) for pid in pids), STOP_TIMEOUT, _SIGNAL_POLL_INTERVAL)


def kill_processes(pids: list[int]) -> None:
    send_signal(pids, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), STOP_TIMEOUT, _SIGNAL_POLL_INTERVAL)


def stop_processes(pids: list[int]) -> None:
    """Send SIGTERM, and SIGKILL after STOP_TIMEOUT."""
    send_signal(pids, signal.SIGTERM)
    send_signal(pids, signal.SIGCONT)
    if not wait_until(lambda: not any(map(is_alive, pids)), STOP_TIMEOUT):
        kill_processes(pids)


def kill_process_tree(pid: int) -> None:
    freeze_processes([pid])  # So that it cannot fork during the walk.
    kill_processes(list(walk_process_tree(pid)))


def can_bind(address: str, port: int) -> bool:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((address, port))
        except OSError:
            return False
    return True


def is_port_free(port: int) -> bool:
    return can_bind("0.0.0.0", port)
