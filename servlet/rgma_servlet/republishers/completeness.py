"""Computes the timestamp from which a table's history, archivers included, has every tuple."""

from collections.abc import Collection, Mapping

from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.rpc_messages import ArchiverState, ArchiverStateRequest, SiteStateRequest
from rgma_servlet.grid.site_states import fetch_archiver_state, fetch_site_states
from rgma_servlet.model.republishers import ARCHIVER, RepublisherDefinition
from rgma_servlet.query.sources import PURGE_MARGIN_MICROS, SourceResolver
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.sql.conditions import implies_condition
from rgma_servlet.store.layout import HISTORY
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.table_log import TableLog

_TIMEOUT_SECONDS = 60.0


class CompletenessResolver:
    """Asks the stores and archivers of all sites, as the owner of one republisher. Times are in epoch microseconds."""

    def __init__(
        self,
        reader: LogReader,
        peers: PeerClient,
        coverage: Coverage,
        source_resolver: SourceResolver,
        store: Store,
    ) -> None:
        self._reader = reader
        self._peers = peers
        self._coverage = coverage
        self._source_resolver = source_resolver
        self._store = store

    def list_archivers(self, log: TableLog) -> list[RepublisherDefinition]:
        """Return the archivers of `log` at all active sites, except those that are the storage of producers."""
        return [
            definition
            for definition in log.table.republishers
            if definition.type == ARCHIVER
            and not definition.is_for_producers
            and self._peers.is_active(definition.site)
        ]

    def list_continuous_archivers(
        self, log: TableLog, table_kind: str, condition: str | None
    ) -> list[RepublisherDefinition]:
        """Return the archivers that store each new tuple of `log` that satisfies `condition`."""
        return [
            archiver
            for archiver in self.list_archivers(log)
            if archiver.is_stream_stored
            and archiver.options["kind"] == table_kind
            and implies_condition(condition, archiver.options["condition"])
        ]

    def fetch_archiver_state(self, log: TableLog, archiver: RepublisherDefinition) -> ArchiverState | None:
        """Return the coverage that `archiver` reports after catching up, or None if it was just dropped."""
        if archiver.site != self._peers.local_site_id:
            peer = self._peers.connect_site(archiver.site, self._reader.owner)
            request = ArchiverStateRequest(log.table.name, archiver.id)
            return fetch_archiver_state(peer, request, _TIMEOUT_SECONDS)
        local_archivers = self._source_resolver.archivers.get((log.table.id, archiver.options["kind"]), ())
        return next((runner.get_archiver_state() for runner in local_archivers if runner.id == archiver.id), None)

    def get_local_complete_since(self, log: TableLog) -> int:
        """Return the timestamp from which the local store has every tuple of `log`, with a margin for a purge."""
        return self._source_resolver.get_complete_since(log, PURGE_MARGIN_MICROS)

    def find_source_complete_since(self, remote_sites: Collection[str], since: int) -> int:
        """Return the timestamp from which history has every tuple that a roll-up counts.

        The search stops once the result is at most `since`.
        """
        reader, local_site = self._reader, self._peers.local_site_id
        definition, source = reader.definition, reader.source
        active_sites = filter(self._peers.is_active, remote_sites)
        request = SiteStateRequest(definition.source, MAX_TIMESTAMP_MICROS)
        states = fetch_site_states(self._peers, reader.owner, request, active_sites).require_all()
        store_bounds = {
            site: states[site].complete_since if site in states else MAX_TIMESTAMP_MICROS for site in remote_sites
        }
        local_coverage = self._coverage.get_by_site(source.table).get(local_site)
        has_local_tuples = local_coverage is not None and local_coverage.overlaps_region(reader.region)
        store_bounds[local_site] = (
            self._source_resolver.get_complete_since(source) if has_local_tuples else MIN_TIMESTAMP_MICROS
        )
        imported_epochs = {site: state.imported_epochs for site, state in states.items()}
        imported_epochs[local_site] = list(self._store.get_progress(source.table.id).imported_epochs)
        # Imported tuples bypass the log, so no archiver has them.
        import_bounds = [store_bounds[site] for site, epochs in imported_epochs.items() if epochs]
        condition = definition.options["condition"]
        return max([self._extend_bounds(source, store_bounds, since, condition, definition.created_at), *import_bounds])

    def find_target_complete_since(self, target: TableLog, since: int) -> int:
        """Return the timestamp from which the history of `target`, a roll-up's table, has every window."""
        store_bounds = {self._peers.local_site_id: self._source_resolver.get_complete_since(target)}
        return self._extend_bounds(target, store_bounds, since, None, MIN_TIMESTAMP_MICROS)

    def _extend_bounds(
        self, log: TableLog, store_bounds: Mapping[str, int], since: int, condition: str | None, start_time: int
    ) -> int:
        """Lower each site's bound by the archivers, and return the highest.

        Tuples that expired before `start_time` are irrelevant, so the start bound of an earlier archiver is ignored.
        """
        bounds = dict(store_bounds)
        for archiver in self.list_continuous_archivers(log, HISTORY, condition):
            if max(bounds.values()) <= since:
                break
            if (state := self.fetch_archiver_state(log, archiver)) is None or state.copy_time is None:
                continue
            for site in state.start_bounds.keys() & bounds.keys():
                start_bound = MIN_TIMESTAMP_MICROS if state.copy_time <= start_time else state.start_bounds[site]
                bounds[site] = min(bounds[site], max(state.retained_since, start_bound))
        return max(bounds.values())
