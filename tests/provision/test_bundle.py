"""Bundles: writing one, and importing it on a controller with an empty cache."""

import subprocess
from pathlib import Path

import pytest

from ansible_collections.ratelab.stack.plugins.module_utils.archive import extract_archive
from ansible_collections.ratelab.stack.plugins.module_utils.directory import PYTHON_PATH
from ansible_collections.ratelab.stack.plugins.module_utils.system import HostError
from ratelab.errors import InputError
from ratelab.progress import ignore_progress
from ratelab.provision import artifacts, bundle
from ratelab.provision.programs import resolve_program

MACHINE = artifacts.CONTROLLER_MACHINE


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "lab.bundle"
    assert bundle.write_bundle([MACHINE], path, ignore_progress) == []
    return path


@pytest.fixture(autouse=True)
def use_empty_cache(bundle_path, tmp_path, monkeypatch):
    """Any download fails, too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("download_conda_package", "download_wheels"):
        monkeypatch.delattr(artifacts, name)
    yield
    artifacts.build_code_artifact.cache_clear()  # Its result may be in this test's cache.


def test_imported_bundle_supplies_a_python_that_runs_the_services(bundle_path, tmp_path):
    assert bundle.import_bundle(bundle_path) == bundle.import_bundle(bundle_path) == [MACHINE]
    host = {"machine": MACHINE, "manager": "systemd", "directory": str(tmp_path), "needs_python": False}
    program = resolve_program("services", host | {"python": "/usr/bin/python3", "python_version": "3.13"}, None, False)
    assert str(tmp_path / ".ratelab" / PYTHON_PATH) in program.command
    for artifact in program.artifacts:
        extract_archive(Path(artifact.path).read_bytes(), tmp_path / ".ratelab/lib" / artifact.name)
    subprocess.run([*program.command, "-c", "import ctypes, ssl, zlib, ratelab.limiter.server"], check=True)


def test_imported_bundle_supplies_the_redis_of_a_local_lab(bundle_path):
    bundle.import_bundle(bundle_path)
    assert b"v=7.4.7" in subprocess.check_output([artifacts.fetch_redis("redis") / "bin/redis-server", "--version"])


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda content: content[:9_000] + bytes(64) + content[9_064:], r"envoy\.tar\.zst has the SHA-256"),
        (lambda content: content[: len(content) // 2], "is damaged"),
        (lambda content: b"notes", "is not a ratelab bundle"),
        (lambda content: content.replace(b'"locust": "2', b'"locust": "1', 1), "was created with locust 1"),
    ],
)
def test_invalid_bundle_is_rejected_and_imports_nothing(bundle_path, tmp_path, alter, message):
    (path := tmp_path / "altered.bundle").write_bytes(alter(bundle_path.read_bytes()))
    with pytest.raises(InputError, match=message):
        bundle.import_bundle(path)
    assert not artifacts.get_import_directory().exists()


def test_bundle_replaces_no_file(bundle_path):
    with pytest.raises(InputError, match="exists"):
        bundle.write_bundle([MACHINE], bundle_path, ignore_progress)


def test_truncated_archive_is_rejected(tmp_path):
    with pytest.raises(HostError, match="not a complete zstd frame"):
        extract_archive(Path(artifacts.build_code_artifact().path).read_bytes()[:-100], tmp_path)
