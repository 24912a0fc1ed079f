"""Finds tuples that became their key's latest at this site, but are superseded by a newer tuple at another."""

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import arrow
from rgma_servlet.auth.principal import ADMIN, Principal
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.rpc_messages import TimeRange
from rgma_servlet.query.distributed.mediator import Plan, SourceScan, TableScan
from rgma_servlet.query.distributed.scatter_gather import ScatterGather
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.sql import regions
from rgma_servlet.sql.pushdown import build_tuple_scan
from rgma_servlet.store import layout
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.table_log import TableLog

# An administrator is safe here: only keys and timestamps are fetched, and none is returned to a user.
_SERVLET_PRINCIPAL = Principal("servlet", roles=frozenset([ADMIN]))


class SupersededRowFinder:
    def __init__(
        self, peers: PeerClient, coverage: Coverage, scatter_gather: ScatterGather, authorizer: Authorizer, store: Store
    ) -> None:
        self._peers = peers
        self._coverage = coverage
        self._scatter_gather = scatter_gather
        self._authorizer = authorizer
        self._store = store

    @property
    def has_remote_sites(self) -> bool:
        return not self._peers.is_single_site

    def find_overlapping_sites(self, log: TableLog) -> list[str]:
        """Return the remote sites whose coverage may include a key of this site."""
        table, local_site_id = log.table, self._peers.local_site_id
        if not self.has_remote_sites or table.owner is None:
            return []
        if not (local_coverage := self._coverage.get_by_site(table).get(local_site_id)):
            return []
        return self._coverage.find_remote_sites(table, regions.project_region([local_coverage.hull], table.key))

    def find_superseded(self, log: TableLog, tuples: pa.RecordBatch, sites: list[str]) -> pa.Array:
        """Return a mask of the `tuples` whose key now has a newer tuple at one of `sites`.

        `tuples` must include RgmaInsertTime.
        """
        table = log.table
        pushdown = build_tuple_scan(table, regions.UNBOUNDED_REGION, columns=[])
        authorized_table = self._authorizer.authorize_select(_SERVLET_PRINCIPAL, table.name)
        table_scan = TableScan(_SERVLET_PRINCIPAL, authorized_table, layout.LATEST, pushdown)
        plan = Plan([SourceScan(site, None, [TimeRange()], True) for site in sites])
        keys, row_indices = arrow.to_ipc(pa.table(tuples).select(table.key)), pa.arange(0, len(tuples))
        with (
            self._scatter_gather.start_execution(table_scan, plan, as_stored=True, keys=keys) as execution,
            self._store.open_session() as connection,
        ):
            remote_sql = execution.build_tuples_select(connection)
            connection.register("candidate", pa.table(tuples).append_column("RgmaOrder", row_indices))
            is_newer = (
                "(remote.RgmaTimestamp, remote.RgmaInsertTime) > (candidate.RgmaTimestamp, candidate.RgmaInsertTime)"
            )
            same_key = layout.build_same_row_condition(table, layout.LATEST, "remote", "candidate")
            superseded_rows = connection.sql(
                f"SELECT RgmaOrder FROM candidate SEMI JOIN ({remote_sql}) AS remote ON {same_key} AND {is_newer}"
            )
            return pc.is_in(row_indices, superseded_rows.to_arrow_table()[0].combine_chunks())
