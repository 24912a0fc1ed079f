"""Synthetic series with the names, labels and kinds of value of a node exporter's."""

import random
from collections.abc import Callable, Iterator
from itertools import count, product, repeat
from typing import NamedTuple

type Labels = dict[str, str]
type ValueGenerator = Callable[[random.Random], Iterator[float]]


class Series(NamedTuple):
    labels: Labels
    generate_values: ValueGenerator


def _generate_zeros(_rng: random.Random) -> Iterator[float]:
    return repeat(0.0)


def _generate_ones(_rng: random.Random) -> Iterator[float]:
    return repeat(1.0)


def _generate_constant(rng: random.Random) -> Iterator[float]:
    return repeat(4096.0 * rng.randrange(1 << rng.randrange(1, 24)))


def _generate_counter(rng: random.Random) -> Iterator[float]:
    """Events or bytes, at a rate of up to about a million for each scrape, which varies by a fifth."""
    rate = 10 ** rng.uniform(-1, 6)
    total = rate * rng.randrange(100_000)
    return (float(int(total := total + rate * rng.uniform(0.9, 1.1))) for _ in count())


def _generate_seconds(rng: random.Random) -> Iterator[float]:
    """A counter with the kernel's resolution of 10 ms."""
    rate = 10 ** rng.uniform(-1, 3)
    ticks = rate * rng.randrange(100_000)
    return (int(ticks := ticks + rate * rng.uniform(0.5, 1.5)) / 100 for _ in count())


def _generate_pages(rng: random.Random) -> Iterator[float]:
    """A gauge in bytes that makes a random walk."""
    page_count = rng.randrange(1 << 12, 1 << 22)
    return (4096.0 * (page_count := page_count + rng.randint(-200, 200)) for _ in count())


def _generate_level(rng: random.Random) -> Iterator[float]:
    """A small gauge, such as a number of sockets."""
    mean = rng.randrange(200)
    return (float(mean + rng.randrange(4)) for _ in count())


def _generate_duration(rng: random.Random) -> Iterator[float]:
    """A measured time with nanosecond resolution, which no encoding predicts."""
    mean = 10 ** rng.uniform(4, 7)
    return (int(mean * rng.uniform(0.5, 1.5)) / 1e9 for _ in count())


def _combine_labels(**values_by_name: str) -> list[Labels]:
    """Return every combination of the labels, whose values are separated by spaces."""
    combinations = product(*map(str.split, values_by_name.values()))
    return [dict(zip(values_by_name, values, strict=True)) for values in combinations]


_CPUS = " ".join(map(str, range(24)))
_DISKS = _combine_labels(device="dm-0 dm-1 nvme0n1 nvme1n1 sda sdb")
_INTERFACES = _combine_labels(device="bond0 docker0 eno1 eno2 ib0 lo")
_FILESYSTEMS = [
    {"device": "/dev/mapper/vg0-root", "fstype": "ext4", "mountpoint": "/"},
    {"device": "/dev/mapper/vg0-var", "fstype": "xfs", "mountpoint": "/var"},
    {"device": "/dev/nvme0n1p1", "fstype": "xfs", "mountpoint": "/scratch"},
    {"device": "/dev/sda1", "fstype": "vfat", "mountpoint": "/boot/efi"},
    {"device": "cvmfs2", "fstype": "fuse", "mountpoint": "/cvmfs/atlas.cern.ch"},
    {"device": "tmpfs", "fstype": "tmpfs", "mountpoint": "/run"},
    {"device": "tmpfs", "fstype": "tmpfs", "mountpoint": "/run/lock"},
]
_SENSORS = _combine_labels(chip="platform_coretemp_0 platform_coretemp_1", sensor="temp1 temp2 temp3 temp4 temp5 temp6")
_COLLECTORS = _combine_labels(
    collector="arp bcache bonding btrfs conntrack cpu cpufreq diskstats dmi edac entropy filefd filesystem hwmon "
    "infiniband ipvs loadavg mdadm meminfo netclass netdev netstat nfs nvme os pressure rapl schedstat sockstat "
    "softnet stat textfile thermal_zone time timex udp_queues uname vmstat xfs zfs"
)
_HOST: list[Labels] = [{}]
_KERNEL = {"machine": "x86_64", "release": "6.12.0-55.el10.x86_64", "sysname": "Linux", "version": "#1 SMP PREEMPT"}

