"""The built wheel, installed outside the checkout and run by an unprivileged user with an empty home and no Redis."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ratelab.paths import DATA
from support.command import TIMEOUT_FLAGS
from support.redis_server import get_redis_program

NOBODY = 65534
SYSTEM_PROGRAMS = ("sh", "cat", "grep", "mkdir", "rm", "sed", "setpriv", "sleep", "tail")
NETWORK_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
IS_ROOT = os.geteuid() == 0
DROP_PRIVILEGES = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"] if IS_ROOT else []


@pytest.fixture(scope="module")
def root():
    """Not under pytest's temporary directory, which other users cannot enter."""
    with tempfile.TemporaryDirectory(prefix="first run ") as name:
        (root := Path(name)).chmod(0o755)
        subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root], cwd=DATA, check=True)
        subprocess.run([find_public_python(), "-m", "venv", "--without-pip", root / "venv"], check=True)
        pip = [sys.executable, "-m", "pip", "--python", root / "venv/bin/python"]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *root.glob("*.whl")], check=True)
        (root / "bin").mkdir()
        for program in SYSTEM_PROGRAMS:
            (root / "bin" / program).symlink_to(shutil.which(program))
        for shim in ("python3", *(f"python3.{minor}" for minor in range(11, 15))):
            (root / "bin" / shim).write_text("#!/bin/sh\necho 'pyenv: command not found' >&2\nexit 127\n")
            (root / "bin" / shim).chmod(0o755)
        yield root


@pytest.fixture
def home(root):
    home = Path(tempfile.mkdtemp(dir=root))
    if IS_ROOT:
        os.chown(home, NOBODY, NOBODY)
    return home


def find_public_python():
    """Root's own Python may be in a directory that other users cannot enter."""
    for python in (Path(sys.executable).resolve(), "/usr/bin/python3"):
        script = "import sys; sys.exit(sys.version_info < (3, 11))"
        if subprocess.run([*DROP_PRIVILEGES, "env", python, "-c", script], capture_output=True).returncode == 0:
            return python
    return pytest.skip("an unprivileged user can run no Python 3.11 or newer")


def run_script(home, script, offline=False):
    """`offline` runs it in a network namespace that has only loopback."""
    isolation = []
    if offline:
        isolation = ["unshare", "--net", *([] if IS_ROOT else ["--map-root-user"])]
        isolation += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        if subprocess.run([*isolation, "true"], capture_output=True).returncode:
            pytest.skip("this user cannot create a network namespace")
    environment = [f"{name}={os.environ[name]}" for name in NETWORK_VARIABLES if name in os.environ]
    environment += [f"HOME={home}", f"PATH={home.parent}/bin"]
    script = f'ratelab() {{ "{home.parent}/venv/bin/ratelab" "$@"; }}\n{script}'
    command = [*isolation, *DROP_PRIVILEGES, "env", "-i", *environment, "sh", "-ec", script]
    return subprocess.run(command, cwd=home, input="", capture_output=True, text=True)


@pytest.mark.requires("unshare", "ip")
def test_first_run_passes_and_later_labs_need_no_network(home):
    process = run_script(home, f"ratelab run {' '.join(TIMEOUT_FLAGS)}")
    assert process.returncode == 0, process.stdout + process.stderr
    assert (home / "runs/two-envoys/latest/report.html").exists()

    # In the namespace the default ports are free, except for a Redis of the user's.
    shutil.copytree(get_redis_program("redis-server").parents[1], home / "own")
    script = """
        own/bin/redis-server --save '' --bind 127.0.0.1 > /dev/null & trap "kill $!" EXIT
        until own/bin/redis-cli set key value > /dev/null 2>&1; do sleep 0.05; done
        ratelab up && ratelab reset && ratelab down
        own/bin/redis-cli get key
        own/bin/redis-cli info stats | grep total_connections_received
    """
    process = run_script(home, script, offline=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "envoy-a  http://127.0.0.1:10083" in process.stdout
    assert "this lab has redis on 11000." in process.stderr
    assert process.stdout.split()[-2:] == ["value", "total_connections_received:3"]


@pytest.mark.requires("unshare", "ip")
def test_cold_cache_without_network_reports_the_cause_and_the_fix(home):
    process = run_script(home, "ratelab up", offline=True)
    assert process.returncode == 4
    assert "ratelab: Cannot download redis-server 7.4.7" in process.stderr
    assert "redis_binary" in process.stderr
    assert "Traceback" not in process.stderr
