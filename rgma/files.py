"""Durable file operations: they survive a power failure."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # On macOS, fsync does not flush the drive's cache.
    else:
        os.fdatasync(descriptor)


def write_buffers(descriptor: int, buffers: Sequence[bytes | memoryview], offset: int) -> None:
    """Write all of `buffers` at `offset`, without a sync."""
    written_bytes = os.pwritev(descriptor, buffers, offset)
    while written_bytes < sum(map(len, buffers)):
        written_bytes += os.pwrite(descriptor, b"".join(buffers)[written_bytes:], offset + written_bytes)


def sync_path(path: Path) -> None:
    """Sync a file or a directory. Created and removed entries are durable only after their directory is synced."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_directory(directory: Path) -> None:
    """Create `directory` and any missing parents with mode 0700, and sync their entries."""
    if not directory.parent.exists():
        create_directory(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(PermissionError):  # For example, a /home with execute but no read permission.
        sync_path(directory.parent)


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def create_private_file(path: Path) -> BinaryIO:
    """Create and open a file with mode 0600. Raises `FileExistsError` if `path` exists, even as a symbolic link."""
    return open(path, "xb", opener=_open_private)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` durably. After a crash, it has either its previous content or all of `content`."""
    temporary_path = path.with_name(path.name + ".draft")
    with open(temporary_path, "wb", opener=_open_private) as file:
        file.write(content)
        file.flush()
        sync_file(file.fileno())
    temporary_path.replace(path)
    sync_path(path.parent)
