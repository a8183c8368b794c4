"""Run `ansible-playbook`, and follow its progress on each host."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from ansible_collections.ratelab.stack.plugins.module_utils import system
from ratelab.errors import InputError, LabError
from ratelab.lab.host import HostAccess, close_ssh_connections
from ratelab.lab.location import LabLocation
from ratelab.paths import DATA
from ratelab.progress import HostProgressCallback
from ratelab.provision import events, local, watchdog

MAX_FORKS = 40
_ADVICE = {
    "Host key verification failed": "Log in to it once with ssh, or add its key to known_hosts with ssh-keyscan.",
    "update apt cache": "Install nftables on the host, or check that it reaches its package mirror.",
}


@dataclass
class PlaybookResult:
    failures: dict[str, str] = field(default_factory=dict)
    access: dict[str, HostAccess] = field(default_factory=dict)
    has_started: bool = False


def is_dry_run(ansible_args: Sequence[str]) -> bool:
    return any(re.fullmatch(r"--check|-[vD]*C[vD]*|--syntax-check|--list-\w+", argument) for argument in ansible_args)


@contextmanager
def run_playbook(
    location: LabLocation, name: str, variables: Mapping[str, object], progress: HostProgressCallback
) -> Iterator[PlaybookResult]:
    """Run a playbook under the user's own Ansible configuration. Its SSH connections stay open within the block."""
    work_directory = Path(tempfile.mkdtemp(prefix="ratelab-"))
    with watchdog.ensure_cleanup(remove_work_directory, work_directory):
        command = _build_command(location, work_directory, {**variables, "ratelab_sockets": str(work_directory)})
        command += [str(_write_entry_playbook(work_directory, name)), *location.ansible_args]
        is_verbose = any(re.fullmatch(r"--diff|--verbose|-[vD]+", argument) for argument in location.ansible_args)
        environment = _build_environment(work_directory)
        environment |= watchdog.tag_environment(work_directory, location.directory.parent)
        yield _execute_command(command, environment, is_verbose or is_dry_run(location.ansible_args), progress)


def remove_work_directory(directory: Path) -> None:
    close_ssh_connections(directory)
    shutil.rmtree(directory)


def _execute_command(
    command: list[str], environment: dict[str, str], show_output: bool, progress: HostProgressCallback
) -> PlaybookResult:
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as event_lines, tempfile.TemporaryFile("w+") as stderr:
        with os.fdopen(write_descriptor, "w"):
            ansible = subprocess.Popen(
                command,
                env=environment | {events.PIPE_VARIABLE: str(write_descriptor)},
                pass_fds=[write_descriptor],
                stdin=None if os.isatty(0) else subprocess.DEVNULL,  # Ansible rejects a non-blocking stdin.
                stdout=None if show_output else subprocess.DEVNULL,
                stderr=None if show_output else stderr,
            )
        try:
            result = _consume_events(event_lines, progress)
        except BaseException:
            system.kill_process_tree(ansible.pid)  # Its workers have their own sessions, so Ctrl-C does not reach them.
            raise
        finally:
            ansible.wait()
        if ansible.returncode and not result.failures:
            stderr.seek(0)
            source, cause = f"ansible-playbook exited with status {ansible.returncode}", _extract_error(stderr.read())
            raise LabError(f"{source}: {cause}") if result.has_started else InputError(source, cause.rstrip("."))
    return result


def _build_command(location: LabLocation, work_directory: Path, variables: Mapping[str, object]) -> list[str]:
    if not (inventory := location.inventory):
        inventory = work_directory / "inventory.ini"
        inventory.write_text(f"[labs]\n{local.HOST_NAME} ansible_connection=local ansible_become=false\n")
    elif not inventory.exists():
        raise InputError(inventory, "there is no such inventory", "Run `ratelab init` for an example.")
    # Ansible would evaluate an unmarked string as a template.
    literals = {
        name: {"__ansible_unsafe": value} if isinstance(value, str) else value for name, value in variables.items()
    }
    (variables_path := work_directory / "variables.json").write_text(json.dumps(literals))
    # Not `python -m`: ssh runs this script to get passwords. Not from PATH: pipx does not put it there.
    script = next(file.locate() for file in metadata.files("ansible-core") or () if file.name == "ansible-playbook")
    return [sys.executable, str(script), f"--inventory={inventory}", f"--extra-vars=@{variables_path}"]


def _write_entry_playbook(work_directory: Path, name: str) -> Path:
    """A collection beside the playbook outranks one from ansible-galaxy, which may belong to another release."""
    (work_directory / "collections").mkdir()
    (work_directory / "collections/ansible_collections").symlink_to(Path(system.__file__).parents[4])
    (path := work_directory / name).write_text(json.dumps([{"import_playbook": str(DATA / "playbooks" / name)}]))
    return path


def _build_environment(work_directory: Path) -> dict[str, str]:
    return {
        "ANSIBLE_FORKS": str(MAX_FORKS),
        "ANSIBLE_PIPELINING": "true",
        **os.environ,
        "ANSIBLE_ROLES_PATH": str(DATA / "roles"),
        "ANSIBLE_COLLECTIONS_SCAN_SYS_PATH": "true",
        "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true",
        "ANSIBLE_LOCAL_TEMP": str(work_directory),
        "ANSIBLE_SSH_CONTROL_PATH_DIR": str(work_directory),
        "LC_ALL": "C.UTF-8",
        "PYTHONWARNINGS": "ignore",
    }


def _extract_error(stderr: str) -> str:
    """Ansible reports a bad inventory once for every format, and follows a bad option with its whole help."""
    matches = re.findall(r"with 'ini' plugin: .*|(?<=\[ERROR\]: ).*|(?<=: error: ).*", stderr)
    return matches[0].removeprefix("with 'ini' plugin: ") if matches else stderr.strip()[-2000:] or "no error output"


def _consume_events(lines: Iterable[str], progress: HostProgressCallback) -> PlaybookResult:
    result = PlaybookResult()
    for event_type, host, payload in map(json.loads, lines):
        result.has_started = True
        if event_type == "task":
            progress(host, payload)
        elif event_type == "access":
            result.access[host] = HostAccess(**payload)
        elif event_type == "invalid_input":
            source, _, cause = payload.partition(": ")
            raise InputError(source, cause.removesuffix("."))
        else:
            result.failures[host] = " ".join(
                [payload, *(fix for symptom, fix in _ADVICE.items() if symptom in payload)]
            )
            progress(host, "failed")
    return result
