"""The servlet's memory usage while it inserts and returns a dataset much larger than its memory limit."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Self

import psutil

from benchmarks.dataset import Row, split_into_vectors
from benchmarks.measurements import MemoryProfile
from benchmarks.result_checks import check_rows, compute_site_totals
from benchmarks.systems.servlet import Servlet
from benchmarks.workloads.base import RunConfig

SAMPLE_INTERVAL_SECONDS = 0.02
VECTOR_SIZE = 10_000


class MemorySampler:
    """Samples the resident set size of a process on a background thread, so that peaks during a call are recorded."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._decile = 0
        self._stop_event = threading.Event()
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._lock = threading.Lock()  # Guards `decile_peaks`.
        self.decile_peaks = [0] * 10

    def __enter__(self) -> Self:
        self._future = self._executor.submit(self._sample_until_stopped)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._executor.shutdown()
        self._future.result()  # Propagate a sampling error, which would otherwise look like a flat profile.

    def track_progress[Item](self, items: Iterable[Item], count: int) -> Iterator[Item]:
        """Yield `items`, recording which tenth of `count` is in progress."""
        remaining = iter(items)
        for decile in range(10):
            self._decile = decile
            yield from islice(remaining, count * (decile + 1) // 10 - count * decile // 10)
            self._record_sample()
        yield from remaining  # The caller's check detects any extra items.

    def _sample_until_stopped(self) -> None:
        while not self._stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            self._record_sample()

    def _record_sample(self) -> None:
        decile, resident_bytes = self._decile, self._process.memory_info().rss
        with self._lock:
            self.decile_peaks[decile] = max(self.decile_peaks[decile], resident_bytes)


def profile_memory(servlet: Servlet, config: RunConfig) -> list[MemoryProfile]:
    count = config.large_tuple_count
    with MemorySampler(servlet.pid) as insert_sampler:
        for vector in split_into_vectors(insert_sampler.track_progress(_repeat_rows(config), count), VECTOR_SIZE):
            servlet.insert(vector)
        servlet.finish_inserts(count)
    with MemorySampler(servlet.pid) as select_sampler:
        actual = compute_site_totals(select_sampler.track_progress(servlet.select_all(), count))
    check_rows(actual, compute_site_totals(_repeat_rows(config)))
    return [
        MemoryProfile("insert", count, insert_sampler.decile_peaks),
        MemoryProfile("SELECT *", count, select_sampler.decile_peaks),
    ]


def _repeat_rows(config: RunConfig) -> Iterator[Row]:
    # Generating new tuples is slower than inserting them, and would leave the servlet idle.
    return islice(cycle(config.rows), config.large_tuple_count)
