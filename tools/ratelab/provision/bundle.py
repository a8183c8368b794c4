"""Bundles carry the programs to a controller that has no network.

A bundle is a tar file of `manifest.json` and one archive for each platform and program, which the manifest checksums.
"""

import io
import json
import os
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ratelab.errors import InputError, LabError, require_writable
from ratelab.progress import HostProgressCallback
from ratelab.provision import artifacts, cache
from ratelab.provision.archives import ARCHIVE_NAME, CHECKSUM_NAME, Artifact, hash_file

_MANIFEST_NAME = "manifest.json"
_MEMBER_DIRECTORIES = {
    f"{machine}/{program}.tar.zst": Path(machine, program)
    for machine in ("x86_64", "aarch64")
    for program in artifacts.PROGRAMS
}


def write_bundle(machines: Iterable[str], path: Path, progress: HostProgressCallback) -> list[str]:
    """Return the error of each program that could not be fetched, and that the bundle therefore lacks."""
    if os.path.lexists(path):
        raise InputError(path, "exists, and a bundle never replaces a file", "Delete it, or name another with -o.")
    if not path.parent.is_dir():
        raise InputError(path.parent, "is not a directory", "Create it, or name another file with -o.")
    members: dict[str, Artifact] = {}
    errors = []
    for machine in machines:
        for program in artifacts.PROGRAMS:
            progress(machine, f"Pack {program}")
            try:
                members[f"{machine}/{program}.tar.zst"] = artifacts.build_artifact(program, machine)
            except LabError as error:
                errors.append(f"{program} for {machine}: {error}")
    with require_writable(), path.open("xb") as file:
        try:
            _write_members(file, members)
        except BaseException:
            path.unlink()
            raise
    return errors


def import_bundle(path: Path) -> list[str]:
    """Verify a bundle and copy it to the cache, where it replaces the downloads. Return its platforms."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise InputError(path, "is not a readable file", "Create a bundle with `ratelab bundle -o FILE`.")
    import_directory = artifacts.get_import_directory()
    with cache.lock_entry(import_directory) as staging_directory:
        try:
            directories = _extract_members(path, staging_directory)
        except (tarfile.TarError, AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"is damaged or is not a ratelab bundle ({error})".replace("\n", " ")
            raise InputError(path, cause, "Copy it again, or create it with `ratelab bundle`.") from None
        for directory in directories:
            destination = import_directory / directory
            destination.parent.mkdir(parents=True, exist_ok=True)
            if destination.exists():
                destination.rename((staging_directory / directory).with_suffix(".old"))
            (staging_directory / directory).rename(destination)
    return sorted({directory.parent.name for directory in directories})


def _write_members(file: IO[bytes], members: dict[str, Artifact]) -> None:
    checksums = {name: artifact.sha256 for name, artifact in members.items()}
    manifest = json.dumps({"requirements": artifacts.describe_requirements(), "sha256": checksums}, indent=2).encode()
    with tarfile.open(fileobj=file, mode="w") as bundle:

        def add_member(name: str, content: bytes) -> None:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            bundle.addfile(entry, io.BytesIO(content))

        add_member(_MANIFEST_NAME, manifest)
        for name, artifact in members.items():
            add_member(name, Path(artifact.path).read_bytes())


def _extract_members(path: Path, staging_directory: Path) -> list[Path]:
    """Return the directories that were written, relative to `staging_directory`."""
    with tarfile.open(path, "r:") as bundle:
        manifest = json.load(_open_member(bundle, _MANIFEST_NAME))
        for name, expected in artifacts.describe_requirements().items():
            if (version := manifest["requirements"].get(name)) != expected:
                fix = "Install the same versions on both machines, and create the bundle again."
                raise InputError(path, f"was created with {name} {version}; this controller has {expected}", fix)
        for name, expected in manifest["sha256"].items():
            (directory := staging_directory / _MEMBER_DIRECTORIES[name]).mkdir(parents=True)
            with (directory / ARCHIVE_NAME).open("wb") as archive:
                shutil.copyfileobj(_open_member(bundle, name), archive)
            if (checksum := hash_file(directory / ARCHIVE_NAME)) != expected:
                raise ValueError(f"{name} has the SHA-256 {checksum}; expected {expected}")
            (directory / CHECKSUM_NAME).write_text(checksum)
    return [_MEMBER_DIRECTORIES[name] for name in manifest["sha256"]]


def _open_member(bundle: tarfile.TarFile, name: str) -> IO[bytes]:
    if not (member := bundle.extractfile(name)):
        raise ValueError(f"{name} is not a regular file")
    return member
