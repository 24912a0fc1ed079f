"""The queries, and the speed that each must reach relative to its peers."""

from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from benchmarks.dataset import COLUMN_LIST, TABLE, VALUE_LIST
from benchmarks.queries.history import END_TIME, TIMESTAMP

RGMA, BASELINE, CLICKHOUSE, INFLUXDB = "rgma", "baseline", "clickhouse", "influxdb"
TINY_TABLE, MANY_KEYS_TABLE, LIVE_TABLE = "tiny_sample", "many_keys_sample", "live_sample"
_SCAN_TARGET = frozendict({BASELINE: 1 / 1.5})
_RECENT = f"{TIMESTAMP} >= '{END_TIME - timedelta(minutes=5):%F %T}'"


class Case(NamedTuple):
    """In the statements, {site} and {host} stand for a key that differs in each run."""

    sql: str
    # The minimum speed ratio, by peer.
    targets: Mapping[str, float] = _SCAN_TARGET
    query_type: str = "history"
    # The statements of the peers that are not R-GMA. An empty one is the same as `sql`.
    peer_sql: Mapping[str, str] = frozendict({CLICKHOUSE: ""})
    # Whether every system must return the same rows, and not only as many.
    is_deterministic: bool = True
    has_concurrent_inserts: bool = False


def _define_host_history(targets: Mapping[str, float]) -> Case:
    suffix = f"{VALUE_LIST} FROM {TABLE} WHERE site = '{{site}}' AND host = '{{host}}'"
    return Case(f"SELECT {TIMESTAMP}, {suffix}", targets, peer_sql={INFLUXDB: f"SELECT {suffix}", CLICKHOUSE: ""})


CASES = {
    "group-by-site": Case(f"SELECT site, count(*), sum(load1) FROM {TABLE} GROUP BY site", {CLICKHOUSE: 2}),
    "group-by-host": Case(f"SELECT site, host, avg(load1), max(jobs) FROM {TABLE} GROUP BY ALL", {CLICKHOUSE: 2}),
    "host-history": _define_host_history({INFLUXDB: 1}),
    "live-latest": Case(
        f"SELECT {COLUMN_LIST} FROM {LIVE_TABLE}", {BASELINE: 2}, "latest", {}, False, has_concurrent_inserts=True
    ),
    "filtered-group-by": Case(f"SELECT host, avg(load1) FROM {TABLE} WHERE cpu_percent > 50 GROUP BY host"),
    "time-buckets": Case(f"SELECT date_trunc('hour', {TIMESTAMP}) AS hour, avg(load1) FROM {TABLE} GROUP BY hour"),
    "last-five-minutes": Case(f"SELECT site, count(*), avg(load1) FROM {TABLE} WHERE {_RECENT} GROUP BY site"),
    "host-aggregate": Case(f"SELECT median(load1) FROM {TABLE} WHERE host = '{{host}}'", peer_sql={}),
    "top-n": Case(f"SELECT host, load1 FROM {TABLE} ORDER BY load1 DESC, host LIMIT 10"),
    "distinct": Case(f"SELECT DISTINCT jobs FROM {TABLE}"),
    "text-search": Case(f"SELECT count(*), max(load1) FROM {TABLE} WHERE host LIKE '%23.site%' AND jobs > 3"),
    "limit": Case(f"SELECT * FROM {TABLE} LIMIT 100", is_deterministic=False),
    "select-all": Case(f"SELECT * FROM {TABLE} LIMIT 100000", peer_sql={}, is_deterministic=False),
    "tiny-table": Case(f"SELECT site, max(load1) FROM {TINY_TABLE} GROUP BY site", peer_sql={}),
    "million-keys": Case(
        f"SELECT site, avg(load1) FROM {MANY_KEYS_TABLE} GROUP BY site", query_type="latest", peer_sql={}
    ),
    "one-of-million-keys": Case(
        f"SELECT * FROM {MANY_KEYS_TABLE} WHERE site = '{{site}}' AND host = '0.{{host}}'",
        query_type="latest",
        peer_sql={},
    ),
}
