"""Interleaved timing of several functions, and Markdown table output."""

import statistics
import time
from collections.abc import Callable, Sequence


def measure_interleaved(functions: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Return each function's median duration in seconds.

    The call order rotates, so that system noise affects all equally.
    """
    durations: list[list[float]] = [[] for _ in functions]
    for repeat in range(repeats):
        for offset in range(len(functions)):
            index = (repeat + offset) % len(functions)
            start_time = time.perf_counter()
            functions[index]()
            durations[index].append(time.perf_counter() - start_time)
    return list(map(statistics.median, durations))


def print_heading(title: str, label: str, *column_titles: str) -> None:
    print(f"\n{title}\n")
    print_row(label, *column_titles)
    print("|---|" + "--:|" * len(column_titles))


def print_row(*cells: str | float) -> None:
    texts = (
        cell if isinstance(cell, str) else f"{cell:,}" if isinstance(cell, int) else f"{cell:,.2f}" for cell in cells
    )
    print(f"| {' | '.join(texts)} |", flush=True)
