"""RPCs between servlets of the same release. They are not public, and the OpenAPI description omits them."""

from functools import partial

from rgma.serialization import to_dict
from rgma_servlet.auth.principal import SITE
from rgma_servlet.auth.restore_lock import RestoreLock
from rgma_servlet.catalog.entries import Entry, Heartbeat, Proposal, StatementKey, Update
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.counters import Counters
from rgma_servlet.grid.membership import Membership
from rgma_servlet.grid.rpc_messages import (
    ActiveConsumersRequest,
    ArchiverStateRequest,
    BackfillRequest,
    CatalogCommitRequest,
    CatalogMergeRequest,
    CatalogUpdatesRequest,
    DeleteRequest,
    FragmentRequest,
    LagRequest,
    LogShippingRequest,
    ProducerIdsRequest,
    SiteStateRequest,
    StartPositionRequest,
    StatementLookupRequest,
)
from rgma_servlet.http import encoding
from rgma_servlet.http.messages import Response
from rgma_servlet.http.routing import PEER, ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.query.distributed.fragment_service import FragmentService
from rgma_servlet.query.site_state import SiteStateService
from rgma_servlet.republishers.log_shipping import LogShipper
from rgma_servlet.statements.delete.local import LocalDeleteExecutor
from rgma_servlet.streaming.consumers import ConsumerService
from rgma_servlet.streaming.distributed.coordinator import StreamCoordinator


def build_catalog_routes(membership: Membership, replica: Replica, restore_lock: RestoreLock) -> ApiBlueprint:
    blueprint = ApiBlueprint("peer_catalog", pool=Pool.PEERS)
    route = blueprint.define_route

    def fetch_updates(version: int, heartbeat: Heartbeat | None) -> Update:
        return membership.get_primary_catalog().fetch_updates(version, 0, heartbeat)

    def encode_update(call: Call, version: int, update: Update) -> Response:
        # Until a restore is confirmed, sites may send back their changes but must not treat their catalog as current.
        if version and update.entries is not None:
            restore_lock.check_confirmed()
        return call.build_response({"update": update})

    @route("POST", "/registry/updates", CatalogUpdatesRequest, role=SITE)
    async def poll_catalog_updates(call: Call, request: CatalogUpdatesRequest) -> object:
        version, heartbeat = request.version, request.heartbeat and Heartbeat(*request.heartbeat)
        update = await call.run_blocking(partial(fetch_updates, version, heartbeat))
        if update.entries:  # An entire catalog takes too long to encode on the loop.
            return await call.run_blocking(partial(encode_update, call, version, update))
        if not request.wait or update.entries is None:
            return encode_update(call, version, update)
        call.request.connection.cancel_on_disconnect()
        await membership.wait_for_update(version, request.wait)
        return await call.run_blocking(lambda: encode_update(call, version, fetch_updates(version, None)))

    @route("POST", "/registry/commit", CatalogCommitRequest, role=SITE)
    def commit_proposal(call: Call, request: CatalogCommitRequest) -> object:
        membership.get_primary_catalog()  # Raises unless this servlet is a registry.
        key = request.key and StatementKey(*request.key)
        return {"done": replica.commit(Proposal(list(map(Entry._make, request.entries)), request.base_version, key))}

    @route("POST", "/registry/statements", StatementLookupRequest, role=SITE)
    def has_statement_run(call: Call, request: StatementLookupRequest) -> object:
        return {"done": membership.get_primary_catalog().has_run(StatementKey(*request.key))}

    @route("POST", "/registry/merge", CatalogMergeRequest, role=SITE)
    def merge_catalog(call: Call, request: CatalogMergeRequest) -> None:
        entries = list(map(Entry._make, request.entries))
        membership.get_primary_catalog().merge(Update(request.grid_id, request.version, entries))
        replica.refresh()

    @route("POST", "/registry/heartbeats", role=SITE)
    def list_heartbeats(call: Call) -> object:
        return {"heard": membership.get_heartbeats()}

    return blueprint


