"""Flushes like those of a Telegraf agent on a worker node: 60 lines over 12 measurements."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from benchmarks.dataset import HOST_COUNT
from benchmarks.small_requests.messages import TIMESTAMP_SUFFIX, get_rows


class LineType(NamedTuple):
    """One line per tag set. The field names of each type are separated by spaces."""

    measurement: str
    tag_sets: Sequence[str] = ("",)
    integers: str = ""
    floats: str = ""
    strings: str = ""


_MOUNTS = ("/", "/boot", "/home", "/scratch", "/tmp", "/var")
_DISKS = ("sda", "sda1", "sda2", "sda3", "sda4", "sda5", "sda6", "sdb", "sdb1", "dm-0")
_CPU_STATES = ("guest", "guest_nice", "idle", "iowait", "irq", "nice", "softirq", "steal", "system", "user")

LINE_TYPES = (
    LineType(
        "cpu",
        [f",cpu=cpu{name}" for name in (*range(16), "-total")],
        floats=" ".join(f"usage_{state}" for state in _CPU_STATES),
    ),
    LineType(
        "mem",
        integers="active available buffered cached commit_limit committed_as dirty free high_free high_total"
        " huge_page_size huge_pages_free huge_pages_total inactive low_free low_total mapped page_tables shared slab"
        " sreclaimable sunreclaim swap_cached swap_free swap_total total used vmalloc_chunk vmalloc_total vmalloc_used"
        " write_back write_back_tmp",
        floats="available_percent used_percent",
    ),
    LineType(
        "disk",
        [f",device=sda{number},fstype=ext4,mode=rw,path={path}" for number, path in enumerate(_MOUNTS, 1)],
        integers="free inodes_free inodes_total inodes_used total used",
        floats="inodes_used_percent used_percent",
    ),
    LineType(
        "diskio",
        [f",name={name}" for name in _DISKS],
        integers="io_time iops_in_progress merged_reads merged_writes read_bytes read_time reads weighted_io_time"
        " write_bytes write_time writes",
    ),
    LineType(
        "net",
        [f",interface={name}" for name in ("bond0", "eth0", "eth1", "ib0")],
        integers="bytes_recv bytes_sent drop_in drop_out err_in err_out packets_recv packets_sent speed",
    ),
    # Telegraf sends `system` and `swap` as several lines with the same series and timestamp.
    LineType("system", integers="n_cpus n_users", floats="load1 load15 load5"),
    LineType("system", integers="uptime"),
    LineType("system", strings="uptime_format"),
    LineType("swap", integers="free total used", floats="used_percent"),
    LineType("swap", integers="in out"),
    LineType("kernel", integers="boot_time context_switches entropy_avail interrupts processes_forked"),
    LineType("processes", integers="blocked dead idle paging running sleeping stopped total total_threads zombies"),
    LineType(
        "netstat",
        integers="tcp_close tcp_close_wait tcp_closing tcp_established tcp_fin_wait1 tcp_fin_wait2 tcp_last_ack"
        " tcp_listen tcp_none tcp_syn_recv tcp_syn_sent tcp_time_wait udp_socket",
    ),
    LineType("temp", [f",sensor=coretemp_core_{core}" for core in range(8)], floats="temp"),
    LineType(
        "procstat",
        [f",process_name={name},user=root" for name in ("chronyd", "condor", "cvmfs2", "rsyslogd", "sshd", "telegraf")],
        integers="memory_rss memory_vms num_fds num_threads pid read_bytes write_bytes",
        floats="cpu_time_system cpu_time_user cpu_usage memory_usage",
    ),
)


def count_flush_values() -> Counter[tuple[str, str]]:
    """Return the number of values in a flush for one field of each line type, by measurement and field."""
    return Counter(
        (line_type.measurement, (line_type.integers or line_type.floats or line_type.strings).split()[0])
        for line_type in LINE_TYPES
        for _ in line_type.tag_sets
    )


@cache
def generate_flushes() -> list[str]:
    """Generate one flush per host."""
    rng = random.Random(1)
    return [
        "".join(
            _format_line(line_type, f"{tags},host={host},site={site}", rng)
            for line_type in LINE_TYPES
            for tags in line_type.tag_sets
        )
        for site, host, *_ in get_rows()[:HOST_COUNT]
    ]


def _format_line(line_type: LineType, tags: str, rng: random.Random) -> str:
    # Real counters range from zero to terabytes, and many percentages are zero.
    fields = [
        *(f"{name}={int(10 ** (rng.random() * 13 - 2))}i" for name in line_type.integers.split()),
        *(f"{name}={max(0, rng.random() * 150 - 50)}" for name in line_type.floats.split()),
        *(f'{name}="{rng.randrange(2, 400)} days,  {rng.randrange(10)}:30"' for name in line_type.strings.split()),
    ]
    sorted_tags = ",".join(sorted(tags.split(",")))
    return f"{line_type.measurement}{sorted_tags} {','.join(fields)}{TIMESTAMP_SUFFIX}\n"
