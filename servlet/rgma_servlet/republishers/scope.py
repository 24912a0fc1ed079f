"""A watch's scope: the keys whose tuples could satisfy its condition. Other keys are ignored and never become stale."""

from functools import lru_cache

from sqlglot import exp

from rgma_servlet.sql.parsing import generate_sql, parse_condition


@lru_cache(maxsize=256)
def derive_scope(condition: str | None, key_columns: frozenset[str]) -> str | None:
    """Return a condition on `key_columns` alone that `condition` implies, or None if any key could match."""
    scope = condition and _relax_condition(parse_condition(condition), {name.lower() for name in key_columns}, False)
    return generate_sql(scope) if scope else None


def _relax_condition(node: exp.Expr, key_columns: set[str], is_negated: bool) -> exp.Expr | None:
    """Push negations down to the terms, and assume that a term on other columns is true. None means TRUE."""
    node = node.unnest()
    if all(column.name.lower() in key_columns for column in node.find_all(exp.Column)):
        return exp.not_(exp.paren(node)) if is_negated else exp.paren(node)
    if isinstance(node, exp.Not):
        return _relax_condition(node.this, key_columns, not is_negated)
    if not isinstance(node, exp.And | exp.Or):
        return None
    operands = [_relax_condition(operand, key_columns, is_negated) for operand in node.flatten()]
    key_terms = [operand for operand in operands if operand is not None]
    if isinstance(node, exp.And) != is_negated:
        return exp.and_(*key_terms) if key_terms else None
    return exp.or_(*key_terms) if len(key_terms) == len(operands) else None
