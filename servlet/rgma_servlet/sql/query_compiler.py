"""Compiles latest and history queries. All names are resolved here, so DuckDB never looks up a user-supplied name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.tables import METADATA, Column, Table, build_unknown_name_error
from rgma_servlet.sql import allowlist
from rgma_servlet.sql.conditions import TextConstraints, extract_text_constraints, extract_time_bounds
from rgma_servlet.sql.parsing import (
    Params,
    add_quoting_hint,
    alias_computed_columns,
    convert_parse_errors,
    format_expression,
    generate_sql,
    parse_select,
    quote_identifier,
)
from rgma_servlet.sql.results import find_stored_columns
from rgma_servlet.sql.simple_select import SimpleSelect, compile_simple_select
from rgma_servlet.sql.summary_query import SummaryQuery, compile_summary_query
from rgma_servlet.sql.top_n import TopN, compile_top_n
from rgma_servlet.sql.utc_functions import rewrite_utc_functions

_WITH_PREFIX = re.compile(r"WITH (RECURSIVE )?")
# DuckDB calls these as functions if no column has the name.
_BARE_FUNCTIONS = ("current_catalog", "current_schema", "current_role", "current_user", "session_user")


class TableSource(NamedTuple):
    table: Table
    # The metadata columns that the query references.
    metadata: tuple[Column, ...]


@dataclass(frozen=True)
class OneTimeQuery:
    """A compiled latest or history query. `body` reads each table through the CTE named by its key in `sources`."""

    body: str
    sources: Mapping[str, TableSource]
    # Text constraints from the WHERE clause, for single-table queries only.
    text_constraints: TextConstraints
    # Lower and upper bounds of RgmaTimestamp as SQL, for single-table queries only.
    time_bounds: tuple[list[str], ...]
    # All identifiers in lowercase, or None if the query needs every column.
    referenced_names: frozenset[str] | None
    # Result columns that copy a stored column, and so cannot be larger than it.
    stored_columns: frozenset[str]
    # Equivalent forms of a single-table query, which can be evaluated faster.
    simple_select: SimpleSelect | None = None
    summary_query: SummaryQuery | None = None
    top_n: TopN | None = None

    def build_sql(self, build_relation: Callable[[TableSource], str], body: str | None = None) -> str:
        """Return the complete SQL. `build_relation` returns the SELECT that yields a source's tuples."""
        body = body or self.body
        if not self.sources:
            return body
        # NOT MATERIALIZED lets filters reach the scan even when a table is referenced twice.
        source_ctes = (
            f"{quote_identifier(name)} AS NOT MATERIALIZED ({build_relation(source)})"
            for name, source in self.sources.items()
        )
        with_match = _WITH_PREFIX.match(body)
        if with_match is None:
            return f"WITH {', '.join(source_ctes)} {body}"
        return f"{with_match[0]}{', '.join(source_ctes)}, {body[with_match.end() :]}"


@dataclass(frozen=True)
class ResolvedQuery:
    """A syntax tree whose table and column names have been resolved."""

    tree: exp.Query
    table_references: list[tuple[exp.Table, Table]]
    tables: dict[str, Table]
    metadata: tuple[Column, ...]
    referenced_names: frozenset[str] | None

    def compile_sql(self) -> OneTimeQuery:
        """It may modify the tree."""
        with convert_parse_errors():
            where = _get_single_table_condition(self.tree, [node for node, _ in self.table_references])
            bounds = tuple(list(map(generate_sql, side)) for side in extract_time_bounds(where))
        sources = {_get_source_name(table): TableSource(table, self.metadata) for table in self.tables.values()}
        simple_select = summary_query = top_n = None
        if isinstance(self.tree, exp.Select) and (table := self._find_only_table()):
            with convert_parse_errors():
                simple_select = compile_simple_select(self.tree, table)
                summary_query = None if simple_select else compile_summary_query(self.tree, table)
                top_n = compile_top_n(self.tree, table)
                rewrite_utc_functions(self.tree, table)
        return OneTimeQuery(
            generate_sql(self.tree),
            sources,
            extract_text_constraints(where),
            bounds,
            self.referenced_names,
            self._find_stored_columns(),
            simple_select,
            summary_query,
            top_n,
        )

    def _find_only_table(self) -> Table | None:
        """Return the table of a SELECT without joins and subqueries, unless it has a row rule or renames columns."""
        if len(self.table_references) != 1:
            return None
        ((node, table),) = self.table_references
        if node.parent is not self.tree.args.get("from_") or node.alias_column_names or table.row_rule:
            return None
        nodes = self.tree.find_all(exp.Query, exp.Join, exp.Lateral, exp.With)
        return table if all(other is self.tree for other in nodes) else None

    def _find_stored_columns(self) -> frozenset[str]:
        tree = self.tree
        table = next((table for node, table in self.table_references if node.parent is tree.args.get("from_")), None)
        repeats_rows = tree.args.get("joins") or tree.args.get("laterals") or "unnest" in self._get_function_names()
        if table is None or repeats_rows:
            return frozenset()
        outputs: list[tuple[str, exp.Expr]] = []
        for node in tree.selects:
            if not node.is_star:
                outputs.append((node.alias_or_name, node.unalias()))
            elif any(star.args.get("replace") or star.args.get("rename") for star in node.find_all(exp.Star)):
                return frozenset()
            else:
                outputs += [(column.name, exp.column(column.name)) for column in table.published_columns]
        return find_stored_columns(outputs, table)

    def _get_function_names(self) -> set[str | None]:
        return set(map(allowlist.get_function_name, self.tree.find_all(exp.Func)))


def compile_query(sql: str, params: Params, find_table: Callable[[str], Table]) -> OneTimeQuery:
    """Compile a latest or history query. Raises `PermanentError` if it is invalid."""
    return resolve_query(sql, params, find_table).compile_sql()


