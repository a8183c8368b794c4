"""Runs the shell blocks of the worksheet as a learner does, with no Redis on PATH."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ratelab.lab.location import LabLocation
from ratelab.lab.timing import measure_limiter_clock, wait_for_window
from ratelab.paths import DATA
from ratelab.provision.lifecycle import provision_labs
from support import hosts
from support.command import run_ratelab
from support.labs import load_test_scenario

pytestmark = pytest.mark.requires("curl")

HOST_SETUP, LOCAL_SETUP, *STEP_BLOCKS, LOCAL_GRADING, CLASS_GRADING = re.findall(
    r"```sh\n(.*?)```", (DATA / "docs/tutorial/eight-steps.md").read_text(), re.DOTALL
)
COMPLETE_REPORT = "sed -i s/counted_in=/counted_in=redis/ 08-report.md; seq -f 'Finding %g' 4 >> 08-report.md\n"


def assert_step_output(output):
    assert "edge.plan_free: unit=HOUR requests_per_unit=3" in output
    assert "8" in output.splitlines()


def test_worksheet_passes_on_local_lab(lab, tmp_path):
    (bin_directory := tmp_path / "bin").mkdir()
    for program in ("curl", "sed", "cp", "mkdir", "xargs", "cat", "grep", "seq"):
        (bin_directory / program).symlink_to(shutil.which(program))
    (bin_directory / "ratelab").symlink_to(Path(sys.executable).with_name("ratelab"))
    (envoy_a, envoy_b), (limiter,) = lab.get_services("envoy"), lab.get_services("ratelimit")
    ports = {10083: envoy_a.port, 9983: envoy_a.ports["admin"], 10084: envoy_b.port, 6070: limiter.ports["debug"]}
    steps = re.sub(r"(?<=127.0.0.1:)\d+", lambda match: str(ports[int(match[0])]), "".join(STEP_BLOCKS))
    lab.reset()
    wait_for_window(3600, 60, measure_limiter_clock(lab))
    # `~` is replaced instead of HOME, which also locates ratelab's cache.
    script = LOCAL_SETUP + (steps + COMPLETE_REPORT + LOCAL_GRADING).replace("~/", f"{shlex.quote(str(tmp_path))}/")
    environment = os.environ | {"PATH": str(bin_directory)}
    process = subprocess.run(["/bin/sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert_step_output(process.stdout)
    assert len(re.findall(r" ok *$", process.stdout, re.MULTILINE)) == 8


def install_curl(machine):
    """The image has no curl, so the controller's is copied with its shared libraries."""
    curl, root = shutil.which("curl"), machine.directory / "root"
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", curl], text=True))
    (root / "srv/curl").mkdir()
    for path in (curl, *libraries):
        shutil.copy(path, root / "srv/curl")
    loader = next(Path(path).name for path in libraries if Path(path).name.startswith("ld-"))
    wrapper = root / "usr/local/bin/curl"
    wrapper.write_text(f'#!/bin/sh\nexec /srv/curl/{loader} --library-path /srv/curl /srv/curl/curl "$@"\n')
    wrapper.chmod(0o755)


@pytest.mark.skipif(bool(hosts.get_skip_reason()), reason=hosts.get_skip_reason() or "")
def test_worksheet_passes_on_lab_host(tmp_path):
    with hosts.start_network([hosts.DEBIAN_12]) as network:
        (machine,) = network.machines
        install_curl(machine)
        machine.run(f"echo '{hosts.USER} ALL=NOPASSWD: ALL' > /etc/sudoers.d/learner")
        inventory = network.write_inventory(tmp_path / "inventory.ini", {"labs": [machine]})
        with provision_labs(load_test_scenario(), LabLocation(inventory)) as fleet:
            wait_for_window(3600, 60, measure_limiter_clock(fleet.labs[0]))
        assert machine.run("command -v redis-cli || true") == ""
        script = HOST_SETUP + "".join(STEP_BLOCKS) + COMPLETE_REPORT
        assert_step_output(machine.run(f"runuser -u {hosts.USER} -- sh -ec {shlex.quote(script)}"))
        process = run_ratelab(*shlex.split(CLASS_GRADING)[1:], cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert (tmp_path / "class/host1/artifacts/04-remaining.txt").read_text() == "a=99\nb=98\n"
