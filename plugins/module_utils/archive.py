"""Unpacks .tar.zst archives. A minimal host has neither a zstd nor a tar command, but systemd links libzstd."""

from __future__ import annotations

import ctypes
import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from .system import HostError

_CHUNK_SIZE = 2**20


class _Buffer(ctypes.Structure):
    """ZSTD_inBuffer and ZSTD_outBuffer."""

    _fields_ = [("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t)]


def load_libzstd() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libzstd.so.1")
    except OSError as error:
        raise HostError(f"{error}. Install the distribution's libzstd.") from error
    library.ZSTD_createDStream.restype = ctypes.c_void_p
    library.ZSTD_decompressStream.restype = ctypes.c_size_t
    return library


def extract_archive(archive: bytes, destination: Path) -> None:
    """Write the regular files with their modes, and with the mtime 0 that their bytecode records."""
    stream = io.BytesIO()
    stream.writelines(_decompress(archive))
    stream.seek(0)
    with tarfile.open(fileobj=stream, mode="r:") as tar, stream.getbuffer() as content:
        for member in tar:
            if not member.isfile() or member.name.startswith("/") or ".." in member.name.split("/"):
                raise HostError(f"The archive has the entry {member.name}; expected regular files inside it.")
            path = destination / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, member.mode & 0o755), "wb") as file:
                file.write(content[member.offset_data : member.offset_data + member.size])
            os.utime(path, (0, 0))


def _decompress(archive: bytes) -> Iterator[bytes]:
    library = load_libzstd()
    context, chunk = ctypes.c_void_p(library.ZSTD_createDStream()), ctypes.create_string_buffer(_CHUNK_SIZE)
    source = _Buffer(archive, len(archive), 0)
    try:
        while True:
            output = _Buffer(ctypes.cast(chunk, ctypes.c_char_p), _CHUNK_SIZE, 0)
            status = library.ZSTD_decompressStream(context, ctypes.byref(output), ctypes.byref(source))
            is_truncated = status and not output.position and source.position == source.size
            if is_truncated or library.ZSTD_isError(ctypes.c_size_t(status)):
                raise HostError("The archive is not a complete zstd frame.")
            yield ctypes.string_at(chunk, output.position)
            if not status:
                return
    finally:
        library.ZSTD_freeDStream(context)
