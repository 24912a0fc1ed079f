"""Compiles a roll-up's SELECT into SQL that computes, merges and finalizes aggregate states.

A state relation has the group columns, RgmaTimestamp (the window start), RgmaCount and each aggregate's state columns.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlglot import exp

from rgma.codec.arrow import get_type_name
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.engine.connections import SQL_TYPES
from rgma_servlet.model.republishers import COUNT
from rgma_servlet.model.tables import RESERVED_PREFIX, TIMESTAMP, Column, Table
from rgma_servlet.sql import allowlist
from rgma_servlet.sql.aggregates import (
    AGGREGATE_ALIASES,
    AGGREGATES,
    NUMERIC_AGGREGATES,
    Aggregate,
    AggregateState,
    build_finite_or_null_sql,
)
from rgma_servlet.sql.parsing import format_expression, generate_sql, parse_select, quote_identifier
from rgma_servlet.sql.selection import SelectionCompiler, wrap_in_try

PREVIOUS_SUFFIX = "Previous"
_COLUMN_TYPES = {"integer": "BIGINT", "double": "DOUBLE", "text": "TEXT", "timestamp": "TIMESTAMP"}
_COLUMN_TYPES |= {kind: kind.upper() for kind in ("boolean", "date", "time")}
_WINDOW_COLUMN = TIMESTAMP.name
_ALLOWED_CLAUSES = {"expressions", "from_", "where", "group"}


class RollupOutput(NamedTuple):
    name: str
    kind: str
    # The grouping expression, or the aggregate's argument.
    sql: str
    function: str | None = None
    aggregate: Aggregate | None = None
    # In a roll-up of a roll-up: the index of the source output whose state is merged.
    source_index: int | None = None


def _get_state_names(index: int, aggregate: Aggregate) -> dict[str, str]:
    return {letter: f"RgmaState{index}{letter}" for letter in aggregate.states}


def _build_cast_sql(sql: str, kind: str) -> str:
    return f"CAST({sql} AS {SQL_TYPES[kind]})"


@dataclass(frozen=True)
class CompiledRollup:
    """Generates the SQL of one roll-up. `period` is the window length in microseconds."""

    source: str
    outputs: tuple[RollupOutput, ...]
    condition: str | None
    period: int
    merges_states: bool

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.outputs if not output.aggregate)

    @property
    def row_key_sql(self) -> list[str]:
        """The columns that identify a state's row: the group columns and the window start."""
        return [*map(quote_identifier, self.key), _WINDOW_COLUMN]

    @property
    def sort_columns(self) -> list[str]:
        """The row key in the order in which revisions are published: the oldest windows first."""
        return [_WINDOW_COLUMN, *self.key]

    @property
    def state_names(self) -> list[str]:
        return [COUNT, *(name for name, _, _ in self._list_states())]

    def get_columns(self) -> tuple[Column, ...]:
        output_columns = [Column(output.name, _COLUMN_TYPES[output.kind]) for output in self.outputs]
        state_definitions = [Column(name, _COLUMN_TYPES[state.kind]) for name, state, _ in self._list_states()]
        return (*output_columns, Column(COUNT, "BIGINT"), *state_definitions)

    def build_window_start_sql(self, time: str = _WINDOW_COLUMN) -> str:
        micros = f"epoch_us({time})"
        return f"make_timestamptz({micros} - ({micros} % {self.period} + {self.period}) % {self.period})"

    def build_states_sql(self, relation: str) -> str:
        """Return SQL that computes states from `relation`, which holds raw tuples or a source roll-up's states."""
        groups = [f"{output.sql} AS {quote_identifier(output.name)}" for output in self.outputs if not output.aggregate]
        groups.append(f"{self.build_window_start_sql()} AS {_WINDOW_COLUMN}")
        if self.merges_states:
            renamed_states = [f"{source_column} AS {name}" for name, source_column in self._list_source_states()]
            return self.build_merge_sql(f"(SELECT {', '.join([*groups, COUNT, *renamed_states])} FROM {relation})")
        state_expressions = [
            f"{_build_cast_sql(state.initial_sql.format(**names), state.kind)} AS {name}"
            for name, state, names in self._list_states()
        ]
        ordinals = ", ".join(str(index + 1) for index in range(len(groups)))
        select_list = ", ".join([*groups, f"count(*) AS {COUNT}", *state_expressions])
        return f"SELECT {select_list} FROM {relation} GROUP BY {ordinals}"

    def build_merge_sql(self, relation: str) -> str:
        """Return SQL that merges the states in `relation` into one per row key."""
        row_key_sql = ", ".join(self.row_key_sql)
        mean_windows = [
            f"{output.aggregate.window_sql.format(**_get_state_names(index, output.aggregate))} AS RgmaMean{index}"
            for index, output in enumerate(self.outputs)
            if output.aggregate and output.aggregate.window_sql
        ]
        if mean_windows:
            window_clause = f"WINDOW row_key AS (PARTITION BY {row_key_sql})"
            relation = f"(SELECT *, {', '.join(mean_windows)} FROM {relation} {window_clause})"
        state_expressions = [
            f"{_build_cast_sql(state.merge_sql.format(**names), state.kind)} AS {name}"
            for name, state, names in self._list_states()
        ]
        select_list = ", ".join([row_key_sql, f"sum({COUNT})::BIGINT AS {COUNT}", *state_expressions])
        return f"SELECT {select_list} FROM {relation} GROUP BY {row_key_sql}"

    def build_combine_sql(self, relation: str) -> str:
        """Return SQL that merges the two states in each row of `relation`, which needs no hash table.

        The columns of the second state have `PREVIOUS_SUFFIX`, and may all be NULL.
        """
        state_expressions = [
            f"{_build_cast_sql(state.combine_sql.format(**names), state.kind)} AS {name}"
            for name, state, names in self._list_states()
        ]
        count_sql = f"{COUNT} + coalesce({COUNT}{PREVIOUS_SUFFIX}, 0) AS {COUNT}"
        return f"SELECT {', '.join([*self.row_key_sql, count_sql, *state_expressions])} FROM {relation}"

    def build_empty_states_sql(self, relation: str) -> str:
        """Return SQL that yields an empty state for each row key in `relation`."""
        state_expressions = [
            f"{_build_cast_sql(state.empty_sql, state.kind)} AS {name}" for name, state, _ in self._list_states()
        ]
        return f"SELECT {', '.join([*self.row_key_sql, f'0::BIGINT AS {COUNT}', *state_expressions])} FROM {relation}"

    def build_revisions_sql(self, states_sql: str) -> str:
        """Return SQL that finalizes `states_sql` into rows of the roll-up's table."""
        output_columns = [
            _build_cast_sql(output.aggregate.final_sql.format(**_get_state_names(index, output.aggregate)), output.kind)
            if output.aggregate
            else quote_identifier(output.name)
            for index, output in enumerate(self.outputs)
        ]
        return f"SELECT {', '.join([*output_columns, *self.state_names, _WINDOW_COLUMN])} FROM ({states_sql})"

    def _list_states(self) -> list[tuple[str, AggregateState, dict[str, str]]]:
        """Return each state column's name, definition and template substitutions."""
        states = []
        for index, output in enumerate(self.outputs):
            if output.aggregate:
                names = _get_state_names(index, output.aggregate)
                substitutions = names | {"x": output.sql, "mean": f"RgmaMean{index}"}
                substitutions |= {f"{letter}0": name + PREVIOUS_SUFFIX for letter, name in names.items()}
                states += [(names[letter], state, substitutions) for letter, state in output.aggregate.states.items()]
        return states

    def _list_source_states(self) -> list[tuple[str, str]]:
        return [
            (name, COUNT if output.source_index is None else f"RgmaState{output.source_index}{letter}")
            for index, output in enumerate(self.outputs)
            if output.aggregate
            for letter, name in _get_state_names(index, output.aggregate).items()
        ]


