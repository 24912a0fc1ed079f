"""The PostgreSQL layout of an archive table: relation names, columns and SQL conditions."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy.dialects.postgresql.base import PGDialect

from rgma.codec import wire
from rgma_servlet.model.tables import TIMESTAMP, Column, Table
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import (
    BOOKKEEPING,
    HISTORY,
    LATEST,
    REMOVED,
    build_tombstone_timestamp,
    get_retention_micros,
)
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS

INTERNAL_PREFIX = "rgma_"
# PostgreSQL has no unsigned type, so the producer id is stored as the signed integer with the same bits.
PRODUCER_ID_COLUMN = "RgmaHolder"
REMOVAL_TIME = Column(REMOVED, "TIMESTAMP")
# Columns of the dead-letter table.
NUMBER, REASON = Column("RgmaNumber", "BIGINT"), Column("RgmaReason", "TEXT")
# See packing.py.
PACKED = Column("RgmaPacked", "TEXT")
# The first microsecond after the year 9999.
MAX_TIMESTAMP_MICROS = 253_402_300_800_000_000

# Spelled as format_type() returns them.
TYPES = {
    "integer": "bigint",
    "double": "double precision",
    "boolean": "boolean",
    "text": "text",
    "date": "date",
    "time": "time without time zone",
    "timestamp": "timestamp with time zone",
}
_BOOKKEEPING = tuple(
    Column(name, "TIMESTAMP" if sql_type == "TIMESTAMPTZ" else "BIGINT") for name, sql_type in BOOKKEEPING.items()
)
_MAX_NAME_BYTES = 63
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
# With this parameter style, a % is not escaped.
_PREPARER = PGDialect(paramstyle="named").identifier_preparer  # type: ignore[no-untyped-call]


def fit_identifier(name: str) -> str:
    """Add a hash to a name that is a system column's, or that PostgreSQL would truncate, possibly to a duplicate."""
    if len(name.encode()) <= _MAX_NAME_BYTES and name not in _SYSTEM_COLUMNS:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{name.encode()[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}_{digest}"


def quote_identifier(name: str) -> str:
    return _PREPARER.quote_identifier(fit_identifier(name))


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def format_timestamp(time: int) -> str:
    if not MIN_TIMESTAMP_MICROS <= time < MAX_TIMESTAMP_MICROS:
        return "'-infinity'" if time < MIN_TIMESTAMP_MICROS else "'infinity'"
    return f"'{wire.from_micros(time).isoformat()}'"


def format_column_names(columns: Iterable[Column]) -> str:
    return ", ".join(quote_identifier(column.name) for column in columns)


def format_column_definitions(columns: Iterable[Column]) -> str:
    return ", ".join(f"{quote_identifier(column.name)} {TYPES[column.kind]}" for column in columns)


def build_internal_name(number: int, purpose: str) -> str:
    return f"{INTERNAL_PREFIX}{number}_{purpose}"


@dataclass(frozen=True)
class Layout:
    table: Table
    table_kind: str
    # The relation that users read: the history table, or the latest view.
    name: str
    # The archive table's number in this database. Ids could collide if servlets share a database.
    number: int

    @property
    def rows_table(self) -> str:
        return quote_identifier(self.name) if self.table_kind == HISTORY else build_internal_name(self.number, LATEST)

    @property
    def dead_letter_table(self) -> str:
        """The table of the rows that the database rejected, `rgma_N_set_aside`."""
        return build_internal_name(self.number, "set_aside")

    @property
    def replaces_rows(self) -> bool:
        return self.table_kind == LATEST or self.table.is_revised

    @cached_property
    def input_columns(self) -> tuple[Column, ...]:
        """The columns of incoming tuples."""
        return (*self.table.published_columns, *_BOOKKEEPING, REMOVAL_TIME)

    @property
    def stored_columns(self) -> tuple[Column, ...]:
        return self.input_columns if self.table_kind == LATEST else self.input_columns[:-1]

    @property
    def retention_micros(self) -> int | None:
        return get_retention_micros(self.table, self.table_kind)

    def build_key_hash(self, prefix: str = "") -> str:
        """Return the expression that is indexed and joined on.

        The key may contain NULL, or be too long for a B-tree.
        """
        key = ", ".join(prefix + quote_identifier(name) for name in self.table.key)
        return f"hash_record_extended(ROW({key}), 0)" if key else "0"

    @property
    def same_row_condition(self) -> str:
        """The condition that the rows `incoming` and `existing` have the same row key."""
        terms = [f"{self.build_key_hash('existing.')} = {self.build_key_hash('incoming.')}"]
        terms += [
            f"existing.{name} IS NOT DISTINCT FROM incoming.{name}" for name in map(quote_identifier, self.table.key)
        ]
        terms += ['existing."RgmaTimestamp" = incoming."RgmaTimestamp"'] if self.table_kind == HISTORY else []
        return " AND ".join(terms)

    def build_tombstone_assignments(self, time: int) -> str:
        """Return the SET assignments that turn a row into a tombstone."""
        null_assignments = (
            f"{quote_identifier(column.name)} = NULL"
            for column in self.table.columns
            if column.name not in self.table.key
        )
        assignments = [f"{quote_identifier(REMOVED)} = {format_timestamp(time)}", *null_assignments]
        if self.table_kind == LATEST:
            timestamp = build_tombstone_timestamp(format_timestamp(time), quote_identifier)
            assignments.append(f'"RgmaTimestamp" = {timestamp}')
        return ", ".join(assignments)

    def build_expired_condition(self, now: int) -> str:
        producer_expiry = f'"RgmaExpires" <= {format_timestamp(now)}'
        if self.retention_micros is None:
            return producer_expiry
        cutoff = format_timestamp(now - self.retention_micros)
        return f'({producer_expiry} OR ("RgmaExpires" IS NULL AND "RgmaTimestamp" <= {cutoff}))'

    def build_filter_condition(self, scan_filter: ScanFilter) -> str:
        """Return the terms of `scan_filter` that cannot exclude a row which supersedes another data source's row."""
        bounds = ((">=", scan_filter.since), ("<", scan_filter.until)) if self.table_kind == HISTORY else ()
        conditions = [
            f"{quote_identifier(TIMESTAMP.name)} {operator} {format_timestamp(time)}"
            for operator, time in bounds
            if time is not None
        ]
        for column in self.table.columns:
            text_values = scan_filter.text_values.get(column.name.lower())
            if (
                text_values is not None
                and column.kind == "text"
                and (column.name in self.table.key or not self.replaces_rows)
            ):
                literals = ", ".join(quote_literal(text) for text in text_values if "\0" not in text)
                conditions.append(f"{quote_identifier(column.name)}::text IN ({literals})" if literals else "false")
        return " AND ".join(conditions) or "true"

    def list_required_columns(self, scan_filter: ScanFilter) -> list[Column]:
        if scan_filter.columns is None:
            return list(self.stored_columns)
        omitted_columns = {column for column in self.table.columns if column.name.lower() not in scan_filter.columns}
        return [
            column for column in self.stored_columns if column not in omitted_columns or column.name in self.table.key
        ]
