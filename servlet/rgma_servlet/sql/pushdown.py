"""Splits a query into one pushdown query per table, run at each data source, and a final query over their results."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlglot import exp

from rgma.errors import PermanentError
from rgma_servlet.model.tables import METADATA, Table
from rgma_servlet.sql import allowlist, regions
from rgma_servlet.sql.conditions import split_conjuncts
from rgma_servlet.sql.parsing import generate_sql, quote_identifier
from rgma_servlet.sql.partial_aggregation import (
    ALIAS_VISIBLE_CLAUSES,
    PartialAggregation,
    UnsplittableQueryError,
    find_aggregate_calls,
    is_descendant,
    resolve_output_reference,
)
from rgma_servlet.sql.query_compiler import OneTimeQuery, ResolvedQuery

# A term built only from these nodes cannot raise an error on any tuple.
_INFALLIBLE_NODES = (
    exp.Column,
    exp.Identifier,
    exp.Literal,
    exp.Boolean,
    exp.Null,
    exp.Paren,
    exp.Predicate,
    exp.Connector,
)
_LEFT_FILTERABLE_JOINS = {
    ("", ""),
    ("", "INNER"),
    ("", "CROSS"),
    ("", "SEMI"),
    ("", "ANTI"),
    ("LEFT", ""),
    ("LEFT", "OUTER"),
}


@dataclass(frozen=True)
class PushdownQuery:
    """The part of a query that is evaluated where one table's tuples are stored."""

    # A single-table SELECT that is also valid as a user query.
    sql: str
    # The tuples and columns that the query needs.
    condition: str | None
    region: regions.Region
    columns: list[str]
    # The conjuncts that reference only key columns. Only these may be applied before selecting the latest tuples.
    key_condition: str | None
    # Whether it typically returns far fewer rows than it reads.
    is_reducing: bool = False
    # Computed over the combined rows of all sites.
    window_expressions: tuple[str, ...] = ()

    def build_gathered_sql(self, union_sql: str) -> str:
        """Return the relation that the final query reads, given the SELECT of all sites' rows."""
        return f"SELECT {', '.join(['*', *self.window_expressions])} FROM ({union_sql})"


class SplitQuery(NamedTuple):
    # Reads the results of each table's pushdown query in place of the table.
    final_query: OneTimeQuery
    pushdown_queries: dict[str, PushdownQuery]


def build_tuple_scan(
    table: Table, region: regions.Region, condition: str | None = None, columns: list[str] | None = None
) -> PushdownQuery:
    """Return a pushdown query that yields the matching tuples as stored."""
    names = [column.name for column in table.published_columns] if columns is None else columns
    return PushdownQuery(_build_select_sql("*", table, condition), condition, region, names, None)


def split_query(
    resolve: Callable[[], ResolvedQuery],
    build_store_sql: Callable[[str], str],
    full_sql: str,
    describe_columns: Callable[[str], list[tuple[str, str]]],
) -> SplitQuery:
    """Split a query. Reductions are pushed down only if the result keeps the same column names and types.

    `resolve` returns a new syntax tree on each call. `build_store_sql` turns a pushdown query into executable SQL like
    `full_sql`, and `describe_columns` returns the column names and types of such SQL.
    """
    expected_columns = describe_columns(full_sql)
    with suppress(PermanentError):
        final_query, pushdown_queries = reduced_split = _split_resolved_query(resolve(), allow_reduction=True)
        gathered_sql_by_table = {
            name: pushdown_query.build_gathered_sql(build_store_sql(pushdown_query.sql))
            for name, pushdown_query in pushdown_queries.items()
        }
        final_sql = final_query.build_sql(lambda source: gathered_sql_by_table[source.table.name])
        if describe_columns(final_sql) == expected_columns:
            return reduced_split
    return _split_resolved_query(resolve(), allow_reduction=False)


def _split_resolved_query(query: ResolvedQuery, allow_reduction: bool) -> SplitQuery:
    """Split `query`, modifying its tree. Unless `allow_reduction` is set, push down only filters and projections."""
    references = defaultdict(list)
    for node, table in query.table_references:
        references[table.name].append(node)
    pushdown_queries = {
        name: _build_filter_pushdown(query, table, references[name]) for name, table in query.tables.items()
    }
    for name, table in query.tables.items():
        # A table referenced twice is read once, so that both references see the same tuples.
        if (
            allow_reduction
            and len(references[name]) == 1
            and (select := _find_single_table_select(references[name][0], table))
        ):
            with suppress(UnsplittableQueryError):
                pushdown_queries[name] = _build_reducing_pushdown(select, table, pushdown_queries[name])
    return SplitQuery(query.compile_sql(), pushdown_queries)


