"""Reports what this site stores, for the mediator at any site."""

from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.rpc_messages import ArchiverState, ArchiverStateRequest, SiteState, SiteStateRequest
from rgma_servlet.model.tables import Table
from rgma_servlet.query.sources import PURGE_MARGIN_MICROS, SourceResolver
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store import layout, removal
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS


class SiteStateService:
    def __init__(
        self,
        authorizer: Authorizer,
        source_resolver: SourceResolver,
        tracker: SessionTracker,
        applier: Applier,
        store: Store,
    ) -> None:
        self._authorizer = authorizer
        self._source_resolver = source_resolver
        self._tracker = tracker
        self._applier = applier
        self._store = store

    def get_site_state(self, principal: Principal, request: SiteStateRequest) -> SiteState:
        """Return the epochs and the time range of the table's local tuples."""
        log = self._authorizer.authorize_select(principal, request.table).log
        cleanup_count = self._source_resolver.get_cleanup_count(log)
        self._applier.catch_up(log)
        table, progress = log.table, self._store.get_progress(log.table.id)
        epochs, oldest_timestamp = log.segments.lineage.epoch_ids, MIN_TIMESTAMP_MICROS
        # Of tuples from another log, this site has only those that were imported, so it is never complete.
        complete_since = (
            self._source_resolver.get_complete_since(log, PURGE_MARGIN_MICROS)
            if set(progress.imported_epochs) <= set(epochs)
            else MAX_TIMESTAMP_MICROS
        )
        since = MIN_TIMESTAMP_MICROS if request.since is None else request.since
        if complete_since > since and (table.id, layout.HISTORY) not in self._source_resolver.archivers:
            oldest_timestamp = self._find_oldest_timestamp(table)
        is_latest_complete = progress.is_latest_complete and table.latest_retention is None
        return SiteState(
            epochs, list(progress.imported_epochs), complete_since, oldest_timestamp, is_latest_complete, cleanup_count
        )

    def _find_oldest_timestamp(self, table: Table) -> int:
        with self._store.open_session() as connection:
            runs = self._store.pin_relation(connection, table.id, layout.HISTORY).list_runs()
            # A run is dropped when it has no rows left, so the oldest tuple is not after the end of any run.
            until = min((run.bounds.max_time + 1 for run in runs), default=None)
            scan_filter = ScanFilter(until=None if table.is_revised else until, columns=())
            relation = self._store.prepare_relation(connection, table, layout.HISTORY, scan_filter)
            since = removal.measure_tuples(connection, relation).since
        return MAX_TIMESTAMP_MICROS if since is None else since

    def get_archiver_state(self, principal: Principal, request: ArchiverStateRequest) -> ArchiverState:
        """Catch up a local archiver and return its state. Raises `TemporaryError` (`busy`) if it was dropped."""
        table = self._authorizer.authorize_select(principal, request.table).log.table
        return self._source_resolver.get_archiver(table, request.archiver_id).get_archiver_state()

    def find_producer_ids(self, principal: Principal, names: list[str]) -> dict[str, list[str]]:
        """Return the ids of the local producers that have each of these names or ids.

        A name is visible only to the producer's owner and to monitors.
        """
        ids_by_name: dict[str, list[str]] = {name: [name] for name in names if name in self._tracker.producers}
        if remaining_names := set(names) - ids_by_name.keys():
            for producer in list(self._tracker.producers.values()):
                if producer.name in remaining_names and principal.can_view(producer.owner):
                    ids_by_name.setdefault(producer.name, []).append(producer.id)
        return ids_by_name
