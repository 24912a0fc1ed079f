"""The columns of stored rows, and builders of the SQL that reads them.

A removed latest tuple remains as a tombstone, with its key and timestamp. In the SQL, `existing` is the alias of an
existing row and `incoming` that of a new one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.engine.connections import SQL_TYPES
from rgma_servlet.model.tables import INSERT_TIME, PRODUCER, RESERVED_PREFIX, TUPLE_ID, Table
from rgma_servlet.sql.parsing import quote_identifier, substitute_columns
from rgma_servlet.sql.query_compiler import TableSource
from rgma_servlet.sql.selection import wrap_in_try
from rgma_servlet.wal.records import Cleanup
from rgma_servlet.wal.table_log import TableLog

_NO_LIMIT = 2**61
HISTORY, LATEST = "history", "latest"
# The tuples that did not become their key's latest.
LATE = "late"
REMOVED = "RgmaRemoved"
IDENTITY_COLUMNS = ("RgmaEpoch", "RgmaRecord", "RgmaRow")
TOMBSTONE_LIFETIME_MICROS = to_microseconds(7 * 86400)
# The order in which the rows of `select_with_tombstones` replace each other. A tuple wins over its own tombstone.
REPLACING_ORDER = f"RgmaRecord, RgmaRow, {REMOVED} NULLS LAST"

# The columns stored after the published ones. Epoch, record and row identify a tuple; RgmaHolder is its producer id.
BOOKKEEPING = {
    "RgmaInsertTime": "TIMESTAMPTZ",
    "RgmaHolder": "UBIGINT",
    "RgmaEpoch": "BIGINT",
    "RgmaRecord": "BIGINT",
    "RgmaRow": "BIGINT",
    "RgmaExpires": "TIMESTAMPTZ",
}
_METADATA = {
    INSERT_TIME: "RgmaInsertTime",
    PRODUCER: "printf('%016x', RgmaHolder)",
    TUPLE_ID: "printf('%016x-%d-%d', RgmaEpoch, RgmaRecord, RgmaRow)",
}


def get_table_kinds(table: Table) -> tuple[str, ...]:
    return (HISTORY, LATEST) if table.key or table.is_revised else (HISTORY,)


def select_no_rows(table: Table) -> str:
    """Return an empty relation with the stored columns of `table`."""
    sql_types = {column.name: SQL_TYPES[column.kind] for column in table.published_columns} | BOOKKEEPING
    columns = ", ".join(f"NULL::{sql_type} AS {quote_identifier(name)}" for name, sql_type in sql_types.items())
    return f"(SELECT {columns}, NULL::TIMESTAMPTZ AS {REMOVED} WHERE false)"


def format_timestamp(time: int) -> str:
    """Return the SQL for the timestamp `time`, in microseconds."""
    return f"make_timestamptz({time:d}::BIGINT)"


def get_retention_micros(table: Table, table_kind: str) -> int | None:
    retention = table.history_retention if table_kind == HISTORY else table.latest_retention
    return None if retention is None else to_microseconds(retention)


def build_expired_condition(table: Table, table_kind: str, now: str) -> str:
    """Return a condition that is true for an expired row. A producer's retention, if set, overrides the table's."""
    if (retention := get_retention_micros(table, table_kind)) is None:
        return f"RgmaExpires <= {now}"
    cutoff = f"{now} - to_microseconds({retention})"
    return f"(RgmaExpires <= {now} OR (RgmaExpires IS NULL AND RgmaTimestamp <= {cutoff}))"


def build_purge_condition(now: int, cutoff: int | None) -> str:
    """As `build_expired_condition`, where `cutoff` is the last timestamp that the table's retention excludes."""
    is_past_cutoff = "false" if cutoff is None else f"RgmaTimestamp <= {format_timestamp(cutoff)}"
    return f"(RgmaExpires <= {format_timestamp(now)} OR (RgmaExpires IS NULL AND {is_past_cutoff}))"


def build_tombstone_timestamp(now: str, quote_name: Callable[[str], str] = quote_identifier) -> str:
    """Return the timestamp for a row that is removed at `now`. One in the future would block its key's next tuples."""
    time, insert_time = quote_name("RgmaTimestamp"), quote_name("RgmaInsertTime")
    return f"CASE WHEN {time} > {now} THEN least({time}, {insert_time}) ELSE {time} END"