def _build_filter_pushdown(query: ResolvedQuery, table: Table, references: list[exp.Table]) -> PushdownQuery:
    terms = [_extract_filter_terms(node, table) for node in references]
    key_terms = [
        [term for term in reference_terms if {column.name for column in term.find_all(exp.Column)} <= set(table.key)]
        for reference_terms in terms
    ]
    names = query.referenced_names
    columns = [column.name for column in table.published_columns if names is None or column.name.lower() in names]
    columns = [*columns, *(column.name for column in query.metadata)] or [table.published_columns[-1].name]
    condition = _build_disjunction(terms)
    alternatives = [exp.and_(exp.true(), *reference_terms) for reference_terms in terms]
    return PushdownQuery(
        _build_select_sql(", ".join(map(quote_identifier, columns)), table, condition),
        condition,
        regions.compute_region(exp.or_(*alternatives), table),
        columns,
        _build_disjunction(key_terms),
    )


def _build_select_sql(outputs: str, table: Table, condition: str | None, suffix: str = "") -> str:
    return f"SELECT {outputs} FROM {quote_identifier(table.name)}{f' WHERE {condition}' if condition else ''}{suffix}"


def _build_disjunction(alternatives: list[list[exp.Expr]]) -> str | None:
    if not all(alternatives):
        return None
    return " OR ".join(" AND ".join(f"({generate_sql(term)})" for term in terms) for terms in alternatives)


def _extract_filter_terms(node: exp.Table, table: Table) -> list[exp.Expr]:
    """Return the conjuncts that a tuple must satisfy to affect the result through the table reference `node`."""
    select = node.parent.parent if node.parent else None
    if not isinstance(select, exp.Select) or node.alias_column_names or node.args.get("joins"):
        return []
    joins = select.args.get("joins") or []
    if any(
        join.method not in ("", "NATURAL") or (join.side, join.kind) not in _LEFT_FILTERABLE_JOINS for join in joins
    ):
        return []
    table_join = node.parent if isinstance(node.parent, exp.Join) else None
    conditions = [table_join.args.get("on")] if table_join else []
    # WHERE also applies to the NULL rows of an outer join, and cannot see the right side of a SEMI or ANTI join.
    if where := select.args.get("where"):
        conditions += [] if table_join and (table_join.side or table_join.kind in ("SEMI", "ANTI")) else [where.this]
    has_merged_columns = any(join.method or join.args.get("using") for join in joins)
    terms = [
        _localize_term(term, node, table, has_merged_columns)
        for condition in filter(None, conditions)
        for term in split_conjuncts(condition)
    ]
    if not joins and all(terms):
        return list(filter(None, terms))
    # A conjunct that is not pushed down may guard another against an evaluation error.
    return [term for term in terms if term and _is_infallible(term)]


def _localize_term(term: exp.Expr, node: exp.Table, table: Table, must_qualify: bool = False) -> exp.Expr | None:
    """Return a copy of `term` with declared column names, or None if it needs more than one tuple of `table`."""
    term = exp.Paren(this=term.copy())
    for descendant in list(term.walk()):
        if isinstance(descendant, exp.Column):
            is_table_column = descendant.table.lower() == node.alias.lower() or not (descendant.table or must_qualify)
            if not is_table_column or (name := _find_declared_name(descendant, table)) is None:
                return None
            descendant.replace(exp.column(name))
        elif not allowlist.is_row_local(descendant):
            return None
    return term.this.pop()  # type: ignore[no-any-return]


def _find_declared_name(column: exp.Column, table: Table) -> str | None:
    declared_names = (table_column.name for table_column in (*table.published_columns, *METADATA))
    return next((name for name in declared_names if name.lower() == column.name.lower()), None)


def _is_infallible(term: exp.Expr) -> bool:
    descendants = term.walk(prune=lambda descendant: not descendant.find(exp.Column))
    return all(
        isinstance(descendant, (*_INFALLIBLE_NODES, exp.Not)) or not descendant.find(exp.Column)
        for descendant in descendants
    )


def _find_single_table_select(node: exp.Table, table: Table) -> exp.Select | None:
    """Return the SELECT that reads only `node`, if its entire WHERE can be pushed down and it is self-contained."""
    select = node.parent.parent if isinstance(node.parent, exp.From) else None
    if not isinstance(select, exp.Select) or select.args.get("joins") or node.alias_column_names:
        return None
    where, outputs = select.args.get("where"), {output.alias.lower() for output in select.expressions}
    if where and not _localize_term(where.this, node, table):
        return None
    for descendant in select.walk(prune=lambda descendant: isinstance(descendant, exp.With)):
        if isinstance(descendant, exp.Query) and descendant is not select:
            return None
        if allowlist.get_function_name(descendant) in ("random", "unnest"):
            return None
        if isinstance(descendant, exp.Column) and not descendant.is_star:
            is_output_alias = not descendant.table and descendant.name.lower() in outputs
            is_known = _find_declared_name(descendant, table) or is_output_alias
            if not is_known or descendant.table.lower() not in ("", node.alias.lower()):
                return None
    return select


