#!/usr/bin/python
from __future__ import annotations

DOCUMENTATION = """
module: ratelab_preflight
short_description: Check that a host can run a lab
description: Changes nothing, and reports all problems at once. Sets the facts that the other roles use.
author: ratelab contributors (!UNKNOWN)
extends_documentation_fragment: ratelab.stack.lab
options:
  ports:
    description: Pairs of a variable name and a port, which must be free or used by this lab.
    type: list
    elements: list
    default: []
  address: {description: An IPv4 address that the host must have., type: str}
"""

EXAMPLES = """
- name: Check the host
  ratelab.stack.ratelab_preflight: {directory: /opt/ratelab, ports: [[redis_port, 6379]]}
"""

RETURN = """
ansible_facts:
  description:
    - C(ratelab_host) describes the platform and the lab. C(ratelab_checksums) lists the installed archives.
    - C(ratelab_converged) lists the digests of the module calls that would change nothing.
  returned: success
  type: dict
"""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..module_utils.change_set import ChangeSet
from ..module_utils.directory import MANIFEST_PATH, LabDirectory
from ..module_utils.entry_point import Parameters, Result, hash_parameters, run_module
from ..module_utils.managers import ServiceManager
from ..module_utils.probes import is_limiting
from ..module_utils.system import MIN_GLIBC, HostError, can_bind, get_login_uid, is_port_free, read_text, run_command

OPTIONS = {"ports": {"type": "list", "elements": "list", "default": []}, "address": {}}
MIN_PYTHON = (3, 11)
MIN_FREE_MEGABYTES = 400


def execute_task(manager: ServiceManager, parameters: Parameters, check_mode: bool) -> Result:
    directory = manager.directory
    directory.check_private_directory()
    problems = list(find_network_problems(manager, parameters["ports"], parameters["address"]))
    if parameters["manager"] == "systemd":
        problems = [*find_platform_problems(), *find_directory_problems(directory), *problems]
    if problems:
        raise HostError("\n".join(problems))
    host = {
        "directory": parameters["directory"],
        "manager": parameters["manager"],
        "machine": os.uname().machine,
        "python": sys.executable,
        "python_version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "needs_python": sys.version_info < MIN_PYTHON or directory.find_python() != sys.executable,
        "has_firewalld": is_firewalld_running(),
        "has_apt": Path("/usr/bin/apt-get").exists(),
        "has_nft": Path("/usr/sbin/nft").exists(),
        "roles": sorted({record["role"] for record in directory.read_records().values()}),
        "scripts": {path.name: read_text(path) for path in directory.private.glob("bin/*")},
    }
    facts = {"ratelab_checksums": directory.read_checksums(), "ratelab_converged": list_converged_calls(manager)}
    return {"ansible_facts": {"ratelab_host": host, **facts}}


def is_firewalld_running() -> bool:
    with suppress(HostError, OSError):
        return Path("/usr/bin/firewall-cmd").exists() and bool(run_command(["systemctl", "is-active", "firewalld"]))
    return False


def list_converged_calls(manager: ServiceManager) -> list[str]:
    """Repeat the recorded calls as in check mode. Return their digests, or none at all if any would have work to do."""
    # The real call reports a host's error, and replaces a record that is damaged or from another version of ratelab.
    with suppress(HostError, OSError, KeyError, ValueError):
        calls = manager.directory.read_calls()
        confirmation = calls.pop("confirm", {})
        change_sets = [ChangeSet(manager, parameters) for parameters in calls.values()]
        has_drifted = any(changes.build_result()["changed"] for changes in change_sets)
        if not has_drifted and all(changes.is_ready() for changes in change_sets):
            confirmations = [confirmation] if is_confirmed(manager.directory, confirmation) else []
            return list(map(hash_parameters, [*calls.values(), *confirmations]))
    return []


def is_confirmed(directory: LabDirectory, parameters: Parameters) -> bool:
    return (
        parameters.get("standalone", False)
        and read_text(directory.path / MANIFEST_PATH) == parameters["manifest"]
        and directory.scratch.stat().st_uid == get_login_uid()
        and all(is_limiting(host, port, parameters["limiter_count"]) for host, port in parameters["listeners"].values())
    )


def find_network_problems(manager: ServiceManager, ports: list[tuple[str, int]], address: str | None) -> Iterator[str]:
    records = manager.directory.read_records()
    lab_ports = {
        port for name, pids in manager.get_pids(list(records)).items() if pids for port in records[name]["ports"]
    }
    assigned_ports = set()
    for variable, port in ports:
        if port in assigned_ports or not (port in lab_ports or is_port_free(port)):
            yield f"Port {port} is in use. Set {variable} to a free port."
        assigned_ports.add(port)
    if address and not can_bind(address, 0):
        yield f"{address} is not an address of this host. Set ratelab_address to one that the other hosts can reach."


def find_platform_problems() -> Iterator[str]:
    libc, libc_version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, libc_version.split(".")[:2])) < MIN_GLIBC:
        found = f"{libc} {libc_version}".strip() or "unknown"
        yield f"The C library is {found}; expected glibc {MIN_GLIBC[0]}.{MIN_GLIBC[1]} or newer."
    if (machine := os.uname().machine) not in ("x86_64", "aarch64"):
        yield f"The architecture {machine} is not supported. Use x86_64 or aarch64."
    if not Path("/run/systemd/system").exists():
        yield "systemd is not running. For a lab without systemd, run ratelab with no inventory."
    if os.geteuid() != 0:
        yield "The roles need root. Log in as root, or let Ansible become root."


def find_directory_problems(directory: LabDirectory) -> Iterator[str]:
    path = directory.path
    if not re.fullmatch(r"/[\w./-]+", str(path)):
        yield f"ratelab_folder is {path}; expected an absolute path of letters, digits and ._-/"
    existing_path = next(ancestor for ancestor in [path, *path.parents] if os.access(ancestor, os.F_OK))
    if (free_megabytes := shutil.disk_usage(existing_path).free // 2**20) < MIN_FREE_MEGABYTES:
        yield f"{existing_path} has {free_megabytes} MB free; a lab needs {MIN_FREE_MEGABYTES} MB."
    if existing_path == path and not directory.private.exists() and (path.is_file() or any(path.iterdir())):
        yield f"{path} already holds other files. Set ratelab_folder to a new or empty directory."


def main() -> None:
    run_module(OPTIONS, execute_task)


if __name__ == "__main__":
    main()
