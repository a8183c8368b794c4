"""Throwaway systemd hosts with SSH, on a network of their own with no external route.

Each is a container on an overlay of a cached Debian image. Root logs in with a key. `learner` has a password, for SSH
and for sudo. The only package mirror is a directory in the image, with Redis and nftables.
"""

import fcntl
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs

DEBIAN_11, DEBIAN_12, DEBIAN_13 = "bullseye", "bookworm", "trixie"
USER, PASSWORD = "learner", "open sesame $1"
CACHE = platformdirs.user_cache_path("ratelab-test-hosts")
_TOOLS = ("mmdebstrap", "systemd-nspawn", "apt-ftparchive", "ip", "ssh", "sshpass")
_PACKAGES = "systemd,systemd-sysv,dbus,openssh-server,python3,python3-apt,sudo,iproute2"
_CUSTOMIZE_HOOK = """
mkdir -p "$1/srv/mirror/partial"
apt-get install --yes --download-only --option Dir::Cache::Archives="$1/srv/mirror" redis-server nftables
(cd "$1/srv/mirror" && apt-ftparchive packages . > Packages)
echo 'deb [trusted=yes] file:/srv/mirror ./' > "$1/etc/apt/sources.list"
install -D -m 600 {key}.pub "$1/root/.ssh/authorized_keys"
chroot "$1" useradd --create-home --groups sudo --shell /bin/bash {user}
echo {login} | chroot "$1" chpasswd
echo testhost > "$1/etc/hostname"
echo '127.0.1.1 testhost' >> "$1/etc/hosts"
"""
# ssh receives a socket that was opened inside the hosts' network, so this machine needs no route there.
_PROXY_SCRIPT = (
    "import socket, sys; connection = socket.create_connection((sys.argv[1], 22), 5); "
    "socket.send_fds(socket.socket(fileno=1), [b'.'], [connection.fileno()])"
)


def get_skip_reason() -> str | None:
    if os.geteuid() != 0:
        return "systemd test hosts need root"
    missing = [tool for tool in _TOOLS if not shutil.which(tool)]
    return f"systemd test hosts need {', '.join(missing)}" if missing else None


def _run_command(*command: object) -> str:
    process = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed: {process.stdout}{process.stderr}")
    return process.stdout


def build_image(release: str) -> Path:
    """Takes about a minute at first use."""
    directory = CACHE / release
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "root").exists():
            staging, key = Path(tempfile.mkdtemp(dir=directory)), directory / "key"
            staging.chmod(0o755)
            if not key.exists():
                _run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
            hook = _CUSTOMIZE_HOOK.format(key=shlex.quote(str(key)), user=USER, login=shlex.quote(f"{USER}:{PASSWORD}"))
            hook = f'set -e; export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"{hook}'
            options = ["--variant=minbase", f"--include={_PACKAGES}", "--dpkgopt=force-unsafe-io"]
            _run_command("mmdebstrap", *options, f"--customize-hook={hook}", release, staging)
            staging.rename(directory / "root")
    return directory


@dataclass
class Machine:
    name: str
    address: str
    image: Path
    directory: Path
    namespace: str
    ssh_config: Path
    process: subprocess.Popen[bytes] | None = None

    def run(self, script: str) -> str:
        """Run a shell script as root, and return its output."""
        return _run_command("ssh", "-F", self.ssh_config, self.address, script)

    def install_packages(self, *names: str) -> None:
        """Install Debian packages through this machine's network, since the host has none."""
        root, codename = self.directory / "root", self.image.name
        sources = Path("/etc/apt/sources.list.d/debian.sources").read_text()
        if codename not in sources:
            raise RuntimeError(f"{self.name} runs {codename}, and this machine has no package sources for it.")
        (root / "etc/apt/sources.list.d/debian.sources").write_text(sources)
        (root / "etc/apt/sources.list").unlink()
        options = [f"-oDir={root}", f"-oDir::State::status={root}/var/lib/dpkg/status", "-oAPT::Sandbox::User=root"]
        _run_command("apt-get", *options, "update")
        _run_command("apt-get", *options, "install", "--yes", "--no-install-recommends", "--download-only", *names)
        self.run(f"DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {shlex.join(names)}")

    def count_received_bytes(self) -> int:
        return int(
            _run_command("ip", "netns", "exec", self.namespace, "cat", "/sys/class/net/eth0/statistics/rx_bytes")
        )

    def boot(self) -> None:
        # Each host needs a cgroup of its own, or units of the same name on two hosts would share one.
        enter_cgroups = "".join(
            f"mkdir -p {group} && echo $$ > {group}/cgroup.procs && " for group in self._list_cgroups()
        )
        nspawn = ["systemd-nspawn", "--quiet", "--boot", "--register=no", "--keep-unit", "--console=passive"]
        nspawn += [f"--directory={self.directory}/root", f"--machine={self.namespace}"]
        nspawn += ["--capability=CAP_NET_ADMIN", f"--network-namespace-path=/run/netns/{self.namespace}"]
        with (self.directory / "log").open("w") as log:
            command = ["sh", "-c", f"{enter_cgroups}exec setpriv --pdeathsig TERM {shlex.join(nspawn)}"]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def wait_for_boot(self) -> None:
        deadline = time.monotonic() + 120
        while True:
            try:
                self.run("systemctl is-system-running --wait || true")
                return
            except RuntimeError as error:
                if time.monotonic() > deadline or not self.process or self.process.poll() is not None:
                    raise RuntimeError(f"{self.name} did not boot: {(self.directory / 'log').read_text()}") from error
                time.sleep(0.2)

    def request_shutdown(self) -> None:
        if self.process:
            self.process.terminate()

    def shut_down(self) -> None:
        self.request_shutdown()
        if self.process:
            self.process.wait()
        for group in self._list_cgroups():
            for directory, _, _ in os.walk(group, topdown=False):
                Path(directory).rmdir()

    def reboot(self) -> None:
        self.shut_down()
        _run_command(
            "ip", "netns", "exec", self.namespace, "nft", "flush", "ruleset"
        )  # The namespace outlives the boot.
        self.boot()
        self.wait_for_boot()

    def _list_cgroups(self) -> list[Path]:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
        roots = [path for _, path, kind, options, *_ in mounts if kind == "cgroup2" or "name=systemd" in options]
        return [Path(root, self.namespace) for root in roots]


