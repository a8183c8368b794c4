"""A lab on each of two systemd hosts, Debian 12 and 13. Each test starts and ends with no lab."""

import json
import re

import pytest

from ratelab.paths import DATA
from support import hosts
from support.collection import install_collection
from support.command import TIMEOUT_FLAGS, run_ratelab
from support.labs import LIST_EXPOSED_PORTS, LIST_LAB_FILES, count_changes, run_ansible

pytestmark = pytest.mark.skipif(bool(hosts.get_skip_reason()), reason=str(hosts.get_skip_reason()))

UNITS = [f"ratelab-{name}.service" for name in ("echo", "envoy-a", "envoy-b", "ratelimit", "redis")]
LIST_UNITS = "systemctl list-units --plain --no-legend --state=active 'ratelab-*' | cut -d' ' -f1"
LIST_PIDS = "systemctl show --property=Id,MainPID 'ratelab-*' | sort"
LISTENERS = "http://127.0.0.1:10083,http://127.0.0.1:10084"


@pytest.fixture(scope="module")
def network():
    with hosts.start_network([hosts.DEBIAN_12, hosts.DEBIAN_13]) as network:
        yield network


@pytest.fixture(scope="module")
def inventory(network, tmp_path_factory):
    """The second host already runs its owner's Redis."""
    first, second = network.machines
    second.run("apt-get update && apt-get install --yes redis-server && systemctl start redis-server")
    second.run("redis-cli set key value")
    settings = "redis_port=6400 ratelab_folder=/home/learner/lab redis_server=valkey"
    members = [first, f"{second.name} ansible_host={second.address} {settings}"]
    path = tmp_path_factory.mktemp("labs") / "inventory.ini"
    return network.write_inventory(path, {"labs": members}, envoy_failure_mode_deny="no")


def test_preflight_reports_all_problems_and_changes_nothing(network, inventory):
    machine = network.machines[1]
    process = run_ratelab("up", "-i", inventory, "--", "-l", machine.name, "-e", "redis_port=6379 ratelab_folder=/etc")
    assert process.returncode == 4
    for problem in ("Port 6379 is in use. Set redis_port", "/etc already holds"):
        assert problem in process.stderr
    assert machine.run(LIST_LAB_FILES) == ""


def test_teardown_rejects_the_records_of_another_user(network, inventory):
    machine = network.machines[0]
    machine.run(f"install -D /dev/null /srv/other/.ratelab/lab.json && chown -R {hosts.USER} /srv/other")
    process = run_ratelab("down", "-i", inventory, "--", "-l", machine.name, "-e", "ratelab_folder=/srv/other")
    assert "/srv/other/.ratelab belongs to uid 1000; expected uid 0" in process.stderr
    assert machine.run("ls /srv/other/.ratelab") == "lab.json\n"


def test_teardown_keeps_a_private_directory_that_ratelab_did_not_create(network, inventory):
    machine = network.machines[0]
    machine.run("mkdir -p /srv/user/.ratelab && echo notes > /srv/user/.ratelab/notes.txt")
    assert (
        run_ratelab("down", "-i", inventory, "--", "-l", machine.name, "-e", "ratelab_folder=/srv/user").returncode == 0
    )
    assert machine.run("cat /srv/user/.ratelab/notes.txt") == "notes\n"


def test_roles_of_the_built_collection_work_in_the_users_own_playbook(network, inventory, tmp_path):
    rules = [
        {"domain": "edge", "descriptors": [{"key": "user", "rate_limit": {"unit": "minute", "requests_per_unit": 60}}]}
    ]
    roles = [
        "ratelab.stack.redis",
        {"role": "ratelab.stack.ratelimit", "ratelimit_rules": rules},
        "ratelab.stack.envoy",
    ]
    install_collection(tmp_path / "collections")  # Ansible looks beside the playbook.
    (playbook := tmp_path / "own.yml").write_text(
        json.dumps([{"hosts": "host1", "gather_facts": False, "roles": roles}])
    )
    assert count_changes(run_ansible(inventory, playbook=playbook)) > 0
    probe = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 10083); c.request('GET', '/.ratelab/probe')"
    assert network.machines[0].run(f'python3 -c "{probe}; print(c.getresponse().status)"') == "429\n"
    assert count_changes(run_ansible(inventory, "-l", "host1", playbook="playbooks/teardown.yml")) == 1


