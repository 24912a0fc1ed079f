"""DDL for a PostgreSQL archive table: creates its relations, and adds missing columns."""

from rgma_servlet.common.postgresql import Session, execute_sql
from rgma_servlet.store.archive.postgres.layout import (
    NUMBER,
    PACKED,
    REASON,
    Layout,
    fit_identifier,
    format_column_definitions,
    format_column_names,
    quote_identifier,
    quote_literal,
)
from rgma_servlet.store.layout import LATEST, REMOVED


def has_relation(session: Session, relation: str) -> bool:
    return bool(execute_sql(session, f"SELECT to_regclass({quote_literal(relation)}) IS NOT NULL").scalar())


def read_column_types(session: Session, relation: str) -> dict[str, str]:
    select = f"""
        SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = {quote_literal(relation)}::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
    """
    return {row.attname: row.format_type for row in execute_sql(session, select)}


def create_tables(session: Session, layout: Layout) -> None:
    rows_table, index_columns = layout.rows_table, [f"({layout.build_key_hash()})"] if layout.table.key else []
    column_definitions = format_column_definitions(layout.stored_columns)
    if layout.table_kind == LATEST:
        # Free space in each page allows HOT updates, which do not touch the index.
        execute_sql(session, f"CREATE TABLE {rows_table} ({column_definitions}) WITH (fillfactor = 50)")
        _define_view(session, layout, format_column_names(layout.stored_columns[:-1]))
    else:
        index_columns.insert(0, '"RgmaTimestamp"')
        execute_sql(session, f'CREATE TABLE {rows_table} ({column_definitions}) PARTITION BY RANGE ("RgmaTimestamp")')
        # Tuples arrive roughly in time order, which suits BRIN, and BRIN loads faster than a B-tree.
        execute_sql(
            session,
            f'CREATE INDEX ON {rows_table} USING brin ("RgmaTimestamp", "RgmaExpires") WITH (autosummarize = on)',
        )
    number_definition = f"{quote_identifier(NUMBER.name)} bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    dead_letter_definitions = format_column_definitions([REASON, *layout.input_columns])
    execute_sql(session, f"CREATE TABLE {layout.dead_letter_table} ({number_definition}, {dead_letter_definitions})")
    if layout.replaces_rows and index_columns:
        for relation in (rows_table, layout.dead_letter_table):
            execute_sql(session, f"CREATE INDEX ON {relation} ({', '.join(index_columns)})")


def add_missing_columns(session: Session, layout: Layout) -> None:
    for relation in (layout.rows_table, layout.dead_letter_table):
        existing_columns = read_column_types(session, relation)
        required_columns = [*layout.table.columns, *([PACKED] if relation == layout.dead_letter_table else [])]
        missing_columns = [column for column in required_columns if fit_identifier(column.name) not in existing_columns]
        for column in missing_columns:
            execute_sql(session, f"ALTER TABLE {relation} ADD COLUMN {format_column_definitions([column])}")
        if missing_columns and relation == layout.rows_table and layout.table_kind == LATEST:
            # Replacing a view preserves its grants and dependent views only if new columns are appended.
            view_columns = ", ".join(map(quote_identifier, read_column_types(session, quote_identifier(layout.name))))
            _define_view(session, layout, f"{view_columns}, {format_column_names(missing_columns)}")


def _define_view(session: Session, layout: Layout, columns: str) -> None:
    select = f"SELECT {columns} FROM {layout.rows_table} WHERE {quote_identifier(REMOVED)} IS NULL"
    execute_sql(session, f"CREATE OR REPLACE VIEW {quote_identifier(layout.name)} AS {select}")