@dataclass
class Network:
    machines: list[Machine]
    ssh_config: Path

    def write_inventory(self, path: Path, groups: Mapping[str, Sequence[Machine | str]], **variables: object) -> Path:
        """Write an INI inventory. A member is a machine, or a whole line."""
        lines = []
        for group, members in groups.items():
            lines.append(f"[{group}]")
            lines += [host if isinstance(host, str) else f"{host.name} ansible_host={host.address}" for host in members]
        variables = {"ansible_user": "root", "ansible_ssh_common_args": f"-F {self.ssh_config}", **variables}
        lines += ["[all:vars]", *(f"{name}={value}" for name, value in variables.items())]
        path.write_text("\n".join(lines) + "\n")
        return path


@contextmanager
def start_network(releases: Sequence[str]) -> Iterator[Network]:
    """One booted host for each release that is listed. They are named `host1`, `host2` and so on."""
    switch = f"ratelab-{secrets.token_hex(4)}"
    images = {release: build_image(release) for release in releases}
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hosts-", dir=CACHE)))
        _add_namespace(cleanup, switch)
        _run_ip(switch, "link add switch type bridge", "address add 10.77.0.1/24 dev switch", "link set switch up")
        machines = [
            Machine(
                f"host{number}",
                f"10.77.0.{number + 10}",
                images[release],
                directory / str(number),
                f"{switch}-{number}",
                directory / "ssh_config",
            )
            for number, release in enumerate(releases, 1)
        ]
        _configure_ssh(directory, switch, machines)
        for machine in machines:
            _prepare_machine(cleanup, switch, machine)
            machine.boot()
        for machine in machines:
            cleanup.callback(machine.request_shutdown)  # So that all shut down in parallel.
            machine.wait_for_boot()
        yield Network(machines, directory / "ssh_config")


def _run_ip(namespace: str, *commands: str) -> None:
    for command in commands:
        _run_command("ip", "-netns", namespace, *command.split())


def _add_namespace(cleanup: ExitStack, name: str) -> None:
    _run_command("ip", "netns", "add", name)
    cleanup.callback(_run_command, "ip", "netns", "delete", name)
    _run_ip(name, "link set lo up")


def _prepare_machine(cleanup: ExitStack, switch: str, machine: Machine) -> None:
    _add_namespace(cleanup, machine.namespace)
    veth_pair = f"link add {machine.name} type veth peer name eth0 netns {machine.namespace}"
    _run_ip(switch, veth_pair, f"link set {machine.name} master switch up")
    _run_ip(machine.namespace, f"address add {machine.address}/24 dev eth0", "link set eth0 up")
    for part in ("changes", "work", "root"):
        (machine.directory / part).mkdir(parents=True)
    layers = (
        f"lowerdir={machine.image}/root,upperdir={machine.directory}/changes,workdir={machine.directory}/work,volatile"
    )
    _run_command("mount", "--types=overlay", f"--options={layers}", "overlay", machine.directory / "root")
    cleanup.callback(_run_command, "umount", "--lazy", machine.directory / "root")
    cleanup.callback(machine.shut_down)


def _configure_ssh(directory: Path, switch: str, machines: list[Machine]) -> None:
    host_keys = [
        f"{host.address} {(host.image / 'root/etc/ssh/ssh_host_ed25519_key.pub').read_text()}" for host in machines
    ]
    (directory / "known_hosts").write_text("".join(host_keys))
    proxy_command = shlex.join(
        ["nsenter", f"--net=/run/netns/{switch}", sys.executable, "-IS", "-c", _PROXY_SCRIPT, "%h"]
    )
    settings = [f"Host {host.address}\n  IdentityFile {host.image / 'key'}" for host in machines]
    settings += ["Host *", "User root", f"UserKnownHostsFile {directory}/known_hosts", "StrictHostKeyChecking yes"]
    settings += [f"ProxyCommand {proxy_command}", "ProxyUseFdpass yes", "KexAlgorithms curve25519-sha256"]
    (directory / "ssh_config").write_text("\n".join(settings) + "\n")
