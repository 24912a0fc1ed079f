"""Formats the results of a run as Markdown tables with aligned columns."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.measurements import MIB, Comparable, Measurement, MemoryProfile
from benchmarks.systems import RGMA
from benchmarks.systems.base import System
from benchmarks.workloads import WORKLOADS

MAX_MEMORY_MIB = 1024
MAX_MEMORY_GROWTH = 0.2
_TIMING_HEADER = ("Work", "System", "Tuples", "Result", "R-GMA's speed", "Target")

Cells = Sequence[str]


@dataclass
class Report:
    """Collects results, keyed by the command-line names of systems and workloads."""

    systems: dict[str, Cells] = field(default_factory=dict)
    timings: dict[str, dict[str, Comparable]] = field(default_factory=dict)
    profiles: list[MemoryProfile] = field(default_factory=list)

    def add_system(self, name: str, system: System) -> None:
        self.systems[name] = (system.get_version(), "yes" if system.syncs_before_reply else "no", system.description)

    def add_skipped(self, name: str, reason: str) -> None:
        self.systems[name] = ("", "", f"skipped: {reason}")

    def add_measurement(self, workload: str, system: str, measurement: Measurement) -> None:
        if isinstance(measurement, MemoryProfile):
            self.profiles.append(measurement)
        else:
            self.timings.setdefault(workload, {})[system] = measurement

    def __str__(self) -> str:
        tables = [
            format_table(_TIMING_HEADER, list(self._format_timing_rows())),
            format_table(
                ("Servlet RSS, MiB", "Tuples", "Highest in each tenth", "Peak", "Second half", "Target"),
                [_format_memory_row(profile) for profile in self.profiles],
            ),
            format_table(
                ("System", "Version", "Syncs before replying", "Driven by"),
                [(name, *cells) for name, cells in self.systems.items()],
            ),
        ]
        return "\n\n".join([*filter(None, tables), describe_machine()])

    def _format_timing_rows(self) -> Iterator[Cells]:
        for name, workload in WORKLOADS.items():
            timings = self.timings.get(name, {})
            for index, (system, timing) in enumerate(timings.items()):
                rgma_timing = None if system == RGMA else timings.get(RGMA)
                title = "" if index else workload.title
                comparison = _format_comparison(rgma_timing, timing, workload.targets.get(system))
                if system == RGMA and workload.baseline_target:
                    baseline_workload, target = workload.baseline_target
                    ratio, verdict = _format_comparison(timing, self.timings[baseline_workload][RGMA], target)
                    comparison = f"{ratio} {baseline_workload}", verdict
                yield title, system, f"{timing.tuple_count:,}", str(timing), *comparison


def _format_comparison(measurement: Comparable | None, baseline: Comparable, target: float | None) -> Cells:
    if measurement is None:
        return "", ""
    ratio = measurement.rate / baseline.rate
    return f"{ratio:.2f}x", "" if target is None else _format_verdict(f"{target:g}x", ratio >= target)


def _format_memory_row(profile: MemoryProfile) -> Cells:
    peak_verdict = _format_verdict(f"under {MAX_MEMORY_MIB:,}", profile.peak < MAX_MEMORY_MIB * MIB)
    growth_verdict = _format_verdict(f"flat within {MAX_MEMORY_GROWTH:.0%}", profile.growth <= MAX_MEMORY_GROWTH)
    return (
        profile.phase,
        f"{profile.tuple_count:,}",
        " ".join(f"{resident_bytes / MIB:.0f}" for resident_bytes in profile.decile_peaks),
        f"{profile.peak / MIB:.0f}",
        f"{profile.growth:+.0%}",
        f"{peak_verdict}; {growth_verdict}",
    )


def _format_verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'MISSED'}"


def format_table(header: Cells, rows: list[Cells]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    separator = ["-" * width for width in widths]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in (header, separator, *rows)
    )


def describe_machine() -> str:
    return (
        f"{_get_processor_model()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB,"
        f" data on {_get_temporary_file_system_type()}, {platform.system()} {platform.release()},"
        f" Python {platform.python_version()}"
    )


def _get_processor_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def _get_temporary_file_system_type() -> str:
    """Return the file system type of TMPDIR. On tmpfs, fsync is free, which favours the systems that call it."""
    directory = Path(tempfile.gettempdir()).resolve()
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[path] for path in (directory, *directory.parents) if path in types), "an unknown disk")
