"""The collection ratelab.stack, as ansible-galaxy builds and installs it."""

import subprocess
import sys
import tempfile
from pathlib import Path

from ratelab.paths import DATA


def install_collection(collections_path: Path) -> Path:
    """Return the collection's directory."""
    galaxy = [sys.executable, "-m", "ansible", "galaxy", "collection"]
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([*galaxy, "build", "--output-path", directory, str(DATA)], input=b"", check=True)
        (archive,) = Path(directory).iterdir()
        install = ["install", "--force", "--offline", "--collections-path", str(collections_path), str(archive)]
        subprocess.run([*galaxy, *install], input=b"", check=True)
    return collections_path / "ansible_collections/ratelab/stack"
