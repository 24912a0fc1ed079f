"""Compiles per-tuple expressions to Arrow kernels where their semantics match DuckDB's exactly.

Otherwise `UnsupportedExpressionError` is raised, either at compile time (decimal arithmetic, functions) or for one
batch (overflow, NaN). The caller then falls back to DuckDB, which defines the semantics but costs about a millisecond
per call.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from rgma.codec.arrow import TYPES
from rgma_servlet.engine.connections import SQL_TYPES, Connection
from rgma_servlet.model.tables import Table
from rgma_servlet.sql.parsing import generate_sql

Kernel = Callable[[pa.RecordBatch], Any]


class UnsupportedExpressionError(Exception):
    """Arrow cannot evaluate the expression with DuckDB's semantics."""


class CompiledExpression(NamedTuple):
    kind: str
    evaluate: Kernel


def _compute_remainder(left: Any, right: Any) -> Any:
    return pc.subtract_checked(left, pc.multiply_checked(pc.divide_checked(left, right), right))


_COMPARISONS = {
    exp.EQ: pc.equal,
    exp.NEQ: pc.not_equal,
    exp.LT: pc.less,
    exp.LTE: pc.less_equal,
    exp.GT: pc.greater,
    exp.GTE: pc.greater_equal,
}
_CONNECTIVES = {exp.And: pc.and_kleene, exp.Or: pc.or_kleene}
_ARITHMETIC = {
    exp.Add: pc.add_checked,
    exp.Sub: pc.subtract_checked,
    exp.Mul: pc.multiply_checked,
    exp.Div: pc.divide,
    exp.Mod: _compute_remainder,
}
# By column kind: the constant types that DuckDB casts to that kind, instead of casting the other operand.
_COERCIBLE_CONSTANT_TYPES = {
    "integer": ("INTEGER", "BIGINT"),
    "double": ("INTEGER", "BIGINT", "DECIMAL", "DOUBLE"),
    "timestamp": ("TIMESTAMP WITH TIME ZONE", "DATE"),
}


