"""One transaction on a PostgreSQL archive table."""

import tempfile
from functools import partial

import pyarrow as pa
import pyarrow.csv

from rgma_servlet.common.postgresql import Session, execute_sql
from rgma_servlet.engine import connections
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.archive.postgres import copy_encoding, packing
from rgma_servlet.store.archive.postgres.layout import Layout, quote_identifier
from rgma_servlet.store.archive.postgres.loader import Loader
from rgma_servlet.store.layout import LATEST, REMOVED

_MATCHES_TABLE = "pg_temp.rgma_matches"
_MATCH_CONDITION = "existing.tableoid = matches.relation AND existing.ctid = matches.address"
_SPOOL_MEMORY_BYTES = 4 << 20


class PostgresTransaction:
    def __init__(self, session: Session, layout: Layout, scratch_connection: connections.Connection) -> None:
        self._session = session
        self._layout = layout
        self._scratch_connection = scratch_connection
        self._loader = Loader(session, layout)

    def add_tuples(self, tuples: pa.Table) -> None:
        self._loader.add_tuples(tuples)

    def remove_tuples(self, condition: str, time: int, scan_filter: ScanFilter) -> int:
        layout = self._layout
        prefilter = layout.build_filter_condition(scan_filter)
        live_prefilter = f"{prefilter} AND {quote_identifier(REMOVED)} IS NULL"
        stored_prefilter = live_prefilter if layout.table_kind == LATEST else prefilter
        if stored_count := self._find_matches(layout.rows_table, stored_prefilter, condition):
            self._remove_matches(layout.rows_table, time, leaves_tombstones=layout.table_kind == LATEST)
        if dead_letter_count := self._find_matches(layout.dead_letter_table, live_prefilter, condition):
            self._remove_matches(layout.dead_letter_table, time, leaves_tombstones=layout.replaces_rows)
            if layout.replaces_rows:  # Also remove the rows that they would have replaced.
                self._loader.retry_dead_letters(f"{quote_identifier(REMOVED)} IS NOT NULL")
        return stored_count + dead_letter_count

    def erase_superseded_rows(self) -> None:
        """PostgreSQL's vacuum erases them."""

    def _remove_matches(self, relation: str, time: int, leaves_tombstones: bool) -> None:
        if leaves_tombstones:
            assignments = packing.build_removal_assignments(self._layout, relation, time)
            statement = f"UPDATE {relation} AS existing SET {assignments} FROM"
        else:
            statement = f"DELETE FROM {relation} AS existing USING"
        execute_sql(self._session, f"{statement} {_MATCHES_TABLE} AS matches WHERE {_MATCH_CONDITION}")

    def _find_matches(self, relation: str, prefilter: str, condition: str) -> int:
        """Write the addresses of the rows that satisfy `condition` to `_MATCHES_TABLE`, and return their count.

        DuckDB evaluates `condition`, since PostgreSQL's semantics may differ.
        """
        # A column whose name does not occur in the condition's text cannot affect it.
        columns = [
            column
            for column in self._layout.stored_columns
            if column.name.lower().replace('"', '""') in condition.lower()
        ]
        if relation == self._layout.dead_letter_table:
            relation = (
                f"{packing.build_unpacking_query(self._layout, relation, self._layout.input_columns)} AS existing"
            )
        source, count = f"{relation} WHERE {prefilter}", 0
        # The connection cannot start a COPY FROM until the COPY TO has finished.
        with tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as spool:
            with copy_encoding.copy_out(self._session, columns, source, ("tableoid", "ctid")) as batches:
                for tuples in batches:
                    with connections.convert_errors(), self._scratch_connection.cursor() as cursor:
                        cursor.register("tuples", tuples)
                        select = f"SELECT Rgmatableoid, Rgmactid FROM tuples WHERE {condition}"
                        matches = cursor.sql(select).to_arrow_table()
                        pyarrow.csv.write_csv(matches, spool, pyarrow.csv.WriteOptions(include_header=False))
                    count += len(matches)
            if count:
                create = (
                    f"CREATE TEMP TABLE IF NOT EXISTS {_MATCHES_TABLE} (relation oid, address tid) "
                    "ON COMMIT DELETE ROWS"
                )
                execute_sql(self._session, f"{create}; TRUNCATE {_MATCHES_TABLE}")
                spool.seek(0)
                chunks = iter(partial(spool.read, _SPOOL_MEMORY_BYTES), b"")
                copy_encoding.copy_csv_in(self._session, _MATCHES_TABLE, chunks)
                execute_sql(self._session, f"ANALYZE {_MATCHES_TABLE}")
        return count
