"""Loads tuples into a PostgreSQL archive table. Rejected rows go to the dead-letter table, and the rest are stored."""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.common.postgresql import Session, execute_sql, get_sqlstate
from rgma_servlet.model.tables import TIMESTAMP, Column
from rgma_servlet.store.archive.postgres import copy_encoding, packing, partitions
from rgma_servlet.store.archive.postgres.ddl import read_column_types
from rgma_servlet.store.archive.postgres.layout import (
    INTERNAL_PREFIX,
    NUMBER,
    PACKED,
    REASON,
    TYPES,
    Layout,
    fit_identifier,
    format_column_definitions,
    format_column_names,
    format_timestamp,
    quote_identifier,
    quote_literal,
)
from rgma_servlet.store.layout import HISTORY, LATEST, REMOVED, build_no_older_condition, build_replacement_value

_RETRY_BATCH_ROWS = 16384
_PROGRAM_LIMIT_EXCEEDED = "54000"
_IS_NO_OLDER = build_no_older_condition(quote_identifier)
# The SQLSTATEs that a row cannot cause: all built-in ones except a bad value (22, unless the COPY stream is malformed),
# a constraint violation (23), a trigger's RAISE (P0) and an oversized value (54000). A trigger may raise custom codes.
_NON_DATA_SQLSTATE_PATTERN = "^(0|2[^23]|22P0[34]|3|4[0-4]|5[3578]|54(?!000)|72|F0|HV|XX)"
# Bisects a batch to isolate rejected rows. Each inner block is a savepoint. It runs on the server, since every row of a
# large batch may be rejected.
_BISECTION_BLOCK = """
#variable_conflict use_column
DECLARE
    rgma_first bigint := 0;
    -- The ends of the ranges that remain to be tried, nearest first.
    rgma_ends bigint[] := ARRAY[{count}];
BEGIN
    WHILE cardinality(rgma_ends) > 0 LOOP
        BEGIN
            {statements};
        EXCEPTION WHEN OTHERS OR assert_failure THEN
            IF SQLSTATE ~ '{non_data_sqlstates}' THEN
                RAISE;
            ELSIF rgma_ends[1] - rgma_first > 1 THEN
                rgma_ends := (rgma_first + rgma_ends[1]) / 2 || rgma_ends;
                CONTINUE;
            END IF;
            UPDATE {staged} SET "RgmaReason" = left(SQLERRM, 1000) WHERE "RgmaNumber" = rgma_first;
        END;
        rgma_first := rgma_ends[1];
        rgma_ends := rgma_ends[2:];
    END LOOP;
END
"""


