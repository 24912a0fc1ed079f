"""Encoder for the line protocol, which both InfluxDB and VictoriaMetrics accept."""

import time

from benchmarks.dataset import HOST_COUNT, TABLE, Row, split_into_vectors


class LineEncoder:
    """Encodes rows with millisecond timestamps, the highest precision that VictoriaMetrics stores.

    Points with the same series and timestamp may be deduplicated, so the timestamp advances by at least one millisecond
    wherever a host can repeat, within a vector or between vectors.
    """

    def __init__(self) -> None:
        self.last_timestamp_ms = 0

    def encode(self, vector: list[Row]) -> bytes:
        return "".join(map(self._encode_distinct_hosts, split_into_vectors(vector, HOST_COUNT))).encode()

    def encode_with_current_time(self, rows: list[Row]) -> bytes:
        """Encode rows of distinct hosts with a nanosecond timestamp, so that publishers need no coordination."""
        return format_lines(rows, f" {time.time_ns()}").encode()

    def _encode_distinct_hosts(self, rows: list[Row]) -> str:
        self.last_timestamp_ms = max(time.time_ns() // 1_000_000, self.last_timestamp_ms + 1)
        return format_lines(rows, f" {self.last_timestamp_ms}")


def format_lines(rows: list[Row], suffix: str = "", measurement: str = TABLE) -> str:
    """Format one line per row. `suffix` is empty, or a space and a timestamp."""
    line_end = f"{suffix}\n"
    # Tags are in key order, as InfluxDB advises for speed.
    lines = [
        f"{measurement},host={host},site={site} load1={load1},cpu_percent={cpu},free_mb={free_mb}i,jobs={jobs}i"
        for site, host, load1, cpu, free_mb, jobs in rows
    ]
    return line_end.join(lines) + line_end
