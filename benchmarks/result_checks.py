"""Computes expected results in plain Python from the inserted tuples, and compares actual results with them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from benchmarks.dataset import HOST_COUNT, Row

ResultRow = Sequence[Any]
SiteTotal = tuple[str, int, float]  # site, count(*), sum(load1)


class IncorrectResultError(Exception):
    """A system lost, duplicated or altered tuples, so its timings are invalid."""


def compute_site_totals(rows: Iterable[ResultRow]) -> list[SiteTotal]:
    counts: dict[str, int] = defaultdict(int)
    sums: dict[str, float] = defaultdict(float)
    for row in rows:
        counts[row[0]] += 1
        sums[row[0]] += row[2]
    return [(site, count, sums[site]) for site, count in counts.items()]


def merge_site_totals(totals: Iterable[ResultRow]) -> list[SiteTotal]:
    """Sum the per-site totals of several tables."""
    totals_by_site: dict[str, tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for site, count, load in totals:
        totals_by_site[site] = totals_by_site[site][0] + count, totals_by_site[site][1] + load
    return [(site, *total) for site, total in totals_by_site.items()]


def get_latest_rows(rows: list[Row]) -> list[Row]:
    return rows[-HOST_COUNT:]


def check_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise IncorrectResultError(f"got {actual:,} tuples, expected {expected:,}")


def check_count_between(actual: int, minimum: int, maximum: int) -> None:
    if not minimum <= actual <= maximum:
        raise IncorrectResultError(f"got {actual:,} tuples, expected {minimum:,} to {maximum:,}")


def check_rows(actual: Iterable[ResultRow], expected: Iterable[ResultRow]) -> None:
    """Compare two results, ignoring row order. Raises `IncorrectResultError` if they differ."""
    for row, expected_row in zip_longest(sorted(map(tuple, actual)), sorted(map(tuple, expected)), fillvalue=()):
        if len(row) != len(expected_row) or not all(map(_is_equal_value, row, expected_row, strict=True)):
            raise IncorrectResultError(f"got {row or 'no row'}, expected {expected_row or 'no row'}")


def check_sequence(actual: Iterable[ResultRow], expected: Iterable[Row]) -> None:
    """Compare a replayed stream, exactly and in order."""
    for index, (row, expected_row) in enumerate(zip_longest(actual, expected, fillvalue=())):
        if tuple(row) != expected_row:
            raise IncorrectResultError(f"row {index:,} is {row or 'missing'}, expected {expected_row or 'no row'}")


def _is_equal_value(actual: Any, expected: Any) -> bool:
    if isinstance(expected, float):
        # Floating-point sums depend on the order of addition, which differs between systems.
        return math.isclose(actual, expected, rel_tol=1e-9)
    return bool(actual == expected)
