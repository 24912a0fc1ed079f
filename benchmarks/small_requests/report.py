"""Formats results as table rows. A row maps column headings to cells."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import groupby

from benchmarks.measurements import MIB
from benchmarks.report import format_table
from benchmarks.small_requests.load import LoadResult
from benchmarks.systems import RGMA

SYSTEM_TITLES = {RGMA: "R-GMA", "influxdb": "InfluxDB"}

TableRow = dict[str, str]


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}" if seconds < 0.01 else f"{seconds * 1000:,.1f}"


def format_comparison(workload: str, connection_count: int, results: Mapping[str, LoadResult]) -> TableRow:
    """Format the results of one or both systems. Cells with a value per system are in the order of `results`."""
    loads = results.values()
    row = {"Workload": workload, "Connections": str(connection_count)}
    row |= {f"{SYSTEM_TITLES[name]}, requests/s": f"{load.rate:,.0f}" for name, load in results.items()}
    if len(results) == len(SYSTEM_TITLES):
        row["Ratio"] = f"{results[RGMA].rate / results['influxdb'].rate:.2f}x"
    row["p99, ms"] = " / ".join(
        format_milliseconds(statistics.median(result.p99_seconds for result in load.rounds)) for load in loads
    )
    row["CPU per request, µs"] = " / ".join(f"{load.cpu_seconds / load.request_count * 1e6:,.0f}" for load in loads)
    row["Peak RSS, MiB"] = " / ".join(f"{load.peak_rss_bytes / MIB:,.0f}" for load in loads)
    if any(query_counts := [sum(result.query_count for result in load.rounds) for load in loads]):
        row["Queries"] = " / ".join(f"{count:,}" for count in query_counts)
    if any(len(load.rounds[0].interval_rates) > 1 for load in loads):
        row["Requests/s in each 10 s"] = " / ".join(
            " ".join(f"{rate:,.0f}" for rate in load.rounds[0].interval_rates) for load in loads
        )
    return row


def format_tables(rows: Sequence[TableRow]) -> str:
    """Format one Markdown table for each sequence of rows that have the same headings."""
    return "\n\n".join(
        format_table(headings, [list(row.values()) for row in group]) for headings, group in groupby(rows, list)
    )
