"""Finds the tuples on which the condition of a DELETE or a clean-up cannot be evaluated.

Stores evaluate a logged condition with TRY, because an error would block the log. Errors must therefore be detected
before the condition is logged.
"""

import secrets

from sqlglot import exp

from rgma.errors import PermanentError
from rgma_servlet.engine import connections
from rgma_servlet.model.tables import TUPLE_ID
from rgma_servlet.sql.parsing import generate_sql, parse_condition, quote_identifier
from rgma_servlet.store import layout

_TUPLE_ID_SQL = layout.expand_metadata(quote_identifier(TUPLE_ID.name))


def find_evaluation_error(connection: connections.Connection, select: str, condition: str, scope: str) -> str | None:
    """Return the error of `condition` on one row of `select` that satisfies `scope`, or None if there is none."""
    failed_row_table = f"failed_{secrets.token_hex(8)}"
    failed_rows_sql = _build_failed_rows_sql(select, condition, scope)
    connection.execute(f"CREATE TEMP TABLE {failed_row_table} AS {failed_rows_sql} LIMIT 1")
    if not (tuple_ids := connection.sql(f"SELECT {_TUPLE_ID_SQL} FROM {failed_row_table}").fetchall()):
        return None
    message = _describe_failure(tuple_ids[0][0])
    evaluation_sql = f"SELECT CAST({layout.expand_metadata(condition)} AS BOOLEAN) FROM {failed_row_table}"
    try:
        with connections.convert_errors():
            connection.sql(evaluation_sql).fetchall()
    except PermanentError as error:
        return f"{message}: {error.reason}"
    return message


def find_errors_by_producer(
    connection: connections.Connection, select: str, condition: str, scope: str
) -> dict[int, str]:
    """Return, by producer id, a message that names one of its tuples on which `condition` fails."""
    failed_rows_sql = _build_failed_rows_sql(select, condition, scope)
    sql = f"SELECT RgmaHolder, min({_TUPLE_ID_SQL}) FROM ({failed_rows_sql}) GROUP BY 1"
    return {producer_id: _describe_failure(tuple_id) for producer_id, tuple_id in connection.sql(sql).fetchall()}


def _describe_failure(tuple_id: str) -> str:
    return f"the condition cannot be evaluated on the tuple with RgmaTupleId {tuple_id}"


def _build_failed_rows_sql(select: str, condition: str, scope: str) -> str:
    """A row is ignored if the terms that can be evaluated already make `condition` false."""
    may_match_sql = _build_may_match_sql(parse_condition(condition))
    return f"FROM ({select}) WHERE {scope} AND {_build_try_sql(condition)} IS NULL AND {may_match_sql}"


def _build_try_sql(condition: str) -> str:
    """Return SQL that is NULL only where `condition` fails."""
    return layout.build_delete_condition(f"CAST(({condition}) AS BOOLEAN) IS TRUE")


def _build_may_match_sql(node: exp.Expr) -> str:
    """Return SQL that is true where `node` would be if each term that fails were true."""
    node = node.unnest()
    if isinstance(node, exp.And | exp.Or):
        return f"({f' {node.key} '.join(map(_build_may_match_sql, node.flatten()))})"
    return f"({_build_try_sql(generate_sql(node))} IS NOT FALSE)"
