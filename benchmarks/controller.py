"""Measure what playbooks/site.yml costs the controller for each host, on simulated hosts.

    python benchmarks/controller.py [INVENTORY_SIZE:HOSTS ...]

Ansible plans the whole inventory, and installs HOSTS of them. A shell script stands in for ssh, so the figures exclude
encryption and each host's ssh process. The difference between two cases of one inventory is the cost of a host.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measure import print_table

from ratelab.paths import DATA
from ratelab.provision.artifacts import CONTROLLER_MACHINE

SSH = str(Path(__file__).parent.absolute() / "simulated_hosts/ssh")
HOST_FACTS = {
    "directory": "/opt/ratelab",
    "manager": "systemd",
    "machine": CONTROLLER_MACHINE,
    "python": "/usr/bin/python3",
    "python_version": "3.11",
    "needs_python": False,
    "roles": [],
    "scripts": {},
}


def get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_case(inventory_size: int, host_count: int) -> list[str]:
    result = {"changed": True, "ansible_facts": {"ratelab_host": HOST_FACTS, "ratelab_checksums": {}}}
    environment = {
        "SIMULATED_RESULT": json.dumps(result),
        "ANSIBLE_SSH_EXECUTABLE": SSH,
        "ANSIBLE_SFTP_EXECUTABLE": SSH,
    }
    peak_memory = peak_file_count = 0
    start_cpu_seconds = get_child_cpu_seconds()
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as inventory:
        print(f"[labs]\nhost[1:{inventory_size}].invalid ansible_user=root", file=inventory, flush=True)
        limit = ",".join(f"host{number + 1}.invalid" for number in range(host_count))
        command = [sys.executable, "-m", "ansible", "playbook", "-i", inventory.name, "-l", limit, "playbooks/site.yml"]
        null = subprocess.DEVNULL
        ansible = psutil.Popen(command, cwd=DATA, env={**os.environ, **environment}, stdin=null, stdout=null)
        while ansible.poll() is None:
            memory = file_count = 0
            with suppress(psutil.Error):
                for process in (ansible, *ansible.children()):
                    with suppress(psutil.Error):
                        memory, file_count = memory + process.memory_full_info().pss, file_count + process.num_fds()
            peak_memory, peak_file_count = max(peak_memory, memory), max(peak_file_count, file_count)
            time.sleep(0.5)
    if ansible.returncode:
        sys.exit(f"ansible-playbook exited with status {ansible.returncode}")
    cpu_seconds = get_child_cpu_seconds() - start_cpu_seconds
    return [
        f"{inventory_size:,}",
        str(host_count),
        f"{cpu_seconds:.1f} s",
        f"{peak_memory / 1e6:.0f} MB",
        str(peak_file_count),
    ]


if __name__ == "__main__":
    rows = [measure_case(*map(int, case.split(":"))) for case in sys.argv[1:] or ["1000:1", "1000:41"]]
    print_table("The controller", ["Inventory", "Installed", "CPU", "Peak memory (PSS)", "Peak open files"], rows)