class ArrowCompiler:
    """Compiles expressions over the columns of `table`. Constants are evaluated on `scratch_connection`."""

    def __init__(self, table: Table, scratch_connection: Connection) -> None:
        self._table = table
        self._scratch_connection = scratch_connection

    def compile_condition(self, node: exp.Expr) -> Kernel:
        term = self.compile_expression(node)
        if term.kind != "boolean":
            raise UnsupportedExpressionError
        return term.evaluate

    def compile_expression(self, node: exp.Expr) -> CompiledExpression:
        node = node.unnest()
        if isinstance(node, exp.Column):
            column = self._table.get_column(node.name)
            return CompiledExpression(column.kind, lambda batch: batch.column(column.name))
        if _is_constant(node):
            raise UnsupportedExpressionError
        if type(node) in _ARITHMETIC:
            return self._compile_arithmetic(node)
        if isinstance(node, exp.Neg):
            return self._compile_arithmetic(exp.Mul(this=node.this.copy(), expression=exp.Literal.number(-1)))
        predicate = self._compile_predicate(node)
        if node.args.get("negate"):
            return CompiledExpression("boolean", lambda batch: pc.invert(predicate(batch)))
        return CompiledExpression("boolean", predicate)

    def _compile_predicate(self, node: exp.Expr) -> Kernel:
        if isinstance(node, exp.And | exp.Or):
            combine = _CONNECTIVES[type(node)]
            operands = [self.compile_condition(operand) for operand in node.flatten()]
            return lambda batch: reduce(combine, (operand(batch) for operand in operands))
        if isinstance(node, exp.Not):
            operand = self.compile_condition(node.this)
            return lambda batch: pc.invert(operand(batch))
        if compare := _COMPARISONS.get(type(node)):  # type: ignore[arg-type]
            _, (left, right) = self._compile_operands(node.this, node.expression)
            return lambda batch: compare(left(batch), right(batch))
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            _, (value, low, high) = self._compile_operands(node.this, node.args["low"], node.args["high"])
            return lambda batch: _compute_between(value(batch), low(batch), high(batch))
        if isinstance(node, exp.In) and node.expressions and all(map(_is_constant, node.expressions)):
            return self._compile_in(node)
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            value = self.compile_expression(node.this).evaluate
            return lambda batch: pc.is_null(value(batch))
        # A backslash is an escape character in Arrow but a literal in DuckDB.
        if isinstance(node, exp.Like) and node.expression.is_string and "\\" not in node.expression.name:
            text, pattern = self.compile_expression(node.this), node.expression.name
            if text.kind == "text":
                return lambda batch: pc.match_like(text.evaluate(batch), pattern)
        raise UnsupportedExpressionError

    def _compile_in(self, node: exp.In) -> Kernel:
        term = self.compile_expression(node.this)
        members = pa.array(self._evaluate_constants(node.expressions, term.kind), TYPES[term.kind])
        no_match_result = pa.scalar(None if members.null_count else False, pa.bool_())
        members = normalize_negative_zero(members.drop_null())

        def is_member(batch: pa.RecordBatch) -> pa.Array:
            values = normalize_negative_zero(term.evaluate(batch))
            return pc.if_else(values.is_valid(), pc.or_kleene(pc.is_in(values, members), no_match_result), None)

        return is_member

    def _compile_arithmetic(self, node: exp.Expr) -> CompiledExpression:
        kind, (left, right) = self._compile_operands(node.this, node.expression)
        if kind not in ("integer", "double") or (kind == "double" and isinstance(node, exp.Mod)):
            raise UnsupportedExpressionError
        if isinstance(node, exp.Div):
            kind, left, right = "double", _cast_kernel_to_double(left), _cast_kernel_to_double(right)
        operation = _ARITHMETIC[type(node)]  # type: ignore[index]

        def evaluate_arithmetic(batch: pa.RecordBatch) -> pa.Array:
            try:
                result = operation(left(batch), right(batch))
            except pa.ArrowInvalid:
                raise UnsupportedExpressionError from None
            if kind == "double" and pc.is_nan(result).true_count:
                raise UnsupportedExpressionError  # NaN is the largest number in DuckDB, but unordered in Arrow.
            return result

        return CompiledExpression(kind, evaluate_arithmetic)

    def _compile_operands(self, *nodes: exp.Expr) -> tuple[str, list[Kernel]]:
        """Coerce `nodes` to a common kind. Return that kind and their kernels."""
        terms = [None if _is_constant(node) else self.compile_expression(node) for node in nodes]
        kinds = {term.kind for term in terms if term}
        kind = "double" if kinds == {"integer", "double"} else min(kinds)
        if len(kinds) > 1 and kinds != {"integer", "double"}:
            raise UnsupportedExpressionError
        kernels = []
        for node, term in zip(nodes, terms, strict=True):
            if term is None:
                kernels.append(_build_constant_kernel(self._evaluate_constants([node], kind)[0]))
            else:
                kernels.append(term.evaluate if term.kind == kind else _cast_kernel_to_double(term.evaluate))
        return kind, kernels

    def _evaluate_constants(self, nodes: list[exp.Expr], kind: str) -> list[pa.Scalar]:
        if kind == "text" and all(node.is_string for node in nodes):
            return [pa.scalar(node.name) for node in nodes]
        if kind == "integer" and all(map(_is_small_integer, nodes)):
            return [pa.scalar(int(node.name), pa.int64()) for node in nodes]
        constant_sqls = [generate_sql(node) for node in nodes]
        coercible_types = _COERCIBLE_CONSTANT_TYPES.get(kind, (SQL_TYPES[kind],))
        with self._scratch_connection.cursor() as connection:
            inferred_types = connection.sql(f"SELECT {', '.join(constant_sqls)}").types
            for node, inferred_type in zip(nodes, inferred_types, strict=True):
                is_untyped = node.is_string or isinstance(node, exp.Null)
                if not is_untyped and str(inferred_type).partition("(")[0] not in coercible_types:
                    raise UnsupportedExpressionError
            casts = ", ".join(f"CAST({constant_sql} AS {SQL_TYPES[kind]})" for constant_sql in constant_sqls)
            values = connection.sql(f"SELECT unnest([{casts}])").to_arrow_table().column(0).cast(TYPES[kind])
        if kind == "double" and any(value is not None and math.isnan(value) for value in values.to_pylist()):
            raise UnsupportedExpressionError
        return list(values)


def normalize_negative_zero(values: pa.Array) -> pa.Array:
    """Replace -0.0 with 0.0. Arrow's hash tables distinguish them, but SQL does not."""
    return pc.add(values, 0.0) if values.type == pa.float64() else values


def _is_constant(node: exp.Expr) -> bool:
    return node.find(exp.Column) is None


def _is_small_integer(node: exp.Expr) -> bool:
    return isinstance(node, exp.Literal) and not node.is_string and node.name.isdecimal() and len(node.name) < 19


def _build_constant_kernel(value: pa.Scalar) -> Kernel:
    return lambda _: value


def _cast_kernel_to_double(kernel: Kernel) -> Kernel:
    return lambda batch: pc.cast(kernel(batch), pa.float64(), safe=False)


def _compute_between(value: Any, low: Any, high: Any) -> Any:
    return pc.and_kleene(pc.greater_equal(value, low), pc.less_equal(value, high))
