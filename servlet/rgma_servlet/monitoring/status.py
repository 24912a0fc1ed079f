"""The status report for operators: tables, producers, consumers, republishers, jobs and problems."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from rgma_servlet.auth.principal import MONITOR, Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.jobs import Job
from rgma_servlet.monitoring.problems import ProblemService
from rgma_servlet.monitoring.table_status import TableStatusService
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.republishers.supervisor import RepublisherSupervisor
from rgma_servlet.streaming.stream_limiter import StreamLimiter


class StatusService:
    def __init__(
        self,
        name: str,
        table_status_service: TableStatusService,
        stream_limiter: StreamLimiter,
        republisher_supervisor: RepublisherSupervisor,
        jobs: Sequence[Job],
        problem_service: ProblemService,
        clock: Clock,
    ) -> None:
        self._name = name
        self._table_status_service = table_status_service
        self._stream_limiter = stream_limiter
        self._republisher_supervisor = republisher_supervisor
        self._jobs = jobs
        self._problem_service = problem_service
        self._clock = clock
        self._version = version("rgma")
        self._start_time = clock.monotonic()

    def build_report(self, principal: Principal) -> dict[str, Any]:
        """Return the body of /v1/status. A monitor sees everything, and other principals see only what they own."""
        return {
            "name": self._name,
            "version": self._version,
            "uptime": self._clock.monotonic() - self._start_time,
            "open_streams": self._stream_limiter.open_count,
            "problems": self._problem_service.describe_visible(principal),
            "dropped_points": self._problem_service.describe_dropped_points(principal),
            "republishers": list(map(describe_republisher, self._republisher_supervisor.list_visible(principal))),
            **self._table_status_service.describe_visible(principal),
            "jobs": [job.get_status() | {"error": job.error} for job in self._jobs if principal.has_role(MONITOR)],
        }


def describe_republisher(runner: Runner) -> dict[str, Any]:
    """Return the state and lag of an archiver, a roll-up or a watch, without its definition."""
    status = runner.get_status()
    return {
        "name": status["name"],
        "type": status["sort"],
        "table": status["source"],
        "state": status["state"],
        "error": status["last_error"],
        "lag": status["lag"],
        "lag_records": status["lag_records"],
        "set_aside": status.get("set_aside"),
    }
