"""Summaries, thresholds and Arrow scans give the results of a plain scan, which any query with a subquery gets."""

import random
from collections import Counter
from contextlib import closing
from datetime import date, time, timedelta
from itertools import product

import duckdb
import pyarrow.parquet as pq
import pytest

from rgma import PermanentError
from rgma.codec import wire
from rgma_servlet.query.store_queries import StoreQueries
from rgma_servlet.store import encodings, segment_writer, summaries, table_state, transaction
from tests.harness.grids import Sites
from tests.harness.servlets import EmbeddedServlet
from tests.http.calls import call_api

CREATE_TABLE = (
    "CREATE TABLE t (site TEXT, slot INTEGER, n INTEGER, x DOUBLE, note TEXT, is_up BOOLEAN, day DATE, hour TIME, "
    "PRIMARY KEY (site, slot)) WITH (history_retention = '9500s', latest_retention = '9500s')"
)
COLUMNS = ["site", "slot", "n", "x", "note", "is_up", "day", "hour", "RgmaTimestamp"]
# Every timestamp is a multiple of this and no retention is, so that no tuple expires between two compared queries.
TICK = timedelta(seconds=1000)

SUMMARY_QUERIES = [
    "SELECT count(*), count(1), count(n), sum(n), avg(n), min(n), max(n) FROM {t}",
    "SELECT site, count(x), sum(x), mean(x), min(X), max(t.x) FROM {t} GROUP BY site",
    "SELECT site, slot, sum(added), count(added), max(added) FROM {t} GROUP BY ALL",
    "SELECT upper(site) AS s, sum(n) AS n FROM {t} WHERE slot > 0 GROUP BY s HAVING count(*) > 3 ORDER BY n, s LIMIT 2",
    "SELECT site, slot, grouping(site, slot), count(*) FROM {t} GROUP BY ROLLUP (site, slot)",
    "SELECT count(*), sum(n), avg(x), min(x) FROM {t} WHERE slot = 99",
    "SELECT count(*) FILTER (WHERE slot = 1), avg(n) FILTER (WHERE site <> 'p'), count(DISTINCT site) FROM {t}",
    "SELECT site, min(RgmaTimestamp), max(RgmaTimestamp), max(slot) FROM {t} WHERE site IN ('p', 'q') GROUP BY 1",
    "SELECT site, count(*) / sum(count(*)) OVER () AS share FROM {t} GROUP BY site",
    "SELECT DISTINCT site FROM {t}",
    "SELECT site, count(*) FROM {t} WHERE RgmaTimestamp > $early AND RgmaTimestamp < $late GROUP BY site",
    "SELECT sum(n) FROM {t} WHERE RgmaTimestamp BETWEEN $early AND $late",
]
SIMPLE_QUERIES = [
    "SELECT * FROM {t} WHERE site = 'q'",
    "SELECT N, t.Site AS s, added FROM {t} WHERE site IN ('p', 'r', 'z') AND 'a' = note",
    "SELECT n FROM {t} WHERE site = 'p' AND site = 'q'",
    "SELECT RgmaTimestamp FROM {t} WHERE site = 'r' ORDER BY RgmaTimestamp DESC LIMIT 7",
    "SELECT n FROM {t} LIMIT 0",
]
# Each selects only what it sorts by, so that ties cannot change its result.
TOP_N_QUERIES = [
    "SELECT n, site FROM {t} ORDER BY n DESC, site LIMIT 1",
    "SELECT x, note FROM {t} ORDER BY t.x, note DESC LIMIT 3 OFFSET 2",
    "SELECT n AS x, abs(slot) FROM {t} ORDER BY x DESC NULLS LAST, slot LIMIT 40",
    "SELECT RgmaTimestamp, n FROM {t} ORDER BY RgmaTimestamp DESC, n LIMIT 9",
    "SELECT * FROM {t} ORDER BY n, site, slot, x, note, is_up, day, hour, added, RgmaTimestamp LIMIT 2",
    "SELECT n FROM {t} WHERE RgmaTimestamp > $early AND RgmaTimestamp < $late ORDER BY n LIMIT 4",
]
# Each differs from one of the above in a detail that rules out its plan.
SCANNED_QUERIES = [
    "SELECT site, sum(n) AS n FROM {t} WHERE n > 3 GROUP BY site",
    "SELECT site, count(*) FILTER (WHERE x > 1) FROM {t} GROUP BY site",
    "SELECT site, count(DISTINCT n), count(*) FROM {t} GROUP BY site",
    "SELECT sum(slot), count(site) FROM {t}",
    "SELECT sum(n + 1) FROM {t}",
    "SELECT max(note) FROM {t}",
    "SELECT DISTINCT site, count(slot) OVER (PARTITION BY site) FROM {t}",
    "SELECT RgmaTimestamp, count(*) FROM {t} GROUP BY 1",
    "SELECT count(*) FROM {t} WHERE RgmaTimestamp > $early OR site = 'p'",
    "SELECT count(*) FROM {t} WHERE RgmaTimestamp NOT BETWEEN $early AND $late",
    "SELECT count(*), 1 AS RgmaRows FROM {t} WHERE RgmaRows = 1",
    "SELECT n FROM {t} WHERE site NOT IN ('p')",
    "SELECT n FROM {t} WHERE slot = '01'",
    "SELECT note AS RgmaTimestamp FROM {t} ORDER BY RgmaTimestamp LIMIT 3",
    "SELECT RgmaTimestamp FROM {t} ORDER BY RgmaTimestamp LIMIT 3 OFFSET 20 + 20",
    "SELECT n FROM {t} ORDER BY n NULLS FIRST LIMIT 3",
    "SELECT n FROM {t} WHERE n < 4 ORDER BY n DESC LIMIT 3",
    "SELECT n FROM {t} ORDER BY n DESC LIMIT 10 PERCENT",
    "SELECT DISTINCT n FROM {t} ORDER BY n LIMIT 3",
    "SELECT -n AS n FROM {t} ORDER BY n LIMIT 3",
    "SELECT * REPLACE (-n AS n) FROM {t} ORDER BY n, site, slot, x, note, is_up, day, hour, added, 9 LIMIT 2",
    "SELECT n, count(*) OVER () FROM {t} ORDER BY n LIMIT 3",
    "SELECT n, unnest(string_split(note, 'b')) AS part FROM {t} ORDER BY n, part LIMIT 3",
    "SELECT added FROM {t} ORDER BY added LIMIT 100000",
]


