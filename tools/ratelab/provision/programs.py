"""Which file a host executes for each program. A local lab runs the controller's own, and other hosts get copies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ansible_collections.ratelab.stack.plugins.module_utils.directory import (
    PRIVATE_DIRECTORY,
    PYTHON_PATH,
    PYTHON_VERSION,
)
from ratelab.envoy.binary import get_official_envoy
from ratelab.errors import InputError
from ratelab.lab.python_command import build_python_command
from ratelab.provision import artifacts
from ratelab.provision.archives import Artifact
from ratelab.provision.downloads import REDIS_PACKAGES

HostFacts = Mapping[str, Any]
"""The `ratelab_host` fact."""


@dataclass(frozen=True)
class Program:
    command: list[str]
    artifacts: list[Artifact] = field(default_factory=list)
    """What the host needs in order to run `command`."""

    @property
    def executable(self) -> str | None:
        """The file whose size and mtime identify the build, when no artifact does."""
        return self.command[0] if self.command and not self.artifacts else None


def resolve_program(name: str, host: HostFacts, binary: str | Mapping[str, str] | None, on_host: bool) -> Program:
    machine, is_local = host["machine"], host["manager"] == "supervisord"
    if name in artifacts.LIBRARIES:
        return _resolve_python_program(name, host)

    role = "redis" if name in REDIS_PACKAGES else name
    install_directory = f"{host['directory']}/{PRIVATE_DIRECTORY}/lib/{role}"
    if isinstance(binary, Mapping):
        if machine not in binary:
            raise InputError(f"{role}_binary", f"has entries for {', '.join(binary)}; expected one for {machine}")
        binary = binary[machine]
    if binary and on_host:
        return Program([binary])
    if binary:
        artifacts.validate_binary(path := Path(binary).expanduser().absolute(), machine)
        if is_local:
            return Program([str(path)])
        return Program([f"{install_directory}/{role}"], [artifacts.build_binary_artifact(role, path)])
    if is_local:
        return Program(
            [str(artifacts.fetch_redis(name) / "bin/redis-server" if role == "redis" else get_official_envoy())]
        )
    executable = "bin/redis-server" if role == "redis" else "envoy"
    return Program([f"{install_directory}/{executable}"], [artifacts.get_artifact(name, machine)])


def _resolve_python_program(libraries: str, host: HostFacts) -> Program:
    machine, python, version = host["machine"], host["python"], host["python_version"]
    if host["manager"] == "supervisord":
        return Program(build_python_command(python, host["directory"], host["manager"], libraries))
    required = [artifacts.build_code_artifact()]
    # A bundle has wheels for only one version of Python.
    lacks_wheels = version != PYTHON_VERSION and (artifacts.get_import_directory() / machine).exists()
    if host["needs_python"] or lacks_wheels:
        python, version = f"{host['directory']}/{PRIVATE_DIRECTORY}/{PYTHON_PATH}", PYTHON_VERSION
        required.append(artifacts.get_artifact("python", machine))
    command = build_python_command(python, host["directory"], host["manager"], libraries)
    return Program(command, [artifacts.get_artifact(libraries, machine, version), *required])
