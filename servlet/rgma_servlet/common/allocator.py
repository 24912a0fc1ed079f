"""Process-wide tuning of the allocator, for the servlet and the command."""

import os
import sys

from rgma_servlet.common.resources import get_core_count

_M_ARENA_MAX = -8


def reuse_large_buffers() -> None:
    """Prevent glibc from mapping, faulting in and unmapping new buffers for every vector.

    glibc allocates from its heap up to the size of the largest block freed so far: see M_MMAP_THRESHOLD in mallopt(3).
    The pages allocated here are never touched, so this takes microseconds.
    """
    bytes(8 << 20)


def limit_arena_count() -> None:
    """Limit glibc to one arena for each core, instead of eight. Call this before any thread starts.

    Each arena retains up to 64 MiB of free memory at its top, which `release_free_memory` cannot release.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        import ctypes  # The command imports this module too, and must start quickly.

        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):  # musl has none.
            libc.mallopt(_M_ARENA_MAX, get_core_count())


def delay_arrow_release() -> None:
    """Let Arrow's allocator keep free memory from one flush to the next. Call this before Arrow is imported.

    Otherwise a sixth of a busy servlet's time goes to page faults.
    """
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "30000")


def release_free_memory() -> None:
    """Release the free memory that Arrow's allocator and the C library's retain, which DuckDB cannot reuse."""
    import pyarrow as pa  # The command imports this module too, and must start quickly.

    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()
