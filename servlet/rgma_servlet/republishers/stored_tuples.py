"""Reads the tuples of a republisher's source table from the stores and archivers of all sites."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from rgma.error_codes import ErrorCode
from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.republishers import ARCHIVER
from rgma_servlet.query.distributed.mediator import Mediator, Plan, TableScan
from rgma_servlet.query.distributed.scatter_gather import ScatterGather
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.remote_sources import RemoteLogSources
from rgma_servlet.sql.pushdown import build_tuple_scan
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter

# Makes rows available on a connection, and returns the SELECT that reads them.
type SelectBuilder = Callable[[Connection], str]


class StoredTupleReader:
    """Gives a republisher the tuples that precede its position in the logs, or that it must read again."""

    def __init__(
        self,
        reader: LogReader,
        remote_sources: RemoteLogSources,
        source_resolver: SourceResolver,
        mediator: Mediator,
        scatter_gather: ScatterGather,
    ) -> None:
        self._reader = reader
        self._remote_sources = remote_sources
        self._source_resolver = source_resolver
        self._mediator = mediator
        self._scatter_gather = scatter_gather

    @contextmanager
    def open_scan(
        self,
        table_kind: str,
        scan_filter: ScanFilter,
        log_ranges: layout.LogRanges,
        archiver_ids: list[int] | None = None,
        excluded_sites: Collection[str] = (),
        defer_unreachable_archivers: bool = False,
    ) -> Iterator[SelectBuilder]:
        """Yield the builder of the SELECT of the tuples in `log_ranges`, as in `layout.select_with_tombstones`.

        `archiver_ids` restricts the archivers that are read. With `defer_unreachable_archivers`, an unreachable site
        that only has an archiver becomes a pending site; any other raises `TemporaryError` (`site_unreachable`).
        """
        excluded_sites = {*excluded_sites, *self._remote_sources.pending_sites}
        if not excluded_sites and self._is_local_only():
            yield self._prepare_local_scan(table_kind, scan_filter, log_ranges, archiver_ids)
            return
        reader = self._reader
        condition = None if reader.has_latest_semantics else reader.definition.options.get("condition")
        table_scan = TableScan(
            reader.owner,
            reader.authorize_source(),
            table_kind,
            build_tuple_scan(reader.source.table, reader.region, condition),
            scan_filter.since,
            scan_filter.until,
            [reader.definition.site, *self._remote_sources.site_positions],
            archiver_ids,
            excluded_sites=excluded_sites,
        )
        plan = self._mediator.create_plan(table_scan)
        if defer_unreachable_archivers:
            self._defer_archiver_sites(plan, excluded_sites)
        with self._scatter_gather.start_execution(table_scan, plan, as_stored=True, log_ranges=log_ranges) as result:
            yield result.build_tuples_select

    def prepare_local_history(self, scan_filter: ScanFilter) -> SelectBuilder:
        """Return the builder of the SELECT of the history at the local site, without tombstones."""
        return self._source_resolver.prepare_scan(self._reader.source, layout.HISTORY, scan_filter).build_select

    def _is_local_only(self) -> bool:
        definition = self._reader.definition
        reads_remote_archiver = definition.type != ARCHIVER and any(
            republisher.type == ARCHIVER and republisher.site != definition.site
            for republisher in self._reader.source.table.republishers
        )
        remote_sources = self._remote_sources
        return not (remote_sources.site_positions or reads_remote_archiver or remote_sources.has_retired_site())

    def _prepare_local_scan(
        self, table_kind: str, scan_filter: ScanFilter, log_ranges: layout.LogRanges, archiver_ids: list[int] | None
    ) -> SelectBuilder:
        source, archivers = self._reader.source, None
        if archiver_ids is not None:
            all_archivers = self._source_resolver.archivers.get((source.table.id, table_kind), [])
            archivers = [archiver for archiver in all_archivers if archiver.id in archiver_ids]
        build_select = self._source_resolver.prepare_scan_with_tombstones(source, table_kind, scan_filter, archivers)
        range_condition = layout.build_log_range_condition(log_ranges)
        return lambda connection: f"FROM ({build_select(connection)}) WHERE {range_condition}"

    def _defer_archiver_sites(self, plan: Plan, excluded_sites: Collection[str]) -> None:
        for site, error in list(plan.failures.items()):
            is_source = site == self._reader.definition.site or (
                site in self._remote_sources.site_positions and site not in excluded_sites
            )
            if error.code == ErrorCode.SITE_UNREACHABLE and not is_source:
                self._remote_sources.defer_site(site, plan.failures.pop(site))