def build_retained_condition(table: Table, table_kind: str, now: int) -> str:
    """Return the negation of `build_expired_condition`, in a form that lets DuckDB skip blocks by their statistics."""
    if (retention := get_retention_micros(table, table_kind)) is None:
        return f"(RgmaExpires IS NULL OR RgmaExpires > {format_timestamp(now)})"
    cutoff = format_timestamp(now - retention)
    return f"(RgmaExpires > {format_timestamp(now)} OR (RgmaExpires IS NULL AND RgmaTimestamp > {cutoff}))"


def build_cleanup_condition(cleanup: Cleanup) -> str:
    if cleanup.producer_ids is None:
        return build_delete_condition(cleanup.condition)
    return f"{_build_producer_condition(cleanup.producer_ids)} AND {build_delete_condition(cleanup.condition)}"


def _build_producer_condition(producer_ids: Sequence[int]) -> str:
    return f"RgmaHolder IN ({', '.join(f'{producer_id:d}' for producer_id in producer_ids)})"


def build_delete_condition(condition: str) -> str:
    """Return `condition` so that an evaluation error retains the tuple, and does not block the applier for ever."""
    return wrap_in_try(expand_metadata(condition))


def expand_metadata(sql: str) -> str:
    """Replace the metadata columns in the generated expression `sql` by expressions on the bookkeeping columns."""
    return substitute_columns(sql, {column.name: expression for column, expression in _METADATA.items()})


def build_before_record_condition(log: TableLog, record: int) -> str:
    """Return the condition that a stored tuple precedes `record` in `log`, or was imported from another log."""
    return f"(RgmaRecord < {record} OR NOT {build_epoch_condition(log.segments.lineage.epoch_ids)})"


def build_no_older_condition(quote_name: Callable[[str], str] = quote_identifier) -> str:
    """Return the condition that `incoming` replaces `existing` in latest. Insert times break a tie between two logs."""
    time, epoch, insert_time = (
        f"incoming.{name} {{}} existing.{name}"
        for name in map(quote_name, ("RgmaTimestamp", "RgmaEpoch", "RgmaInsertTime"))
    )
    return f"({time.format('>')} OR {time.format('=')} AND ({epoch.format('=')} OR {insert_time.format('>=')}))"


def build_replacement_value(table: Table, column: str, quote_name: Callable[[str], str] = quote_identifier) -> str:
    """Return the expression for `column` of latest when the row `incoming` replaces the row `existing`."""
    new_value, time = f"incoming.{quote_name(column)}", quote_name("RgmaTimestamp")
    if not table.merge_fields or column.lower().startswith(RESERVED_PREFIX):
        return new_value
    is_same_point = f"incoming.{time} = existing.{time} AND incoming.{quote_name(REMOVED)} IS NULL"
    return f"CASE WHEN {new_value} IS NULL AND {is_same_point} THEN existing.{quote_name(column)} ELSE {new_value} END"


def build_same_row_condition(table: Table, table_kind: str, left: str = "existing", right: str = "incoming") -> str:
    """Return the condition that two rows have the same row key: they are one tuple, or one replaces the other."""
    if table_kind == HISTORY and not table.is_revised:
        return " AND ".join(f"{left}.{name} = {right}.{name}" for name in IDENTITY_COLUMNS)
    equality_operator = "IS NOT DISTINCT FROM" if table.generator_type else "="  # A group column may be NULL.
    terms = [f"{left}.{name} {equality_operator} {right}.{name}" for name in map(quote_identifier, table.key)]
    terms += [f"{left}.RgmaTimestamp = {right}.RgmaTimestamp"] if table_kind == HISTORY else []
    return " AND ".join(terms) or "true"


def build_same_point_condition(table: Table) -> str:
    """Return the condition that `existing` and `incoming` have the same key and timestamp."""
    return f"{build_same_row_condition(table, LATEST)} AND existing.RgmaTimestamp = incoming.RgmaTimestamp"


class ArchiveRelation(NamedTuple):
    """A relation with a table's tuples: an archiver's, or the store's own."""

    relation: str
    # Carries the archiver's retention.
    table: Table
    # The conditions of the DELETEs that the archiver has not processed yet.
    pending_delete_conditions: list[str]

    def exclude_epochs(self, epochs: Sequence[int]) -> ArchiveRelation:
        if not epochs:
            return self
        return self._replace(relation=f"(FROM {self.relation} WHERE NOT {build_epoch_condition(epochs)})")


