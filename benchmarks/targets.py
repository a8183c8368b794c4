"""Check provisioning in the settings that are too slow for `make test`. Needs root. Each check raises if it fails.

    python benchmarks/targets.py [CHECK ...]

offline    `up --bundle` on Debian 11 and 13, from a controller with an empty cache and no route; then `run -i`
interrupt  `up` after one that was killed during the install; then `steps --verify -i`
runner     playbooks/site.yml under ansible-runner
firewalld  a spread lab whose Redis is on a host that runs firewalld
sanity     `ansible-test sanity` and `ansible-doc` on the installed collection
arm        the aarch64 Envoy and wheels under qemu-user
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import require_programs

from ansible_collections.ratelab.stack.plugins.module_utils.archive import extract_archive
from ratelab.paths import DATA
from ratelab.provision import artifacts
from support import hosts
from support.collection import install_collection
from support.command import RATELAB, TIMEOUT_FLAGS

WITHOUT_ROUTE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def run_command(*command: object, cwd: Path | None = None, **variables: object) -> None:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    subprocess.run(list(map(str, command)), cwd=cwd, env=environment, input=b"", check=True)


def check_offline(directory: Path) -> None:
    """Debian 11 has Python 3.9, and Debian 13 has 3.13, so both get the bundle's."""
    run_command("ratelab", "bundle", "-o", bundle := directory / "lab.bundle")
    with hosts.start_network([hosts.DEBIAN_11, hosts.DEBIAN_13]) as network:
        inventory = network.write_inventory(directory / "inventory.ini", {"labs": network.machines})
        for arguments in (["up", "--bundle", bundle, "--serial=1"], ["run", "--out", directory / "run"]):
            command = [*WITHOUT_ROUTE, "ratelab", *arguments, "-i", inventory, *TIMEOUT_FLAGS]
            run_command(*command, XDG_CACHE_HOME=directory / "cache")


def check_interrupt(directory: Path) -> None:
    with hosts.start_network([hosts.DEBIAN_12] * 2) as network:
        inventory = network.write_inventory(directory / "inventory.ini", {"labs": network.machines})
        with subprocess.Popen([*RATELAB, "up", "-i", inventory], stdin=subprocess.DEVNULL) as process:
            network.machines[0].run(
                "timeout 120 sh -c 'until [ -d /opt/ratelab/.ratelab/lib/.envoy ]; do sleep .02; done'"
            )
            process.kill()
        run_command("ratelab", "up", "-i", inventory)
        run_command("ratelab", "status", "two-envoys", "-i", inventory)
        # The lab directory holds no submission, so both labs fail.
        subprocess.run([*RATELAB, "steps", "--verify", ".", "-i", inventory], cwd=directory)
        if "0 of 2 labs passed" not in (directory / "runs/steps/latest/report.html").read_text():
            sys.exit("The fleet report does not count both labs.")


def check_runner(directory: Path) -> None:
    with hosts.start_network([hosts.DEBIAN_12]) as network:
        inventory = network.write_inventory(directory / "inventory.ini", {"labs": network.machines})
        options = ["--project-dir", DATA, "--inventory", inventory, "--playbook", "playbooks/site.yml"]
        run_command("ansible-runner", "run", directory, *options)
        network.machines[0].run("systemctl is-active ratelab-envoy-b")


def check_firewalld(directory: Path) -> None:
    with hosts.start_network([hosts.DEBIAN_12] * 2) as network:
        store, edge = network.machines
        store.install_packages("firewalld", "netbase", "nftables")
        store.run("systemctl start firewalld && firewall-cmd --state")
        groups = {"redis": [store], "ratelimit": [edge], "echo": [edge], "envoy": [edge]}
        inventory = network.write_inventory(directory / "inventory.ini", groups)
        run_command("ratelab", "up", "-i", inventory, *TIMEOUT_FLAGS)
        store.run("firewall-cmd --info-policy=ratelab | grep 6379")
        run_command("ratelab", "down", "-i", inventory)
        store.run("firewall-cmd --state && ! firewall-cmd --info-policy=ratelab")


def check_sanity(directory: Path) -> None:
    collection = install_collection(directory)
    run_command("ansible-doc", "--snippet", "ratelab.stack.ratelab_service", ANSIBLE_COLLECTIONS_PATH=directory)
    run_command("ansible-test", "sanity", "--python", "{}.{}".format(*sys.version_info), cwd=collection)


def check_arm(directory: Path) -> None:
    """Runs the programs, not a whole host: systemd under qemu-user would need a machine-wide binfmt handler."""
    require_programs("qemu-aarch64")
    root = directory / "root"
    options = ["--variant=extract", "--architectures=arm64", "--include=python3.11,libstdc++6"]
    run_command("mmdebstrap", "--quiet", *options, hosts.DEBIAN_12, root)
    programs = [artifacts.get_artifact(name, "aarch64") for name in ("envoy", "services", "load")]
    for artifact in (artifacts.build_code_artifact(), *programs):
        extract_archive(Path(artifact.path).read_bytes(), directory / artifact.name)
    qemu = ["qemu-aarch64", "-L", root]
    run_command(
        *qemu, directory / "envoy/envoy", "--mode", "validate", "--config-yaml", "{node: {id: arm}}", "-l", "error"
    )
    for libraries, modules in (("services", "ratelab.limiter.server, ratelab.echo.server"), ("load", "locust")):
        python_path = f"{directory}/code:{directory}/{libraries}"
        run_command(*qemu, root / "usr/bin/python3.11", "-S", "-c", f"import {modules}", PYTHONPATH=python_path)


def main() -> None:
    checks = {
        check.__name__.removeprefix("check_"): check
        for check in (check_offline, check_interrupt, check_runner, check_firewalld, check_sanity, check_arm)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", default=list(checks))
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as directory:
            checks[name](Path(directory))
        print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main()
