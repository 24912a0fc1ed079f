"""Routes for status, health and metrics. The last two are outside /v1, at their conventional paths."""

import flask
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from rgma_servlet.auth.principal import MONITOR
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.counters import Counters
from rgma_servlet.http import encoding, wsgi
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.monitoring.grid_status import GridStatusService
from rgma_servlet.monitoring.health import HealthService
from rgma_servlet.monitoring.status import StatusService


def build_status_routes(
    replica: Replica, status_service: StatusService, grid_status_service: GridStatusService
) -> ApiBlueprint:
    blueprint = ApiBlueprint("status")
    route = blueprint.define_route

    @route("GET", "/status")
    def get_status(call: Call) -> object:
        """Get the servlet's problems, tables, republishers, producers, consumers, clean-ups and background jobs."""
        return status_service.build_report(call.principal) | {"grid": replica.grid_id}

    @route("GET", "/instances", pool=Pool.QUERIES)  # It waits for the general pools of other sites.
    def list_instances(call: Call) -> object:
        """List the producers, consumers and problems of every reachable site."""
        return grid_status_service.list_instances(call.principal)

    return blueprint


def build_metrics_routes(counters: Counters) -> ApiBlueprint:
    blueprint = ApiBlueprint("metrics", url_prefix="")
    route = blueprint.define_route

    @route("GET", "/metrics", response_schema="Text", role=MONITOR)
    def get_metrics(_call: Call) -> object:
        """Get the servlet's metrics in the Prometheus text format."""
        return encoding.build_raw_response(CONTENT_TYPE_PLAIN_0_0_4, generate_latest(counters.registry))

    return blueprint


def build_health_routes(health_service: HealthService) -> flask.Blueprint:
    blueprint = flask.Blueprint("health", __name__)

    @blueprint.get("/health")
    def get_health() -> flask.Response:
        report = health_service.build_report()
        return wsgi.to_flask_response(
            encoding.build_response(encoding.JSON, report, 503 if report["obstacles"] else 200)
        )

    return blueprint