class LogRanges(NamedTuple):
    """A set of tuples, defined by a range of records in each log."""

    # For each log: its epochs, the first record and the exclusive end record.
    record_ranges: list[tuple[list[int], int, int]]
    # Whether the tuples of all unlisted logs are included.
    includes_other_logs: bool


def build_epoch_condition(epochs: Sequence[int]) -> str:
    return f"RgmaEpoch IN ({', '.join(f'{epoch:d}' for epoch in epochs)})" if epochs else "false"


def build_log_range_condition(log_ranges: Sequence[Any] | None) -> str:
    """Return the condition that a tuple is in `log_ranges`, a `LogRanges` or its wire form. None includes all."""
    record_ranges, includes_other_logs = log_ranges or ([], True)
    cases = (
        f"WHEN {build_epoch_condition(epochs)} THEN RgmaRecord BETWEEN {first:d} AND {end - 1:d}"
        for epochs, first, end in record_ranges
    )
    default_sql = str(bool(includes_other_logs))
    return f"CASE {' '.join(cases)} ELSE {default_sql} END" if record_ranges else default_sql


def build_scope_condition(
    ranges: Sequence[tuple[list[int] | None, int | None, int | None]], producers: list[int] | None
) -> str:
    """Return the condition that a tuple is in one of the (epochs, since, until) `ranges`, and from `producers`."""
    alternatives = []
    for epochs, since, until in ranges:
        terms = [] if epochs is None else [build_epoch_condition(epochs)]
        alternatives.append(" AND ".join([*terms, *_build_time_bounds(since, until)]) or "true")
    producer_term = f" AND {_build_producer_condition(producers)}" if producers else ""
    return f"({' OR '.join(alternatives)}){producer_term}"


def _build_time_bounds(since: int | None, until: int | None) -> list[str]:
    return [
        f"RgmaTimestamp {operator} {format_timestamp(time)}"
        for operator, time in ((">=", since), ("<", until))
        if time is not None
    ]


def _build_live_condition(data_source: ArchiveRelation, table_kind: str, now: int) -> str:
    conditions = [
        build_retained_condition(data_source.table, table_kind, now),
        *(f"{condition} IS NOT TRUE" for condition in data_source.pending_delete_conditions),
    ]
    return " AND ".join([*conditions, f"{REMOVED} IS NULL"] if table_kind == LATEST else conditions)


def select_live_rows(data_source: ArchiveRelation, table: Table, table_kind: str, now: int) -> str:
    is_live = _build_live_condition(data_source, table_kind, now)
    return f"SELECT {_format_column_list(table)} FROM {data_source.relation} WHERE {is_live}"


def select_latest_candidates(table: Table, now: int, data_sources: Sequence[ArchiveRelation]) -> str:
    """Return the SELECT of each key's newest row, even a tombstone or an expired one, with the flag RgmaIsLive.

    Among copies of one tuple, a live copy is preferred.
    """
    rows = (
        f"SELECT {_format_column_list(table)}, {_build_live_condition(data_source, LATEST, now)} AS RgmaIsLive "
        f"FROM {data_source.relation}"
        for data_source in data_sources
    )
    order = "RgmaRecord DESC, RgmaRow DESC, RgmaIsLive DESC NULLS LAST"
    return next(rows) if len(data_sources) == 1 else _select_newest(table, " UNION ALL ".join(rows), order)


def select_deduplicated(table: Table, table_kind: str, rows: str) -> str:
    """Return the SELECT that deduplicates `rows` from several sites, in the form of `select_with_tombstones`."""
    if table_kind == HISTORY:
        return f"SELECT DISTINCT ON (RgmaEpoch, RgmaRecord, RgmaRow) * FROM ({rows})"
    # Within one log, record numbers give the insert order, regardless of the clock.
    key = ", ".join(map(quote_identifier, table.key))
    newest_per_log = _select_newest(
        table, rows, f"RgmaRecord DESC, RgmaRow DESC, {REMOVED} NULLS FIRST", f"{key}, RgmaEpoch"
    )
    return _select_newest(table, newest_per_log, "RgmaInsertTime DESC, RgmaEpoch")


