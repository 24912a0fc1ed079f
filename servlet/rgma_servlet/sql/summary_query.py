"""Rewrites an aggregate query so that it reads summary rows, each of which stands for several tuples.

A summary row has the dimensions, in which its tuples agree, their number, and states such as the sum of a column. A
single tuple can be expressed as a summary row too, so the rewritten query also reads the tuples that have no summary.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from sqlglot import exp

from rgma_servlet.model.tables import METADATA, TIMESTAMP, Table
from rgma_servlet.sql import allowlist
from rgma_servlet.sql.conditions import is_time_bound, split_conjuncts
from rgma_servlet.sql.parsing import generate_sql, quote_identifier
from rgma_servlet.sql.partial_aggregation import (
    AGGREGATE_ALIASES,
    UnsplittableQueryError,
    find_aggregate_calls,
    get_arguments,
    is_output_name,
)

ROW_COUNT = "RgmaRows"
_NUMERIC_FUNCTIONS, _TIMESTAMP_FUNCTIONS = ("count", "sum", "min", "max"), ("min", "max")
# By aggregate: the states that it needs, and the template that merges them. {filter} is the call's FILTER clause.
_MERGES = frozendict(
    count=(("count",), "CAST(coalesce(sum({0}){filter}, 0) AS BIGINT)"),
    sum=(("sum",), "sum({0}){filter}"),
    min=(("min",), "min({0}){filter}"),
    max=(("max",), "max({0}){filter}"),
    avg=(("sum", "count"), "(sum({0}){filter} / sum({1}){filter})"),
)


class State(NamedTuple):
    function: str
    column: str

    def format_tuple_value(self) -> str:
        """Return the SQL of this state for a single tuple."""
        column = quote_identifier(self.column)
        return f"CAST({column} IS NOT NULL AS BIGINT)" if self.function == "count" else column


class SummaryQuery(NamedTuple):
    """`body` reads RgmaTimestamp only in the conjuncts that are the query's time bounds."""

    body: str
    dimensions: list[str]
    # By column name in the summary.
    states: Mapping[str, State]


def list_dimensions(table: Table) -> list[str]:
    """Return the key and tag columns, except for doubles, of which 0.0 and -0.0 are equal but distinguishable."""
    names = table.tag_columns.union(table.key)
    return [column.name for column in table.columns if column.name in names and column.kind != "double"]


def list_state_functions(table: Table) -> dict[str, tuple[str, ...]]:
    """Return the aggregates that a summary has, by column name."""
    dimensions = set(list_dimensions(table))
    names = [column.name for column in table.columns if column.kind in ("integer", "double")]
    functions: dict[str, tuple[str, ...]] = {name: _NUMERIC_FUNCTIONS for name in names if name not in dimensions}
    return functions | {TIMESTAMP.name: _TIMESTAMP_FUNCTIONS}


def format_state_name(function: str, column: str) -> str:
    return f"Rgma{function.title()} {column}"


def compile_summary_query(select: exp.Select, table: Table) -> SummaryQuery | None:
    """Rewrite a SELECT that has no subquery and reads only `table`. Return None if it needs more than summaries."""
    calls = find_aggregate_calls(select)
    if not (calls or select.args.get("group") or _is_plain_distinct(select)):
        return None
    with suppress(UnsplittableQueryError):
        rewriter = _Rewriter(table)
        merges = list(map(rewriter.build_merge_sql, calls))
        dimensions = rewriter.find_dimensions(select)
        rewritten_select = select.copy()
        for call, merge_sql in zip(find_aggregate_calls(rewritten_select), merges, strict=True):
            if merge_sql:
                call.replace(exp.Var(this=merge_sql))
        return SummaryQuery(generate_sql(rewritten_select), dimensions, rewriter.states)
    return None


class _Rewriter:
    """Its methods raise `UnsplittableQueryError` if the query needs more than summaries have."""

    def __init__(self, table: Table) -> None:
        self._dimensions, self._functions = list_dimensions(table), list_state_functions(table)
        self._declared_names = {column.name.lower(): column.name for column in table.published_columns}
        # The arguments that states replace.
        self._merged_ids: set[int] = set()
        self.states: dict[str, State] = {}

    def build_merge_sql(self, call: exp.Expr) -> str | None:
        """Return the SQL that replaces the aggregate `call`, or None if it needs no change."""
        condition, call = (call.expression, call.this) if isinstance(call, exp.Filter) else (None, call)
        name, (argument, *other_arguments) = allowlist.get_function_name(call), get_arguments(call) or [exp.Star()]
        if other_arguments or (name := AGGREGATE_ALIASES.get(name or "", name)) not in _MERGES:
            raise UnsplittableQueryError
        functions, template = _MERGES[name]
        column = self._declared_names.get(argument.name.lower(), "") if isinstance(argument, exp.Column) else ""
        if name == "count" and isinstance(argument, exp.Star | exp.Literal):
            state_names = [ROW_COUNT]
        elif set(functions).issubset(self._functions.get(column, ())):
            state_names = [format_state_name(function, column) for function in functions]
            self.states |= zip(state_names, (State(function, column) for function in functions), strict=True)
        elif name in ("min", "max") or isinstance(argument, exp.Distinct):
            return None  # Repeated values do not affect these.
        else:
            raise UnsplittableQueryError
        self._merged_ids.add(id(argument))
        filter_sql = f" FILTER (WHERE {generate_sql(condition.this)})" if condition else ""
        return template.format(*map(quote_identifier, state_names), filter=filter_sql)

    def find_dimensions(self, select: exp.Select) -> list[str]:
        """Return the dimensions that `select` references. Call `build_merge_sql` for each aggregate first."""
        aliases = {output.alias.lower(): output.this for output in select.expressions if output.alias}
        accepted_ids = self._merged_ids.union(map(id, _list_time_bound_columns(select)))
        table_alias, names = select.args["from_"].this.alias.lower(), set()
        for node in select.walk():
            if isinstance(node, exp.Column) and node.table.lower() not in ("", table_alias):
                raise UnsplittableQueryError
            if id(node) in accepted_ids:
                continue
            if isinstance(node, exp.Star) or allowlist.get_function_name(node) == "random":
                raise UnsplittableQueryError
            if isinstance(node, exp.Column) and (node.table or not is_output_name(node, aliases)):
                names.add(node.name.lower())
        dimensions = [name for name in self._dimensions if name.lower() in names]
        # Any other name must be an output's alias that cannot also denote a column, or the table's whole row.
        other_names = [
            *self._declared_names,
            *(column.name for column in METADATA),
            ROW_COUNT,
            *self.states,
            table_alias,
        ]
        if not names.difference(map(str.lower, dimensions)).isdisjoint(map(str.lower, other_names)):
            raise UnsplittableQueryError
        return dimensions


def _is_plain_distinct(select: exp.Select) -> bool:
    distinct = select.args.get("distinct")
    return distinct is not None and not distinct.args.get("on") and not select.find(exp.Window)


def _list_time_bound_columns(select: exp.Select) -> list[exp.Column]:
    """Return the references to RgmaTimestamp in those conjuncts of WHERE that are time bounds."""
    terms = split_conjuncts(where.this) if (where := select.args.get("where")) else []
    return [column for term in filter(is_time_bound, terms) for column in term.find_all(exp.Column)]
