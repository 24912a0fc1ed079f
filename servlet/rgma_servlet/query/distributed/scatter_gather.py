"""Executes a plan: queries all of its sources concurrently, and combines their results into one DuckDB relation."""

import secrets
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from threading import Event
from typing import NamedTuple

import pyarrow as pa

from rgma.codec import arrow
from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma.result import AsyncResult, Result
from rgma.runtime.threads import run_blocking
from rgma.serialization import to_dict
from rgma_servlet.common.threads import run_in_background
from rgma_servlet.engine.connections import Connection, register_incoming
from rgma_servlet.grid.peers import PeerClient, PeerConnection, combine_site_errors
from rgma_servlet.grid.rpc_messages import FragmentRequest, TimeRange
from rgma_servlet.query.compiler import QueryCompiler
from rgma_servlet.query.distributed.mediator import Plan, SourceScan, TableScan
from rgma_servlet.query.local_fragment import FragmentExecutor, QueryFragment
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.store import layout

_CANCEL_POLL_INTERVAL_SECONDS = 0.5
# Each INSERT costs DuckDB about a millisecond, so the small results of many sites are batched into one.
_INSERT_BATCH_BYTES = 16 << 20


class _ExecutionOptions(NamedTuple):
    """The keyword arguments of `ScatterGather.start_execution`."""

    allow_partial: bool
    producer_ids: list[int] | None
    cancel_event: Event
    as_stored: bool
    log_ranges: layout.LogRanges | None
    keys: bytes | None


class ScatterGather:
    def __init__(
        self,
        peers: PeerClient,
        fragment_executor: FragmentExecutor,
        compiler: QueryCompiler,
        source_resolver: SourceResolver,
        authorizer: Authorizer,
    ) -> None:
        self.peers = peers
        self.fragment_executor = fragment_executor
        self.compiler = compiler
        self.source_resolver = source_resolver
        self.authorizer = authorizer

    @contextmanager
    def start_execution(
        self,
        table_scan: TableScan,
        plan: Plan,
        *,
        allow_partial: bool = False,
        producer_ids: list[int] | None = None,
        cancel_event: Event | None = None,
        as_stored: bool = False,
        log_ranges: layout.LogRanges | None = None,
        keys: bytes | None = None,
    ) -> Iterator[PlanExecution]:
        """Send the plan's requests and yield the execution. Requests still in flight are aborted on exit.

        With `allow_partial`, a site that fails causes a warning instead of an error. With `as_stored`, sources return
        stored tuples with their internal columns, instead of the pushdown query's rows. `producer_ids`, `log_ranges`
        and `keys` (an Arrow stream) restrict the tuples that are read.
        """
        options = _ExecutionOptions(allow_partial, producer_ids, cancel_event or Event(), as_stored, log_ranges, keys)
        execution = PlanExecution(self, table_scan, plan, options)
        try:
            execution.send_requests()
            yield execution
        finally:
            execution.abort_requests()


