"""The resource usage of a server process."""

import threading
from typing import Self

import psutil

_SAMPLE_INTERVAL_SECONDS = 0.1


class UsageMonitor:
    """Measures the CPU time, and samples the peak RSS and thread count, of a process during a `with` block."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._stop_event = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_stopped)
        self.cpu_seconds = 0.0
        self.peak_rss_bytes = 0
        self.peak_thread_count = 0

    def __enter__(self) -> Self:
        self._initial_cpu_seconds = self._get_cpu_seconds()
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_event.set()
        self._sampler.join()
        self.cpu_seconds = self._get_cpu_seconds() - self._initial_cpu_seconds

    def _get_cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return float(times.user + times.system)

    def _sample_until_stopped(self) -> None:
        while True:
            self.peak_rss_bytes = max(self.peak_rss_bytes, self._process.memory_info().rss)
            self.peak_thread_count = max(self.peak_thread_count, self._process.num_threads())
            if self._stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
                return
