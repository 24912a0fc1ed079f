"""Conservative bounds on the tuples that a condition can select, derived from its equalities, IN lists and ranges.

A region is a union of boxes. A box restricts some columns to sets of intervals, and leaves the others unconstrained.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce
from itertools import chain, pairwise, product
from typing import Any

from sqlglot import exp

from rgma.codec import wire
from rgma_servlet.model.tables import Table

# Bounds are ordered tuples: (0,) is -infinity, (2,) is +infinity, and (1, value, -1/0/1) is just below, at or just
# above a value.
Bound = tuple[Any, ...]
Interval = tuple[Bound, Bound]
# Sorted and disjoint.
IntervalSet = tuple[Interval, ...]
# Keyed by column name.
Box = dict[str, IntervalSet]
Region = list[Box]

UNBOUNDED_REGION: Region = [{}]
_NEGATIVE_INFINITY, _POSITIVE_INFINITY = (0,), (2,)
_MAX_BOXES = 64
_MAX_EXACT_INTEGER = 2**53
# DuckDB and Python may round differently when converting a decimal to a double.
_RELATIVE_TOLERANCE = 1e-12
_DATE = r"\d{4}-\d\d-\d\d"
_TIME_PATTERNS = {
    "date": re.compile(_DATE),
    "timestamp": re.compile(_DATE + r"([T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|\+00:00)?)?"),
}
_CASTS = {"date": "DATE", "timestamp": "TIMESTAMPTZ"}
_MIRRORED_COMPARISONS: dict[type, type] = {
    exp.EQ: exp.EQ,
    exp.LT: exp.GT,
    exp.LTE: exp.GTE,
    exp.GT: exp.LT,
    exp.GTE: exp.LTE,
}


def compute_region(condition: exp.Expr | None, table: Table) -> Region:
    """Return a region that contains every tuple satisfying `condition`. All names must be columns of `table`."""
    match condition := condition and condition.unnest():
        case exp.Or():
            return _simplify_region([box for term in condition.flatten() for box in compute_region(term, table)])
        case exp.And():
            return reduce(intersect_regions, (compute_region(term, table) for term in condition.flatten()))
        case exp.Between() if not any(map(condition.args.get, ("symmetric", "negate"))):
            low = _build_comparison_box(condition.this, exp.GTE, [condition.args["low"]], table)
            high = _build_comparison_box(condition.this, exp.LTE, [condition.args["high"]], table)
            return [_intersect_boxes(low, high)]
        case exp.In() if condition.expressions:
            return [_build_comparison_box(condition.this, exp.EQ, condition.expressions, table)]
        case exp.Binary() if (mirrored := _MIRRORED_COMPARISONS.get(type(condition))) is not None:
            left, right = condition.this, condition.expression
            return [
                _build_comparison_box(left, type(condition), [right], table)
                or _build_comparison_box(right, mirrored, [left], table)
            ]
    return UNBOUNDED_REGION


def intersect_regions(first: Region, second: Region) -> Region:
    boxes = (_intersect_boxes(*pair) for pair in product(first, second))
    return _simplify_region([box for box in boxes if all(box.values())])


def boxes_overlap(first: Box, second: Box) -> bool:
    return all(
        next(_intersect_intervals(intervals, second[name]), None) for name, intervals in first.items() if name in second
    )


def box_contains(outer: Box, inner: Box) -> bool:
    return all(
        name in inner and tuple(_intersect_intervals(intervals, inner[name])) == inner[name]
        for name, intervals in outer.items()
    )


def compute_hull(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that contains all `boxes`."""
    names = set(boxes[0]).intersection(*boxes[1:])
    return {name: _merge_intervals(chain.from_iterable(box[name] for box in boxes)) for name in names}


def project_region(boxes: Region, columns: Iterable[str]) -> Region:
    """Return `boxes` with only the constraints on `columns`."""
    return [{name: box[name] for name in columns if name in box} for box in boxes]


def are_disjoint(boxes: Sequence[Box], column: str) -> bool:
    """Return whether no value of `column` lies in two of `boxes`."""
    if not all(column in box for box in boxes):
        return False
    intervals = sorted(interval for box in boxes for interval in box[column])
    return all(previous[1] < current[0] for previous, current in pairwise(intervals))


def decode_box(box: dict[str, Any]) -> Box:
    """Rebuild a box after deserialization has turned its tuples into lists."""
    return {name: tuple((tuple(low), tuple(high)) for low, high in intervals) for name, intervals in box.items()}


def _simplify_region(boxes: Region) -> Region:
    return boxes if len(boxes) <= _MAX_BOXES and all(boxes) else [compute_hull(boxes)]


def _intersect_boxes(first: Box, second: Box) -> Box:
    common_names = first.keys() & second.keys()
    return first | second | {name: tuple(_intersect_intervals(first[name], second[name])) for name in common_names}


def _intersect_intervals(first: IntervalSet, second: IntervalSet) -> Iterator[Interval]:
    shorter, longer = sorted((first, second), key=len)
    for low, high in shorter:
        index = bisect_left(longer, low, key=lambda interval: interval[1])
        while index < len(longer) and longer[index][0] <= high:
            yield max(low, longer[index][0]), min(high, longer[index][1])
            index += 1


def _merge_intervals(intervals: Iterable[Interval]) -> IntervalSet:
    merged: list[Interval] = []
    for low, high in sorted(intervals):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return tuple(merged)


def _build_comparison_box(node: exp.Expr, comparison: type, constants: list[exp.Expr], table: Table) -> Box:
    if not isinstance(node, exp.Column) or (column := table.get_column(node.name)) not in table.published_columns:
        return {}
    intervals = []
    for constant in constants:
        if (value_range := _get_constant_range(constant.unnest(), column.kind)) is None:
            return {}
        minimum, maximum = value_range
        is_strict = int(minimum == maximum and comparison in (exp.LT, exp.GT))
        low = _NEGATIVE_INFINITY if comparison in (exp.LT, exp.LTE) else (1, minimum, is_strict)
        intervals.append((low, _POSITIVE_INFINITY if comparison in (exp.GT, exp.GTE) else (1, maximum, -is_strict)))
    return {column.name: _merge_intervals(intervals)}


def _get_constant_range(node: exp.Expr, kind: str) -> tuple[Any, Any] | None:
    """Return the minimum and maximum value of a constant compared with a column of `kind`, or None if unknown."""
    cast = node.to.this.name if type(node) is exp.Cast else None
    inner = node.this if cast else node
    if kind == "text" and node.is_string:
        return node.name, node.name
    if kind == "boolean" and isinstance(node, exp.Boolean):
        return node.this, node.this
    with suppress(ValueError, OverflowError):
        if (
            kind in _TIME_PATTERNS
            and cast in (None, _CASTS[kind])
            and inner.is_string
            and _TIME_PATTERNS[kind].fullmatch(inner.name)
        ):
            time = wire.to_micros(datetime.fromisoformat(inner.name).replace(tzinfo=UTC))
            return time, time
        if kind in ("integer", "double") and (node.is_number or (cast == "DOUBLE" and inner.is_string)):
            number = float(inner.sql() if inner.is_number else inner.name)
            if number.is_integer() and abs(number) < _MAX_EXACT_INTEGER and (cast or len(inner.sql()) < 16):
                return number, number
            if math.isfinite(margin := abs(number) * (1 + _RELATIVE_TOLERANCE) - abs(number) + math.ulp(0)):
                return number - margin, number + margin
    return None