@pytest.fixture
def plans(monkeypatch):
    """Makes tiny segments have summaries and several row groups. Counts the queries that each plan answers."""
    for module, name, value in (
        (segment_writer, "MIN_SORTED_ROWS", 12),
        (encodings, "_MIN_SAMPLED_ROWS", 12),
        (segment_writer, "_ROW_GROUP_ROWS", 32),
        (encodings, "_PAGE_ROWS", 5),
        (summaries, "_MIN_RUN_ROWS", 2),
        (summaries, "_MIN_SUMMARIZED_ROWS", 20),
    ):
        monkeypatch.setattr(module, name, value)
    counts = Counter()

    def count_results(name, method):
        def call_method(*arguments):
            result = method(*arguments)
            counts[name] += result is not None
            return result

        monkeypatch.setattr(StoreQueries, method.__name__, call_method)

    count_results("summary", StoreQueries.read_summaries)
    count_results("threshold", StoreQueries.build_threshold_condition)
    count_results("arrow", StoreQueries.select_rows)
    return counts


def flush_tails(servlet):
    servlet.run_jobs("apply")
    for stored_table in servlet.servlet.storage.store.list_tables():
        stored_table.flush()


def compare_with_scan(query, template, table="t", params=None, **bounds):
    actual, expected = (
        query(template.format(t=f"{source} AS t"), params or {}, **bounds) for source in (table, f"(FROM {table})")
    )
    assert actual.to_arrow().schema == expected.to_arrow().schema, template
    arrange = list if "ORDER BY" in template else Counter
    assert arrange(actual) == arrange(expected), template


