"""Compiles shim.c, controls it through shared memory, and reads its trace of file operations."""

import ctypes
import mmap
import shutil
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

IS_AVAILABLE = sys.platform == "linux" and shutil.which("cc") is not None
UNLIMITED = -1
_ENTRY_HEADER = struct.Struct("=4q")


class ShimControl(ctypes.Structure):
    """Memory shared with the servlet's process. The layout must match the struct in shim.c."""

    _fields_ = (
        # The process is killed just before this numbered call on `target`. 0 disables it.
        ("calls_until_kill", ctypes.c_int64),
        # The number of bytes by which files may still grow.
        ("free_bytes", ctypes.c_int64),
        ("syncs_to_fail", ctypes.c_int64),
        # Results, which the shim writes.
        ("rejected_writes", ctypes.c_int64),
        ("failed_syncs", ctypes.c_int64),
        ("was_killed", ctypes.c_int64),
        # A substring of the paths that the faults apply to.
        ("target", ctypes.c_char * 32),
    )


class TracedCall(NamedTuple):
    """`kind` is the first letter of write, truncate, sync, failed sync, create, directory, rename or unlink."""

    position: int
    kind: str
    path: Path
    # An offset or a size. For a sync: the trace position before which it covers all calls.
    number: int = 0
    # The bytes written, or the new path of a rename.
    data: bytes = b""


def map_control(path):
    with path.open("r+b") as file:
        return ShimControl.from_buffer(mmap.mmap(file.fileno(), 0))


class Shim:
    def __init__(self, work_directory, data_directory):
        library, control_path = work_directory / "shim.so", work_directory / "control"
        self._trace_path = work_directory / "trace"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", library, source], check=True)
        self._trace_path.touch()
        self._consumed_bytes = 0
        control_path.write_bytes(ShimControl(free_bytes=UNLIMITED))
        self.control = map_control(control_path)
        self.environment = {
            "LD_PRELOAD": str(library),
            "SHIM_DATA_DIRECTORY": str(data_directory),
            "SHIM_CONTROL": str(control_path),
            "SHIM_TRACE": str(self._trace_path),
        }

    def drain_calls(self):
        """Return the calls traced since the previous drain. The servlet must not be running."""
        trace, calls, offset = self._trace_path.read_bytes(), [], 0
        self._trace_path.write_bytes(b"")
        parse_path = cache(Path)
        while (start := offset + _ENTRY_HEADER.size) <= len(trace):
            kind, number, path_size, data_size = _ENTRY_HEADER.unpack_from(trace, offset)
            if (end := start + path_size + data_size) > len(trace):
                break
            path, data = parse_path(trace[start : start + path_size].decode()), trace[start + path_size : end]
            number += self._consumed_bytes if chr(kind) in "sf" else 0
            calls.append(TracedCall(self._consumed_bytes + offset, chr(kind), path, number, data))
            offset = end
        self._consumed_bytes += len(trace)
        return calls
