"""One lab over two systemd hosts: as an ordinary user, through a bastion, with the passwords in a vault."""

import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from ratelab.lab import faults
from ratelab.lab.location import LabLocation
from ratelab.provision import lifecycle
from support import hosts
from support.labs import (
    LIST_EXPOSED_PORTS,
    LIST_LAB_FILES,
    find_restarted,
    get_main_pids,
    get_remaining,
    load_test_scenario,
    send_request,
)
from support.limiter import avoid_window_boundary
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(bool(hosts.get_skip_reason()), reason=str(hosts.get_skip_reason()))

SLOW_REDIS = "faults=[{slow: redis, by: 1ms}]"


def can_connect(machine, address, port):
    script = f"import socket; print(socket.socket().connect_ex(('{address}', {port})))"
    return machine.run(f'python3 -c "{script}"') == "0\n"


@pytest.fixture(scope="module")
def network():
    """The third host is the bastion, and is not part of the lab."""
    with hosts.start_network([hosts.DEBIAN_12, hosts.DEBIAN_13, hosts.DEBIAN_12]) as network:
        yield network


@pytest.fixture(scope="module")
def location(network, tmp_path_factory):
    directory, (backend, edge, bastion) = tmp_path_factory.mktemp("spread"), network.machines
    (directory / "key").write_text("vault key")
    vault = directory / "vault"
    vault.write_text(json.dumps(dict.fromkeys(["ansible_password", "ansible_become_password"], hosts.PASSWORD)))
    key_option = f"--vault-password-file={directory / 'key'}"
    subprocess.run([sys.executable, "-m", "ansible", "vault", "encrypt", key_option, vault], input=b"", check=True)
    inventory = network.write_inventory(
        directory / "inventory.ini",
        {"redis": [backend], "ratelimit": [backend, edge], "echo": [backend], "envoy": [edge, backend]},
        ansible_user=hosts.USER,
        ansible_ssh_common_args=f"-F {network.ssh_config} -J {bastion.address}",
    )
    return LabLocation(inventory, [key_option, f"-e@{vault}"])


@pytest.fixture(scope="module")
def lab(network, location):
    """Its teardown verifies that `down` removes the lab's firewall table and no other."""
    backend = network.machines[0]
    with lifecycle.provision_labs(load_test_scenario(SLOW_REDIS), location) as fleet:
        backend.run("nft add table inet other")
        yield fleet.labs[0]
    assert lifecycle.remove_labs(location) == {}
    wait_until(lambda: "python" not in backend.run("cat /proc/[0-9]*/comm || true"))  # The agents have exited too.
    assert backend.run(f"{LIST_LAB_FILES}; nft list tables") == "table inet other\n"


def test_reset_repairs_a_slow_fault_and_proxies_on_two_hosts_share_a_counter(lab):
    avoid_window_boundary()
    (redis,) = lab.get_services("redis")
    faults.apply_fault(lab, "slow", "redis", 0.05)
    assert lab.get_state(redis) == "slow"
    lab.reset()
    assert lab.get_state(redis) == "running"
    assert {proxy.host for proxy in lab.get_services("envoy")} == {"host1", "host2"}
    assert [get_remaining(lab, proxy) for proxy in ("envoy-a", "envoy-b")] == ["99", "98"]


def test_access_log_is_readable_while_the_sandboxed_proxy_is_dead(lab):
    for proxy in lab.get_services("envoy"):
        send_request(lab, proxy.name, ratelab_id="7")
        wait_until(lambda proxy=proxy: lab.read_access_log(proxy, 0))
        faults.apply_fault(lab, "kill", proxy.name)
        assert lab.read_access_log(proxy, 0) == b"7 - via_upstream\n"
    lab.reset()
    assert lab.read_access_log(proxy, 0) == b""


def test_firewall_admits_only_lab_hosts_and_open_networks(network, location, lab):
    backend, edge, bastion = network.machines
    exposed = [
        service for service in lab.services if (service.host, service.address) == (backend.name, backend.address)
    ]
    assert sorted(service.name for service in exposed) == ["echo", "envoy-b", "ratelimit", "relay-redis"]
    assert backend.run(LIST_EXPOSED_PORTS).split() == sorted(f"{backend.address}:{service.port}" for service in exposed)
    for service in exposed:
        assert can_connect(edge, backend.address, service.port)
        assert not can_connect(bastion, backend.address, service.port)

    pids = get_main_pids(lab)
    arguments = [*location.ansible_args, "--limit", backend.name, "-e", f"ratelab_open_to={bastion.address}"]
    with lifecycle.provision_labs(load_test_scenario(SLOW_REDIS), replace(location, ansible_args=arguments)) as fleet:
        assert find_restarted(pids, fleet.labs[0]) == {"envoy-b"}
    assert [service.name for service in exposed if can_connect(bastion, backend.address, service.port)] == ["envoy-b"]


def test_no_secret_is_in_a_log_a_command_line_or_a_public_file(network, lab):
    backend = network.machines[0]
    password = lab.connect_redis(lab.get_services("redis")[0]).config_get("requirepass")["requirepass"]
    assert len(password) >= 32
    assert "NOAUTH" in backend.run("/opt/ratelab/.ratelab/bin/redis-cli ping")
    read_public_files = "find /opt/ratelab /etc/systemd/system -name lib -prune -o -type f -perm -004 -exec cat {} +"
    text = backend.run(f"journalctl --all; cat /proc/[0-9]*/cmdline 2> /dev/null; {read_public_files}")
    assert "Ready to accept connections" in text
    assert password not in text + str(lab.read_configs())
    assert hosts.PASSWORD not in text


@pytest.mark.parametrize("target", ["redis", "ratelimit", "envoy-b"])
@pytest.mark.parametrize(("action", "state"), [("stop", "stopped"), ("kill", "stopped"), ("freeze", "frozen")])
def test_fault_and_repair(lab, target, action, state):
    faults.apply_fault(lab, action, target)
    assert {lab.get_state(service) for service in lab.resolve_target(target)} == {state}
    faults.repair_fault(lab, target)
    wait_until(lambda: get_remaining(lab, "envoy-b"))


def test_worker_runs_unprivileged_and_reaches_the_controller(lab):
    (host,) = lab.load_hosts
    with socket.create_server(("127.0.0.1", 0)) as master:
        script = f"""if True:
            import getpass, socket, sys, locust, ratelab.load
            with socket.create_connection(("127.0.0.1", {host.forward_remote_port(master.getsockname()[1])})) as master:
                master.sendall(f"{{getpass.getuser()}} {{sys.version_info.minor}}".encode())
            sys.stdin.read()"""
        master.settimeout(60)
        with host.spawn_process([*host.python_command, "-c", script]) as worker, master.accept()[0] as connection:
            assert connection.recv(100) == b"learner 13"
        assert worker.returncode == 0
    offset, error = host.measure_clock_offset()
    assert abs(offset) <= error  # The hosts share this machine's clock.
