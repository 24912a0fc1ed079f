"""Routes for republishers: archivers, roll-ups and watches."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from rgma_servlet.api_types import (
    OpenArchiverRequest,
    OpenRollupRequest,
    OpenWatchRequest,
    PauseRequest,
    RestateRequest,
)
from rgma_servlet.http import decoding
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.model.republishers import ARCHIVER, ROLLUP, WATCH
from rgma_servlet.republishers.archiver import Archiver
from rgma_servlet.republishers.commands import RepublisherCommands
from rgma_servlet.republishers.request_forwarding import RequestForwarder
from rgma_servlet.republishers.supervisor import RepublisherSupervisor

_KINDS_BY_COLLECTION = {"archivers": ARCHIVER, "rollups": ROLLUP, "watches": WATCH}
_MAX_LISTED_DEAD_LETTERS = 1000


def build_routes(
    supervisor: RepublisherSupervisor, commands: RepublisherCommands, forwarder: RequestForwarder
) -> ApiBlueprint:
    blueprint = ApiBlueprint("republishers", needs_current_catalog=True, pool=Pool.MAINTENANCE)
    route = blueprint.define_route

    @route("PUT", "/archivers/<name>", OpenArchiverRequest)
    @_forward_to_owner_site(forwarder, ARCHIVER)
    def open_archiver(call: Call, request: OpenArchiverRequest, name: str) -> object:
        """Create an archiver, or open the existing one with this name and definition."""
        return supervisor.describe_opened(commands.open_archiver(call.principal, name, request))

    @route("PUT", "/rollups/<name>", OpenRollupRequest)
    @_forward_to_owner_site(forwarder, ROLLUP)
    def open_rollup(call: Call, request: OpenRollupRequest, name: str) -> object:
        """Create a roll-up and its table, or open the existing one with this name and definition."""
        return supervisor.describe_opened(commands.open_rollup(call.principal, name, request))

    @route("PUT", "/watches/<name>", OpenWatchRequest)
    @_forward_to_owner_site(forwarder, WATCH)
    def open_watch(call: Call, request: OpenWatchRequest, name: str) -> object:
        """Create a watch and its table, or open the existing one with this name and definition."""
        return supervisor.describe_opened(commands.open_watch(call.principal, name, request))

    @route("POST", "/rollups/<name>/restate", RestateRequest)
    @_forward_to_owner_site(forwarder, ROLLUP)
    def restate_windows(call: Call, request: RestateRequest, name: str) -> object:
        """Recompute from history the windows that overlap `start` to `end`.

        `warnings` explains any that were skipped.
        """
        window_count, warnings = supervisor.restate_windows(call.principal, name, request)
        return {"windows": window_count, "warnings": warnings}

    @route("GET", "/archivers/<name>/set-aside")
    @_forward_to_owner_site(forwarder, ARCHIVER)
    def list_dead_letters(call: Call, name: str) -> object:
        """Get the number of rows that the archiver's store rejected, and the first 1,000 with their reasons."""
        row_count, rows = _get_archiver(supervisor, call, name).list_dead_letters(_MAX_LISTED_DEAD_LETTERS)
        return {"count": row_count, "rows": rows}

    @route("POST", "/archivers/<name>/retry")
    @_forward_to_owner_site(forwarder, ARCHIVER)
    def retry_dead_letters(call: Call, name: str) -> object:
        """Retry storing the rows that the archiver's store rejected."""
        return {"landed": _get_archiver(supervisor, call, name).retry_dead_letters()}

    for collection, kind in _KINDS_BY_COLLECTION.items():
        _add_common_routes(blueprint, collection, kind, supervisor, commands, forwarder)
    return blueprint


def _add_common_routes(
    blueprint: ApiBlueprint,
    collection: str,
    kind: str,
    supervisor: RepublisherSupervisor,
    commands: RepublisherCommands,
    forwarder: RequestForwarder,
) -> None:
    """Add the routes that every kind of republisher has, under /v1/`collection`."""
    route = blueprint.define_route

    @route("GET", f"/{collection}")
    def list_republishers(call: Call) -> object:
        """List the caller's republishers of this kind, or all for the role `monitor`, with lag and last error."""
        return {collection: forwarder.list_statuses(call.principal, kind, collection, local_only=call.is_from_site)}

    @route("GET", f"/{collection}/<name>")
    @_forward_to_owner_site(forwarder, kind)
    def describe_republisher(call: Call, name: str) -> object:
        """Get the republisher's definition, state, lag and last error."""
        return supervisor.get_authorized_runner(call.principal, kind, name).get_status()

    @route("PATCH", f"/{collection}/<name>", PauseRequest)
    @_forward_to_owner_site(forwarder, kind)
    def pause_republisher(call: Call, request: PauseRequest, name: str) -> object:
        """Pause or resume the republisher. While it is paused, its source's log is retained."""
        return commands.set_paused(call.principal, kind, name, request.paused).get_status()

    @route("POST", f"/{collection}/<name>/flush")
    @_forward_to_owner_site(forwarder, kind)
    def flush_republisher(call: Call, name: str) -> None:
        """Wait until the republisher's output reflects every tuple acknowledged so far."""
        supervisor.flush_runner(supervisor.get_authorized_runner(call.principal, kind, name))

    @route("DELETE", f"/{collection}/<name>")
    def drop_republisher(call: Call, name: str) -> None:
        """Drop the republisher and the data that it stores in the servlet. Tables in PostgreSQL are not dropped."""
        if call.is_from_site or not (site := forwarder.find_remote_owner_site(kind, name)):
            commands.drop_republisher(call.principal, kind, name)
        else:
            drop_definition = partial(commands.drop_remote_republisher, call.principal, kind, name)
            forwarder.forward_drop(call.principal, site, _get_path_segments(call), drop_definition)


def _forward_to_owner_site[View: Callable[..., object]](
    forwarder: RequestForwarder, kind: str
) -> Callable[[View], View]:
    """Return a decorator that forwards the request if the republisher runs at a remote site."""

    def decorate_view(view: Any) -> Any:
        @wraps(view)
        def forward_request(call: Call, *request: Any, name: str) -> object:
            sql = getattr(request[0], "sql", None) if request else None
            if call.is_from_site or not (site := forwarder.find_remote_owner_site(kind, name, sql)):
                return view(call, *request, name=name)
            path_segments, content = _get_path_segments(call), decoding.decode_body(call.request, call.body)
            return forwarder.forward_request(call.principal, site, call.request.method, path_segments, content)

        return forward_request

    return decorate_view


def _get_path_segments(call: Call) -> list[str]:
    return call.request.target.path.split("/")[2:]


def _get_archiver(supervisor: RepublisherSupervisor, call: Call, name: str) -> Archiver:
    runner = supervisor.get_authorized_runner(call.principal, ARCHIVER, name)
    assert isinstance(runner, Archiver)
    return runner
