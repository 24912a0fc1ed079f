"""Finds the tag columns of tables that agents wrote before `Table.agent_keys` was stored."""

import logging
from functools import partial

import pyarrow as pa
from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError
from rgma_servlet.ingest.agents.column_mapping import add_keys, list_keys
from rgma_servlet.ingest.agents.line_syntax import parse_series
from rgma_servlet.ingest.agents.points import Points, Series
from rgma_servlet.ingest.agents.remote_write import FIXED_FIELDS, SHARED_FIXED_FIELDS
from rgma_servlet.model.tables import SERIES, TIMESTAMP
from rgma_servlet.schema.manager import SchemaManager, TableEdit
from rgma_servlet.sql.parsing import generate_sql, quote_identifier
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.layout import LATEST
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.samples import METRIC
from rgma_servlet.wal.table_log import TableLog

logger = logging.getLogger(__name__)


def map_stored_tags(schema: SchemaManager, applier: Applier, store: Store) -> None:
    """Map the tags of the series in latest to their columns. Any other key is mapped when an agent next writes it."""
    for log in schema.list_logs():
        table = log.table
        if table.has_series_key and not table.agent_keys and not table.generator_type:
            try:
                if samples := _read_samples(log, applier, store):
                    schema.apply_change(partial(_build_edit, log, samples))
            except RGMAError as error:
                logger.warning("could not find the tag columns of %s: %s", table.name, error)
                if error.code == ErrorCode.NO_REGISTRY:  # Every further table would wait for the same timeout.
                    return


def _read_samples(log: TableLog, applier: Applier, store: Store) -> list[Points]:
    """Return a point for each text column, with the tags of a series that has a value in that column."""
    table = log.table
    names = [column.name for column in table.columns if column.kind == "text" and column.name not in table.key]
    if not names or not log.end:
        return []
    applier.catch_up(log)
    aggregates = ", ".join(
        f"arg_min({{'series': {SERIES.name}, 'value': {quote_identifier(name)}}}, "
        f"({_build_lacks_tag_sql(name)}, {SERIES.name}))"
        f" FILTER ({quote_identifier(name)} IS NOT NULL)"
        for name in names
    )
    aggregated = store.read_relation(table, LATEST, lambda relation: f"SELECT {aggregates} FROM {relation}")
    rows = {name: row for name, column in zip(names, aggregated.columns, strict=True) if (row := column[0].as_py())}
    series_by_column = {name: series for name, row in rows.items() if (series := parse_series(row["series"]))}
    is_prometheus = FIXED_FIELDS.keys() <= {column.name for column in table.columns}
    has_metric = METRIC in series_by_column and series_by_column[METRIC].measurement == rows[METRIC]["value"]
    samples = [_build_point(series, is_prometheus, has_metric) for series in series_by_column.values()]
    return [sample for sample in samples if sample.tags or sample.fields]


def _build_lacks_tag_sql(name: str) -> str:
    """Return a sort key that puts series with the tag `name` first: a column with tags and fields maps to the tag."""
    return f"NOT contains(lower({SERIES.name}), {generate_sql(exp.Literal.string(f',{name.lower()}='))})"


def _build_point(series: Series, is_prometheus: bool, has_metric: bool) -> Points:
    point = Points.from_series(series.measurement, [series], pa.array([0]), [], pa.nulls(1, TIMESTAMP.arrow_type))
    if is_prometheus and has_metric:
        return point._replace(fields=[(METRIC, pa.array([series.measurement]))], fixed_fields=SHARED_FIXED_FIELDS)
    return point._replace(fixed_fields=FIXED_FIELDS) if is_prometheus else point


def _build_edit(log: TableLog, samples: list[Points]) -> TableEdit:
    table = log.table
    for sample in samples:
        planned = add_keys(table, list_keys(sample), len(table.columns))
        if planned.columns == table.columns:
            table = planned
    return TableEdit(log.table, table)
