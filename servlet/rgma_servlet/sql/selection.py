"""Per-tuple conditions and projections, for continuous queries, declared predicates, row rules and clean-ups."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import starmap
from typing import NamedTuple
from weakref import WeakValueDictionary

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.engine import connections
from rgma_servlet.model.tables import INSERT_TIME, METADATA, Column, Table
from rgma_servlet.sql import allowlist, regions
from rgma_servlet.sql.arrow_compiler import ArrowCompiler, Kernel, UnsupportedExpressionError
from rgma_servlet.sql.conditions import extract_text_constraints, split_conjuncts
from rgma_servlet.sql.parsing import (
    Params,
    add_quoting_hint,
    alias_computed_columns,
    bind_current_time,
    convert_parse_errors,
    format_expression,
    generate_sql,
    parse_condition,
    parse_select,
    quote_identifier,
)
from rgma_servlet.sql.results import find_stored_columns, read_result
from rgma_servlet.sql.value_tests import compile_value_tests

_ROW_INDEX_COLUMN = "RgmaBatchRow"
# A projection's output may be twice the size of its input, plus this much.
_MAX_ADDED_BYTES = 32 << 20
_CONTINUOUS_QUERY_LABEL = "a continuous query"
_CLAUSE_NAMES = {"joins": "a join", "group": "GROUP BY", "order": "ORDER BY", "with_": "WITH"}


class Condition:
    """A compiled filter. It uses an Arrow kernel where possible, and otherwise DuckDB."""

    def __init__(
        self,
        tree: exp.Expr,
        kernel: Kernel | None,
        scratch_connection: connections.Connection,
        is_rule: bool,
        table: Table,
    ) -> None:
        self.column_names = sorted({column.name for column in tree.find_all(exp.Column)})
        self.text_constraints = extract_text_constraints(tree)
        self.region = regions.compute_region(tree, table)
        self.value_tests = compile_value_tests(tree, table)
        self.text = generate_sql(tree)
        condition_sql = wrap_in_try(self.text) if is_rule else self.text
        self._sql = f"SELECT {quote_identifier(_ROW_INDEX_COLUMN)} FROM tuples WHERE {condition_sql}"
        terms = split_conjuncts(tree)
        self.is_conjunction = len(terms) > 1
        term_sqls = map(generate_sql, terms) if self.is_conjunction else [self.text]
        may_match_terms = (f"TRY(CAST(({term_sql}) AS BOOLEAN) IS TRUE) IS NOT FALSE" for term_sql in term_sqls)
        self._candidates_sql = f"FROM tuples WHERE {' AND '.join(may_match_terms)}"
        self.needs_duckdb = kernel is None
        self._kernel = kernel
        self._scratch_connection = scratch_connection

    def evaluate(self, batch: pa.RecordBatch) -> pa.Array:
        """Return a mask that is true for the matching tuples of `batch`, and false or NULL for the others."""
        if self._kernel:
            with contextlib.suppress(UnsupportedExpressionError):
                return self._kernel(batch)
        row_indexes = pa.arange(0, len(batch))
        batch = batch.append_column(_ROW_INDEX_COLUMN, row_indexes)
        try:
            matches = _run_on_batch(self._scratch_connection, self._sql, batch)
        except PermanentError:
            # A history query may evaluate conjuncts in any order. To fail only where it must also fail, first discard
            # the tuples that any single conjunct excludes.
            candidates = _run_on_batch(self._scratch_connection, self._candidates_sql, batch)
            matches = _run_on_batch(self._scratch_connection, self._sql, candidates)
        return pc.is_in(row_indexes, matches.column(0))


class Projection:
    """A compiled select list. It uses Arrow kernels where possible, and otherwise DuckDB."""

    def __init__(
        self,
        sql: str,
        schema: pa.Schema,
        stored_columns: frozenset[str],
        kernels: list[Kernel] | None,
        scratch_connection: connections.Connection,
        is_selection: bool,
    ) -> None:
        """`is_selection` means that each output is a column of the input, with its name unchanged."""
        self.schema = schema
        self._selected_names = schema.names if is_selection else None
        self._sql = sql
        self._stored_columns = stored_columns
        self._may_expand = any(
            field.name.lower() not in stored_columns and not pa.types.is_primitive(field.type) for field in schema
        )
        self._kernels = kernels
        self._scratch_connection = scratch_connection

    def apply(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Project `batch`.

        Raises `PermanentError` (`too_large`) if the output is far larger than `batch`. A smaller batch may succeed.
        """
        if self._selected_names and not self._may_expand:
            return batch.select(self._selected_names)
        if self._kernels:
            with contextlib.suppress(UnsupportedExpressionError):
                rows = pa.RecordBatch.from_arrays([kernel(batch) for kernel in self._kernels], schema=self.schema)
                return _concat_batches([rows], batch) if self._may_expand else rows
        if not self._may_expand:
            return connections.to_result_batch(_run_on_batch(self._scratch_connection, self._sql, batch))
        with _register_tuples(self._scratch_connection, batch) as connection:
            concat_batches = partial(_concat_batches, tuples=batch)
            rows = read_result(connection, self._sql, self._stored_columns, _get_max_output_size(batch), concat_batches)
            return connections.to_result_batch(rows)