# A pattern for the metric's name, the words that complete it, the label sets of each metric, and their values.
_FAMILIES: list[tuple[str, str, list[Labels], ValueGenerator]] = [
    (
        "node_cpu_{}_total",
        "seconds",
        _combine_labels(cpu=_CPUS, mode="idle iowait softirq system user"),
        _generate_seconds,
    ),
    ("node_cpu_{}_total", "seconds", _combine_labels(cpu=_CPUS, mode="irq nice steal"), _generate_zeros),
    ("node_cpu_{}_total", "guest_seconds", _combine_labels(cpu=_CPUS, mode="nice user"), _generate_zeros),
    ("node_cpu_{}_hertz", "frequency_max frequency_min", _combine_labels(cpu=_CPUS), _generate_constant),
    ("node_softnet_{}_total", "processed", _combine_labels(cpu=_CPUS), _generate_counter),
    ("node_softnet_{}_total", "dropped times_squeezed", _combine_labels(cpu=_CPUS), _generate_zeros),
    ("node_schedstat_{}_total", "running_seconds waiting_seconds", _combine_labels(cpu=_CPUS), _generate_seconds),
    (
        "node_disk_{}_total",
        "read_bytes written_bytes reads_completed writes_completed writes_merged",
        _DISKS,
        _generate_counter,
    ),
    ("node_disk_{}_seconds_total", "io_time io_time_weighted read_time write_time", _DISKS, _generate_seconds),
    (
        "node_disk_{}_total",
        "discarded_sectors discards_completed discards_merged flush_requests",
        _DISKS,
        _generate_zeros,
    ),
    ("node_filesystem_{}", "avail_bytes free_bytes", _FILESYSTEMS, _generate_pages),
    ("node_filesystem_{}", "files files_free size_bytes", _FILESYSTEMS, _generate_constant),
    ("node_filesystem_{}", "device_error readonly", _FILESYSTEMS, _generate_zeros),
    (
        "node_network_{}_total",
        "receive_bytes receive_packets transmit_bytes transmit_packets",
        _INTERFACES,
        _generate_counter,
    ),
    (
        "node_network_receive_{}_total",
        "compressed drop errs fifo frame multicast nohandler",
        _INTERFACES,
        _generate_zeros,
    ),
    ("node_network_transmit_{}_total", "carrier colls compressed drop errs fifo", _INTERFACES, _generate_zeros),
    (
        "node_network_{}",
        "carrier flags iface_id mtu_bytes protocol_type speed_bytes transmit_queue_length up",
        _INTERFACES,
        _generate_constant,
    ),
    ("node_hwmon_{}", "temp_celsius", _SENSORS, _generate_level),
    (
        "node_memory_{}_bytes",
        "Active Active_anon Active_file AnonPages Buffers Cached Committed_AS Dirty Inactive Inactive_anon "
        "Inactive_file KernelStack Mapped MemAvailable MemFree PageTables SReclaimable SUnreclaim Shmem Slab",
        _HOST,
        _generate_pages,
    ),
    (
        "node_memory_{}_bytes",
        "CommitLimit DirectMap1G DirectMap2M DirectMap4k Hugepagesize MemTotal Mlocked Percpu SwapCached SwapFree "
        "SwapTotal Unevictable VmallocTotal VmallocUsed",
        _HOST,
        _generate_constant,
    ),
    (
        "node_netstat_{}",
        "IpExt_InOctets IpExt_OutOctets Tcp_ActiveOpens Tcp_InSegs Tcp_OutRsts Tcp_OutSegs Tcp_PassiveOpens "
        "Tcp_RetransSegs Udp_InDatagrams Udp_OutDatagrams Icmp_InMsgs Icmp_OutMsgs",
        _HOST,
        _generate_counter,
    ),
    (
        "node_netstat_{}",
        "Icmp_InErrors TcpExt_ListenDrops TcpExt_ListenOverflows TcpExt_SyncookiesSent Tcp_InErrs Udp_InErrors "
        "Udp_NoPorts Udp_RcvbufErrors Udp_SndbufErrors",
        _HOST,
        _generate_zeros,
    ),
    (
        "node_sockstat_{}",
        "TCP_alloc TCP_inuse TCP_mem TCP_orphan TCP_tw UDP_inuse UDP_mem sockets_used",
        _HOST,
        _generate_level,
    ),
    (
        "node_{}",
        "context_switches_total forks_total intr_total vmstat_pgfault vmstat_pgmajfault vmstat_pgpgin vmstat_pgpgout",
        _HOST,
        _generate_counter,
    ),
    (
        "node_{}",
        "load1 load15 load5 procs_blocked procs_running filefd_allocated entropy_available_bits",
        _HOST,
        _generate_level,
    ),
    ("node_scrape_collector_{}", "duration_seconds", _COLLECTORS, _generate_duration),
    ("node_scrape_collector_{}", "success", _COLLECTORS, _generate_ones),
    ("node_{}_info", "uname", [_KERNEL], _generate_ones),
    (
        "go_memstats_{}_bytes",
        "alloc heap_alloc heap_idle heap_inuse heap_released next_gc stack_inuse sys",
        _HOST,
        _generate_pages,
    ),
    ("go_{}_seconds", "gc_duration", _combine_labels(quantile="0 0.25 0.5 0.75 1"), _generate_duration),
    ("promhttp_metric_handler_{}_total", "requests", _combine_labels(code="200 500 503"), _generate_counter),
    ("{}", "up", _HOST, _generate_ones),
]


def list_target_series() -> list[Series]:
    """Return the series of one scrape, sorted by metric as the exporter sends them, without the target's labels."""
    series = [
        Series({"__name__": pattern.format(word), **labels}, generate_values)
        for pattern, words, label_sets, generate_values in _FAMILIES
        for word in words.split()
        for labels in label_sets
    ]
    return sorted(series, key=lambda one_series: list(one_series.labels.values()))
