"""Downloads of pinned builds, from conda-forge and from the Python package index."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from ansible_collections.ratelab.stack.plugins.module_utils.system import MIN_GLIBC
from ratelab.errors import LabError

_CHANNEL = "conda-forge"
_DOWNLOAD_TIMEOUT = 300
_OFFLINE_ADVICE = "Without a network, use `ratelab up --bundle FILE` with a bundle for this platform."


class CondaPackage(NamedTuple):
    name: str
    version: str
    build: str
    sha256: str


# The linux-64 builds. Beside glibc 2.17, OpenSSL is the only library that the servers link.
_OPENSSL = CondaPackage(
    "openssl", "3.6.5", "h781a0a9_0", "9c1533f1cf784f0e250919c0c9762d0b0e6bc727a79290ffb7cea1ceca1d038c"
)
_REDIS = CondaPackage(
    "redis-server", "7.4.7", "h35e630c_0", "c49d1f8c19a5f045bf7526825429fd94c520e2081c1246734301aeb2006aa6b6"
)
_VALKEY = CondaPackage(
    "valkey-server", "9.1.0", "h519b1b1_0", "0246587170f378baf8f72175e680b049abe39cf5ce412b6f1635fa12f93a1806"
)
REDIS_PACKAGES = {"redis": (_REDIS, _OPENSSL), "valkey": (_VALKEY, _OPENSSL)}
# With the libraries of the standard modules that the services and Locust import.
PYTHON_PACKAGES = (
    CondaPackage(
        "python", "3.11.17", "h5f976f7_2_cpython", "4429baf50718406938c256b8b65bc4fbbaeb9b1513ba161f618908f302cc03e3"
    ),
    CondaPackage("libexpat", "2.8.5", "hd2095e1_0", "6de73033a7c5f712c9c5a54124e4581e025691029835e5bceaf10a333a7e7bc0"),
    CondaPackage("libffi", "3.7.0", "h81df57d_1", "c8c7583ef063bc3c430f1d48298e5ad24f796a35c22ed5b14183325825a61106"),
    CondaPackage("libzlib", "1.3.2", "h25fd6f3_3", "eb8a0db0aa570124f7d2a93d7c7f596e3390df5e047818d873baad32985fc736"),
    _OPENSSL,
)
# Off x86_64, these are pinned only to a compatible series.
_VERSION_RANGES = {"python": "3.11.*", "libexpat": "2.*", "libffi": "3.*", "libzlib": "1.*", "openssl": "3.*"}


def download_conda_package(package: CondaPackage, machine: str, destination: Path) -> None:
    """Verify and unpack a package. Off x86_64, the channel's index supplies the build and its checksum."""
    import asyncio

    import rattler  # Slow to import, and unused with a warm cache.
    from rattler.networking import RetryMiddleware
    from rattler.package_streaming import download_to_path, extract

    destination.mkdir(parents=True)
    archive = destination.with_suffix(".conda")

    async def download() -> None:
        url = f"{rattler.Channel(_CHANNEL).base_url}linux-64/{package.name}-{package.version}-{package.build}.conda"
        sha256: bytes | None = bytes.fromhex(package.sha256)
        if machine != "x86_64":
            specs = [f"{package.name} {_VERSION_RANGES.get(package.name, '==' + package.version)}"]
            records = await rattler.Gateway().query(
                [_CHANNEL], [rattler.Subdir(f"linux-{machine}")], specs, recursive=False
            )
            if not (builds := [record for group in records for record in group]):
                raise LookupError("the channel has no such build")
            url, sha256 = max(builds).url, max(builds).sha256
        client = rattler.Client([RetryMiddleware(2)], timeout=_DOWNLOAD_TIMEOUT)
        await download_to_path(client, url, archive)
        if (digest := hashlib.sha256(archive.read_bytes()).digest()) != sha256:
            raise ValueError(f"its SHA-256 is {digest.hex()}; expected {(sha256 or b'').hex()}")
        extract(archive, destination)

    try:
        with ThreadPoolExecutor(1) as pool:  # The caller's thread may already run an event loop.
            pool.submit(asyncio.run, download()).result()
    except Exception as error:  # rattler's exceptions have no common base class.
        raise LabError(
            f"Cannot download {package.name} {package.version} for {machine} from {_CHANNEL}: {str(error).strip()}\n"
            f"Check the network, HTTPS_PROXY and SSL_CERT_FILE. {_OFFLINE_ADVICE} "
            "The inventory variables redis_binary and ratelab_python select programs of your own."
        ) from None


def download_wheels(requirements: Iterable[str], machine: str, python_version: str, destination: Path) -> None:
    """Unpack wheels for another platform, in the versions that the controller has installed."""
    tags = [*(f"manylinux_2_{minor}" for minor in range(17, MIN_GLIBC[1] + 1)), "manylinux2014"]
    with tempfile.NamedTemporaryFile("w") as constraints:
        pins = {f"{distribution.name}=={distribution.version}" for distribution in metadata.distributions()}
        print(*pins, sep="\n", file=constraints, flush=True)
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--retries=2",
            "--only-binary=:all:",
        ]
        command += [f"--target={destination}", f"--constraint={constraints.name}", f"--python-version={python_version}"]
        command += [*(f"--platform={tag}_{machine}" for tag in tags), *requirements]
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PIP_USER": "0"})
    if process.returncode:
        stderr = "\n".join(process.stderr.strip().splitlines()[-5:])
        raise LabError(
            f"Cannot download the wheels for {machine} and Python {python_version}: pip exited with status "
            f"{process.returncode}.\n{stderr}\nCheck that pip on the controller reaches its package index. "
            f"{_OFFLINE_ADVICE}"
        )