def _get_max_output_size(tuples: pa.RecordBatch) -> int:
    return int(2 * tuples.nbytes + _MAX_ADDED_BYTES)


def _concat_batches(batches: Iterable[pa.RecordBatch], tuples: pa.RecordBatch) -> pa.RecordBatch:
    max_size, size, accepted = _get_max_output_size(tuples), 0, []
    for batch in batches:
        if (size := size + batch.nbytes) > max_size:
            raise PermanentError(ErrorCode.TOO_LARGE, f"the selected values take over {max_size:,} bytes")
        accepted.append(batch)
    return accepted[0] if len(accepted) == 1 else pa.concat_batches(accepted)


class EqualityFilter(NamedTuple):
    column: str
    # A matching tuple has one of these values in `column`.
    allowed_values: frozenset[str]
    # Whether it is the whole condition, so that every tuple with one of these values matches.
    is_sufficient: bool


@dataclass(frozen=True, eq=False)
class ContinuousQuery:
    table: Table
    # The normalized SQL, with parameters bound.
    text: str
    # The same with * expanded, so that it is equivalent at a site whose table has more columns.
    expanded_sql: str
    metadata: tuple[Column, ...]
    condition: Condition | None
    projection: Projection

    @property
    def region(self) -> regions.Region:
        return self.condition.region if self.condition else regions.UNBOUNDED_REGION

    @cached_property
    def equality_filter(self) -> EqualityFilter | None:
        """An equality filter on a text column, if any. For other types, different strings can denote the same value."""
        if self.condition is None:
            return None
        constraints, is_sufficient = self.condition.text_constraints, not self.condition.is_conjunction
        # In a key such as (site, host), later columns are more selective.
        for column in reversed(self.table.columns):
            if column.kind == "text" and column.name.lower() in constraints:
                return EqualityFilter(column.name, constraints[column.name.lower()], is_sufficient)
        return None


