"""Compiles the simplest conditions to Python functions, which check one tuple much faster than an Arrow kernel."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlglot import exp

from rgma_servlet.model.tables import Table
from rgma_servlet.sql.conditions import extract_text_constraints, split_conjuncts

# A column's name, and a function of its value, which must not be NULL.
type ValueTest = tuple[str, Callable[[Any], bool]]

# Each takes the constant first.
_MIRRORED_OPERATORS: dict[type, Callable[[Any, Any], bool]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.gt,
    exp.LTE: operator.ge,
    exp.GT: operator.lt,
    exp.GTE: operator.le,
}
# A double represents every integer with this many digits.
_MAX_INTEGER_DIGITS = 15


def compile_value_tests(condition: exp.Expr, table: Table) -> list[ValueTest] | None:
    """Return tests that all pass exactly if `condition` is true, or None if it is not simple enough.

    Each conjunct must restrict a text column to string literals, or compare a numeric column with an integer.
    """
    tests = [_compile_conjunct(conjunct, table) for conjunct in split_conjuncts(condition)]
    return None if None in tests else list(filter(None, tests))


def _compile_conjunct(conjunct: exp.Expr, table: Table) -> ValueTest | None:
    if isinstance(conjunct, exp.EQ | exp.In) and (constraints := extract_text_constraints(conjunct)):
        ((name, allowed_values),) = constraints.items()
        return (name, allowed_values.__contains__) if table.get_column(name).kind == "text" else None
    compare = _MIRRORED_OPERATORS.get(type(conjunct))
    if not (compare and isinstance(conjunct.this, exp.Column) and conjunct.expression.is_int):
        return None
    column, constant = table.get_column(conjunct.this.name), conjunct.expression.to_py()
    is_exact = column.kind in ("integer", "double") and abs(constant) < 10**_MAX_INTEGER_DIGITS
    return (column.name, partial(compare, constant)) if is_exact else None
