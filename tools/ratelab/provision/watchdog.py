"""Cleanup that also happens when this process is killed."""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ansible_collections.ratelab.stack.plugins.module_utils.system import kill_process_tree

_OWNER_VARIABLE = "RATELAB_OWNER_DIRECTORIES"


@contextmanager
def ensure_cleanup(clean_up: Callable[[Path], None], directory: Path) -> Iterator[None]:
    """Call the module-level function `clean_up` when the block exits, or from a watchdog process if this one dies."""
    # `read` returns when the kernel closes the pipe. Until then the watchdog costs one idle shell.
    command = ["sh", "-c", 'read _; exec "$@"', "ratelab-watchdog", sys.executable, "-P", "-m", __name__]
    command += [f"{clean_up.__module__}:{clean_up.__name__}", str(directory)]
    null = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            clean_up(directory)
            watchdog.kill()


def tag_environment(*directories: Path) -> dict[str, str]:
    """Return the variable by which the watchdogs of `directories` recognize the Ansible processes that write there."""
    return {_OWNER_VARIABLE: json.dumps(list(map(str, directories)))}


def _kill_ansible(directory: str) -> None:
    for process in psutil.process_iter(["environ", "cmdline"]):
        is_tagged = json.dumps(directory) in (process.info["environ"] or {}).get(_OWNER_VARIABLE, "")
        if is_tagged and "ansible-playbook" in " ".join(process.info["cmdline"] or ()):
            kill_process_tree(process.pid)


if __name__ == "__main__":
    _kill_ansible(sys.argv[2])
    pkgutil.resolve_name(sys.argv[1])(Path(sys.argv[2]))
