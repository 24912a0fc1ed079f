"""The servlet's state as Prometheus gauges, which are computed at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rgma_servlet.common.jobs import Job
from rgma_servlet.grid.site_monitor import SiteMonitor
from rgma_servlet.monitoring.health import HealthService
from rgma_servlet.monitoring.problems import ProblemService
from rgma_servlet.monitoring.status import describe_republisher
from rgma_servlet.monitoring.table_status import get_consumer_lag
from rgma_servlet.republishers.supervisor import RepublisherSupervisor
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import CLOSED, DISCONNECTED, EXPIRED, LIVE, Consumer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.segment_store import Store
from rgma_servlet.streaming.stream_limiter import StreamLimiter

# Users choose the names of tables and republishers, so the cardinality of those labels needs a limit.
_MAX_SERIES_COUNT = 200
_REPUBLISHER_GAUGES: list[tuple[str, str, Callable[[dict[str, Any]], float | None]]] = [
    (
        "failing",
        "1 while its last run failed or one of its sites is unreachable.",
        lambda row: row["state"] == "failing",
    ),
    ("paused", "1 while it is paused.", lambda row: row["state"] == "paused"),
    ("lag_seconds", "The age of the oldest vector that it has not read.", itemgetter("lag")),
    ("lag_vectors", "The number of vectors that it has not read.", itemgetter("lag_records")),
    ("set_aside_rows", "The rows that an archiver's store rejected.", itemgetter("set_aside")),
]


def _build_gauge(label: str, name: str, description: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"rgma_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _build_table_gauge(name: str, description: str, values: Mapping[str, float]) -> Metric:
    largest_values = sorted(values.items(), key=lambda item: -item[1])[:_MAX_SERIES_COUNT]
    return _build_gauge("table", name, description, dict(largest_values))


class AvailabilityCollector(Collector):
    def __init__(self, health_service: HealthService, stream_limiter: StreamLimiter) -> None:
        self._health_service = health_service
        self._stream_limiter = stream_limiter

    def collect(self) -> Iterator[Metric]:
        is_accepting_inserts = not self._health_service.list_failed_checks()
        yield GaugeMetricFamily("rgma_taking_inserts", "0 while /health fails.", is_accepting_inserts)
        yield GaugeMetricFamily("rgma_open_streams", "Consumers that are waiting.", self._stream_limiter.open_count)


class TableCollector(Collector):
    """The gauges of the tables' logs, producers and consumers."""

    def __init__(self, tracker: SessionTracker, schema: SchemaManager, store: Store) -> None:
        self._tracker = tracker
        self._schema = schema
        self._store = store

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_instances()
        yield from self._collect_logs()
        yield from self._collect_consumer_lags()

    def _collect_instances(self) -> Iterator[Metric]:
        for name, instances, states in (
            ("producers", self._tracker.producers, (LIVE, DISCONNECTED, CLOSED, EXPIRED)),
            ("consumers", self._tracker.consumers, (LIVE, DISCONNECTED, EXPIRED)),
        ):
            counts = Counter(instance.state for instance in instances.copy().values())
            yield _build_gauge("state", name, f"The {name} in each state.", {state: counts[state] for state in states})

    def _collect_logs(self) -> Iterator[Metric]:
        logs = {log.table.name: log for log in self._schema.list_logs() if not log.quarantine_reason}
        sizes = {name: log.segments.size for name, log in logs.items()}
        yield _build_table_gauge("log_bytes", "The size of the table's log.", sizes)
        backlogs = {name: max(log.end - self._store.get_position(log.table.id), 0) for name, log in logs.items()}
        yield _build_table_gauge(
            "store_backlog_vectors", "Log records that are not applied to the store yet.", backlogs
        )

    def _collect_consumer_lags(self) -> Iterator[Metric]:
        slowest_consumers: dict[int, Consumer] = {}
        consumers = self._tracker.consumers.copy().values()
        for consumer in sorted(consumers, key=lambda consumer: consumer.cursor.position.record):
            log = self._schema.get_log(consumer.table_id)
            # Other consumers retain no log records, and would hide the lag of those that do.
            if log and consumer.state != EXPIRED and consumer.cursor.position.record >= log.segments.first:
                slowest_consumers.setdefault(consumer.table_id, consumer)
        lags = {
            name: get_consumer_lag(self._schema, consumer)
            for table_id, consumer in slowest_consumers.items()
            if (name := self._schema.get_table_name(table_id))
        }
        for unit, field in (("vectors", "lag_records"), ("seconds", "lag")):
            values = {name: lag[field] for name, lag in lags.items() if lag[field] is not None}
            yield _build_table_gauge(f"consumer_lag_{unit}", "The lag of the table's slowest consumer.", values)


class RepublisherCollector(Collector):
    def __init__(self, supervisor: RepublisherSupervisor) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        republishers = list(map(describe_republisher, self._supervisor.runners.values()))
        republishers.sort(key=lambda row: (row["state"] != "failing", -(row["lag"] or 0)))
        for name, description, get_value in _REPUBLISHER_GAUGES:
            family = GaugeMetricFamily(f"rgma_republisher_{name}", description, labels=["type", "name"])
            for row in republishers[:_MAX_SERIES_COUNT]:
                if (value := get_value(row)) is not None:
                    family.add_metric([row["type"], row["name"]], value)
            yield family


class ProblemCollector(Collector):
    def __init__(self, problem_service: ProblemService, site_monitor: SiteMonitor, jobs: Sequence[Job]) -> None:
        self._problem_service = problem_service
        self._site_monitor = site_monitor
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        problem_counts = self._problem_service.count_by_type()
        yield _build_gauge("type", "problems", "Any of them makes /health degraded.", problem_counts)
        silent_sites = self._site_monitor.get_silent_sites()
        yield _build_gauge("site", "site_silence_seconds", "Time since a silent site's last heartbeat.", silent_sites)
        success_times = {job.name: (job.last_success or 0) / 1e6 for job in self._jobs}
        yield _build_gauge(
            "job_name", "job_last_success_timestamp_seconds", "0 before the first success.", success_times
        )
        failing = {job.name: job.error is not None for job in self._jobs}
        yield _build_gauge("job_name", "job_failing", "Whether its last run failed.", failing)
