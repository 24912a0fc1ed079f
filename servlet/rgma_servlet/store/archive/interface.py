"""`ArchiveTable`, the interface to an archiver's storage, which the embedded store and PostgreSQL implement.

An archive table is the history or the latest tuples of one table. Its rows have the table's published columns,
`layout.BOOKKEEPING` and `RgmaRemoved`. A `Table` passed to it carries the archive table's own retention.
Any call may raise `TemporaryError`. To resolve an in-doubt commit, call `open` again.
"""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import Table
from rgma_servlet.store.layout import HISTORY

# The state that a republisher needs in order to resume. An archive table stores it as JSON.
State = dict[str, Any]


class ScanFilter(NamedTuple):
    """A pushed-down filter. An archive table may return extra rows and columns, but must not omit any that match."""

    # `since <= RgmaTimestamp < until`, in microseconds.
    since: int | None = None
    until: int | None = None
    # The permitted values of text columns, by lower-case column name.
    text_values: Mapping[str, Collection[str]] = {}
    # The required columns, in lower case. Other non-key columns may be returned as NULL.
    columns: Collection[str] | None = None

    def restrict_to_key(self, table: Table, table_kind: str) -> ScanFilter:
        """Drop text filters on non-key columns if rows can be replaced.

        Otherwise a source could filter out a newer row, and the row that it supersedes would reappear.
        """
        if table_kind == HISTORY and not table.is_revised:
            return self
        key_columns = {name.lower() for name in table.key}
        return self._replace(
            text_values={name: values for name, values in self.text_values.items() if name in key_columns}
        )


class ArchiveTransaction(Protocol):
    def add_tuples(self, tuples: pa.Table) -> None:
        """Add `tuples`. For latest and for revisions, `tuples` must have at most one row per row key.

        History: append. `RgmaRemoved` is NULL.
        History of a table with `is_revised`: replace the row with the same key (which may be NULL, or have no
        columns) and RgmaTimestamp. A row with `RgmaRemoved` only removes.
        Latest: replace the key's row, unless that has a later RgmaTimestamp. A row with `RgmaRemoved` is a tombstone.
        """

    def remove_tuples(self, condition: str, time: int, scan_filter: ScanFilter) -> int:
        """Remove the tuples for which DuckDB evaluates `condition` as true, and return their count.

        All of them must be within `scan_filter`. In latest they become tombstones: NULL except for the key, the
        timestamp and the bookkeeping columns, with `RgmaRemoved = time`.
        """

    def erase_superseded_rows(self) -> None:
        """After a DELETE: erase the replaced rows of latest that are still stored, since it may have matched them."""


class ArchiveTable(Protocol):
    def open(self, table: Table) -> State | None:
        """Create the archive table, or add its missing columns. Return the state of its last commit, if any."""

    def begin_transaction(self, table: Table, state: State) -> AbstractContextManager[ArchiveTransaction]:
        """Return a transaction whose changes commit atomically with `state`."""

    def prepare_relation(self, table: Table, connection: Connection, scan_filter: ScanFilter) -> str:
        """Return the name of a relation on the DuckDB `connection` with the rows, tombstones and expired ones too."""

    def purge_expired(self, table: Table, now: int) -> None:
        """Delete old tombstones, and the rows that are expired according to `layout.build_expired_condition`."""

    def list_dead_letters(self, limit: int) -> tuple[int, list[dict[str, Any]]]:
        """Return the number of rows that the database rejected, and the first `limit`, with `values` and `reason`."""

    def retry_dead_letters(self, table: Table) -> int:
        """Insert the dead-letter rows again. Return how many were inserted."""

    def drop_storage(self) -> None:
        """Release the archive table after its archiver is dropped. Tables in a user's database are preserved."""
