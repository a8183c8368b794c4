"""The layout of a lab directory, and which of its files ratelab owns.

ratelab owns `.ratelab` and the paths that the service records list. It replaces or deletes nothing else.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from .system import HostError, read_text, write_text

PRIVATE_DIRECTORY = ".ratelab"
"""Holds programs, secrets, logs and service records."""
RULES_DIRECTORY = "runtime/config"
MANIFEST_PATH = f"{PRIVATE_DIRECTORY}/lab.json"
INSTALL_LOCK_PATH = "lib/.install-lock"
PYTHON_VERSION = "3.11"
"""The oldest that the services run on, and the one that the controller supplies."""
PYTHON_PATH = f"lib/python/bin/python{PYTHON_VERSION}"
# The first file that provisioning writes in the private directory matches one of these.
_MARKERS = ("services/*.json", "lib/*/.sha256", INSTALL_LOCK_PATH, "supervisord.conf", "lab.json")


class ServiceRecord(TypedDict):
    role: str
    revision: str
    """A digest of everything that the process reads at startup. A different digest causes a restart."""
    paths: list[str]
    ports: list[int]
    version: list[str]
    """The command that prints the program's version."""
    cleanup: list[str]
    """The command to run after the service is removed."""


class LabDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.private = self.path / PRIVATE_DIRECTORY
        self.programs = self.private / "lib"
        self.scratch = self.private / "scratch"

    def find_python(self) -> str:
        """Return the Python of the services. Once the controller has supplied one, it stays in use."""
        return str(path) if (path := self.private / PYTHON_PATH).exists() else sys.executable

    def has_marker(self) -> bool:
        """Whether ratelab created the private directory. Its name alone is no proof."""
        return not self.private.is_symlink() and any(any(self.private.glob(pattern)) for pattern in _MARKERS)

    def check_owner(self) -> None:
        """The records name commands to run and files to delete, so another user's must not be trusted."""
        if self.has_marker() and (owner := self.private.stat().st_uid) != os.geteuid():
            raise HostError(
                f"{self.private} belongs to uid {owner}; expected uid {os.geteuid()}. "
                "Move it, or use another directory."
            )

    def check_private_directory(self) -> None:
        if not self.has_marker() and any(
            not path.is_dir() for path in [self.private, *self.private.rglob("*")] if path.exists()
        ):
            raise HostError(
                f"{self.private} holds files that ratelab did not write. Move it, or use another directory."
            )

    def read_records(self) -> dict[str, ServiceRecord]:
        return {path.stem: json.loads(path.read_text()) for path in sorted(self.private.glob("services/*.json"))}

    def write_record(self, name: str, record: ServiceRecord) -> None:
        write_text(self.private / "services" / f"{name}.json", json.dumps(record), 0o600)

    def delete_record(self, name: str) -> None:
        (self.private / "services" / f"{name}.json").unlink()

    def read_calls(self) -> dict[str, dict[str, Any]]:
        """Return the parameters of each role's last successful module call, and under `confirm` of the verification."""
        return {path.stem: json.loads(path.read_text()) for path in self.private.glob("calls/*.json")}

    def write_call(self, name: str, parameters: dict[str, Any]) -> None:
        write_text(self.private / "calls" / f"{name}.json", json.dumps(parameters), 0o600)

    def list_owned_paths(self) -> set[Path]:
        return {self.path / path for record in self.read_records().values() for path in record["paths"]}

    def list_rule_files(self) -> list[Path]:
        """List the files that a limiter loads, whoever wrote them."""
        return sorted(path for path in (self.path / RULES_DIRECTORY).rglob("[!.]*") if path.is_file())

    def list_activated_rule_files(self) -> set[Path]:
        """List the manifest's rule files. In release 0.1.0, `rules activate` recorded them nowhere else."""
        try:
            scenario = json.loads(read_text(self.path / MANIFEST_PATH) or "")["scenario"]
        except (ValueError, KeyError):
            return set()
        rules = re.split(r"\n\w", scenario.partition("\nrules:")[2])[0]
        domains = re.findall(r"(?m)^[- ] domain: (\w[\w.-]*)$", rules)
        return {self.path / RULES_DIRECTORY / f"{domain}.yaml" for domain in domains}

    def read_checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each installed archive, by artifact name."""
        return {path.parent.name: path.read_text() for path in self.programs.glob("[!.]*/.sha256")}

    def get_stdout_path(self, service_name: str) -> Path:
        return self.private / "access" / f"{service_name}.log"

    def delete(self) -> None:
        """Delete the owned files, and the directories that this leaves empty."""
        if not self.has_marker():
            return
        for path in self.list_owned_paths():
            path.unlink(missing_ok=True)
        shutil.rmtree(self.private)
        for directory in [Path(RULES_DIRECTORY), *Path(RULES_DIRECTORY).parents]:
            with suppress(OSError):
                (self.path / directory).rmdir()


def refuse_overwrite(path: Path, owned_paths: set[Path]) -> None:
    if os.path.lexists(path) and path not in owned_paths:
        raise HostError(f"{path} exists, and this lab did not write it. Move it away, then run the command again.")
