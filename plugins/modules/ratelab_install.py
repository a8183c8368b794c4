#!/usr/bin/python
from __future__ import annotations

DOCUMENTATION = """
module: ratelab_install
short_description: Upload, verify and unpack programs
description: Unpacks each archive to C(.ratelab/lib/NAME). An interrupted call leaves no partial program there.
author: ratelab contributors (!UNKNOWN)
extends_documentation_fragment: ratelab.stack.lab
options:
  archives:
    description: The C(outdated) archives of the program lookup.
    type: list
    elements: dict
    required: true
    suboptions:
      name: {description: The directory to unpack to., type: str, required: true}
      path: {description: The archive on the controller., type: str, required: true}
      sha256: {description: Its expected SHA-256., type: str, required: true}
"""

EXAMPLES = """
- name: Install Envoy
  ratelab.stack.ratelab_install:
    directory: /opt/ratelab
    archives: "{{ lookup('ratelab.stack.program', 'envoy').outdated }}"
"""

RETURN = """
ansible_facts: {description: The updated C(ratelab_checksums)., returned: success, type: dict}
"""

import fcntl
import hashlib
import shutil
from pathlib import Path

from ..module_utils.archive import extract_archive
from ..module_utils.directory import INSTALL_LOCK_PATH
from ..module_utils.entry_point import Parameters, Result, run_module
from ..module_utils.managers import ServiceManager
from ..module_utils.system import HostError

_ARCHIVE = {"name": {"required": True}, "path": {"required": True}, "sha256": {"required": True}}
OPTIONS = {"archives": {"type": "list", "elements": "dict", "required": True, "options": _ARCHIVE}}


def execute_task(manager: ServiceManager, parameters: Parameters, check_mode: bool) -> Result:
    directory = manager.directory
    if not check_mode:
        directory.programs.mkdir(parents=True, exist_ok=True)
        with (directory.private / INSTALL_LOCK_PATH).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The call of an interrupted run may still be unpacking.
            for archive in parameters["archives"]:
                install_archive(Path(archive["path"]), archive["sha256"], directory.programs / archive["name"])
    return {"changed": True, "ansible_facts": {"ratelab_checksums": directory.read_checksums()}}


def install_archive(path: Path, checksum: str, destination: Path) -> None:
    archive = path.read_bytes()  # Read once, because the login user could alter the file after its verification.
    if hashlib.sha256(archive).hexdigest() != checksum:
        raise HostError(f"The uploaded {path.name} does not have the SHA-256 {checksum}. Run the command again.")
    staging_directory = destination.with_name(f".{destination.name}")
    shutil.rmtree(staging_directory, ignore_errors=True)
    extract_archive(archive, staging_directory)
    (staging_directory / ".sha256").write_text(checksum)
    (destination / ".sha256").unlink(missing_ok=True)
    shutil.rmtree(destination, ignore_errors=True)
    staging_directory.rename(destination)


def main() -> None:
    run_module(OPTIONS, execute_task)


if __name__ == "__main__":
    main()
