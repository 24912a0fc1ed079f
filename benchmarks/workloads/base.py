"""The definition of a workload, and its input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from benchmarks.dataset import Row
from benchmarks.measurements import Measurement
from benchmarks.systems.base import System


@dataclass(frozen=True)
class RunConfig:
    """The input of one run, the same for every system and workload."""

    rows: list[Row]
    repeats: int
    large_tuple_count: int
    insert_seconds: float = 3  # Time limit of a timed insert.

    def expand_rows(self) -> RunConfig:
        """Return a copy whose rows are repeated up to `large_tuple_count`."""
        return replace(self, rows=list(islice(cycle(self.rows), self.large_tuple_count)))

    def get_rows(self, system: System) -> list[Row]:
        return self.rows[: system.max_tuple_count]


@dataclass(frozen=True)
class Workload:
    title: str
    required_interface: type  # The System subclass that a driver must extend.
    measure: Callable[[Any, RunConfig], Sequence[Measurement]]  # Called with a running system.
    targets: Mapping[str, float] = field(default_factory=dict)  # The target speed ratio against each peer.
    is_read_only: bool = False  # Runs on a preloaded system, shared with other read-only workloads.
    # Another R-GMA workload, and the target speed ratio against it.
    baseline_target: tuple[str, float] | None = None
    is_large: bool = False  # Uses `large_tuple_count` rows, and is skipped by default.