class Loader:
    """Loads tuples within one transaction."""

    def __init__(self, session: Session, layout: Layout) -> None:
        self._session = session
        self._layout = layout
        # The staging table lasts as long as the connection, which avoids bloating the system catalog. Its name depends
        # on the columns, because behind a pooler another client may have created it.
        self._staging_columns = (NUMBER, *layout.input_columns, REASON, PACKED)
        self._staging_definition = format_column_definitions(self._staging_columns)
        digest = hashlib.sha256(self._staging_definition.encode()).hexdigest()[:16]
        self._staging_table = f"pg_temp.{INTERNAL_PREFIX}incoming_{digest}"
        # The lock prevents changes to the column types. A deferred constraint would fail the commit instead of its row.
        execute_sql(
            session, f"LOCK TABLE ONLY {layout.rows_table} IN ROW EXCLUSIVE MODE; SET CONSTRAINTS ALL IMMEDIATE"
        )
        types = read_column_types(session, layout.rows_table)
        actual_types = ((column, types.get(fit_identifier(column.name))) for column in layout.stored_columns)
        self._retyped_columns = {
            column: actual_type for column, actual_type in actual_types if actual_type not in (None, TYPES[column.kind])
        }

    def add_tuples(self, tuples: pa.Table) -> int:
        """Store `tuples`. Return the number of rows that were dead-lettered."""
        session, layout = self._session, self._layout
        if not len(tuples):
            return 0
        if layout.table_kind == HISTORY:
            partitions.ensure_partitions_for_tuples(session, layout, tuples)
        columns = _filter_present_columns(layout.stored_columns, tuples)
        copy_tuples = partial(copy_encoding.copy_in, session, layout.rows_table, columns, tuples)
        if not layout.replaces_rows and self._try_fast_path(copy_tuples):
            return 0
        try:
            with session.begin_nested():
                return self._add_staged(tuples, is_packed=False)
        except Exception as error:
            if get_sqlstate(error) != _PROGRAM_LIMIT_EXCEEDED:
                raise
        # A row is too large even for the staging table or the dead-letter table.
        return self._add_staged(tuples, is_packed=True)

    def retry_dead_letters(self, condition: str = "true") -> int:
        """Insert the dead-letter rows that satisfy `condition` again. Return how many were inserted."""
        dead_letter_table, number = self._layout.dead_letter_table, quote_identifier(NUMBER.name)
        # Rows that are rejected again get numbers above this one.
        max_number_sql = f"SELECT coalesce(max({number}), 0) FROM {dead_letter_table}"
        max_number = execute_sql(self._session, max_number_sql).scalar_one()
        next_rows = f"WHERE {number} <= {max_number} AND {condition} ORDER BY {number} LIMIT {_RETRY_BATCH_ROWS}"
        source = packing.build_unpacking_query(self._layout, dead_letter_table, (NUMBER, *self._layout.input_columns))
        next_source, inserted_count = f"{source} AS dead_letters {next_rows}", 0
        while True:
            with copy_encoding.copy_out(self._session, self._layout.input_columns, next_source) as batches:
                retry_batches = list(batches)
            if not retry_batches:
                return inserted_count
            retried_numbers = f"SELECT {number} FROM {dead_letter_table} {next_rows}"
            execute_sql(self._session, f"DELETE FROM {dead_letter_table} WHERE {number} IN ({retried_numbers})")
            inserted_count += sum(len(tuples) - self.add_tuples(tuples) for tuples in retry_batches)

    def _try_fast_path(self, write: Callable[[], object]) -> bool:
        """Call `write` in a savepoint. Return False, with no change, if a row is rejected or a column was retyped."""
        if self._retyped_columns:
            return False
        try:
            with self._session.begin_nested():
                write()
        except Exception as error:
            if not get_sqlstate(error) or re.match(_NON_DATA_SQLSTATE_PATTERN, get_sqlstate(error)):
                raise
            return False
        return True

    def _add_staged(self, tuples: pa.Table, is_packed: bool) -> int:
        """Add `tuples` through the staging table. Return the number of rows that were dead-lettered."""
        session, layout = self._session, self._layout
        self._stage_tuples(packing.pack_tuples(layout, tuples) if is_packed else tuples)
        source = self._staging_table
        if is_packed:
            source = packing.build_unpacking_query(layout, source, self._staging_columns)
        if layout.replaces_rows:
            # Delete the dead-letter rows that a newer row supersedes, so that a retry cannot restore them.
            existing, incoming = map(self._unpack_identity, (layout.dead_letter_table, self._staging_table))
            pairs = f"{existing} AS existing, {incoming} AS incoming"
            superseded = (
                f'SELECT existing."RgmaNumber" FROM {pairs} WHERE {layout.same_row_condition} AND {_IS_NO_OLDER}'
            )
            execute_sql(session, f'DELETE FROM {layout.dead_letter_table} WHERE "RgmaNumber" IN ({superseded})')
            if self._try_fast_path(lambda: execute_sql(session, self._build_write_statements(tuples, source))):
                return 0
        self._write_with_bisection(tuples, source)
        return self._move_to_dead_letters()

    def _unpack_identity(self, relation: str) -> str:
        """Return a subquery of `relation` without the user's non-key columns."""
        table = self._layout.table
        omitted = {column for column in table.columns if column.name not in table.key}
        columns = [column for column in self._staging_columns if column not in omitted]
        return packing.build_unpacking_query(self._layout, relation, columns)

    def _stage_tuples(self, tuples: pa.Table) -> None:
        numbered = tuples.append_column(NUMBER.name, pa.arange(0, len(tuples)))
        create = f"CREATE TEMP TABLE IF NOT EXISTS {self._staging_table} ({self._staging_definition})"
        execute_sql(self._session, f"{create} ON COMMIT DELETE ROWS; TRUNCATE {self._staging_table}")
        columns = _filter_present_columns(self._staging_columns, numbered)
        copy_encoding.copy_in(self._session, self._staging_table, columns, numbered)

    def _build_write_statements(self, tuples: pa.Table, source: str) -> str:
        """Return the statements that write the staged tuples in `source` to the archive table."""
        layout, rows_table, incoming = self._layout, self._layout.rows_table, f"{source} AS incoming"
        columns = _filter_present_columns(layout.stored_columns, tuples)
        column_list = format_column_names(columns)
        insert = f"INSERT INTO {rows_table} ({column_list}) SELECT {column_list} FROM {incoming}"
        if layout.table_kind == LATEST:
            value_columns = (column.name for column in columns if column.name not in layout.table.key)
            assignments = ", ".join(
                f"{quote_identifier(name)} = {build_replacement_value(layout.table, name, quote_identifier)}"
                for name in value_columns
            )
            return f"""
                UPDATE {rows_table} AS existing SET {assignments}
                FROM {incoming} WHERE {layout.same_row_condition} AND {_IS_NO_OLDER};
                {insert} WHERE NOT EXISTS (SELECT FROM {rows_table} AS existing WHERE {layout.same_row_condition})
            """
        if not layout.replaces_rows:
            return insert
        # Literal bounds let the planner prune the other partitions.
        first, last = (format_timestamp(time.value) for time in pc.min_max(tuples[TIMESTAMP.name]).values())
        return f"""
            DELETE FROM {rows_table} AS existing USING {incoming}
            WHERE {layout.same_row_condition} AND existing."RgmaTimestamp" BETWEEN {first} AND {last};
            {insert} WHERE {quote_identifier(REMOVED)} IS NULL
        """

    def _write_with_bisection(self, tuples: pa.Table, source: str) -> None:
        """Write the staged tuples, and set RgmaReason on those that the database rejects."""
        row_range = (
            f'(SELECT * FROM {source} AS staged WHERE "RgmaNumber" >= rgma_first AND "RgmaNumber" < rgma_ends[1])'
        )
        checks = (
            _build_precision_check(column, actual_type, row_range)
            for column, actual_type in self._retyped_columns.items()
        )
        statements = "; ".join([*checks, self._build_write_statements(tuples, row_range)])
        code = _BISECTION_BLOCK.format(
            count=len(tuples),
            statements=statements,
            non_data_sqlstates=_NON_DATA_SQLSTATE_PATTERN,
            staged=self._staging_table,
        )
        execute_sql(
            self._session,
            f'CREATE INDEX rgma_staged ON {self._staging_table} ("RgmaNumber"); ANALYZE {self._staging_table}',
        )
        execute_sql(self._session, f"DO {quote_literal(code)}; DROP INDEX pg_temp.rgma_staged")

    def _move_to_dead_letters(self) -> int:
        """Copy the rejected staged rows to the dead-letter table, and return their count."""
        layout, columns = self._layout, format_column_names((*self._layout.input_columns, REASON, PACKED))
        rejected = f"AS incoming WHERE {quote_identifier(REASON.name)} IS NOT NULL"
        numbers = f'SELECT "RgmaNumber" FROM {self._unpack_identity(self._staging_table)} {rejected}'
        if layout.replaces_rows:
            dead_letters = self._unpack_identity(layout.dead_letter_table)
            newer = f"SELECT FROM {dead_letters} AS existing WHERE {layout.same_row_condition}"
            numbers += f" AND NOT EXISTS ({newer})"
        select = f'SELECT {columns} FROM {self._staging_table} WHERE "RgmaNumber" IN ({numbers}) ORDER BY "RgmaNumber"'
        execute_sql(self._session, f"INSERT INTO {layout.dead_letter_table} ({columns}) {select}")
        return int(execute_sql(self._session, f"SELECT count(*) FROM {self._staging_table} {rejected}").scalar_one())


def _build_precision_check(column: Column, actual_type: str, source: str) -> str:
    """Return PL/pgSQL that raises if a value does not fit `actual_type`, since PostgreSQL would round it silently."""
    name = quote_identifier(column.name)
    reason = quote_literal(f"the value of {column.name} does not fit the type {actual_type}")
    altered_rows = f"SELECT FROM {source} AS incoming WHERE {name}::{actual_type}::{TYPES[column.kind]} <> {name}"
    return f"IF EXISTS ({altered_rows}) THEN RAISE USING MESSAGE = {reason}; END IF"


def _filter_present_columns(columns: Sequence[Column], tuples: pa.Table) -> list[Column]:
    present_names = set(tuples.column_names)
    return [column for column in columns if column.name in present_names]
