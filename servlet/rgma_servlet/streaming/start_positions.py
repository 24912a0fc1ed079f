"""Resolves a new consumer's start position, at the local site and at each remote site."""

from functools import partial

from rgma.cursor import Cursor, Position, SitePosition
from rgma.error_codes import ErrorCode
from rgma.errors import GapError
from rgma.serialization import to_dict
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient, PeerConnection, PeerResponses
from rgma_servlet.grid.rpc_messages import StartPositionRequest
from rgma_servlet.query.compiler import check_query_type
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.schema.authorization import AuthorizedTable
from rgma_servlet.sql import regions
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.store import layout
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.segment_store import Store
from rgma_servlet.streaming.replay_retention import create_cutoff
from rgma_servlet.streaming.snapshots import SnapshotWriter


class StartPositionResolver:
    def __init__(
        self,
        peers: PeerClient,
        coverage: Coverage,
        snapshot_writer: SnapshotWriter,
        registry: Registry,
        applier: Applier,
        store: Store,
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._snapshot_writer = snapshot_writer
        self._registry = registry
        self._applier = applier
        self._store = store

    def resolve_local_position(
        self, authorized_table: AuthorizedTable, query: ContinuousQuery, request: StartPositionRequest
    ) -> Position:
        """Return a position in the local log: the first record that may match, that of `request.time`, or the end."""
        log = authorized_table.log
        self._registry.publish_changes_to(log)
        log.sync()
        if request.changes_only:
            with self._store.get_table(log.table.id).lock:
                self._applier.catch_up(log)
                self._store.start_tracking_late_tuples(log.table)
        if request.from_first_match:
            return log.get_position(self._coverage.find_first_record(log, query.region))
        return log.get_position(log.end if request.time is None else log.find_replay_start(request.time))

    def create_start_cursor(
        self,
        principal: Principal,
        authorized_table: AuthorizedTable,
        query: ContinuousQuery,
        since: int | None,
        now: int,
    ) -> Cursor:
        """Return a cursor at insert time `since`, or at the end of each log if it is None. Times are in microseconds.

        For an unreachable site the cursor has the start time, which is resolved when the site responds.
        """
        request = StartPositionRequest(query.expanded_sql, since)
        local_position = self.resolve_local_position(authorized_table, query, request)
        remote_positions, failures = self._fetch_remote_positions(principal, authorized_table, query, request)
        positions: dict[str, SitePosition] = {**remote_positions}
        positions |= dict.fromkeys(failures, now if since is None else since)
        cutoff = None if since is None else create_cutoff(authorized_table.log.table, now)
        return Cursor(
            self._peers.local_site_id, local_position, other_positions=tuple(positions.items()), retention_cutoff=cutoff
        )

    def create_snapshot_cursor(
        self, principal: Principal, authorized_table: AuthorizedTable, query: ContinuousQuery
    ) -> Cursor:
        """Write the query's latest result to a result file, and return a cursor that reads it and then its changes."""
        log, local_site_id = authorized_table.log, self._peers.local_site_id
        check_query_type(authorized_table.table, layout.LATEST)
        self._registry.publish_changes_to(log)
        if self._coverage.find_remote_sites(log.table, regions.project_region(query.region, log.table.key)):
            # Fetch the positions first. A key whose latest tuple is after them is delivered by the stream instead.
            request = StartPositionRequest(query.expanded_sql, changes_only=True)
            local_position = self.resolve_local_position(authorized_table, query, request)
            remote_positions = self._fetch_remote_positions(principal, authorized_table, query, request).require_all()
            positions = {local_site_id: local_position, **remote_positions}
            snapshot = self._snapshot_writer.write_distributed_snapshot(principal, authorized_table, query, positions)
        else:
            snapshot, record = self._snapshot_writer.write_local_snapshot(principal, authorized_table, query)
            local_position, remote_positions = log.get_position(record), {}
        return Cursor(
            local_site_id,
            local_position,
            snapshot=(snapshot.id, 0) if snapshot.row_count else None,
            changes_only=True,
            other_positions=tuple(remote_positions.items()),
        )

    def localize_cursor(self, authorized_table: AuthorizedTable, query: ContinuousQuery, cursor: Cursor) -> Cursor:
        """Return an equivalent cursor whose origin is this site. `cursor` may have been issued by another site."""
        local_site_id, positions = self._peers.local_site_id, cursor.site_positions
        if any(site != local_site_id and site not in self._peers.replica.sites for site in positions):
            raise GapError(ErrorCode.GAP, "this cursor comes from another servlet, or another data directory")
        if not isinstance(local_position := positions.get(local_site_id), Position):
            request = StartPositionRequest(query.text, local_position, local_position is None, cursor.changes_only)
            local_position = self.resolve_local_position(authorized_table, query, request)
        return cursor.move_to(local_site_id, local_position, positions)

    def _fetch_remote_positions(
        self,
        principal: Principal,
        authorized_table: AuthorizedTable,
        query: ContinuousQuery,
        request: StartPositionRequest,
    ) -> PeerResponses[Position]:
        sites = self._coverage.find_remote_sites(authorized_table.log.table, query.region)
        return self._peers.call_sites(principal, sites, partial(fetch_start_position, request))


def fetch_start_position(request: StartPositionRequest, peer: PeerConnection) -> Position:
    return Position(*peer.send_request("site", "place", content=to_dict(request))["position"])
