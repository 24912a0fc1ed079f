"""The cores and memory that this process may use, and the DuckDB defaults that follow from them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS_CGROUPS, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_PROCESS_MEMORY = Path("/proc/self/statm")
# Each DuckDB thread pins its own blocks. With less memory, sorts and windows fail instead of spilling.
_MIN_BYTES_PER_THREAD = 128 << 20
_DEFAULT_BYTES_PER_CORE = 192 << 20


def get_core_count() -> int:
    """Return the number of cores in the process's affinity mask, or fewer under a cgroup's CPU quota."""
    quotas = [text.split() for text in _read_cgroup_files("", "cpu.max")]
    quota_files, period_files = (_read_cgroup_files("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += map(list, zip(quota_files, period_files, strict=False))
    limits = (math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdecimal())
    return min([os.process_cpu_count() or 1, *limits])


def get_memory_size() -> int:
    """Return the machine's memory in bytes, or less under a cgroup's limit."""
    limits = [
        *_read_cgroup_files("", "memory.max"),
        *_read_cgroup_files("", "memory.high"),
        *_read_cgroup_files("memory", "memory.limit_in_bytes"),
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdecimal, limits))])


def get_resident_size() -> int:
    """Return the process's resident memory in bytes, or 0 on a system that does not report it."""
    with suppress(FileNotFoundError):
        return int(_PROCESS_MEMORY.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def get_default_store_memory() -> int:
    """Return the default of `store_memory` in bytes, which leaves memory for Python, Arrow and the page cache."""
    size = min(_DEFAULT_BYTES_PER_CORE * max(get_core_count(), 2), get_memory_size() // 4)
    return max(size, _MIN_BYTES_PER_THREAD)


def get_thread_count(store_memory: int) -> int:
    return max(min(get_core_count(), store_memory // _MIN_BYTES_PER_THREAD), 1)


def _read_cgroup_files(controller: str, file_name: str) -> Iterator[str]:
    """Yield the content of `file_name` for the process's cgroup and each ancestor.

    `controller` is empty for cgroup v2.
    """
    with suppress(FileNotFoundError):
        for line in _PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                # A container may see its own cgroup at the mount's root, where the longer paths do not exist.
                for cgroup in (PurePosixPath(path), *PurePosixPath(path).parents):
                    with suppress(OSError):
                        yield (_CGROUP_MOUNT / controller / cgroup.relative_to("/") / file_name).read_text().strip()
