"""The one list of current problems, which /health, /metrics, `rgma status` and the console all report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from rgma.codec import wire
from rgma_servlet.auth.principal import Principal
from rgma_servlet.auth.restore_lock import RestoreLock
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.common.jobs import Job
from rgma_servlet.grid.site_monitor import SiteMonitor
from rgma_servlet.ingest.agents.dropped_points import DroppedPoints
from rgma_servlet.ingest.agents.writer import AgentWriter
from rgma_servlet.republishers.supervisor import RepublisherSupervisor, describe_failure
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.manager import SchemaManager

# Dropped points count as a problem for this long after the last drop.
_DROPPED_POINTS_WINDOW_SECONDS = 600


class ProblemType(StrEnum):
    JOB_FAILING = auto()
    REPUBLISHER_FAILING = auto()
    SITE_SILENT = auto()
    POINTS_DROPPED = auto()
    TABLE_QUARANTINED = auto()
    ACCESS_UNCONFIRMED = auto()
    GRANT_SUSPENDED = auto()


class Problem(NamedTuple):
    type: ProblemType
    # The name of the affected object, such as a job, a republisher, a site or a table.
    name: str
    message: str
    # The users who may see it, besides monitors.
    owners: Sequence[str | None] = ()


class ProblemService:
    """Reads memory only, because /health takes no token and must answer while a store or a site hangs."""

    def __init__(
        self,
        jobs: Sequence[Job],
        schema: SchemaManager,
        republisher_supervisor: RepublisherSupervisor,
        site_monitor: SiteMonitor,
        agent_writer: AgentWriter,
        authorizer: Authorizer,
        restore_lock: RestoreLock,
        clock: Clock,
    ) -> None:
        self._jobs = jobs
        self._schema = schema
        self._republisher_supervisor = republisher_supervisor
        self._site_monitor = site_monitor
        self._agent_writer = agent_writer
        # Cached by schema version, because it parses the grants' row rules.
        self._list_suspension_reasons = lru_cache(maxsize=1)(
            lambda _schema_version: authorizer.list_suspension_reasons()
        )
        self._restore_lock = restore_lock
        self._clock = clock

    def count_by_type(self) -> dict[str, int]:
        """Return the number of problems of every type, including those with none."""
        counts = Counter(problem.type for problem in self._find_problems())
        return {problem_type.value: counts[problem_type] for problem_type in ProblemType}

    def describe_visible(self, principal: Principal) -> list[dict[str, Any]]:
        return [
            {"type": problem.type.value, "name": problem.name, "message": problem.message}
            for problem in self._find_problems(principal)
            if principal.can_view(*problem.owners)
        ]

    def describe_dropped_points(self, principal: Principal) -> list[dict[str, Any]]:
        """Return the drops since the servlet started, by table and user, including those that are no longer recent."""
        return [
            {
                "table": record.table,
                "user": record.user,
                "count": record.point_count,
                "last_reason": _get_visible_reason(record, principal),
                "last_time": wire.from_micros(record.time),
            }
            for record in self._agent_writer.get_dropped_points()
            if principal.can_view(record.user)
        ]

    def _find_problems(self, principal: Principal | None = None) -> Iterator[Problem]:
        if restore := self._restore_lock.get_state():
            message = (
                f"only admin.token is admitted since the restore of the backup of {restore.backup_time}; "
                "run `rgma access review` and `rgma access confirm`"
            )
            yield Problem(ProblemType.ACCESS_UNCONFIRMED, "restore", message)
        for reason in self._list_suspension_reasons(self._schema.version):
            yield Problem(ProblemType.GRANT_SUSPENDED, "INSERT", reason)
        for job in self._jobs:
            if (error := job.error) is not None:
                yield Problem(ProblemType.JOB_FAILING, job.name, f"job {job.name} is failing: {error}")
        for log in self._schema.get_quarantined_tables():
            yield Problem(ProblemType.TABLE_QUARANTINED, log.table.name, str(log.quarantine_reason), [log.table.owner])
        for runner in self._republisher_supervisor.runners.values():
            if warning := describe_failure(runner):
                owners = self._schema.get_republisher_owners(runner.definition)
                yield Problem(ProblemType.REPUBLISHER_FAILING, runner.definition.name, warning, owners)
        for name, seconds in self._site_monitor.get_silent_sites().items():
            yield Problem(ProblemType.SITE_SILENT, name, f"site {name} has sent no heartbeat for {seconds:,.0f} s")
        for record in self._agent_writer.get_dropped_points():
            if self._clock.now() - record.time < to_microseconds(_DROPPED_POINTS_WINDOW_SECONDS):
                message = (
                    f"points from {record.user} for table {record.table} were dropped, {record.point_count:,} in all; "
                    f"last reason: {_get_visible_reason(record, principal)}"
                )
                yield Problem(ProblemType.POINTS_DROPPED, record.table, message, [record.user])


def _get_visible_reason(record: DroppedPoints, principal: Principal | None) -> str:
    """The reason can quote a point's values, which a monitor may not read, so a monitor gets the error code."""
    return record.reason if principal and principal.can_modify(record.user) else record.code
