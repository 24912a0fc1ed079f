"""Variants of the seeded dataset. Each keeps the first six columns, so the same totals verify all of them."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import cycle
from typing import Any

from benchmarks.dataset import TABLE, Row

ShapedRow = tuple[Any, ...]

_KEY_COUNT = 1_000_000
# The extra columns repeat with this period, which exceeds every store's compression block size.
_VARIANT_COUNT = 130_003


@dataclass(frozen=True)
class Shape:
    reshape: Callable[[Iterable[Row]], Iterable[ShapedRow]] = iter
    # The columns after the first six, with their Python types.
    extra_columns: Mapping[str, type] = field(default_factory=dict)
    has_nulls: bool = False
    # Whether the last value of each row is its timestamp.
    has_timestamp: bool = False
    table_count: int = 1

    @property
    def tables(self) -> list[str]:
        return [f"{TABLE}_{index}" for index in range(self.table_count)]


def _create_row_extender(
    generate_extra_values: Callable[[random.Random], ShapedRow],
) -> Callable[[Iterable[Row]], Iterator[ShapedRow]]:
    def extend_rows(rows: Iterable[Row]) -> Iterator[ShapedRow]:
        rng = random.Random(1)
        return map(tuple.__add__, rows, cycle(generate_extra_values(rng) for _ in range(_VARIANT_COUNT)))

    return extend_rows


def _generate_metrics(rng: random.Random, count: int) -> list[float | int]:
    return [int(value) if index % 2 else int(value) / 100 for index in range(count) for value in [rng.random() * 1e4]]


def _build_metric_columns(count: int) -> dict[str, type]:
    return {f"metric{index}": int if index % 2 else float for index in range(count)}


def _generate_sparse_metrics(rng: random.Random) -> ShapedRow:
    return tuple(value if rng.random() < 0.2 else None for value in _generate_metrics(rng, 10))


def _generate_message(rng: random.Random) -> ShapedRow:
    return (f"job {rng.randbytes(100).hex()} left the queue at Zürich: " * 4,)


def _generate_timestamp(rng: random.Random) -> ShapedRow:
    return (datetime.now(UTC) - timedelta(days=rng.random()),)


def _assign_distinct_keys(rows: Iterable[Row]) -> Iterator[ShapedRow]:
    return ((row[0], f"job{index % _KEY_COUNT:07}.example.org", *row[2:]) for index, row in enumerate(rows))


WIDE = Shape(_create_row_extender(lambda rng: tuple(_generate_metrics(rng, 34))), _build_metric_columns(34))
LONG_TEXT = Shape(_create_row_extender(_generate_message), {"message": str})
MANY_NULLS = Shape(_create_row_extender(_generate_sparse_metrics), _build_metric_columns(10), has_nulls=True)
MANY_KEYS = Shape(_assign_distinct_keys)
SHUFFLED = Shape(_create_row_extender(_generate_timestamp), has_timestamp=True)
MANY_TABLES = Shape(table_count=200)