class SelectionCompiler:
    """Compiles conditions and projections.

    It owns an empty in-memory DuckDB, limited to `memory` bytes, that checks types and evaluates what Arrow cannot.
    """

    def __init__(self, memory: int) -> None:
        # Filter pushdown is disabled because it would hand the filter back to Arrow.
        self.scratch_connection = connections.connect(
            ":memory:", threads="1", memory_limit=f"{memory}B", temp_directory="", disabled_optimizers="filter_pushdown"
        )
        # Many consumers differ only in their conditions.
        self._infer_schema_cached = lru_cache(maxsize=256)(self._infer_schema)
        self._evaluate_timestamp_cached = lru_cache(maxsize=256)(self._evaluate_timestamp)
        self._shared_projections = WeakValueDictionary[tuple[str, tuple[Column, ...]], Projection]()

    def close(self) -> None:
        self.scratch_connection.close()

    def compile_predicate(self, text: str, table: Table) -> Condition:
        """Compile a condition on the published columns of `table`. Raises `PermanentError` if it is invalid."""
        tree = parse_condition(text)
        resolve_columns(tree, table, table.published_columns, "a predicate")
        return self._compile_condition(tree, table)

    def compile_rule(self, text: str, table: Table) -> Condition:
        """Compile a row rule that is already bound to a principal."""
        return self._compile_condition(parse_condition(text), table, is_rule=True)

    def compile_cleanup(self, text: str, table: Table, now: int) -> str:
        """Return a clean-up predicate as DuckDB SQL. The clock is fixed at `now`, so replay removes the same tuples."""
        return self._compile_removal(parse_condition(text), table, (INSERT_TIME,), "a clean-up predicate", now)

    def compile_delete(self, text: str, params: Params, table: Table, now: int) -> str:
        """Return the condition of a DELETE as DuckDB SQL, with the clock fixed at `now` (epoch microseconds)."""
        return self._compile_removal(parse_condition(text, params=params), table, METADATA, "a DELETE", now)

    def evaluate_timestamp(self, sql: str) -> int | None:
        """Evaluate the constant `sql` as epoch microseconds. Return None if it is not a timestamp."""
        may_read_clock = any(name in sql.lower() for name in allowlist.CLOCK_FUNCTIONS)
        return self._evaluate_timestamp(sql) if may_read_clock else self._evaluate_timestamp_cached(sql)

    def _evaluate_timestamp(self, sql: str) -> int | None:
        with contextlib.suppress(duckdb.Error), self.scratch_connection.cursor() as connection:
            return connection.sql(f"SELECT epoch_us(CAST({sql} AS TIMESTAMPTZ))").fetchall()[0][0]  # type: ignore[no-any-return]
        return None

    def _compile_removal(
        self, condition: exp.Expr, table: Table, metadata: Sequence[Column], context: str, now: int
    ) -> str:
        tree = exp.Paren(this=condition)
        bind_current_time(tree, now)
        resolve_columns(tree, table, (*table.published_columns, *metadata), context)
        self._check_condition(tree, table)
        return generate_sql(tree)

    def compile_continuous_query(self, sql: str, params: Params, find_table: Callable[[str], Table]) -> ContinuousQuery:
        """Compile a single-table SELECT that is evaluated per tuple. Raises `PermanentError` for any other query."""
        tree = parse_select(sql, params)
        source = _get_single_table(tree)
        table = find_table(source.name)
        columns = (*table.published_columns, *METADATA)
        alias_computed_columns(tree)
        for column in tree.find_all(exp.Column):
            if column.table and column.table.lower() != source.alias_or_name.lower():
                raise PermanentError(ErrorCode.UNKNOWN_TABLE, f"the query has no table {column.table:.200}")
        output_expressions: list[tuple[str, exp.Expr]] = []
        for node in list(tree.selects):
            if node.is_star:
                output_expressions += [(column.name, exp.column(column.name)) for column in _expand_star(node, table)]
                node.replace(exp.Star())  # Drops the table alias.
            else:
                resolve_columns(node.unalias(), table, columns, _CONTINUOUS_QUERY_LABEL)
                output_expressions.append((node.alias_or_name, node.unalias()))
        condition = None
        if where := tree.args.get("where"):
            resolve_columns(where.this, table, columns, _CONTINUOUS_QUERY_LABEL)
            condition = self._compile_condition(where.this, table)
        source.replace(exp.table_(table.name))
        referenced_names = {column.name for column in tree.find_all(exp.Column)}
        metadata = tuple(column for column in METADATA if column.name in referenced_names)
        outputs = ", ".join(starmap(_generate_output_sql, output_expressions))
        where_sql = f" WHERE {condition.text}" if condition else ""
        expanded_sql = f"SELECT {outputs} FROM {quote_identifier(table.name)}{where_sql}"
        projection = self._compile_projection(f"SELECT {outputs} FROM tuples", output_expressions, table)
        return ContinuousQuery(table, generate_sql(tree), expanded_sql, metadata, condition, projection)

    def _check_condition(self, tree: exp.Expr, table: Table) -> None:
        empty_batch = _build_empty_batch(table.published_columns)
        _run_on_batch(self.scratch_connection, f"SELECT 1 FROM tuples WHERE {generate_sql(tree)}", empty_batch)

    def _compile_condition(self, tree: exp.Expr, table: Table, is_rule: bool = False) -> Condition:
        # Successful kernel compilation has already checked the types.
        if (kernel := self._try_compile_kernels(table, lambda compiler: compiler.compile_condition(tree))) is None:
            self._check_condition(tree, table)
        return Condition(tree, kernel, self.scratch_connection, is_rule, table)

    def _compile_projection(self, sql: str, output_expressions: list[tuple[str, exp.Expr]], table: Table) -> Projection:
        key = sql, table.published_columns
        if projection := self._shared_projections.get(key):
            return projection
        schema = self._infer_schema_cached(*key)
        kernels = self._try_compile_kernels(
            table, lambda compiler: [compiler.compile_expression(node).evaluate for _, node in output_expressions]
        )
        stored_columns = find_stored_columns(output_expressions, table)
        names = [node.name if isinstance(node, exp.Column) else None for _, node in output_expressions]
        projection = Projection(sql, schema, stored_columns, kernels, self.scratch_connection, names == schema.names)
        return self._shared_projections.setdefault(key, projection)

    def _infer_schema(self, sql: str, published_columns: tuple[Column, ...]) -> pa.Schema:
        result = _run_on_batch(self.scratch_connection, sql, _build_empty_batch(published_columns))
        return connections.to_result_batch(result).schema

    def _try_compile_kernels[T](self, table: Table, compile_kernels: Callable[[ArrowCompiler], T]) -> T | None:
        with convert_parse_errors():
            try:
                return compile_kernels(ArrowCompiler(table, self.scratch_connection))
            except UnsupportedExpressionError, duckdb.Error:
                return None


