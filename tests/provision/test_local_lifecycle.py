"""How local labs start and end, beside each other and beside the user's files."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from ratelab.lab import faults
from ratelab.lab.location import LabLocation
from ratelab.provision import lifecycle, local
from support.command import run_ratelab
from support.labs import get_remaining, load_test_scenario
from support.limiter import avoid_window_boundary
from support.waiting import wait_until

RUN_SCRIPT = """
import signal, sys
from ratelab.lab.location import LabLocation
from ratelab.provision.lifecycle import provision_for_run
from ratelab.scenario.loading import load_scenario
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with SIGINT ignored.
with provision_for_run(load_scenario("two-envoys"), LabLocation(), lambda _, activity: print(activity, flush=True)):
    print("Lab is up", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Also the temporary directory, so that a leak there shows too."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("RATELAB_HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(home))
    yield home
    lifecycle.remove_labs(LabLocation())


def find_lab_processes(home):
    """Services run in the lab directory. Ansible and the watchdogs inherit RATELAB_HOME."""
    return [
        process
        for process in psutil.process_iter(["cwd", "environ"])
        if (process.info["cwd"] or "").startswith(str(home))
        or (process.info["environ"] or {}).get("RATELAB_HOME") == str(home)
    ]


def start_run(activity):
    """Return once the run has reported `activity`."""
    process = subprocess.Popen(
        [sys.executable, "-c", RUN_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
    )
    assert any(activity in line for line in process.stdout)
    return process


def test_concurrent_labs_share_no_port_even_while_one_is_unused():
    def provision_lab(location):
        return lifecycle.provision_labs(load_test_scenario(), location).labs[0]

    avoid_window_boundary(margin=60)
    locations = [LabLocation(directory=LabLocation().directory.with_name(name)) for name in ("first", "second")]
    with ExitStack() as cleanup, ThreadPoolExecutor() as pool:
        for location in locations:
            cleanup.callback(lifecycle.remove_labs, location)
        labs = list(pool.map(provision_lab, locations))
        assert list(map(get_remaining, labs)) == ["99", "99"]
        faults.apply_fault(labs[0], "kill", "redis")
        labs += cleanup.enter_context(lifecycle.provision_for_run(load_test_scenario(), LabLocation())).labs
        ports = [port for lab in labs for service in lab.services for port in service.ports.values()]
        assert len(set(ports)) == len(ports)


@pytest.mark.parametrize(
    ("signal_number", "activity"),
    [
        (signal.SIGINT, "Check the host"),
        (signal.SIGINT, "start the proxies"),
        (signal.SIGKILL, "start the rate limit service"),
        (signal.SIGKILL, "Lab is up"),
    ],
)
def test_interrupted_or_killed_run_leaves_nothing(home, signal_number, activity):
    with start_run(activity) as process:
        os.killpg(process.pid, signal_number)
        process.wait()
    wait_until(lambda: not find_lab_processes(home))
    assert not list(home.iterdir())


def test_next_command_removes_a_lab_whose_watchdog_died_but_not_a_copy(home):
    with start_run("Lab is up") as process:
        (directory,) = home.iterdir()
        local.remove_abandoned_labs()
        assert local.is_lab_running(directory / "lab")
        shutil.copytree(directory, home / "run-baseline", ignore=shutil.ignore_patterns("*.sock"))
        (watchdog,) = psutil.Process(process.pid).children()
        watchdog.kill()
        process.kill()
    assert run_ratelab("logs").returncode == 4
    assert not find_lab_processes(home)
    assert list(home.iterdir()) == [home / "run-baseline"]
    assert (home / "run-baseline/lab/envoy-a.yaml").exists()


def test_down_removes_an_abandoned_lab_without_a_marker(home):
    local.prepare_lab(home / "run-abcd1234/lab", [])
    wait_until(lambda: local.is_lab_running(home / "run-abcd1234/lab"))
    assert run_ratelab("down").returncode == 0
    assert (find_lab_processes(home), list(home.iterdir())) == ([], [])


def test_no_command_deletes_the_users_files(home):
    paths = [home / name / "notes.txt" for name in ("run-2026-baseline", "run-baseline", "lab", "lab/runtime")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("notes")
    assert [run_ratelab(command).returncode for command in ("status", "up", "down")] == [4, 0, 0]
    assert {path for path in home.rglob("*") if path.is_file()} == set(paths)


def test_foreign_private_directory_is_rejected_and_kept(home):
    (path := home / "lab/.ratelab/notes.txt").parent.mkdir(parents=True)
    path.write_text("notes")
    process = run_ratelab("up")
    assert process.returncode == 4
    assert "holds files that ratelab did not write" in process.stderr
    assert run_ratelab("down").returncode == 0
    assert list(path.parent.iterdir()) == [path]


def test_startup_failure_reports_the_service_and_its_log(home):
    process = run_ratelab("up", "--set", "lab.limiter_env={NEAR_LIMIT_RATIO: plenty}")
    assert process.returncode == 4
    assert "ratelimit exited during startup" in process.stderr
    assert "plenty" in process.stderr.partition("last log lines")[2]
    assert not find_lab_processes(home)


def test_module_failure_reports_stderr_and_exit_status(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho 'pyenv: version is not installed' >&2\nexit 127\n")
    python.chmod(0o755)
    (inventory := tmp_path / "inventory.ini").write_text(
        f"[labs]\nhost ansible_connection=local ansible_become=false ratelab_python={python}\n"
    )
    process = run_ratelab("status", "-i", inventory)
    assert process.returncode == 4
    assert "status 127: pyenv: version is not installed\nCheck that ratelab_python" in process.stderr
