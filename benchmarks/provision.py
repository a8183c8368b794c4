"""Time the roles against a textbook playbook under Mitogen that builds the same lab, on real systemd hosts, as root.

    python benchmarks/provision.py                       # roles:8 mitogen:8
    python benchmarks/provision.py roles:32 textbook:8   # textbook is the same playbook without Mitogen
    python benchmarks/provision.py local:1               # `ratelab up` with no inventory, which needs no root

All run under the repository's ansible.cfg: pipelining, 40 forks and no SSH compression. All send the same archives,
from the controller's cache. The hosts share this machine's cores with the controller.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from statistics import median

from measure import print_table, require_programs

from ratelab.lab.host import close_ssh_connections
from ratelab.paths import DATA
from ratelab.provision import artifacts, plan
from support import hosts

SCRIPTS = Path(sys.executable).parent
COLUMNS = ["Case", "Hosts", "Cold", "Unchanged", "Sent to a cold host", "status", "fault"]


def write_textbook_variables(directory: Path, host_names: list[str]) -> Path:
    """Also fills the cache for the roles."""
    programs = [
        artifacts.get_artifact(name, artifacts.CONTROLLER_MACHINE) for name in ("envoy", "redis", "services", "load")
    ]
    for artifact in (artifacts.build_code_artifact(), *programs):
        shutil.copy(artifact.path, directory / f"{artifact.name}.tar.zst")
    plans = plan.build_host_plans({"labs": host_names}, {name: {} for name in host_names})
    variables = {
        "__ratelab_plans": {host: json.dumps(host_plan) for host, host_plan in plans.items()},
        "archives": str(directory),
        "ansible_python_interpreter": "/usr/bin/python3",
    }
    (path := directory / "textbook.json").write_text(json.dumps(variables))
    return path


def time_command(command: list[str], **variables: str) -> tuple[float, str]:
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=DATA, env=os.environ | variables, input="", capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return time.perf_counter() - start_time, process.stdout


def measure_local_lab() -> list[str]:
    """Return the medians of five cold and five unchanged runs."""
    with tempfile.TemporaryDirectory() as home:
        commands = [[str(SCRIPTS / "ratelab"), name] for name in ("up", "up", "down")]
        durations = [time_command(command, RATELAB_HOME=home)[0] for command in commands * 5]
    return [f"{median(durations[offset::3]):.1f} s" for offset in (0, 1)]


def measure_playbook(case: str, host_count: int) -> list[str]:
    """Return the cells of COLUMNS from `Cold` on. Each run opens new SSH connections."""
    if reason := hosts.get_skip_reason():
        sys.exit(reason)
    cells = []
    with hosts.start_network([hosts.DEBIAN_12] * host_count) as network, tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        inventory = network.write_inventory(directory / "inventory.ini", {"labs": network.machines})
        variables_path = write_textbook_variables(directory, [machine.name for machine in network.machines])
        command = [str(SCRIPTS / "ansible-playbook"), "-i", str(inventory), "playbooks/site.yml"]
        environment = {"ANSIBLE_SSH_CONTROL_PATH_DIR": name}
        if case != "roles":
            command[-1:] = ["benchmarks/textbook/site.yml", f"-e@{variables_path}"]
            require_programs("zstd")
            for machine in network.machines:  # The unarchive module needs it, and the hosts have no mirror for it.
                shutil.copy(str(shutil.which("zstd")), machine.directory / "root/usr/bin")
        if case == "mitogen":
            strategies = metadata.distribution("mitogen").locate_file("ansible_mitogen/plugins/strategy")
            environment |= {"ANSIBLE_STRATEGY": "mitogen_linear", "ANSIBLE_STRATEGY_PLUGINS": str(strategies)}
            command.append(f"-e{json.dumps({'mitogen_ssh_compression': False})}")
        byte_counts = []
        for expects_changes in (True, False):
            duration, output = time_command(command, **environment)
            close_ssh_connections(directory)
            if ("changed: [" in output) != expects_changes:
                sys.exit(output)
            cells.append(f"{duration:.1f} s ({duration / host_count:.2f} a host)")
            byte_counts.append(network.machines[0].count_received_bytes())
        cells.append(f"{byte_counts[0] / 1e6:.1f} MB")
        for arguments in (["status"], ["fault", "kill", "redis"]) if case == "roles" else ():
            cells.append(f"{time_command([str(SCRIPTS / 'ratelab'), *arguments, '-i', str(inventory)])[0]:.1f} s")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE:HOSTS", default=["roles:8", "mitogen:8"])
    rows = [
        [case, count, *(measure_local_lab() if case == "local" else measure_playbook(case, int(count)))]
        for case, count in (argument.split(":") for argument in parser.parse_args().cases)
    ]
    print_table("Provisioning", COLUMNS, rows)


if __name__ == "__main__":
    main()