def _select_newest(table: Table, rows: str, tie_breaker: str, row_key: str | None = None) -> str:
    row_key = row_key or ", ".join(map(quote_identifier, table.key)) or "1"
    order = f"RgmaTimestamp DESC, {tie_breaker}"
    return f"FROM ({rows}) QUALIFY row_number() OVER (PARTITION BY {row_key} ORDER BY {order}) = 1"


def _format_column_list(table: Table) -> str:
    return ", ".join([*(quote_identifier(column.name) for column in table.published_columns), *BOOKKEEPING])


def select_with_tombstones(table: Table, tuples: str, latest_relation: str | None = None) -> str:
    """Return the SELECT of a republisher's initial `tuples`.

    It includes the tombstones of `latest_relation`, without which an older tuple would be accepted as its key's newest.
    """
    columns = _format_column_list(table)
    rows = [f"SELECT {columns}, NULL::TIMESTAMPTZ AS {REMOVED} FROM ({tuples})"]
    if latest_relation:
        rows.append(f"SELECT {columns}, {REMOVED} FROM {latest_relation} WHERE {REMOVED} IS NOT NULL")
    return " UNION ALL ".join(rows)


def select_newest_revisions(table: Table, relation: str) -> str:
    row_key = ", ".join([*map(quote_identifier, table.key), "RgmaTimestamp"])
    return f"FROM {relation} QUALIFY row_number() OVER (PARTITION BY {row_key} ORDER BY RgmaRecord DESC) = 1"


def select_retained(
    table: Table,
    table_kind: str,
    now: int,
    store_relation: str,
    archives: Sequence[ArchiveRelation] = (),
    until: int | None = None,
) -> str:
    """Return the SELECT of a table's retained tuples with their bookkeeping columns, without duplicates.

    For history, `archives` contribute only tuples with timestamps before `until`.
    """
    data_sources = [ArchiveRelation(store_relation, table, []), *archives]
    selects = [select_live_rows(data_source, table, table_kind, now) for data_source in data_sources]
    if not archives:
        return selects[0]
    if table_kind == LATEST:
        newest_rows = select_latest_candidates(table, now, data_sources)
        return f"SELECT {_format_column_list(table)} FROM ({newest_rows}) WHERE RgmaIsLive"
    older_selects = [f"({select} AND RgmaTimestamp < {format_timestamp(until or 0)})" for select in selects]
    if table.is_revised:  # Any data source may have the newest revision.
        revisions = select_newest_revisions(table, f"({' UNION ALL '.join(older_selects)})")
        return f"{selects[0]} AND RgmaTimestamp >= {format_timestamp(until or 0)} UNION ALL ({revisions})"
    for index in range(1, len(data_sources)):
        joins = (
            f" ANTI JOIN {older_selects[other_index]} AS existing{other_index} "
            f"ON {build_same_row_condition(table, table_kind, f'existing{other_index}')}"
            for other_index in range(index)
        )
        selects[index] = f"SELECT incoming.* FROM {older_selects[index]} AS incoming{''.join(joins)}"
    return " UNION ALL ".join(selects)


def select_no_tuples(table: Table) -> str:
    """Return an empty SELECT with the columns of `select_retained`."""
    return f"SELECT {_format_column_list(table)} FROM {select_no_rows(table)}"


def select_visible(
    source: TableSource, tuples: str, since: int | None = None, until: int | None = None, conditions: Sequence[str] = ()
) -> str:
    """Return the SELECT of the rows and columns that a query may see.

    The rows of the SELECT `tuples` that satisfy `conditions` must be retained tuples.
    """
    table = source.table
    columns = [quote_identifier(column.name) for column in table.published_columns]
    columns += [f"{_METADATA[column]} AS {column.name}" for column in source.metadata]
    conditions = [*conditions, *_build_time_bounds(since, until), *map(wrap_in_try, filter(None, [table.row_rule]))]
    select = f"SELECT {', '.join(columns)} FROM ({tuples})"
    select += f" WHERE {' AND '.join(conditions)}" if conditions else ""
    # DuckDB pushes no condition below a LIMIT. An error in a user's condition could otherwise show a hidden value.
    return f"{select} LIMIT {_NO_LIMIT}" if table.row_rule else select
