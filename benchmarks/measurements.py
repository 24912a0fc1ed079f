"""The measurement types that workloads return."""

from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Timing:
    tuple_count: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.tuple_count / self.seconds


class Throughput(Timing):
    """A timing reported in tuples per second."""

    def __str__(self) -> str:
        return f"{self.rate:,.0f} tuples/s"


class Latency(Timing):
    """A timing reported as the latency of one request."""

    def __str__(self) -> str:
        return f"{self.seconds * 1000:,.1f} ms"


@dataclass(frozen=True)
class DiskUsage:
    tuple_count: int
    size_bytes: int

    @property
    def rate(self) -> float:
        """Tuples per byte, so that higher is better, as for `Timing.rate`."""
        return self.tuple_count / self.size_bytes

    def __str__(self) -> str:
        return f"{self.size_bytes / self.tuple_count:,.1f} bytes a tuple"


@dataclass(frozen=True)
class MemoryProfile:
    """The peak resident set size, in bytes, during each tenth of a phase."""

    phase: str
    tuple_count: int
    decile_peaks: list[int]

    @property
    def peak(self) -> int:
        return max(self.decile_peaks)

    @property
    def growth(self) -> float:
        """Relative increase of the second half's peak over the first half's. Halves allow time for caches to fill."""
        midpoint = len(self.decile_peaks) // 2
        return max(self.decile_peaks[midpoint:]) / max(self.decile_peaks[:midpoint]) - 1

    def __str__(self) -> str:
        return f"{self.phase} peaks at {self.peak / MIB:,.0f} MiB"


Comparable = Timing | DiskUsage
Measurement = Comparable | MemoryProfile
