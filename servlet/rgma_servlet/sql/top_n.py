"""Recognizes the queries for the first rows in the order of a column, for which statistics can exclude most others."""

from typing import NamedTuple

from sqlglot import exp

from rgma_servlet.model.tables import Column, Table
from rgma_servlet.sql import allowlist
from rgma_servlet.sql.conditions import is_time_bound, split_conjuncts
from rgma_servlet.sql.simple_select import get_row_count

_CLAUSES = frozenset({"expressions", "from_", "where", "order", "limit", "offset"})
_SORT_KINDS = ("integer", "double", "timestamp")
_ROW_FUNCTIONS = allowlist.SCALAR_FUNCTIONS | allowlist.CLOCK_FUNCTIONS | {None}


class TopN(NamedTuple):
    """The result depends only on the first `row_count` tuples within the time bounds, and those that tie with them.

    They are in the order of `column`, with NULLs last.
    """

    column: Column
    is_descending: bool
    row_count: int


def compile_top_n(select: exp.Select, table: Table) -> TopN | None:
    """Return None unless `select`, which has no subquery and reads only `table`, is such a query."""
    clauses = {name: value for name, value in select.args.items() if value}
    if not {"order", "limit"} <= clauses.keys() <= _CLAUSES:
        return None
    if (where := clauses.get("where")) and not all(map(is_time_bound, split_conjuncts(where.this))):
        return None
    limit, offset = get_row_count(clauses["limit"]), get_row_count(clauses["offset"]) if "offset" in clauses else 0
    term = clauses["order"].expressions[0]
    column = _resolve_sort_column(term.this, select, table)
    if not (limit and column and column.kind in _SORT_KINDS) or offset is None or term.args.get("nulls_first"):
        return None
    if any(
        isinstance(node, exp.Window) or allowlist.get_function_name(node) not in _ROW_FUNCTIONS
        for node in select.walk()
    ):
        return None
    return TopN(column, bool(term.args.get("desc")), limit + offset)


def _resolve_sort_column(node: exp.Expr, select: exp.Select, table: Table) -> Column | None:
    """Return the column of `table` that the ORDER BY term `node` denotes, or None if it may denote anything else."""
    if not isinstance(node, exp.Column):
        return None
    columns = {column.name.lower(): column for column in table.published_columns}
    name, qualifiers = node.name.lower(), ("", select.args["from_"].this.alias.lower())
    # An output's alias takes precedence over the table's column.
    sources = [output.unalias() for output in select.expressions if not node.table and output.alias.lower() == name]
    has_same_name = any(output.is_star or output.name.lower() == name for output in select.expressions)
    if not sources or (has_same_name and name in columns):
        sources.append(node)
    if not all(isinstance(source, exp.Column) and source.table.lower() in qualifiers for source in sources):
        return None
    if any(star.args.get("replace") or star.args.get("rename") for star in select.find_all(exp.Star)):
        return None
    source_name, *other_names = {source.name.lower() for source in sources}
    return None if other_names else columns.get(source_name)
