"""The controller's cache of programs, which concurrent processes share."""

import fcntl
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from ratelab.errors import LabError


def get_entry_path(name: str, inputs: object) -> Path:
    return platformdirs.user_cache_path("ratelab") / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"


def get_entry(name: str, inputs: object, populate: Callable[[Path, Path], None]) -> Path:
    """Return the directory for `inputs`. If it is missing, one process calls `populate(directory, scratch)`."""
    if not (entry := get_entry_path(name, inputs)).exists():
        with lock_entry(entry) as staging_directory:
            if not entry.exists():
                (directory := staging_directory / "entry").mkdir()
                populate(directory, staging_directory / "scratch")
                directory.rename(entry)
    return entry


@contextmanager
def lock_entry(entry: Path) -> Iterator[Path]:
    """Yield a temporary directory on the file system of `entry`."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with tempfile.TemporaryDirectory(dir=entry.parent) as staging_directory:
                yield Path(staging_directory)
    except OSError as error:
        raise LabError(f"Cannot write {entry}: {error.strerror}. Set XDG_CACHE_HOME to a writable directory.") from None
