"""The archives that hosts receive: tar, compressed with zstd, which unpacks five times faster than gzip."""

import hashlib
import io
import os
import sys
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ARCHIVE_NAME = "archive.tar.zst"
CHECKSUM_NAME = "sha256"

Members = Mapping[str, Path]
"""Source files by their path in an archive."""


@dataclass(frozen=True)
class Artifact:
    name: str
    """The directory under `.ratelab/lib` to which a host unpacks it."""
    path: str
    sha256: str

    @classmethod
    def from_directory(cls, name: str, directory: Path) -> Self:
        return cls(name, str(directory / ARCHIVE_NAME), (directory / CHECKSUM_NAME).read_text())


def write_archive(members: Members, directory: Path, strip: bool) -> None:
    """Reproducible, so that a second controller finds nothing to change."""
    options: dict[int, int] = {zstd.CompressionParameter.compression_level: 9, zstd.CompressionParameter.nb_workers: 4}
    with (
        zstd.ZstdFile(directory / ARCHIVE_NAME, "w", options=options) as stream,
        tarfile.open(fileobj=stream, mode="w|") as tar,
    ):
        for name, path in sorted(members.items()):
            content = path.read_bytes()
            if path.suffix == ".pyc":  # Python ignores bytecode unless it records the mtime of its source, which is 0.
                content = content[:8] + bytes(4) + content[12:]
            elif strip and content.startswith(b"\x7fELF"):
                content = _erase_debug_sections(content)
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if os.access(path, os.X_OK) else 0o644
            tar.addfile(entry, io.BytesIO(content))
    (directory / CHECKSUM_NAME).write_text(hash_file(directory / ARCHIVE_NAME))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _erase_debug_sections(binary: bytes) -> bytes:
    """Zeros compress to nothing. Unlike `strip`, this moves no section and needs no binutils for each architecture."""
    from elftools.elf.elffile import ELFFile  # Slow to import, and unused with a warm cache.

    erased = bytearray(binary)
    for section in ELFFile(io.BytesIO(binary)).iter_sections("SHT_PROGBITS"):
        if section.name.startswith(".debug_"):
            offset, size = section["sh_offset"], section["sh_size"]
            erased[offset : offset + size] = bytes(size)
    return bytes(erased)
