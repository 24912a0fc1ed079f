"""The demo's queries, and the formatting of their results."""

import time
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from rich.text import Text

import rgma
from rgma_cli.demo.sites import SITES

HISTORY_SECONDS = 40

_OVERLOAD_SQL = "SELECT * FROM HostLoad WHERE load1 > cores"
_EXPIRED_PRODUCER_SQL = "SELECT * FROM RgmaProducers WHERE state = 'expired'"
_LOAD_SQL = "SELECT site, count(*), avg(load1), max(RgmaTimestamp) FROM HostLoad GROUP BY 1"
_JOB_SQL = "SELECT state, count(*) FROM JobStatus GROUP BY 1"
_TREND_SQL = "SELECT site, floor(epoch(RgmaTimestamp)), avg(load1) FROM HostLoad GROUP BY 1, 2"
_MAX_CHART_LOAD = 14


class QueryPanel(NamedTuple):
    query_type: str
    title: str
    sql: str
    lines: list[Text]


class DemoQueries:
    def __init__(self, grid: rgma.Grid, site: str, chart_characters: str) -> None:
        """`grid` is a connection to `site`. `chart_characters` are the chart's levels, from low to high."""
        self._grid = grid
        self._site = site
        self._chart_characters = chart_characters
        self._missing_sites: list[str] = []
        self.has_seen_expiry = False
        self._overload_consumer = grid.continuous(_OVERLOAD_SQL)
        self._expiry_consumer = grid.continuous(_EXPIRED_PRODUCER_SQL)

    def poll_events(self) -> list[QueryPanel]:
        """Return the rows that the continuous queries have delivered since the last call."""
        overloads = [
            _format_event(
                row.RgmaTimestamp, f"{row.site:7}{row.host} has load {row.load1} on {row.cores} cores", "yellow"
            )
            for row in self._overload_consumer.pop(timeout=0)
        ]
        expiries = [
            _format_event(row.RgmaTimestamp, f"{row.name:7}sends no heartbeats: producer {row.state}", "bold red")
            for row in self._expiry_consumer.pop(timeout=0)
        ]
        self.has_seen_expiry |= bool(expiries)
        return [
            QueryPanel("continuous", "Which hosts are overloaded?", _OVERLOAD_SQL, overloads),
            QueryPanel("continuous", "Has a producer expired?", _EXPIRED_PRODUCER_SQL, expiries),
        ]

    def run_queries(self) -> list[QueryPanel]:
        return [self._query_loads(), self._query_jobs(), self._query_trends()]

    def format_site_status(self) -> Text:
        """Return a line that shows which sites responded in the last `run_queries` call."""
        statuses = [
            Text(f"{site} is down", "bold red") if site in self._missing_sites else Text(f"{site} is up", "green")
            for site in sorted(SITES)
        ]
        return Text.assemble((f"Queried at {self._site}: ", "bold"), Text(", ").join(statuses))

    def _query_loads(self) -> QueryPanel:
        lines, result = [], self._grid.latest(_LOAD_SQL, allow_partial=True)
        self._missing_sites = result.missing
        for site, host_count, load, timestamp in sorted(result):
            age = (datetime.now(UTC) - timestamp).total_seconds()
            bar = self._chart_characters[-2] * round(2 * min(load, _MAX_CHART_LOAD))
            summary = f"{site:7}{host_count:4} hosts, load {load:4.1f} "
            lines.append(Text.assemble(summary, (f"{bar:29}", "green"), (f"{age:.0f}s ago", "red" if age > 2 else "")))
        lines += [Text(f"{site:7}is missing from these results", "red") for site in result.missing]
        return QueryPanel("latest", "How busy is each site now?", _LOAD_SQL, lines)

    def _query_jobs(self) -> QueryPanel:
        result = self._grid.latest(_JOB_SQL, allow_partial=True)
        counts = ", ".join(f"{count} {state}" for state, count in sorted(result))
        return QueryPanel("latest", "How many jobs are in each state?", _JOB_SQL, [Text(counts)])

    def _query_trends(self) -> QueryPanel:
        charts: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for site, second, load in self._grid.history(_TREND_SQL, since=HISTORY_SECONDS, allow_partial=True):
            level = int(min(load / _MAX_CHART_LOAD, 0.99) * len(self._chart_characters))
            charts[site][int(second)] = self._chart_characters[level]
        now = int(time.time())
        seconds = range(now - HISTORY_SECONDS + 1, now + 1)
        lines = [
            Text.assemble(f"{site:7}", ("".join(chart.get(second, " ") for second in seconds), "blue"))
            for site, chart in sorted(charts.items())
        ]
        return QueryPanel("history", f"What was the load in the last {HISTORY_SECONDS} seconds?", _TREND_SQL, lines)


def _format_event(timestamp: datetime, description: str, style: str) -> Text:
    return Text.assemble((f"{timestamp:%T}  ", "dim"), (description, style))
