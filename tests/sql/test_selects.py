"""History and latest queries have DuckDB's semantics."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest

import rgma
from rgma_servlet.sql import allowlist

START = datetime(2024, 2, 29, 23, 0, 0, 123456, UTC)
LOADS = [
    (
        f"wn{i % 5}",
        ["RAL", "Zü rich", None][i % 3],
        None if i == 7 else i * 1.5 - 9,
        i - 4,
        START + timedelta(minutes=7 * i),
    )
    for i in range(20)
]
HOSTS = [("wn0", 8, date(2020, 1, 31), START), ("wn1", None, None, START), ("wn9", 4, date(2024, 2, 29), START)]

QUERIES = """
SELECT * FROM loads
FROM loads WHERE v > 0
(SELECT DISTINCT site FROM loads)
SELECT DISTINCT ON (host) host, v FROM loads ORDER BY host, n DESC
SELECT * EXCLUDE (site) REPLACE (v * 2 AS v) FROM loads
SELECT * FROM loads JOIN hosts USING (host)
SELECT * FROM loads NATURAL JOIN hosts
SELECT h.*, l.v FROM hosts h LEFT JOIN loads l ON l.host = h.host AND v > 3
SELECT * FROM loads FULL JOIN hosts USING (host)
SELECT * FROM (loads l RIGHT JOIN hosts h USING (host))
SELECT a.n, b.n FROM loads a, loads b WHERE a.n = b.n + 5
SELECT host FROM hosts ANTI JOIN loads USING (host)
SELECT a.n, b.n FROM loads a ASOF JOIN loads b ON a.host = b.host AND a.RgmaTimestamp > b.RgmaTimestamp
SELECT host, m FROM hosts, LATERAL (SELECT max(v) AS m FROM loads WHERE loads.host = hosts.host)
SELECT x, y FROM hosts AS h(x, y)
SELECT n FROM loads JOIN (VALUES ('wn1'), ('wn2')) AS selected(host) USING (host)
SELECT site, avg(v) AS mean FROM loads GROUP BY site HAVING count(v) > 6 ORDER BY mean
SELECT site, host, sum(n), grouping(site, host) FROM loads GROUP BY ROLLUP (site, host)
SELECT site, count(*) FROM loads GROUP BY GROUPING SETS ((site), ())
SELECT site, count(*) FILTER (WHERE v > 0) FROM loads GROUP BY ALL ORDER BY ALL
SELECT v FROM loads ORDER BY v
SELECT v FROM loads ORDER BY v DESC
SELECT v FROM loads ORDER BY v NULLS FIRST LIMIT 3 OFFSET 1
SELECT n FROM loads ORDER BY 1 DESC FETCH FIRST 2 ROWS ONLY
SELECT v * 2 AS twice, twice + 1 FROM loads WHERE twice > 4
SELECT host FROM hosts WHERE host NOT IN (SELECT host FROM loads) OR EXISTS (FROM loads WHERE n = cores)
SELECT (SELECT max(n) FROM loads), cores > ALL (SELECT 5), cores = ANY (SELECT n FROM loads) FROM hosts
SELECT host FROM loads UNION SELECT host FROM hosts ORDER BY host
(SELECT n + 1 FROM loads ORDER BY n LIMIT 2) UNION ALL (SELECT cores FROM hosts)
SELECT host FROM loads EXCEPT SELECT 'wn2' UNION SELECT host FROM hosts INTERSECT SELECT 'wn9'
SELECT host, v FROM loads UNION ALL BY NAME SELECT cores, host FROM hosts
WITH busy AS (FROM loads WHERE v > 0), named(h) AS (SELECT host FROM busy) SELECT h, count(*) FROM named GROUP BY h
WITH loads AS (SELECT n + 1 AS n FROM loads) SELECT loads.n FROM loads
WITH a AS (SELECT 1 AS x) SELECT * FROM a, (WITH a AS (SELECT x + 1 AS y FROM a) FROM a)
WITH a AS (SELECT host FROM hosts) SELECT * FROM a UNION ALL SELECT * FROM a
WITH RECURSIVE up(i) AS (SELECT min(n) FROM loads UNION ALL SELECT i + 1 FROM up WHERE i < 3) FROM up
SELECT host, v FROM loads QUALIFY row_number() OVER (PARTITION BY host ORDER BY RgmaTimestamp DESC) = 1
SELECT sum(v) OVER w, lag(v, 1, 0) OVER w, ntile(3) OVER w FROM loads WINDOW w AS (PARTITION BY host ORDER BY n)
SELECT avg(v) OVER (ORDER BY RgmaTimestamp RANGE BETWEEN INTERVAL 20 MINUTES PRECEDING AND CURRENT ROW) FROM loads
SELECT last_value(v IGNORE NULLS) OVER (ORDER BY n), lag(v IGNORE NULLS) OVER (ORDER BY n) FROM loads
SELECT n, rank() OVER (ORDER BY v DESC), sum(n) OVER (ORDER BY n ROWS 2 PRECEDING) FROM loads
SELECT time_bucket(INTERVAL '30 minutes', RgmaTimestamp) AS slot, max(v) FROM loads GROUP BY slot
SELECT unnest(string_split(site, ' ')) FROM loads
"""
AGGREGATES = """
count(); count(DISTINCT site); count(DISTINCT (site, host)); count_if(v > 0); sum(n); avg(n); median(v); max(n, 2)
quantile_cont(v, 0.95); quantile_disc(v, [0.1, 0.9]); percentile_cont(0.9) WITHIN GROUP (ORDER BY v)
percentile_disc(0.2) WITHIN GROUP (ORDER BY v DESC); arg_max(host, v); min_by(host, v); first(v ORDER BY n DESC)
string_agg(DISTINCT host, '|' ORDER BY host); list(site ORDER BY n); bool_and(v > 0); round(stddev(v), 6)
round(regr_slope(v, epoch(RgmaTimestamp)), 9); max(RgmaTimestamp) - min(RgmaTimestamp); any_value(n ORDER BY n)
"""
EXPRESSIONS = """
7 / 2; n // 2; n % 3; - -n; n - -1; -2 ** 2; 2 * n ^ 2; n + 5 % 2; n | 1 & 2; host || n + 1; 0.1 + 0.2; 1e3
v > 1 IS NULL; v > 1 IS NOT NULL; n = 3 IS NOT TRUE; v IS NOT NULL = FALSE; TRUE = n NOT IN (3); NOT v IS NULL
v NOT IN (3, NULL) IS NULL; v NOT BETWEEN 1 AND 4 IS NULL; v IS DISTINCT FROM 3; NOT n > 1 AND v > 1 OR site = 'RAL'
site LIKE 'r%'; site NOT ILIKE 'r%'; site LIKE 'R!%' ESCAPE '!'; site ~ 'R.L'; site GLOB 'Z*'; 'C:\\' || 'it''s'
CASE WHEN v > 0 THEN 'up' WHEN v < 0 THEN 'down' END; CASE n WHEN 1 THEN 2 ELSE 3 END; if(v > 0, 1, 2)
coalesce(site, host); ifnull(v, 0); nullif(n, 1); greatest(v, n); (n, host) = (1, 'wn0'); TRY_CAST(site AS INT)
log(100); log(2, 8); ln(2); pow(n, 2); mod(n, 2); ceil(v); round(v); round(v / 7, 2); CAST(v AS INT); n::TEXT
concat(site, n); concat_ws('-', site, n); length(site); substr(site, 2); substring(site FROM 2 FOR 1); upper(site)
position('A' IN site); trim(BOTH 'R' FROM site); left(site, -1); lpad(host, 5, '0'); split_part(site, ' ', 2)
regexp_extract(host, '([a-z]+)([0-9])', 2); regexp_replace(site, '[A-Z]', '_', 'g'); printf('%05.1f', v)
date_trunc('hour', RgmaTimestamp); extract(dow FROM RgmaTimestamp); date_part('minute', RgmaTimestamp)
date(RgmaTimestamp); date_add(DATE '2024-02-28', 2); date_add(RgmaTimestamp, INTERVAL 1 MONTH)
date_diff('day', DATE '2024-01-01', RgmaTimestamp); RgmaTimestamp - INTERVAL '1 hour 30 minutes'
RgmaTimestamp + INTERVAL (n) MINUTE; RgmaTimestamp + to_seconds(n); epoch(RgmaTimestamp); to_timestamp(n)
epoch_ms(RgmaTimestamp); strftime(RgmaTimestamp, '%Y-%m-%d %H:%M:%S.%f %j'); dayname(RgmaTimestamp)
time_bucket(INTERVAL 1 DAY, RgmaTimestamp, 'Asia/Tokyo'); hour(RgmaTimestamp AT TIME ZONE 'Asia/Tokyo')
time_bucket(INTERVAL 1 HOUR, RgmaTimestamp, INTERVAL 10 MINUTE); RgmaTimestamp > '2024-03-01'
RgmaTimestamp < now() - INTERVAL '1 day'; today() = current_date; TIME '10:00'; NULL; 'map' || 'interval'
CAST('1 day' AS INTERVAL); '1 day'::INTERVAL
"""


def split_cases(text):
    return [case for line in text.strip().splitlines() for case in line.split("; ")]


@pytest.fixture(scope="module", autouse=True)
def _mirrored_tables(create_mirrored_table):
    create_mirrored_table("loads", "host TEXT PRIMARY KEY, site TEXT, v DOUBLE, n BIGINT", LOADS)
    create_mirrored_table("hosts", "host TEXT PRIMARY KEY, cores BIGINT, bought DATE", HOSTS)


def normalize_rows(rows, is_ordered):
    rows = [tuple(float(value) if isinstance(value, Decimal) else value for value in row) for row in rows]
    return rows if is_ordered else sorted(rows, key=lambda row: [(value is None, value) for value in row])


@pytest.mark.parametrize(
    "sql",
    [
        *split_cases(QUERIES),
        *(f"SELECT {aggregate} FROM loads" for aggregate in split_cases(AGGREGATES)),
        *(f"SELECT {expression} FROM loads ORDER BY n" for expression in split_cases(EXPRESSIONS)),
    ],
)
def test_history_query_matches_duckdb(module_grid, reference_database, sql):
    is_ordered = "ORDER BY" in sql.rpartition(")")[2]
    expected = normalize_rows(reference_database.sql(sql).fetchall(), is_ordered)
    assert normalize_rows(module_grid.history(sql), is_ordered) == expected


def test_every_allowed_function_exists(reference_database):
    rows = reference_database.sql("SELECT function_name FROM duckdb_functions()").fetchall()
    duckdb_functions = {name for (name,) in rows}
    special_syntax = {"coalesce", "ifnull", "date", "extract", "grouping", "percentile_cont", "percentile_disc"}
    assert allowlist.FUNCTIONS - duckdb_functions <= special_syntax | {"current_timestamp", "current_date"}


def test_filters_and_joins_apply_after_latest_selection(grid):
    assert list(grid.latest("SELECT host, n FROM loads WHERE n < 13 ORDER BY n")) == [("wn0", 11), ("wn1", 12)]
    assert list(grid.latest("SELECT n, cores FROM loads JOIN hosts USING (host) ORDER BY n")) == [(11, 8), (12, None)]


def test_casts_use_create_table_types(grid):
    sql = "SELECT CAST(3000000000 AS INTEGER), CAST(0.1 AS REAL), TIMESTAMP '2024-03-01 01:00:00+01'"
    assert list(grid.execute(sql)) == [(3_000_000_000, 0.1, datetime(2024, 3, 1, tzinfo=UTC))]


HOST_COLUMNS = ["host", "cores", "bought", "RgmaTimestamp"]


@pytest.mark.parametrize(
    ("sql", "columns", "row_count"),
    [
        ("SELECT * FROM hosts WHERE RgmaInsertTime < now()", HOST_COLUMNS, 3),
        ("SELECT h.*, h.RgmaProducer FROM hosts h", [*HOST_COLUMNS, "RgmaProducer"], 3),
        ("SELECT * FROM (SELECT *, RgmaTupleId FROM hosts)", [*HOST_COLUMNS, "RgmaTupleId"], 3),
        ("FROM hosts ORDER BY RgmaTupleId", HOST_COLUMNS, 3),
        ("SELECT * EXCLUDE (RgmaInsertTime, cores) FROM hosts", ["host", "bought", "RgmaTimestamp"], 3),
        ("SELECT a.* FROM hosts a JOIN hosts b USING (RgmaTupleId)", HOST_COLUMNS, 3),
        (
            "SELECT * FROM hosts a JOIN hosts b USING (RgmaTupleId)",
            HOST_COLUMNS + [f"{name}_1" for name in HOST_COLUMNS],
            3,
        ),
        (
            "SELECT *, l.RgmaProducer FROM hosts JOIN loads l USING (host)",
            [*HOST_COLUMNS, "site", "v", "n", "RgmaTimestamp_1", "RgmaProducer"],
            8,
        ),
        ("SELECT count(*), max(cores) + 1, 1 AS a, 2 AS a FROM hosts", ["count(*)", "max(cores) + 1", "a", "a_1"], 1),
        ("SELECT (SELECT count(*) FROM hosts)", ["(SELECT count(*) FROM hosts)"], 1),
    ],
)
def test_result_has_expected_columns(grid, sql, columns, row_count):
    result = grid.history(sql)
    assert (result.columns, len(result)) == (columns, row_count)


def test_params_of_every_type_are_bound(grid):
    values = [None, True, -(2**63), -0.1, "it's ? $1 \\", START, date.min, time.max, timedelta(-1, 1, 1), [1, None]]
    assert list(grid.execute(f"SELECT {', '.join('?' * len(values))}", values)) == [tuple(values)]
    assert list(grid.execute("SELECT ? * 3, 1 -?, ? ** 2, '?' -- ?", [Decimal("-0.1"), -1, -2])) == [(-0.3, 2, 4, "?")]
    sql = "WITH a AS (SELECT n FROM loads WHERE n > ?) SELECT n + ? FROM a ORDER BY n LIMIT ?"
    assert list(grid.history(sql, (10, 100, 2))) == [(111,), (112,)]
    assert list(grid.history("SELECT $b - $a + $b", {"a": 1, "b": 5})) == [(9,)]
    result = grid.history("SELECT ? - INTERVAL (?) HOUR - ?", [START, 1, timedelta(hours=1)])
    assert list(result) == [(START - timedelta(hours=2),)]


@pytest.mark.parametrize(
    ("condition", "members", "hosts"),
    [
        ("host IN ?", ["wn0", "wn9"], ["wn0", "wn9"]),
        ("host NOT IN (?, 'wn1')", ("wn0",), ["wn9"]),
        ("cores IN (?)", list(range(5, 5000)), ["wn0"]),
        ("cores NOT IN (?)", [], ["wn0", "wn1", "wn9"]),
        ("cores IN ? OR cores = 4", [], ["wn9"]),
    ],
)
def test_list_param_expands_in_in_clause(grid, condition, members, hosts):
    sql = f"SELECT host FROM hosts WHERE {condition}"
    assert [row.host for row in grid.history(sql, [members])] == hosts
    with grid.continuous(sql, [members], since=3600) as consumer:
        assert [row.host for row in consumer.pop(timeout=10)] == hosts


@pytest.mark.parametrize(
    ("sql", "params"),
    [
        ("SELECT ?", None),
        ("SELECT ?", [1, 2]),
        ("SELECT $a", {"b": 1}),
        ("SELECT ?", [datetime(2024, 1, 1)]),
        ("SELECT ?", [b"bytes"]),
        ("SELECT ?", ["\0"]),
        ("SELECT ?", [[[1]]]),
        ("SELECT ?", [10**50]),
        ("SHOW TABLES", [1]),
        ("INSERT INTO hosts (host) VALUES (?)", []),
        ("INSERT INTO hosts (host) VALUES (?)", ["a", "b"]),
    ],
)
def test_invalid_params_are_rejected(grid, sql, params):
    with pytest.raises(rgma.PermanentError) as exc_info:
        grid.execute(sql, params)
    assert exc_info.value.code == "bad_params"


@pytest.mark.parametrize(
    ("sql", "code", "message"),
    [
        ("SELECT hots FROM hosts", "unknown_column", "no column hots in hosts; did you mean host?"),
        ('SELECT * FROM hosts WHERE host = "wn1"', "unknown_column", "in hosts; text goes in single quotes"),
        ('SELECT * FROM hosts WHERE "hots" = 1', "unknown_column", "did you mean host?"),
        ("SELECT * FROM hostss", "unknown_table", "did you mean hosts?"),
        ("SELECT mediann(v) FROM loads", "unknown_function", "did you mean median?"),
        ("SELECT host\nFROM loads WHERE (", "bad_sql", "line 2"),
        ("SELECT 'open", "bad_sql", "cannot read"),
        ("", "bad_sql", "empty"),
        ("SELECT host FROM loads, hosts", "bad_sql", "Ambiguous"),
        ("SELECT host, v FROM loads GROUP BY host", "bad_sql", "GROUP BY"),
        ("SELECT hosts.v FROM loads, hosts", "bad_sql", "hosts"),
        ("SELECT missing.host FROM hosts", "bad_sql", "missing"),
        ("SELECT host + 1 FROM hosts", "bad_sql", "VARCHAR"),
        ("WITH RECURSIVE cycle_cte AS (FROM cycle_cte) FROM cycle_cte", "bad_sql", "cycle_cte"),
        ("SELECT CAST(host AS INT) FROM hosts", "evaluation_failed", "wn0"),
        ("SELECT CAST('IO Error: disk' AS INT)", "evaluation_failed", "IO Error: disk"),
        ("SELECT DATE '9999-12-31' + 1", "evaluation_failed", "outside the years"),
        ("SELECT INTERVAL 100000000 YEAR", "evaluation_failed", "interval"),
        ("SELECT l.RgmaProducer FROM hosts NATURAL JOIN loads l", "unsupported_sql", "USING"),
        ("SELECT (1, 2)", "unsupported_sql", "several values"),
        (f"SELECT {'(' * 500}1{')' * 500}", "too_large", "nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
def test_error_messages_expose_no_internal_names(grid, sql, code, message):
    with pytest.raises(rgma.PermanentError) as exc_info:
        grid.history(sql)
    assert (exc_info.value.code, message in str(exc_info.value)) == (code, True), exc_info.value
    assert not any(word in str(exc_info.value) for word in ("history_", "RgmaHolder", "LINE", "sqlglot", "\x1b"))