def _build_reducing_pushdown(select: exp.Select, table: Table, pushdown_query: PushdownQuery) -> PushdownQuery:
    # Rewrite a copy, which replaces the SELECT only on success.
    rewritten_select = select.copy()
    with_clause = rewritten_select.args.pop("with_", None)
    _unqualify_columns(rewritten_select, table)
    columns = {column.name for column in (*table.published_columns, *METADATA)}
    has_grouping = rewritten_select.args.get("group") or rewritten_select.args.get("having")
    if not (has_grouping or find_aggregate_calls(rewritten_select)):
        return _push_down_distinct_or_limit(rewritten_select, table, pushdown_query, columns)
    are_outputs_named = all(isinstance(output, exp.Alias | exp.Column) for output in select.selects)
    if _has_name_based_matching(select.root()) and not are_outputs_named:
        raise UnsplittableQueryError  # An unaliased output is named after its SQL, which is about to change.
    partial_aggregation = PartialAggregation(rewritten_select, columns)
    partial_aggregation.split_select()
    if not (aliases_by_sql := partial_aggregation.keys | partial_aggregation.states):
        raise UnsplittableQueryError
    outputs = ", ".join(f"{sql} AS {alias}" for sql, alias in aliases_by_sql.items())
    grouping = f" GROUP BY {', '.join(partial_aggregation.keys.values())}" if partial_aggregation.keys else ""
    for clause in (select.args.keys() | rewritten_select.args.keys()) - ({"with_"} if with_clause else set()):
        select.set(clause, rewritten_select.args.get(clause))
    sql = _build_select_sql(outputs, table, pushdown_query.condition, grouping)
    return replace(
        pushdown_query, sql=sql, is_reducing=True, window_expressions=tuple(partial_aggregation.window_expressions)
    )


def _unqualify_columns(select: exp.Select, table: Table) -> None:
    """Give columns their declared, unqualified names. Raises if only a qualifier distinguishes one from an alias."""
    calls, clauses = find_aggregate_calls(select), list(filter(None, map(select.args.get, ALIAS_VISIBLE_CLAUSES)))
    outputs = [output for output in select.expressions if output.alias]
    shadowing_aliases = {output.alias.lower() for output in outputs if not _is_column(output.this, output.alias)}
    for column in list(select.find_all(exp.Column)):
        if not column.is_star and (name := _find_declared_name(column, table)):
            can_see_aliases = any(is_descendant(column, clause) for clause in clauses)
            if (
                column.table
                and name.lower() in shadowing_aliases
                and can_see_aliases
                and not any(is_descendant(column, call) for call in calls)
            ):
                raise UnsplittableQueryError
            column.replace(exp.column(name))


def _is_column(node: exp.Expr, name: str) -> bool:
    return isinstance(node, exp.Column) and node.name.lower() == name.lower()


def _has_name_based_matching(tree: exp.Expr) -> bool:
    return any(node.text("method").upper() == "NATURAL" or node.args.get("by_name") for node in tree.walk())


def _push_down_distinct_or_limit(
    select: exp.Select, table: Table, pushdown_query: PushdownQuery, columns: set[str]
) -> PushdownQuery:
    """Push down DISTINCT, or ORDER BY with LIMIT. The original SELECT still runs on the sites' reduced rows."""
    distinct, order, limit, offset = map(select.args.get, ("distinct", "order", "limit", "offset"))
    if select.find(exp.Window):
        raise UnsplittableQueryError
    outputs = ", ".join(map(quote_identifier, pushdown_query.columns))
    if distinct:
        sql = _build_select_sql(f"DISTINCT {outputs}", table, pushdown_query.condition)
        return replace(pushdown_query, sql=sql, is_reducing=True)
    row_counts = [clause.args.get("expression") for clause in (limit, offset) if clause]
    if (
        not isinstance(limit, exp.Limit)
        or limit.args.get("limit_options")
        or not all(row_count and row_count.is_int for row_count in row_counts)
    ):
        raise UnsplittableQueryError
    if any(star.args.get("replace") or star.args.get("rename") for star in select.find_all(exp.Star)):
        raise UnsplittableQueryError
    aliases = {output.alias.lower() for output in select.expressions if output.alias}
    for term in order.expressions if order else ():
        references_alias = any(column.name.lower() in aliases for column in term.find_all(exp.Column))
        if references_alias and not isinstance(term.this, exp.Column):
            raise UnsplittableQueryError
        term.set("this", resolve_output_reference(term.this, select.expressions, set()).copy())
        names = {column.name for column in term.find_all(exp.Column)}
        if not names or not names <= columns:
            raise UnsplittableQueryError
    order_sql = f" {generate_sql(order).strip()}" if order else ""
    max_rows = sum(int(row_count.sql()) for row_count in row_counts)
    sql = _build_select_sql(outputs, table, pushdown_query.condition, f"{order_sql} LIMIT {max_rows}")
    return replace(pushdown_query, sql=sql, is_reducing=True)
