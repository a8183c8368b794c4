"""Helpers for tests that run a lab."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ratelab.lab import http
from ratelab.lab.location import LabLocation
from ratelab.paths import DATA
from ratelab.provision import lifecycle
from ratelab.scenario import loading
from support.waiting import GENEROUS_TIMEOUTS

# Commands for a test host.
LIST_EXPOSED_PORTS = "ss -Hltn | awk '$4 !~ /^(127.0.0.1|.::1.):|:22$/ {print $4}' | sort"
LIST_LAB_FILES = "find /opt /etc/systemd/system /run -maxdepth 3 -name '*ratelab*' -not -path '/run/host/*'"


@contextmanager
def use_local_location(parent):
    """Yield the location of `ratelab up`, under a path that needs quoting and is too long for a socket."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RATELAB_HOME", str(parent / f"{{{{ it's }}}} 100% $HOME {'x' * 80}"))
        location = LabLocation()
        try:
            yield location
        finally:
            lifecycle.remove_labs(location)


def load_test_scenario(*overrides):
    """two-envoys, with timeouts that a busy machine cannot reach."""
    return loading.load_scenario("two-envoys", [*GENEROUS_TIMEOUTS, *overrides])


def send_request(lab, proxy="envoy-a", path="/", **headers):
    """A keyword such as `ratelab_id` is sent as the header x-ratelab-id."""
    (service,) = lab.resolve_target(proxy)
    headers = {f"x-{name.replace('_', '-')}": value for name, value in headers.items()}
    return http.send_request("GET", lab.get_url(service, "listener") + path, 30, headers=headers)


def get_remaining(lab, proxy="envoy-a", plan="pro"):
    return send_request(lab, proxy, plan=plan).headers.get("x-ratelimit-remaining")


def get_main_pids(lab):
    return {service.name: lab.get_pids(service)[:1] for service in lab.services}


def find_restarted(previous_pids, lab):
    return {name for name, pid in get_main_pids(lab).items() if previous_pids.get(name, pid) != pid}


def run_ansible(inventory, *args, playbook="playbooks/site.yml", overrides=()):
    variables = json.dumps({"ratelab_set": [*GENEROUS_TIMEOUTS, *overrides]})
    command = [sys.executable, "-m", "ansible", "playbook", "-i", inventory, playbook, "-e", variables, *args]
    return subprocess.run(command, cwd=DATA, input="", capture_output=True, text=True)


def count_changes(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return sum(map(int, re.findall(r"changed=(\d+)", process.stdout)))