def create_summarized_table(servlet, values=range(100)):
    grid = servlet.connect()
    grid.execute("CREATE TABLE t (site TEXT PRIMARY KEY, n INTEGER)")
    with grid.producer() as producer:
        producer.declare_table("t")
        producer.insert("t", [("pq"[index % 2], value) for index, value in enumerate(values)])
    flush_tails(servlet)
    return grid


@pytest.mark.parametrize("seed", range(2))
def test_plans_match_scan(start_embedded, plans, seed):
    rng, servlet = random.Random(seed), start_embedded()
    grid, storage = servlet.connect(), servlet.servlet.storage
    grid.execute(CREATE_TABLE)
    now, columns = wire.from_micros(servlet.clock.now()), list(COLUMNS)
    producers = [grid.producer(termination_interval=86400) for _ in range(2)]
    producers[0].declare_table("t")
    producers[1].declare_table("t", history_retention=2500, latest_retention=2500)

    def generate_row():
        # The doubles are multiples of 1/4, so that their sums are exact in any order.
        values = [rng.randint(-5, 9), rng.randint(-9, 9) / 4, rng.choice("ab"), True, date(2020, 1, 2), time(3, 4)]
        values = [value if rng.random() < 0.8 else None for value in values]
        row = rng.choice("pqr"), rng.randrange(2), *values, now - TICK * rng.randrange(2), rng.randrange(9)
        return row[: len(columns)]

    def insert_rows():
        producers[rng.random() < 0.2].insert("t", [generate_row() for _ in range(rng.randint(1, 120))], columns=columns)

    def compact_segments():
        for stored_table in storage.store.list_tables():
            storage.compactor.compact_relation(stored_table, "history", min_input_count=2)

    for step in range(13):
        if step == 2:
            grid.execute("ALTER TABLE t ADD COLUMN added INTEGER")
            columns.append("added")
        insert_rows()
        flush_tails(servlet)
        servlet.clock.advance(TICK.total_seconds())
        now += TICK
        rng.choice([insert_rows, insert_rows, compact_segments, lambda: servlet.run_jobs("apply", "retention")])()
        if step % 6 == 5:
            grid.execute("DELETE FROM t WHERE n = 3 AND RgmaTimestamp = ?", [now - TICK * 3])
        if step % 5 == 2:
            params = {"early": now - TICK * rng.randint(3, 9), "late": now - TICK * rng.randint(0, 2)}
            for template in SUMMARY_QUERIES + SIMPLE_QUERIES + TOP_N_QUERIES + SCANNED_QUERIES:
                bounds = rng.choice([{}, {}, {"since": params["early"]}, {"until": params["late"]}])
                compare_with_scan(grid.history, template, params=params, **bounds)
            for template in SIMPLE_QUERIES + TOP_N_QUERIES + SUMMARY_QUERIES[:3]:
                compare_with_scan(grid.latest, template, params=params)
    assert plans["summary"] >= len(SUMMARY_QUERIES)
    assert plans["threshold"] >= len(TOP_N_QUERIES)
    assert plans["arrow"] >= 3 * len(SIMPLE_QUERIES)


def test_each_query_gets_its_plan(start_embedded, plans):
    servlet = start_embedded()
    grid, now = servlet.connect(), wire.from_micros(servlet.clock.now())
    grid.execute(CREATE_TABLE)
    grid.execute("ALTER TABLE t ADD COLUMN added INTEGER")
    with grid.producer() as producer:
        producer.declare_table("t")
        producer.insert("t", [("pqr"[n % 3], 1, n, n / 4, "a") for n in range(60)], columns=COLUMNS[:5])
    flush_tails(servlet)
    for plan, templates in (
        ("summary", SUMMARY_QUERIES),
        ("arrow", SIMPLE_QUERIES),
        ("threshold", TOP_N_QUERIES),
        (None, SCANNED_QUERIES),
    ):
        for template in templates:
            plans.clear()
            compare_with_scan(grid.history, template, params={"early": now - TICK, "late": now + TICK})
            assert list(+plans) == ([plan] if plan else []), template


