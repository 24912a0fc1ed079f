"""Roll-up aggregates as mergeable states, with the SQL that computes, merges and finalizes each."""

from collections.abc import Callable
from typing import NamedTuple


class AggregateState(NamedTuple):
    """One state column of an aggregate.

    In its SQL templates, {x} is the argument and {c}, {s}, ... are state columns. `combine_sql` merges them
    with {c0}, {s0}, ..., which may be NULL.
    """

    kind: str
    initial_sql: str
    merge_sql: str
    combine_sql: str
    empty_sql: str = "NULL"


class Aggregate(NamedTuple):
    kind: str
    states: dict[str, AggregateState]
    final_sql: str
    # An expression over the SQL window `row_key`, computed before the merge and available to it as {mean}.
    window_sql: str | None = None


_COUNT = AggregateState("integer", "count({x})", "sum({c})", "{c} + coalesce({c0}, 0)", "0")
_SUM = AggregateState("double", "sum({x}::DOUBLE)", "sum({s})", "coalesce({s} + {s0}, {s}, {s0})")
# Stored as text, because an exact integer sum needs 128 bits.
_EXACT_SUM = AggregateState(
    "text", "sum({x})", "sum({s}::HUGEINT)", "coalesce(({s}::HUGEINT + {s0}::HUGEINT)::TEXT, {s}, {s0})"
)
# DuckDB's variance raises an error on overflow, and a single tuple must not stop a roll-up.
_SQUARED_DEVIATIONS = AggregateState(
    "double",
    "CASE WHEN max(abs({x}::DOUBLE)) >= 1e140 THEN 'inf'::DOUBLE "
    "ELSE var_pop(CASE WHEN abs({x}::DOUBLE) < 1e140 THEN {x} END) * count({x}) END",
    # Chan's formula, which is numerically stable when the mean is large and the variance small.
    "sum({q} + {c} * pow({s} / {c} - {mean}, 2))",
    "coalesce({q} + {q0} + pow({s} / {c} - {s0} / {c0}, 2) * {c} * {c0} / ({c} + {c0}), {q}, {q0})",
)


def build_finite_or_null_sql(sql: str) -> str:
    return f"CASE WHEN isfinite({sql}) THEN {sql} END"


def _define_extremum(function: str, scalar_function: str) -> Callable[[str], Aggregate]:
    templates = function + "({x})", function + "({e})", scalar_function + "({e}, {e0})"
    return lambda kind: Aggregate(kind, {"e": AggregateState(kind, *templates)}, "{e}")


def _define_stddev(degrees_of_freedom: str) -> Callable[[str], Aggregate]:
    stddev_sql = f"CASE WHEN {degrees_of_freedom} > 0 THEN sqrt({{q}} / ({degrees_of_freedom})) END"
    final_sql = build_finite_or_null_sql(stddev_sql)
    mean_sql = "sum({s}) OVER row_key / sum({c}) OVER row_key"
    return lambda _: Aggregate("double", {"c": _COUNT, "s": _SUM, "q": _SQUARED_DEVIATIONS}, final_sql, mean_sql)


def _define_sum(kind: str) -> Aggregate:
    if kind == "integer":
        return Aggregate(kind, {"s": _EXACT_SUM}, "TRY_CAST({s} AS BIGINT)")
    return Aggregate(kind, {"s": _SUM}, build_finite_or_null_sql("{s}"))


# By function name: a factory that takes the argument's column kind.
AGGREGATES: dict[str, Callable[[str], Aggregate]] = {
    "count": lambda _: Aggregate("integer", {"c": _COUNT}, "{c}"),
    "sum": _define_sum,
    "min": _define_extremum("min", "least"),
    "max": _define_extremum("max", "greatest"),
    "avg": lambda _: Aggregate("double", {"c": _COUNT, "s": _SUM}, build_finite_or_null_sql("{s} / {c}")),
    "stddev": _define_stddev("{c} - 1"),
    "stddev_pop": _define_stddev("{c}"),
}
AGGREGATE_ALIASES = {"mean": "avg", "stddev_samp": "stddev"}
NUMERIC_AGGREGATES = ("sum", "avg", "stddev", "stddev_pop")