def test_lifecycle(network, inventory, tmp_path):
    """One test, because each phase needs the state that the previous one leaves."""
    first, second = network.machines
    assert count_changes(run_ansible(inventory, "--check")) > 0
    assert [machine.run(LIST_LAB_FILES) for machine in network.machines] == ["", ""]
    # As an install leaves it when it is killed while unpacking.
    first.run("mkdir -p /opt/ratelab/.ratelab/lib/.envoy && cd $_ && touch ../.install-lock envoy")
    assert count_changes(run_ansible(inventory)) > 0
    rerun = run_ansible(inventory, "-vvv")
    assert count_changes(rerun) == 0
    assert re.findall(r"Using module file .*/(\w+)\.py", rerun.stdout) == ["ratelab_preflight"] * 2
    for machine in network.machines:
        check_sandbox(machine)
    assert "failure_mode_deny: false" in first.run("cat /opt/ratelab/envoy-a.yaml")
    assert "server_name:valkey" in second.run("/home/learner/lab/.ratelab/bin/redis-cli -p 6400 info server")
    check_locustfiles(first)
    check_drift(first, inventory)
    check_rule_change(first, inventory)
    check_invalid_config(second, inventory)
    first.reboot()
    assert first.run(LIST_UNITS).split() == UNITS
    check_unreachable_host(first, inventory, tmp_path)

    second.run("echo notes > /home/learner/lab/notes.txt")
    assert run_ratelab("down", "-i", inventory).returncode == 0
    assert [machine.run(f"{LIST_UNITS}; {LIST_LAB_FILES}") for machine in network.machines] == ["", ""]
    assert second.run("ls -A /home/learner/lab; rm -r /home/learner/lab; redis-cli get key") == "notes.txt\nvalue\n"
    assert first.run("ss -Hltn | grep -cv ':22 ' || true") == "0\n"


def check_sandbox(machine):
    assert machine.run(LIST_UNITS).split() == UNITS
    assert machine.run(LIST_EXPOSED_PORTS) == ""
    exposure_scores = re.findall(r"ratelab-\S+ +([\d.]+)", machine.run("systemd-analyze security"))
    assert len(exposure_scores) == 5
    assert max(map(float, exposure_scores)) <= 2.5


def check_locustfiles(machine):
    for path in sorted((DATA / "locustfiles").glob("*.py")):
        output = machine.run(
            f"cd /opt/ratelab/.ratelab && bin/locust -f lib/code/ratelab/data/locustfiles/{path.name} --headless "
            f"--users 1 --run-time 2s --listeners {LISTENERS} --exit-code-on-error 0 --json"
        )
        assert sum(entry["num_requests"] for entry in json.loads(output)) > 0, path.name


def check_drift(machine, inventory):
    config = machine.run("cat /opt/ratelab/redis.conf; echo '# edit' >> /opt/ratelab/redis.conf")
    status = run_ratelab("status", "two-envoys", *TIMEOUT_FLAGS, "--set=lab.proxies=3", "-i", inventory)
    assert status.returncode == 1
    assert re.findall(r"(host\d): drift: (\S+)", status.stdout) == [
        ("host1", "/opt/ratelab/redis.conf"),
        ("host1", "lab.proxies"),
        ("host2", "lab.proxies"),
    ]
    assert count_changes(run_ansible(inventory, "-l", machine.name)) == 1
    assert machine.run("cat /opt/ratelab/redis.conf") == config


def check_rule_change(machine, inventory):
    overrides = ["rules.descriptors.1.rate_limit.requests_per_unit=777"]
    pids = machine.run(LIST_PIDS)
    dry_run = run_ansible(inventory, "--check", "--diff", "-l", machine.name, overrides=overrides)
    assert "+    requests_per_unit: 777" in dry_run.stdout
    assert "777" not in machine.run("cat /opt/ratelab/runtime/config/edge.yaml")
    real_run = run_ansible(inventory, "-l", machine.name, playbook="playbooks/rules.yml", overrides=overrides)
    assert count_changes(real_run) == count_changes(dry_run) == 2  # The rules and the manifest.
    assert machine.run(LIST_PIDS) == pids


def check_invalid_config(machine, inventory):
    read_state = f"{LIST_PIDS}; cat /home/learner/lab/envoy-a.yaml"
    state = machine.run(read_state)
    process = run_ansible(inventory, "-l", machine.name, "-e", json.dumps({"envoy_routes": [{"match": "all"}]}))
    assert "envoy-a keeps its old configuration" in process.stdout
    assert machine.run(read_state) == state


def check_unreachable_host(machine, inventory, directory):
    path = directory / "unreachable.ini"
    path.write_text(inventory.read_text().replace("[labs]\n", "[labs]\noffline ansible_host=10.77.0.1\n"))
    process = run_ratelab(
        "up", "-i", path, "--set", "lab.proxies=1", "--serial=2", "--", "-l", f"offline,{machine.name}"
    )
    assert process.returncode == 4
    assert re.search(r"offline failed: .*over ssh.*--limit offline", process.stderr, re.DOTALL)
    assert re.search(r"host1 +bundled", process.stdout)
    assert machine.run(LIST_UNITS).split() == [unit for unit in UNITS if "envoy-b" not in unit]