@pytest.fixture
def uncached_servlet(start_embedded, plans, monkeypatch):
    """Its latest tuples are read from segments, because no relation stays in memory."""
    for module in (table_state, transaction):
        monkeypatch.setattr(module, "MAX_CACHED_BYTES", 0)
    return start_embedded()


def test_latest_of_one_key_across_segments(uncached_servlet, plans):
    servlet = uncached_servlet
    grid = servlet.connect()
    grid.execute("CREATE TABLE t (host TEXT PRIMARY KEY, state TEXT)")
    with grid.producer() as producer:
        producer.declare_table("t")
        for hosts, state in (("pqrs", "old"), ("pq", "new")):
            producer.insert("t", [(host, state) for host in hosts])
            flush_tails(servlet)
    grid.execute("DELETE FROM t WHERE host = 'r'")
    sql = "SELECT host, state FROM t WHERE host IN ('p', 'r', 's')"
    assert sorted(grid.latest(sql)) == [("p", "new"), ("s", "old")]
    assert list(grid.latest(f"{sql} AND state = 'old'")) == [("s", "old")]
    assert plans["arrow"] == 2


@pytest.mark.parametrize("removal", ["delete", "table_retention", "producer_retention", "time_bound"])
def test_threshold_ignores_excluded_rows(start_embedded, plans, removal):
    servlet = start_embedded()
    grid, now = servlet.connect(), wire.from_micros(servlet.clock.now())
    grid.execute("CREATE TABLE t (n INTEGER) WITH (history_retention = '9500s')")
    with grid.producer(termination_interval=86400) as producer:
        producer.declare_table("t", history_retention=5500 if removal == "producer_retention" else None)
        # The first segment keeps its small values, and loses its large ones.
        old_time = now - TICK * (9 if removal == "table_retention" else 5)
        for rows in ([(n, old_time if n >= 100 else now) for n in range(0, 200, 2)], [(n, now) for n in range(64)]):
            producer.insert("t", rows, columns=["n", "RgmaTimestamp"])
            flush_tails(servlet)
        producer.insert("t", [(97,), (None,), (98,)])
    if removal == "delete":
        grid.execute("DELETE FROM t WHERE n >= 100")
    servlet.clock.advance(TICK.total_seconds())
    since = now - TICK if removal == "time_bound" else None
    assert [n for (n,) in grid.history("SELECT n FROM t ORDER BY n DESC LIMIT 4", since=since)] == [98, 98, 97, 96]
    assert plans["threshold"] == 1


def test_key_search_in_sorted_segments(uncached_servlet, plans):
    servlet = uncached_servlet
    grid = servlet.connect()
    grid.execute("CREATE TABLE t (site TEXT, host TEXT, n INTEGER, PRIMARY KEY (site, host))")
    sites, hosts = ["", "Z", "a", "\uff5e", "\U0001f600"], [f"h{number}" for number in range(11)]
    rows = [(site, host, n) for n, (host, site) in enumerate(product(hosts, sites))]
    with grid.producer() as producer:
        producer.declare_table("t")
        for vector in (rows, rows[::-7]):  # The second segment is too small to be sorted.
            producer.insert("t", vector)
            flush_tails(servlet)
    for site, host, n in rows:
        assert list(grid.latest("SELECT n FROM t WHERE host = ? AND site = ?", [host, site])) == [(n,)]
    for condition in ("site IN ('', 'a') AND host IN ('h1', 'h9')", "host = 'h10'", "site = 'Z'", "site = 'b'"):
        compare_with_scan(grid.history, f"SELECT * FROM {{t}} WHERE {condition}")
    assert plans["arrow"] == len(rows) + 4