class PlanExecution:
    """One execution of a plan."""

    def __init__(
        self, scatter_gather: ScatterGather, table_scan: TableScan, plan: Plan, options: _ExecutionOptions
    ) -> None:
        self._scatter_gather = scatter_gather
        self._table_scan = table_scan
        self._plan = plan
        self._options = options
        self._local_fragments: list[tuple[SourceScan, QueryFragment]] = []
        self._remote_requests: list[tuple[SourceScan, PeerConnection, futures.Future[Result]]] = []
        self._failures = dict(plan.failures)
        # No site can extend its coverage while the registry is down, so sites with unconfirmed coverage may fail.
        self._optional_sites = set() if scatter_gather.peers.replica.is_rejected else plan.unconfirmed_sites
        self.warnings = list(plan.warnings)
        # Names of the sites whose tuples are missing from the result.
        self.missing_sites: list[str] = []

    def send_requests(self) -> None:
        """Start the remote requests in the background, and prepare the local fragments."""
        self._check_failures()
        table_scan, peers = self._table_scan, self._scatter_gather.peers
        for source_scan in self._plan.source_scans:
            if source_scan.site != peers.local_site_id:
                peer = peers.connect_site(source_scan.site, table_scan.principal)
                future = run_in_background(partial(_fetch_fragment, peer, self._build_request(source_scan)))
                self._remote_requests.append((source_scan, peer, future))
        archivers = None
        if table_scan.archivers is not None:
            table_key = table_scan.authorized_table.log.table.id, table_scan.query_type
            table_archivers = self._scatter_gather.source_resolver.archivers.get(table_key, ())
            archivers = [archiver for archiver in table_archivers if archiver.id in table_scan.archivers]
        for source_scan in self._plan.source_scans:
            if source_scan.site == peers.local_site_id:
                fragment = self._scatter_gather.fragment_executor.prepare_fragment(
                    table_scan.principal, self._build_request(source_scan), archivers
                )
                self._local_fragments.append((source_scan, fragment))
                self.warnings += fragment.warnings

    def abort_requests(self) -> None:
        for _, peer, _ in self._remote_requests:
            peer.abort()

    def build_pushdown_select(self, connection: Connection) -> str:
        """Wait for the remote sources, and return a SELECT of the pushdown query's rows from all sources."""
        pushdown = self._table_scan.pushdown
        selects = [
            fragment.build_select(connection)
            for source_scan, fragment in self._local_fragments
            if not source_scan.needs_merge
        ]
        # Evaluate the local fragment while the remote sites evaluate theirs.
        initial_select = (
            selects.pop()
            if selects and pushdown.is_reducing
            else f"FROM ({self._build_pushdown_sql(self._build_empty_select())}) LIMIT 0"
        )
        temp_table = _generate_table_name()
        connection.execute(f"CREATE TEMP TABLE {temp_table} AS {initial_select}")
        self._load_remote_rows(connection, temp_table, needs_merge=False)
        if any(source_scan.needs_merge for source_scan in self._plan.source_scans):
            live_tuples_sql = f"FROM ({self._build_merged_select(connection)}) WHERE {layout.REMOVED} IS NULL"
            selects.append(self._build_pushdown_sql(live_tuples_sql))
        self._report_failures()
        union_sql = " UNION ALL ".join(f"({select_sql})" for select_sql in (f"FROM {temp_table}", *selects))
        return pushdown.build_gathered_sql(union_sql)

    def build_tuples_select(self, connection: Connection) -> str:
        """Wait for the remote sources, and return a SELECT of the deduplicated tuples with their tombstone column."""
        selects = [self._build_merged_select(connection)]
        if not all(source_scan.needs_merge for source_scan in self._plan.source_scans):
            selects.append(self._build_stored_select(connection, needs_merge=False))
        self._report_failures()
        union_sql = " UNION ALL BY NAME ".join(f"({select_sql})" for select_sql in selects)
        return f"FROM ({union_sql}) WHERE {layout.build_log_range_condition(self._options.log_ranges)}"

    def _build_request(self, source_scan: SourceScan) -> FragmentRequest:
        table_scan, pushdown = self._table_scan, self._table_scan.pushdown
        request = FragmentRequest(
            table_scan.query_type,
            table_scan.authorized_table.table.name,
            source_scan.ranges,
            archiver_id=source_scan.archiver.id if source_scan.archiver else None,
            producers=self._options.producer_ids,
            cleanup_count=self._plan.cleanup_counts.get(source_scan.site),
        )
        if not (source_scan.needs_merge or self._options.as_stored):
            return replace(request, sql=pushdown.sql)
        # The row rule is applied again after the merge, so its columns must be fetched too.
        rule = self._scatter_gather.authorizer.get_row_filter(table_scan.authorized_table)
        table = table_scan.authorized_table.log.table
        required_columns = {*pushdown.columns, *(rule.column_names if rule else ()), "RgmaTimestamp"}
        columns = [column.name for column in table.published_columns if column.name in required_columns]
        return replace(
            request,
            columns=columns,
            condition=pushdown.condition,
            key_condition=pushdown.key_condition,
            log_ranges=self._options.log_ranges,
            keys=self._options.keys,
        )

    def _build_empty_select(self) -> str:
        return layout.select_no_tuples(self._table_scan.authorized_table.log.table)

    def _build_pushdown_sql(self, tuples_sql: str) -> str:
        table_scan = self._table_scan
        query, _ = self._scatter_gather.compiler.compile_query(table_scan.principal, table_scan.pushdown.sql, None)
        return query.build_sql(lambda source: layout.select_visible(source, tuples_sql))

    def _build_stored_select(self, connection: Connection, needs_merge: bool) -> str:
        empty_select = layout.select_with_tombstones(
            self._table_scan.authorized_table.log.table, self._build_empty_select()
        )
        temp_table = _generate_table_name()
        connection.execute(f"CREATE TEMP TABLE {temp_table} AS FROM ({empty_select}) LIMIT 0")
        selects = [
            fragment.build_select(connection)
            for source_scan, fragment in self._local_fragments
            if source_scan.needs_merge == needs_merge
        ]
        self._load_remote_rows(connection, temp_table, needs_merge, "BY NAME")
        return " UNION ALL BY NAME ".join(f"({select_sql})" for select_sql in (f"FROM {temp_table}", *selects))

    def _build_merged_select(self, connection: Connection) -> str:
        table_scan = self._table_scan
        tuples_sql = layout.select_deduplicated(
            table_scan.authorized_table.log.table,
            table_scan.query_type,
            self._build_stored_select(connection, needs_merge=True),
        )
        time_range = TimeRange(None, table_scan.since, table_scan.until)
        return f"FROM ({tuples_sql}) WHERE {layout.build_scope_condition([time_range], self._options.producer_ids)}"

    def _load_remote_rows(
        self, connection: Connection, temp_table: str, needs_merge: bool, insert_modifier: str = ""
    ) -> None:
        pending_batches: list[pa.Table] = []

        def flush_batches() -> None:
            with register_incoming(connection, pa.concat_tables(pending_batches, promote_options="permissive")):
                connection.execute(f"INSERT INTO {temp_table} {insert_modifier} FROM incoming")
            pending_batches.clear()

        self._wait_for_sites()
        responses = [
            (peer, future)
            for source_scan, peer, future in self._remote_requests
            if source_scan.needs_merge == needs_merge and not future.exception()
        ]
        for batch in chain.from_iterable(self._read_batches(peer, future.result()) for peer, future in responses):
            pending_batches.append(batch)
            if sum(pending_batch.get_total_buffer_size() for pending_batch in pending_batches) > _INSERT_BATCH_BYTES:
                flush_batches()
        if pending_batches:
            flush_batches()

    def _wait_for_sites(self) -> None:
        """Wait for all requests together, so that one site's failure ends the query before the others finish."""
        sites = {future: source_scan.site for source_scan, _, future in self._remote_requests}
        pending = set(sites)
        while pending:
            self._check_cancelled()
            done, pending = futures.wait(pending, _CANCEL_POLL_INTERVAL_SECONDS, futures.FIRST_EXCEPTION)
            for future in done:
                try:
                    future.result()
                except TemporaryError as error:
                    self._failures.setdefault(sites[future], error)
            self._check_failures()

    def _read_batches(self, peer: PeerConnection, result: Result) -> Iterator[pa.Table]:
        self.warnings += [f"at site {peer.site_name}, {warning}" for warning in result.warnings]
        with peer.translate_errors():
            for (stream,) in result.iter_packed_frames():
                self._check_cancelled()
                yield arrow.from_ipc(stream)

    def _check_cancelled(self) -> None:
        if self._options.cancel_event.is_set():
            raise TemporaryError(ErrorCode.STOPPING, "the servlet stopped the query")

    def _check_failures(self) -> None:
        required_failures = [error for site, error in self._failures.items() if site not in self._optional_sites]
        if required_failures and not self._options.allow_partial:
            advice = "" if self._options.as_stored else "set allow_partial to accept a partial result"
            raise combine_site_errors(required_failures, advice)

    def _report_failures(self) -> None:
        """Raise if a required site failed. Otherwise add a warning for each site that failed."""
        self._check_failures()
        table = self._table_scan.authorized_table.table.name
        for site, error in self._failures.items():
            if site in self._optional_sites:
                self.warnings.append(f"{error}; it had no matching tuples of {table} at the last registry update")
            else:
                self.missing_sites.append(self._scatter_gather.peers.get_site_name(site))
                self.warnings.append(f"{error}; tuples of {table} may be missing")


def _fetch_fragment(peer: PeerConnection, request: FragmentRequest) -> Result:
    with peer.translate_errors():
        return Result(run_blocking(AsyncResult.fetch(peer, "/v1/site/part", to_dict(request))))


def _generate_table_name() -> str:
    return f"gathered_{secrets.token_hex(8)}"
