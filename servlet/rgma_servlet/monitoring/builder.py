"""Builds the services that report on the servlet, and registers the gauges of /metrics."""

from collections.abc import Sequence
from typing import NamedTuple

from prometheus_client import ProcessCollector

from rgma_servlet.auth.builder import AuthServices
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.build_context import BuildContext
from rgma_servlet.common.jobs import Job
from rgma_servlet.grid.builder import GridServices
from rgma_servlet.ingest.builder import IngestServices
from rgma_servlet.monitoring.access_review import AccessReviewService
from rgma_servlet.monitoring.grid_status import GridStatusService
from rgma_servlet.monitoring.health import DiskProbe, HealthService
from rgma_servlet.monitoring.metrics import (
    AvailabilityCollector,
    ProblemCollector,
    RepublisherCollector,
    TableCollector,
)
from rgma_servlet.monitoring.problems import ProblemService
from rgma_servlet.monitoring.status import StatusService
from rgma_servlet.monitoring.table_status import TableStatusService
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.republishers.builder import RepublisherServices
from rgma_servlet.schema.builder import TableServices
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.builder import StoreServices
from rgma_servlet.streaming.builder import StreamingServices


class MonitoringServices(NamedTuple):
    status_service: StatusService
    table_status_service: TableStatusService
    grid_status_service: GridStatusService
    health_service: HealthService
    access_review_service: AccessReviewService


def build_monitoring_services(
    context: BuildContext,
    jobs: Sequence[Job],
    disk_probe: DiskProbe,
    replica: Replica,
    tracker: SessionTracker,
    storage: StoreServices,
    tables: TableServices,
    registry: Registry,
    auth: AuthServices,
    grid: GridServices,
    streaming: StreamingServices,
    republishers: RepublisherServices,
    ingest: IngestServices,
) -> MonitoringServices:
    clock, schema, supervisor = context.clock, tables.schema, republishers.supervisor
    stream_limiter = streaming.stream_limiter
    problem_service = ProblemService(
        jobs, schema, supervisor, grid.site_monitor, ingest.agent_writer, tables.authorizer, auth.restore_lock, clock
    )
    table_status_service = TableStatusService(tracker, schema, registry, ingest.cleanup_service)
    status_service = StatusService(
        context.settings.name, table_status_service, stream_limiter, supervisor, jobs, problem_service, clock
    )
    health_service = HealthService(disk_probe, storage.log_writer, stream_limiter, jobs, problem_service, clock)
    for collector in (
        AvailabilityCollector(health_service, stream_limiter),
        TableCollector(tracker, schema, storage.store),
        RepublisherCollector(supervisor),
        ProblemCollector(problem_service, grid.site_monitor, jobs),
    ):
        context.counters.registry.register(collector)
    ProcessCollector(registry=context.counters.registry)
    access_review_service = AccessReviewService(
        auth.token_service, tables.authorizer, replica, grid.membership, context.settings.issuer, clock
    )
    grid_status_service = GridStatusService(grid.peers, status_service)
    return MonitoringServices(
        status_service, table_status_service, grid_status_service, health_service, access_review_service
    )