def test_sum_beyond_64_bits_is_exact(start_embedded, plans):
    grid = create_summarized_table(start_embedded(), [2**62] * 100)
    assert grid.history("SELECT sum(n) FROM t")[0][0] == 100 * 2**62
    assert not plans["summary"]
    assert grid.history("SELECT max(n), count(n) FROM t")[0] == (2**62, 100)
    assert plans["summary"] == 1


def test_tags_are_dimensions(start_embedded, plans):
    servlet = start_embedded()
    lines = [f"cpu,host=h{n % 4}{',rack=a' * (n % 4 < 2)} idle={n} {n + 1}000000000" for n in range(80)]
    assert call_api(servlet, "POST", "/write", "\n".join(lines).encode()).status == 204
    flush_tails(servlet)
    compare_with_scan(servlet.connect().history, "SELECT rack, avg(idle) FROM {t} WHERE host <> 'h0' GROUP BY 1", "cpu")
    assert plans["summary"] == 1


def test_views_and_row_rules_hold(start_embedded, plans):
    servlet = start_embedded()
    grid = create_summarized_table(servlet)
    grid.execute("CREATE VIEW sites AS SELECT site FROM t")
    assert sorted(grid.history("SELECT site, count(*) FROM sites GROUP BY site")) == [("p", 50), ("q", 50)]
    assert plans["summary"] == 1
    with pytest.raises(PermanentError, match="no column n"):
        grid.history("SELECT sum(n) FROM sites")
    grid.execute("GRANT SELECT ON t TO alice WHERE n < 3")
    alice = servlet.connect(token=grid.create_token("alice")["token"])
    assert sorted(alice.history("SELECT site, count(*) FROM t GROUP BY site")) == [("p", 2), ("q", 1)]
    assert list(alice.history("SELECT n FROM t WHERE site = 'q'")) == [(1,)]


def test_fragment_of_distributed_query_reads_summaries(tmp_path, plans):
    with closing(Sites(tmp_path, "CERN", "RAL", kind=EmbeddedServlet)) as sites:
        create_summarized_table(sites["CERN"])
        sites["RAL"].run_jobs()
        result = sites.get_connection("RAL").history("SELECT site, avg(n) FROM t GROUP BY site ORDER BY site")
        assert list(result) == [("p", 49), ("q", 50)]
    assert plans["summary"] == 1


def test_other_readers_ignore_summary(start_embedded, plans):
    servlet = start_embedded()
    create_summarized_table(servlet)
    store = servlet.servlet.storage.store
    (segment,) = (
        segment
        for stored_table in store.list_tables()
        for segment in stored_table.committed.segments.get("history", ())
        if segment.summary_range
    )
    path = store.segment_files.directory / segment.name
    assert sorted(pq.read_table(path)["n"].to_pylist()) == list(range(100))
    assert duckdb.read_parquet(str(path)).sum("n").fetchall() == [(4950,)]


@pytest.mark.parametrize("name", ['it\'s "a", b=c', "a*[b]?{c}\\d"])
def test_data_directory_with_special_characters(request, plans, tmp_path, name):
    servlet = EmbeddedServlet(tmp_path / name)
    request.addfinalizer(servlet.close)
    grid = create_summarized_table(servlet)
    compare_with_scan(grid.history, "SELECT site, sum(n) FROM {t} GROUP BY site")
    compare_with_scan(grid.history, "SELECT * FROM {t} WHERE site = 'p'")
    with pytest.raises(PermanentError) as error:
        grid.history("SELECT CAST(site AS INTEGER) FROM t WHERE n > 0")
    assert str(tmp_path) not in f"{error.value} {list(grid.history('EXPLAIN SELECT * FROM t'))}"
