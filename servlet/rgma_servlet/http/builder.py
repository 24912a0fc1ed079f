"""Builds the Flask application from the blueprints in `routes`, passing each the services that it calls."""

import flask

from rgma_servlet.application import Servlet
from rgma_servlet.common.worker_processes import WorkerProcessPool
from rgma_servlet.http import openapi
from rgma_servlet.http.routes import (
    agents,
    backups,
    console,
    consumers,
    monitoring,
    peers,
    producers,
    queries,
    republishers,
    sites,
    submissions,
    tables,
    tokens,
)
from rgma_servlet.http.routing import ApiBlueprint, Call, Route


def build_flask_app(servlet: Servlet) -> tuple[flask.Flask, dict[str, Route]]:
    """Return the application, and by endpoint its routes that need a token."""
    app = flask.Flask(__name__, static_folder=None)
    app.url_map.merge_slashes = False
    # `Application` turns errors into responses, for Flask's views and for those on the event loop alike.
    app.config.update(PROPAGATE_EXCEPTIONS=True, TRAP_HTTP_EXCEPTIONS=True)
    public_blueprints = _build_public_blueprints(servlet)
    api_blueprints = [*public_blueprints, _build_openapi_routes(public_blueprints), *build_peer_blueprints(servlet)]
    for blueprint in (
        *api_blueprints,
        monitoring.build_health_routes(servlet.monitoring.health_service),
        agents.build_ping_routes(),
        console.build_routes(servlet.auth.login_code_service),
    ):
        app.register_blueprint(blueprint)
    return app, dict(item for blueprint in api_blueprints for item in blueprint.routes_by_endpoint.items())


def _build_openapi_routes(public_blueprints: list[ApiBlueprint]) -> ApiBlueprint:
    blueprint = ApiBlueprint("openapi")

    @blueprint.define_route("GET", "/openapi.json")
    def describe_api(_call: Call) -> object:
        """Get this OpenAPI description."""
        blueprints = *public_blueprints, blueprint
        return openapi.build_description(route for other in blueprints for route in other.routes_by_endpoint.values())

    return blueprint


def _build_public_blueprints(servlet: Servlet) -> list[ApiBlueprint]:
    """Return the routes that the OpenAPI description lists."""
    auth, ingest, statements, streaming = servlet.auth, servlet.ingest, servlet.statements, servlet.streaming
    counters, query_services = servlet.counters, servlet.queries
    process_pool = WorkerProcessPool(servlet.settings.max_request_size)
    return [
        producers.build_insert_routes(
            ingest.insert_service,
            ingest.insert_planner,
            ingest.packed_insert_service,
            ingest.import_service,
            process_pool,
        ),
        producers.build_producer_routes(ingest.producer_service, ingest.cleanup_service),
        queries.build_routes(
            statements.dispatcher,
            query_services.query_service,
            query_services.result_service,
            statements.explain_service,
            streaming.stream_service,
            counters,
        ),
        consumers.build_routes(streaming.stream_service, streaming.consumer_service, counters),
        tables.build_routes(servlet.tables.authorizer),
        tokens.build_token_routes(auth.token_service, auth.login_code_service),
        tokens.build_access_routes(auth.restore_lock, servlet.monitoring.access_review_service),
        backups.build_routes(servlet.backup_service),
        monitoring.build_status_routes(
            servlet.replica, servlet.monitoring.status_service, servlet.monitoring.grid_status_service
        ),
        monitoring.build_metrics_routes(counters),
        republishers.build_routes(
            servlet.republishers.supervisor, servlet.republishers.commands, servlet.republishers.request_forwarder
        ),
        sites.build_routes(servlet.grid.membership),
        agents.build_routes(
            ingest.agent_writer, ingest.sample_writer, process_pool, counters, servlet.settings.max_columns
        ),
        submissions.build_routes(ingest.submission_service),
    ]


def build_peer_blueprints(servlet: Servlet) -> list[ApiBlueprint]:
    """Return the routes that only other servlets may call."""
    return [
        peers.build_catalog_routes(servlet.grid.membership, servlet.replica, servlet.auth.restore_lock),
        peers.build_query_routes(
            servlet.queries.fragment_service, servlet.queries.site_state_service, servlet.counters
        ),
        peers.build_streaming_routes(servlet.streaming.stream_coordinator, servlet.streaming.consumer_service),
        peers.build_log_shipping_routes(servlet.republishers.log_shipper),
        peers.build_delete_routes(servlet.statements.local_delete_executor),
    ]
