"""What replaces a host for a local lab: a directory, a supervisord, and ports that no other lab uses."""

import fcntl
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ansible_collections.ratelab.stack.plugins.module_utils import system
from ansible_collections.ratelab.stack.plugins.module_utils.directory import PRIVATE_DIRECTORY, LabDirectory
from ratelab.errors import InputError, LabError
from ratelab.lab.location import get_state_directory
from ratelab.lab.service import Service
from ratelab.paths import DATA
from ratelab.provision.watchdog import ensure_cleanup

HOST_NAME = "local"
_SLOT_COUNT, _PORTS_PER_SLOT, _FIRST_SLOT_PORT = 50, 300, 11000  # All below the ephemeral range.
_SUPERVISORD_MODULE = "supervisor.supervisord"
_INHERITED_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "TZ")
_TEMPORARY_MARKER = ".ratelab-temporary"
"""Holds the name of its directory, so that a copy of the directory is not marked."""


def is_lab_running(directory: Path) -> bool:
    return any(_find_supervisords(directory))


def prepare_lab(directory: Path, services: list[Service]) -> dict[str, dict[str, int]]:
    """Start supervisord unless it is running, and return each service's ports."""
    state_path = directory / PRIVATE_DIRECTORY / "local.json"
    with _lock_state_directory():
        if not is_lab_running(directory):
            remove_lab(directory)
            _start_supervisord(directory, state_path)
    state = json.loads(state_path.read_text())
    ports: dict[str, dict[str, int]] = state["ports"]
    first_port = _FIRST_SLOT_PORT + state["slot"] * _PORTS_PER_SLOT
    slot_ports = range(first_port, first_port + _PORTS_PER_SLOT)
    used_ports = {port for service_ports in ports.values() for port in service_ports.values()}
    for service in services:
        for name, default_port in service.ports.items():
            if name not in ports.setdefault(service.name, {}):
                candidates = [default_port, *slot_ports] if state["slot"] == 0 else slot_ports
                port = next((port for port in candidates if port not in used_ports and system.is_port_free(port)), None)
                if port is None:
                    raise LabError(
                        f"A local lab has {_PORTS_PER_SLOT} ports, and this one needs more. Use fewer services."
                    )
                ports[service.name][name] = port
                used_ports.add(port)
    system.write_text(state_path, json.dumps(state))
    return ports


def remove_lab(directory: Path) -> None:
    """Kill the lab, which holds nothing worth a graceful stop, and delete the files that ratelab wrote."""
    for pid in _find_supervisords(directory):
        system.kill_process_tree(pid)
    LabDirectory(directory).delete()


@contextmanager
def create_temporary_lab() -> Iterator[Path]:
    """Yield the directory for a lab that is removed when the block exits or this process dies."""
    with _lock_state_directory() as state_directory:
        parent = Path(tempfile.mkdtemp(prefix="run-", dir=state_directory))
    with _lock_directory(parent), ensure_cleanup(remove_temporary_lab, parent):
        (parent / _TEMPORARY_MARKER).write_text(parent.name)
        yield parent / "lab"


def remove_temporary_lab(parent: Path) -> None:
    with _lock_state_directory():
        remove_lab(parent / "lab")
        (parent / _TEMPORARY_MARKER).unlink(missing_ok=True)
        with suppress(OSError):  # A file of the user's keeps the directory.
            parent.rmdir()


def remove_abandoned_labs(include_unmarked: bool = False) -> None:
    """Remove temporary labs whose watchdog died with the run, as in a reboot.

    Release 0.1.0 wrote no marker. `include_unmarked` recognizes its labs by their running supervisord.
    """
    for parent in get_state_directory().glob("run-????????"):
        with suppress(OSError):  # Includes the lock of a live run.
            is_marked = system.read_text(parent / _TEMPORARY_MARKER) == parent.name
            if is_marked or (include_unmarked and is_lab_running(parent / "lab")):
                with _lock_directory(parent, fcntl.LOCK_NB):
                    remove_temporary_lab(parent)


def _find_supervisords(directory: Path) -> Iterator[int]:
    """Match by working directory, because Ctrl-C can arrive before a pid file is written."""
    private = os.path.realpath(directory / PRIVATE_DIRECTORY)
    for process in psutil.process_iter(["cwd"]):
        with suppress(psutil.Error):
            if process.info["cwd"] == private and _SUPERVISORD_MODULE in process.cmdline():
                yield process.pid


def _start_supervisord(directory: Path, state_path: Path) -> None:
    private = directory / PRIVATE_DIRECTORY
    try:
        LabDirectory(directory).check_private_directory()
    except system.HostError as error:
        raise LabError(str(error)) from None
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    private.mkdir(mode=0o700, exist_ok=True)
    shutil.copy(DATA / "templates" / "supervisord.conf", private)
    (private / "logs").mkdir(exist_ok=True)
    with _claim_slot() as (slot, claim_descriptor), (private / "logs" / "supervisord.out").open("w") as log:
        system.write_text(state_path, json.dumps({"slot": slot, "ports": {}}))
        supervisord = [sys.executable, "-P", "-m", _SUPERVISORD_MODULE, "--configuration=supervisord.conf"]
        pid = subprocess.check_output(
            ["sh", "-c", '"$@" >&2 & echo $!', "-", *supervisord],  # The shell exits, so init adopts supervisord.
            cwd=private,
            env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
            pass_fds=[claim_descriptor],
            stderr=log,
            start_new_session=True,
        )
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(int(pid), resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@contextmanager
def _claim_slot() -> Iterator[tuple[int, int]]:
    """Yield a slot index and the descriptor that holds it. Each slot has its own ports; slot 0 also has the defaults.

    A free port is not enough: it may belong to a lab that is starting, or to a service that a fault has stopped.
    The claim is an abstract socket, which works across users and lasts as long as supervisord.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        for slot in range(_SLOT_COUNT):
            try:
                claim.bind(f"\0ratelab-slot-{slot}")
            except OSError:
                continue
            yield slot, claim.fileno()
            return
    raise LabError(f"{_SLOT_COUNT} local labs are up, which is the maximum. Remove one with `ratelab down`.")


@contextmanager
def _lock_state_directory() -> Iterator[Path]:
    directory = get_state_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        fix = "Set RATELAB_HOME to a writable directory."
        raise InputError(directory, f"cannot be created: {error.strerror}", fix) from None
    with _lock_directory(directory):
        yield directory


@contextmanager
def _lock_directory(directory: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