def _generate_output_sql(name: str, node: exp.Expr) -> str:
    """The columns in `node` must be resolved. A plain column, the usual case, does not need sqlglot's generator."""
    sql = quote_identifier(node.name) if isinstance(node, exp.Column) else generate_sql(node)
    return f"{sql} AS {quote_identifier(name)}"


def wrap_in_try(sql: str) -> str:
    """Make `sql` yield NULL instead of an error. A row rule's error message could reveal a hidden tuple."""
    return f"TRY({sql})"


def find_first_failing_row(evaluate: Callable[[int, int], object], row_count: int) -> int:
    """Bisect for the first row on which `evaluate(start, length)` fails. It must fail on the full `row_count` rows."""
    low, high = 0, row_count
    while high - low > 1:
        middle = (low + high) // 2
        try:
            evaluate(low, middle - low)
            low = middle
        except PermanentError:
            high = middle
    return low


@contextlib.contextmanager
def _register_tuples(
    scratch_connection: connections.Connection, batch: pa.RecordBatch
) -> Iterator[connections.Connection]:
    with connections.convert_errors(), scratch_connection.cursor() as connection:
        connection.register("tuples", pa.table(batch))
        yield connection


def _run_on_batch(scratch_connection: connections.Connection, sql: str, batch: pa.RecordBatch) -> pa.RecordBatch:
    with _register_tuples(scratch_connection, batch) as connection:
        return connections.to_single_batch(connection.sql(sql).to_arrow_table())


def _build_empty_batch(published_columns: tuple[Column, ...]) -> pa.RecordBatch:
    columns = (*published_columns, *METADATA)
    return pa.record_batch({column.name: pa.nulls(0, column.arrow_type) for column in columns})


def _build_not_continuous_error(feature: str) -> PermanentError:
    reason = f"a continuous query selects from one table, tuple by tuple; for {feature}, use a latest or history query"
    return PermanentError(ErrorCode.UNSUPPORTED_SQL, reason)


def _get_single_table(tree: exp.Query) -> exp.Table:
    if not isinstance(tree, exp.Select):
        raise _build_not_continuous_error(tree.key.upper())
    for clause, value in tree.args.items():
        if value and clause not in ("expressions", "from_", "where"):
            raise _build_not_continuous_error(_CLAUSE_NAMES.get(clause, clause.upper()))
    source = tree.args["from_"].this if tree.args.get("from_") else None
    if not isinstance(source, exp.Table) or not isinstance(source.this, exp.Identifier):
        raise _build_not_continuous_error("any other FROM")
    if source.alias_column_names or any(value for key, value in source.args.items() if key not in ("this", "alias")):
        raise _build_not_continuous_error("any other FROM")
    return source


def _expand_star(node: exp.Expr, table: Table) -> Iterable[Column]:
    if any(star.args.get(option) for star in node.find_all(exp.Star) for option in star.args):
        raise _build_not_continuous_error("* with options")
    return table.published_columns


def resolve_columns(tree: exp.Expr, table: Table, columns: Sequence[Column], context: str) -> None:
    """Give columns their declared names in place, and reject expressions that need more than one tuple.

    Only `columns` may be referenced. `context` names the construct in error messages.
    """
    for node in list(tree.walk()):
        if not allowlist.is_row_local(node):
            reason = f"{context} is evaluated on each tuple alone, so it cannot use `{format_expression(node):.80}`"
            raise PermanentError(ErrorCode.UNSUPPORTED_SQL, reason)
        if isinstance(node, exp.Column):
            try:
                column = table.get_column(node.name)
            except PermanentError as error:
                raise add_quoting_hint(error, node) from None
            if column not in columns:
                raise PermanentError(ErrorCode.UNSUPPORTED_SQL, f"{context} cannot use {column.name}")
            node.args.clear()
            node.set("this", exp.to_identifier(column.name))