def _build_unsupported_error(reason: str) -> PermanentError:
    return PermanentError(ErrorCode.UNSUPPORTED_SQL, f"a roll-up {reason}")


def compile_rollup(
    sql: str,
    period: int,
    find_table: Callable[[str], Table],
    get_source_aggregates: Callable[[Table], Mapping[str, tuple[int, str]] | None],
    selection_compiler: SelectionCompiler,
) -> CompiledRollup:
    """Compile a roll-up with windows of `period` microseconds. Raises `PermanentError` if `sql` is unsupported.

    `get_source_aggregates` returns the index and function of each aggregate column if a table belongs to a roll-up, or
    else None.
    """
    tree = parse_select(sql, None)
    if not isinstance(tree, exp.Select) or not set(filter(tree.args.get, tree.args)) <= _ALLOWED_CLAUSES:
        raise _build_unsupported_error("is SELECT groups and aggregates FROM one table [WHERE ...] [GROUP BY ...]")
    group = tree.args.pop("group", None)
    calls = [_parse_aggregate_call(output.unalias()) for output in tree.selects]
    _check_groups([node for node, call in zip(tree.selects, calls, strict=True) if not call], tree.selects, group)
    names = [_get_output_name(output, call) for output, call in zip(tree.selects, calls, strict=True)]
    if not any(calls):
        raise _build_unsupported_error(f"needs an aggregate: {', '.join(AGGREGATES)}")
    # Without the aggregates it is a continuous query, whose compiler validates the rest and infers the types.
    arguments = [call[1] if call else output.unalias() for output, call in zip(tree.selects, calls, strict=True)]
    tree.set("expressions", [exp.alias_(node.copy(), f"x{index}") for index, node in enumerate(arguments)])
    query = selection_compiler.compile_continuous_query(generate_sql(tree), None, find_table)
    if query.metadata:
        raise _build_unsupported_error(f"cannot use {query.metadata[0].name}")
    resolved, source_aggregates = parse_select(query.text, None), get_source_aggregates(query.table)
    outputs = [
        _compile_output(name, call and call[0], node.unalias(), get_type_name(field.type), source_aggregates)
        for name, call, node, field in zip(names, calls, resolved.selects, query.projection.schema, strict=True)
    ]
    where = resolved.args.get("where")
    if source_aggregates is not None and where:
        _check_group_columns_only(where, source_aggregates)
    return CompiledRollup(
        query.table.name, tuple(outputs), where and generate_sql(where.this), period, source_aggregates is not None
    )


