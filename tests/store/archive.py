"""Test driver that uses an archive table as an archiver and its readers do."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa

from rgma.codec import wire
from rgma_servlet.model.tables import TIMESTAMP, Column, Table
from rgma_servlet.store.archive.interface import ScanFilter

HOUR = 3_600_000_000
DAY = 24 * HOUR
NOON = wire.to_micros(datetime(2026, 3, 10, 12, tzinfo=UTC))
NO_FILTER = ScanFilter()

LOAD = Table("load", (Column("host", "TEXT"), Column("v", "DOUBLE")), ("host",), 2, id=1)
ROLLUP_TABLE = replace(LOAD, generator_type="rollup")
_TIME = TIMESTAMP.arrow_type
_BOOKKEEPING = {
    "RgmaInsertTime": _TIME,
    "RgmaHolder": pa.uint64(),
    "RgmaEpoch": pa.int64(),
    "RgmaRecord": pa.int64(),
    "RgmaRow": pa.int64(),
    "RgmaExpires": _TIME,
    "RgmaRemoved": _TIME,
}


class ArchiveDriver:
    def __init__(self, archive_table, table, table_kind, connect):
        self.archive_table = archive_table
        self.table = table
        self.table_kind = table_kind
        self._connect = connect
        self._records = itertools.count()
        assert archive_table.open(table) is None

    def build_tuples(self, *rows, **bookkeeping):
        """Each row is its values, optionally followed by its timestamp, which defaults to `NOON`."""
        schema = pa.schema([*self.table.schema, *_BOOKKEEPING.items()])
        common_fields = {"RgmaInsertTime": NOON, "RgmaHolder": 1, "RgmaEpoch": 1, "RgmaRecord": next(self._records)}
        row_dicts = (dict(zip(self.table.schema.names, (*row, NOON), strict=False)) for row in rows)
        return pa.Table.from_pylist(
            [row | common_fields | {"RgmaRow": index} | bookkeeping for index, row in enumerate(row_dicts)], schema
        )

    def add_rows(self, *rows, **bookkeeping):
        with self.archive_table.begin_transaction(self.table, {}) as transaction:
            transaction.add_tuples(self.build_tuples(*rows, **bookkeeping))

    def remove_rows(self, condition, scan_filter=NO_FILTER):
        with self.archive_table.begin_transaction(self.table, {}) as transaction:
            return transaction.remove_tuples(condition, NOON, scan_filter)

    def purge_expired(self, now):
        self.archive_table.purge_expired(self.table, now)

    def retry_dead_letters(self):
        return self.archive_table.retry_dead_letters(self.table)

    def read(self, select, scan_filter=NO_FILTER):
        with self._connect() as connection:
            relation = self.archive_table.prepare_relation(self.table, connection, scan_filter)
            return connection.sql(f"FROM {relation} {select}").to_arrow_table()

    def read_rows(self, columns="host, v", scan_filter=NO_FILTER):
        """Return the sorted rows, including tombstones."""
        result = self.read(f"SELECT {columns} ORDER BY ALL", scan_filter)
        return list(zip(*(column.to_pylist() for column in result.columns), strict=True))

    def list_dead_letters(self):
        count, rows = self.archive_table.list_dead_letters(1000)
        assert count == len(rows)
        return [(row["values"]["host"], row["values"]["v"]) for row in rows]
