"""The checks behind /health: whether the servlet can accept inserts, and whether anything else is failing."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rgma import files
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.jobs import Job
from rgma_servlet.monitoring.problems import ProblemService
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.streaming.stream_limiter import StreamLimiter

PROBE_FILE = "probe"
_PROBE_BYTES = 64 << 10
_SYNC_TIMEOUT_SECONDS = 30.0
# A load balancer sends no inserts to a failing servlet, so a failure must expire without a successful insert.
_INSERT_FAILURE_WINDOW_SECONDS = 5.0


class DiskProbe:
    """Writes and fsyncs a small file, so that even an idle servlet detects a full or failing disk."""

    def __init__(self, directory: Path, clock: Clock) -> None:
        self._path = directory / PROBE_FILE
        self._clock = clock
        # Random, because a file system may store zeros without allocating space.
        self._content = os.urandom(_PROBE_BYTES)
        self._start_time = math.inf
        self._has_failed = False

    @property
    def is_failing(self) -> bool:
        return self._has_failed or self._clock.monotonic() - self._start_time > _SYNC_TIMEOUT_SECONDS

    def run(self) -> None:
        self._start_time, has_failed = self._clock.monotonic(), True
        try:
            self._write_probe_file()
            has_failed = False
        finally:
            self._start_time, self._has_failed = math.inf, has_failed

    def _write_probe_file(self) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            bytes_written = 0
            while bytes_written < _PROBE_BYTES:
                bytes_written += os.pwritev(descriptor, [self._content[bytes_written:]], bytes_written)
            files.sync_file(descriptor)
        finally:
            try:
                os.ftruncate(descriptor, 0)  # Otherwise the next run would not need to allocate space.
            finally:
                os.close(descriptor)


class HealthService:
    def __init__(
        self,
        probe: DiskProbe,
        log_writer: LogWriter,
        stream_limiter: StreamLimiter,
        jobs: Sequence[Job],
        problem_service: ProblemService,
        clock: Clock,
    ) -> None:
        self._probe = probe
        self._log_writer = log_writer
        self._stream_limiter = stream_limiter
        self._jobs = jobs
        self._problem_service = problem_service
        self._clock = clock
        (self._apply_job,) = (job for job in jobs if job.name == "apply")

    def list_failed_checks(self) -> list[str]:
        """Return the names of the checks that currently prevent inserts."""
        seconds_since_failure = self._clock.monotonic() - self._log_writer.last_failure_time
        has_insert_failed = seconds_since_failure < _INSERT_FAILURE_WINDOW_SECONDS
        checks = {
            "disk": self._probe.is_failing or has_insert_failed,
            "store": self._apply_job.error is not None,
            "stopping": self._stream_limiter.is_stopping,
        }
        return [name for name, has_failed in checks.items() if has_failed]

    def build_report(self) -> dict[str, Any]:
        """Return the body of /health. It needs no token, so it names no table, file or error."""
        failed_checks = self.list_failed_checks()
        jobs = [job.get_status() | {"failing": job.error is not None} for job in self._jobs]
        problem_counts = self._problem_service.count_by_type()
        problems = {problem_type: count for problem_type, count in problem_counts.items() if count}
        status = "failing" if failed_checks else "degraded" if problems else "ok"
        return {"status": status, "obstacles": failed_checks, "problems": problems, "jobs": jobs}