def _parse_aggregate_call(node: exp.Expr) -> tuple[str, exp.Expr] | None:
    name = allowlist.get_function_name(node) or ""
    if (function := AGGREGATE_ALIASES.get(name, name)) not in AGGREGATES:
        for descendant in node.walk():
            is_scalar = allowlist.get_function_name(descendant) in (None, *allowlist.SCALAR_FUNCTIONS)
            if not is_scalar or isinstance(descendant, exp.Star):
                raise _build_unsupported_error(
                    f"selects groups and the aggregates {', '.join(AGGREGATES)}, not `{format_expression(node):.80}`"
                )
        return None
    arguments = list(node.iter_expressions())
    if len(arguments) != 1 or isinstance(argument := arguments[0], exp.Distinct):
        raise _build_unsupported_error(f"cannot merge `{format_expression(node):.80}`")
    return function, exp.Literal.number(1) if function == "count" and argument.is_star else argument


def _check_groups(groups: list[exp.Expr], selects: list[exp.Expr], clause: exp.Expr | None) -> None:
    if clause and clause.args.get("all"):
        return

    def list_spellings(node: exp.Expr) -> set[str]:
        expression = node.unalias()
        position = str(next(ordinal for ordinal, output in enumerate(selects, 1) if output is node))
        return {_normalize_expression(expression), quote_identifier(node.alias_or_name).lower(), position}

    grouped_terms = [_normalize_expression(node) for node in clause.expressions] if clause else []
    has_extra_clauses = clause and any(value for key, value in clause.args.items() if key != "expressions")
    group_spellings = [list_spellings(node) for node in groups]
    if (
        has_extra_clauses
        or not all(any(term in names for names in group_spellings) for term in grouped_terms)
        or not all(names & set(grouped_terms) for names in group_spellings)
    ):
        raise _build_unsupported_error(
            "groups by exactly the columns that it selects outside aggregates; the time window is implicit"
        )


def _normalize_expression(node: exp.Expr) -> str:
    return (quote_identifier(node.name) if isinstance(node, exp.Column) else generate_sql(node)).lower()


def _get_output_name(output: exp.Expr, call: tuple[str, exp.Expr] | None) -> str:
    name = output.alias or (output.name if isinstance(output, exp.Column) else "")
    if not name and call:
        name = f"{call[0]}_{call[1].name}" if isinstance(call[1], exp.Column) else call[0]
    if not name or name.lower().startswith(RESERVED_PREFIX):
        raise _build_unsupported_error(
            f"needs a name that does not start with Rgma for `{format_expression(output):.80}`; write AS"
        )
    return name


def _check_group_columns_only(node: exp.Expr, source_aggregates: Mapping[str, object]) -> None:
    for column in node.find_all(exp.Column):
        if column.name in source_aggregates:
            raise _build_unsupported_error(
                f"of a roll-up can filter and group only by its source's group columns, not by {column.name}"
            )


def _compile_output(
    name: str, function: str | None, node: exp.Expr, kind: str, source_aggregates: Mapping[str, tuple[int, str]] | None
) -> RollupOutput:
    if kind not in _COLUMN_TYPES or (function in NUMERIC_AGGREGATES and kind not in ("integer", "double")):
        action = f"take the {function} of" if function else "group by"
        raise _build_unsupported_error(f"cannot {action} `{format_expression(node):.80}`, of type {kind}")
    sql = generate_sql(node)
    if not isinstance(node, exp.Column):
        sql = wrap_in_try(_build_cast_sql(sql, kind))
        sql = build_finite_or_null_sql(sql) if kind == "double" else sql  # Tables cannot store infinity or NaN.
    if function is None:
        _check_group_columns_only(node, source_aggregates or {})
        return RollupOutput(name, kind, sql)
    source_index = None
    if source_aggregates is not None and not (function == "count" and isinstance(node, exp.Literal)):
        source_aggregate = source_aggregates.get(node.name) if isinstance(node, exp.Column) else None
        source_index, source_function = source_aggregate or (None, None)
        function = "count" if (function, source_function) == ("sum", "count") else function
        if function != source_function:
            reason = "of a roll-up can merge only matching aggregates, such as avg of an avg or sum of a count"
            raise _build_unsupported_error(
                f"{reason}; for {function}({format_expression(node):.60}), add a {function} to the source roll-up"
            )
    aggregate = AGGREGATES[function](kind)
    return RollupOutput(name, aggregate.kind, sql, function, aggregate, source_index)