def resolve_query(sql: str, params: Params, find_table: Callable[[str], Table]) -> ResolvedQuery:
    """Parse `sql`, bind `params` and resolve tables with `find_table`.

    Raises `PermanentError` if the query is invalid.
    """
    tree = parse_select(sql, params)
    with convert_parse_errors():
        alias_computed_columns(tree)
        table_references = _resolve_tables(tree, find_table)
        tables = {table.name: table for _, table in table_references}
        metadata = _check_columns(tree, list(tables.values()))
        if metadata and any(join.method == "NATURAL" for join in tree.find_all(exp.Join)):
            reason = f"NATURAL JOIN would also join on {metadata[0].name}; write USING"
            raise PermanentError(ErrorCode.UNSUPPORTED_SQL, reason)
        for node, _ in table_references:
            _exclude_metadata_from_stars(node, metadata)
        uses_all_columns = any(not isinstance(star.parent, exp.Anonymous) for star in tree.find_all(exp.Star))
        uses_all_columns |= any(join.method == "NATURAL" for join in tree.find_all(exp.Join))
        uses_all_columns |= any(node.alias_column_names for node, _ in table_references)
        identifiers = tree.find_all(exp.Identifier)
        referenced_names = None if uses_all_columns else frozenset(node.name.lower() for node in identifiers)
    return ResolvedQuery(tree, table_references, tables, metadata, referenced_names)


def _get_single_table_condition(tree: exp.Query, tables: list[exp.Table]) -> exp.Expr:
    """Return the WHERE condition if its names can refer only to the query's single table, or else TRUE."""
    where = tree.args.get("where")
    if not where or tree.args.get("joins") or len(tables) != 1 or tables[0].alias_column_names:
        return exp.true()
    return where.this if tables[0].parent is tree.args.get("from_") else exp.true()


def _get_source_name(table: Table) -> str:
    # Includes the table name, because it may appear in DuckDB's error messages.
    return f"{table.name} (table)"


def _resolve_tables(tree: exp.Query, find_table: Callable[[str], Table]) -> list[tuple[exp.Table, Table]]:
    """Rename every table and CTE, so that no name can resolve to an internal DuckDB table. Return the references."""
    new_names = {id(cte): f"{cte.alias} ({number})" for number, cte in enumerate(tree.find_all(exp.CTE), 1)}
    table_references = []
    for node in list(tree.find_all(exp.Table)):
        if node.args.get("db") or not isinstance(node.this, exp.Identifier):
            raise PermanentError(ErrorCode.UNKNOWN_TABLE, f"there is no table {format_expression(node):.200}")
        if cte := _find_visible_cte(node):
            new_name = new_names[id(cte)]
        else:
            table_references.append((node, find_table(node.name)))
            new_name = _get_source_name(table_references[-1][1])
        if not node.alias:
            node.set("alias", exp.TableAlias(this=node.this))
        node.set("this", exp.to_identifier(new_name))
    for cte in tree.find_all(exp.CTE):
        cte.args["alias"].set("this", exp.to_identifier(new_names[id(cte)]))
    return table_references


def _find_visible_cte(table: exp.Table) -> exp.CTE | None:
    child: exp.Expr = table
    while parent := child.parent:
        visible_ctes = []
        if isinstance(parent, exp.With):
            visible_ctes = parent.expressions[: (child.index or 0) + bool(parent.recursive)]
        elif (clause := parent.args.get("with_")) and clause is not child:
            visible_ctes = clause.expressions
        for cte in visible_ctes:
            if cte.alias.lower() == table.name.lower():
                return cte  # type: ignore[no-any-return]
        child = parent
    return None


def _check_columns(tree: exp.Query, tables: list[Table]) -> tuple[Column, ...]:
    """Reject unknown column names, which DuckDB might treat as functions. Return the referenced metadata columns."""
    known_names = [column.name for table in tables for column in (*table.published_columns, *METADATA)]
    aliases = [alias.alias for alias in tree.find_all(exp.Alias)]
    aliases += [column.name for alias in tree.find_all(exp.TableAlias) for column in alias.columns]
    known_names += [alias for alias in aliases if alias.lower() not in _BARE_FUNCTIONS]
    names_by_lowercase, exact_names = {name.lower(): name for name in known_names}, set(known_names)
    for column in tree.find_all(exp.Column):
        if column.args.get("db") or not (column.is_star or column.name.lower() in names_by_lowercase):
            location = f" in {tables[0].name}" if len(tables) == 1 else ""
            error = build_unknown_name_error("column", format_expression(column), known_names, location)
            raise add_quoting_hint(error, column)
        if not column.name.isascii() and column.name not in exact_names:  # DuckDB folds case for ASCII only.
            column.set("this", exp.to_identifier(names_by_lowercase[column.name.lower()]))
    identifier_names = {identifier.name.lower() for identifier in tree.find_all(exp.Identifier)}
    return tuple(column for column in METADATA if column.name.lower() in identifier_names)


def _exclude_metadata_from_stars(table: exp.Table, metadata: tuple[Column, ...]) -> None:
    alias = table.alias.lower()
    for output in table.parent_select.selects if table.parent_select else ():
        is_table_qualified = isinstance(output, exp.Column) and output.table.lower() == alias
        star = output.this if is_table_qualified else output
        if isinstance(star, exp.Star):
            excluded_names = {
                excluded_column.name.lower()
                for excluded_column in star.args.get("except_") or ()
                if excluded_column.text("table").lower() in ("", alias)
            }
            for column in metadata:
                if column.name.lower() not in excluded_names:
                    star.append("except_", exp.column(column.name, table=table.alias))