def build_query_routes(
    fragment_service: FragmentService, site_state_service: SiteStateService, counters: Counters
) -> ApiBlueprint:
    blueprint = ApiBlueprint("peer_query", pool=Pool.PEERS)
    route = blueprint.define_route

    @route("POST", "/site/state", SiteStateRequest, role=PEER)
    def get_site_state(call: Call, request: SiteStateRequest) -> object:
        return to_dict(site_state_service.get_site_state(call.principal, request))

    @route("POST", "/site/archiver", ArchiverStateRequest, role=PEER)
    def get_archiver_state(call: Call, request: ArchiverStateRequest) -> object:
        return to_dict(site_state_service.get_archiver_state(call.principal, request))

    @route("POST", "/site/producers", ProducerIdsRequest, role=PEER)
    def resolve_producer_ids(call: Call, request: ProducerIdsRequest) -> object:
        return {"ids": site_state_service.find_producer_ids(call.principal, request.names)}

    @route("POST", "/site/part", FragmentRequest, role=PEER)
    def run_fragment(call: Call, request: FragmentRequest) -> object:
        counters.queries.labels("part").inc()
        frames = fragment_service.execute_fragment(call.principal, request)
        return encoding.build_stream_response(call.response_type, frames, call.check_token, is_first_frame_only=True)

    return blueprint


def build_streaming_routes(stream_coordinator: StreamCoordinator, consumer_service: ConsumerService) -> ApiBlueprint:
    blueprint = ApiBlueprint("peer_streaming", pool=Pool.PEERS)
    route = blueprint.define_route

    @route("POST", "/site/place", StartPositionRequest, role=PEER)
    def resolve_start_position(call: Call, request: StartPositionRequest) -> object:
        return {"position": consumer_service.resolve_position(call.principal, request)}

    @route("POST", "/site/consumers", ActiveConsumersRequest, role=PEER)
    def list_live_consumers(call: Call, request: ActiveConsumersRequest) -> object:
        return {"ids": stream_coordinator.filter_consumers_of_site(request.site, request.ids)}

    @route("POST", "/site/lag", LagRequest, role=PEER)
    def get_lag(call: Call, request: LagRequest) -> object:
        return consumer_service.get_lag(call.principal, request)

    return blueprint


def build_log_shipping_routes(log_shipper: LogShipper) -> ApiBlueprint:
    blueprint = ApiBlueprint("peer_log_shipping", pool=Pool.PEERS)
    route = blueprint.define_route

    @route("POST", "/site/feed", LogShippingRequest, role=PEER)
    async def read_log_batch(call: Call, request: LogShippingRequest) -> object:
        if request.wait is None:
            return await call.run_blocking(lambda: call.build_response(log_shipper.ship_records(request)))
        read = await call.run_blocking(partial(log_shipper.begin_read, request))
        call.request.connection.cancel_on_disconnect()
        return {"end": await log_shipper.wait_for_records(read, request.wait)}

    @route("POST", "/site/backfill", BackfillRequest, role=PEER)
    def read_backfill(call: Call, request: BackfillRequest) -> object:
        return {"batch": log_shipper.read_backfill(request)}

    return blueprint


def build_delete_routes(delete_executor: LocalDeleteExecutor) -> ApiBlueprint:
    blueprint = ApiBlueprint("peer_delete", pool=Pool.PEERS)
    route = blueprint.define_route

    @route("POST", "/site/check-delete", DeleteRequest, role=PEER)
    def check_delete(call: Call, request: DeleteRequest) -> object:
        return {"result": delete_executor.check_delete(call.principal, request)}

    @route("POST", "/site/delete", DeleteRequest, role=PEER)
    def delete_tuples(call: Call, request: DeleteRequest) -> object:
        return {"result": delete_executor.delete_tuples(call.principal, request)}

    return blueprint
