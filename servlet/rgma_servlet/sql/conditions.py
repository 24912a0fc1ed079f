"""Extracts the text equalities and timestamp bounds that a condition implies."""

from collections.abc import Collection

from sqlglot import exp

from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.sql.allowlist import CLOCK_FUNCTIONS, get_function_name
from rgma_servlet.sql.parsing import parse_condition

_CONSTANT_NODES = (exp.Literal, exp.Cast, exp.DataType, exp.Interval, exp.Var, exp.Add, exp.Sub, exp.Paren)

# Allowed values by lowercase column name. Columns that are not listed are unconstrained.
TextConstraints = dict[str, frozenset[str]]


def split_conjuncts(condition: exp.Expr) -> list[exp.Expr]:
    """Return the operands of a top-level AND, also within parentheses, or `condition` itself."""
    condition = condition.unnest()
    if not isinstance(condition, exp.And):
        return [condition]
    return [conjunct for operand in condition.flatten() for conjunct in split_conjuncts(operand)]


def implies_condition(condition: str | None, other_condition: str | None) -> bool:
    """Return whether every conjunct of `other_condition` is a conjunct of `condition`. Both are generated SQL."""
    terms, other_terms = (
        {*split_conjuncts(parse_condition(sql))} if sql else set() for sql in (condition, other_condition)
    )
    return other_terms <= terms


def extract_text_constraints(condition: exp.Expr) -> TextConstraints:
    """Return the values to which `=` and IN conjuncts with string literals restrict each column."""
    constraints: TextConstraints = {}
    for term in split_conjuncts(condition):
        if isinstance(term, exp.EQ):
            column, *values = sorted((term.this, term.expression), key=lambda side: side.is_string)
        elif isinstance(term, exp.In):
            column, values = term.this, term.expressions
        else:
            continue
        if isinstance(column, exp.Column) and values and all(value.is_string for value in values):
            allowed_values = frozenset(value.name for value in values)
            constraints[column.name.lower()] = constraints.get(column.name.lower(), allowed_values) & allowed_values
    return constraints


def extract_time_bounds(condition: exp.Expr) -> tuple[list[exp.Expr], list[exp.Expr]]:
    """Return the constant lower bounds and upper bounds of RgmaTimestamp, both inclusive."""
    lower_bounds, upper_bounds = [], []
    for term in split_conjuncts(condition):
        if isinstance(term, exp.Between) and not any(map(term.args.get, ("symmetric", "negate"))):
            pairs = [(term.args["low"], term.this), (term.this, term.args["high"])]
        elif isinstance(term, exp.LT | exp.LTE | exp.GT | exp.GTE | exp.EQ):
            pairs = [(term.this, term.expression)] * (not isinstance(term, exp.GT | exp.GTE))
            pairs += [(term.expression, term.this)] * (not isinstance(term, exp.LT | exp.LTE))
        else:
            continue
        # The query reads the clock again later, which can only tighten a lower bound.
        lower_bounds += [
            lesser for lesser, greater in pairs if _is_timestamp(greater) and _is_constant(lesser, CLOCK_FUNCTIONS)
        ]
        upper_bounds += [greater for lesser, greater in pairs if _is_timestamp(lesser) and _is_constant(greater, ())]
    return lower_bounds, upper_bounds


def is_time_bound(term: exp.Expr) -> bool:
    """Return whether `extract_time_bounds` covers the conjunct `term` fully."""
    return sum(map(len, extract_time_bounds(term))) == (2 if isinstance(term, exp.Between | exp.EQ) else 1)


def _is_timestamp(node: exp.Expr) -> bool:
    return isinstance(node, exp.Column) and node.name.lower() == TIMESTAMP.name.lower()


def _is_constant(node: exp.Expr, functions: Collection[str]) -> bool:
    return all(
        isinstance(descendant, _CONSTANT_NODES) or get_function_name(descendant) in functions
        for descendant in node.walk()
    )


def may_overlap(first: TextConstraints, second: TextConstraints, text_columns: set[str]) -> bool:
    """Return whether a tuple could satisfy both constraints.

    Only `text_columns` are compared, because for other types different strings can denote the same value.
    """
    return all(first[name] & second[name] for name in first.keys() & second.keys() & text_columns)
