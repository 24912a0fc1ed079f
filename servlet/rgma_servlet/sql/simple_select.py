"""Recognizes the queries that only copy columns, which the store can answer without DuckDB."""

from typing import NamedTuple

from sqlglot import exp

from rgma_servlet.model.tables import TIMESTAMP, Column, Table
from rgma_servlet.sql.conditions import extract_text_constraints, split_conjuncts

_CLAUSES = frozenset({"expressions", "from_", "where", "order", "limit"})
_MAX_LIMIT_DIGITS = 9


class SimpleSelect(NamedTuple):
    """A query whose text constraints are equivalent to its WHERE."""

    # By output name.
    outputs: dict[str, Column]
    # The order by RgmaTimestamp, if any: "ascending" or "descending".
    time_order: str | None
    limit: int | None


def compile_simple_select(select: exp.Select, table: Table) -> SimpleSelect | None:
    """Return None unless `select`, which has no subquery and reads only `table`, is simple."""
    clauses = {name: value for name, value in select.args.items() if value}
    if not _CLAUSES.issuperset(clauses):
        return None
    columns = {column.name.lower(): column for column in table.published_columns}
    qualifiers = "", clauses["from_"].this.alias.lower()

    def find_column(node: exp.Expr | None) -> Column | None:
        is_column = isinstance(node, exp.Column) and node.table.lower() in qualifiers
        return columns.get(node.name.lower()) if node and is_column else None

    outputs = []
    for node in select.expressions:
        if isinstance(node, exp.Star) and not any(node.args.values()):
            outputs += [(column.name, column) for column in table.published_columns]
        elif column := find_column(node.unalias()):
            outputs.append((node.alias or column.name, column))
        else:
            return None
    columns_by_output = {name.lower(): column for name, column in outputs}
    if len(columns_by_output) < len(outputs):
        return None
    for term in split_conjuncts(where.this) if (where := clauses.get("where")) else ():
        column = find_column(term.find(exp.Column))
        if not (column and column.kind == "text" and extract_text_constraints(term)):
            return None
    time_order = None
    if order := clauses.get("order"):
        term, *other_terms = order.expressions
        is_shadowed = columns_by_output.get(TIMESTAMP.name.lower(), TIMESTAMP) != TIMESTAMP
        if other_terms or is_shadowed or find_column(term.this) != TIMESTAMP:
            return None
        time_order = "descending" if term.args.get("desc") else "ascending"
    limit = None
    if "limit" in clauses and (limit := get_row_count(clauses["limit"])) is None:
        return None
    return SimpleSelect(dict(outputs), time_order, limit)


def get_row_count(clause: exp.Expr) -> int | None:
    """Return the number in a LIMIT or OFFSET `clause`, or None unless it is a plain literal."""
    count = clause.expression
    is_plain = isinstance(clause, exp.Limit | exp.Offset) and list(clause.iter_expressions()) == [count]
    is_literal = is_plain and isinstance(count, exp.Literal) and count.name.isdecimal()
    return int(count.name) if is_literal and len(count.name) <= _MAX_LIMIT_DIGITS else None
