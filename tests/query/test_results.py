"""Query warnings, time bounds, large results and their limits."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import rgma
from rgma.codec import wire
from tests.harness.servlets import wait_until
from tests.http.calls import call_api

ROW_COUNT = 40_000


def fill_table(grid, table):
    with grid.producer() as producer:
        producer.declare_table(table)
        producer.insert(table, pa.table({"n": pa.arange(0, ROW_COUNT)}))


@pytest.mark.parametrize("prefix", ["-- why\n", "/* why,\nand how */ ", "\ufeff"])
def test_explain_accepts_leading_comment_or_bom(load_table, grid, prefix):
    assert len(grid.execute(f"{prefix}{load_table.sql}")) == 0
    assert list(grid.execute(f"{prefix}EXPLAIN {load_table.sql}")) == list(grid.execute(f"EXPLAIN {load_table.sql}"))


def test_warnings_name_matching_producers_without_required_storage(shared_servlet, grid, create_table):
    table = create_table()
    for name, kind, predicate, tuple_checking in [
        ("full", "full", None, True),
        ("history", "history", "host = 'a'", True),
        ("latest", "latest", "host IN ('b', 'c') AND v > 0", True),
        ("unchecked", "stream", "host = 'd'", False),
    ]:
        grid.producer(kind, name=f"{name}-{table}", tuple_checking=tuple_checking).declare_table(table, predicate)

    def get_warned_producers(run_query, suffix=""):
        return {
            warning.split()[1].partition("-")[0] for warning in run_query(f"SELECT * FROM {table} {suffix}").warnings
        }

    for run_query, suffix, expected in [
        (grid.latest, "", {"history", "unchecked"}),
        (grid.latest, "WHERE 'a' = HOST", {"history", "unchecked"}),
        (grid.latest, "WHERE host = 'b'", {"unchecked"}),
        (grid.history, "", {"latest", "unchecked"}),
        (grid.history, "WHERE host = 'c' AND v < 5", {"latest", "unchecked"}),
        (grid.history, "WHERE host IN ('a', 'z')", {"unchecked"}),
    ]:
        assert get_warned_producers(run_query, suffix) == expected
    for suffix in (
        "WHERE host = 'a' OR v > 1",
        "WHERE host NOT IN ('a')",
        ", (VALUES ('a')) AS other(host) WHERE other.host = 'a'",
    ):
        assert get_warned_producers(grid.history, suffix) == {"latest", "unchecked"}
    stream = call_api(shared_servlet, "POST", "/v1/sql", {"sql": f"FROM {table}"}, Accept=wire.ARROW).body
    assert f"latest-{table}".encode() in pa.ipc.open_stream(stream).schema.metadata[b"rgma"]


def test_excess_warnings_are_summarized(grid, create_table):
    table = create_table()
    for _ in range(12):
        grid.producer("stream").declare_table(table)
    assert grid.latest(f"FROM {table}").warnings[10:] == [f"2 more producers keep no latest tuples of {table}"]


def test_since_and_until_bound_the_timestamp(grid, create_table):
    table, now = create_table(), datetime.now(UTC)
    for host, age_hours in (("a", 3), ("a", 1), ("b", 2)):
        timestamp = now - timedelta(hours=age_hours)
        grid.execute(f"INSERT INTO {table} (host, v, RgmaTimestamp) VALUES (?, ?, ?)", [host, age_hours, timestamp])

    def query_ages(run_query, **bounds):
        return [row.v for row in run_query(f"SELECT v FROM {table} ORDER BY v", **bounds)]

    boundary = now - timedelta(hours=2)
    assert query_ages(grid.history, since=boundary) == query_ages(grid.history, since=boundary.isoformat()) == [1, 2]
    assert query_ages(grid.history, until=boundary) == [3]
    assert query_ages(grid.history, since=timedelta(minutes=150), until="90m") == [2]
    assert query_ages(grid.history, since="365000d") == [1, 2, 3]
    assert query_ages(grid.history, since=0) == []
    assert query_ages(grid.latest, since=5400) == [1]
    assert query_ages(grid.latest, until=5400) == [2]
    for invalid_bound in (-1, datetime(2024, 1, 1), "yesterday", "2024-02-30", True):
        with pytest.raises(rgma.PermanentError, match="since"):
            query_ages(grid.history, since=invalid_bound)


def test_latest_query_requires_primary_key(grid, create_table):
    with pytest.raises(rgma.PermanentError, match="has no primary key"):
        grid.latest(f"SELECT * FROM {create_table('n INT')}")


def test_large_result_is_immutable_sequence(shared_servlet, grid, create_table):
    fill_table(grid, table := create_table("n INT"))
    sql = f"SELECT n, 'wn' || n % 7 AS host FROM {table} ORDER BY n"
    expected = [(n, f"wn{n % 7}") for n in range(ROW_COUNT)]
    frames = call_api(shared_servlet, "POST", "/v1/sql", {"sql": sql}).frames
    assert [row["n"] for frame in frames for row in frame["rows"]] == list(range(ROW_COUNT))
    assert len(frames) > 1 and [frame for frame in frames if frame.get("end")] == frames[-1:]
    resumed_rows = call_api(shared_servlet, "GET", f"/v1/answers/{frames[0]['answer']}?row={ROW_COUNT - 1}").rows
    assert resumed_rows == frames[-1]["rows"][-1:]
    stream = call_api(shared_servlet, "POST", "/v1/sql", {"sql": sql}, Accept=wire.ARROW).body

    result = grid.history(sql)
    grid.execute(f"INSERT INTO {table} VALUES (-1)")
    assert len(result) == ROW_COUNT
    assert list(result) == list(result) == expected
    assert result.to_arrow() == pa.ipc.open_stream(stream).read_all()
    slices = slice(3), slice(16380, 16390, 3), slice(-3, None), slice(None, 9, -9000), slice(9, 3)
    for index in (0, 5, 16384, -1, *slices):
        assert result[index] == expected[index]
    with pytest.raises(IndexError):
        result[ROW_COUNT]


def test_late_evaluation_error_is_raised_before_first_row(grid, create_table):
    fill_table(grid, table := create_table("n INT"))
    with pytest.raises(rgma.PermanentError, match=r"^Division by zero") as exc_info:
        grid.history(f"SELECT a.n % (b.n - 19) FROM {table} a, (FROM {table} LIMIT 20) b")
    assert exc_info.value.code == "evaluation_failed"


def test_result_size_and_query_time_limits_are_enforced(start_embedded):
    servlet = start_embedded(max_answers_size="500kB", max_query_time="1m")
    grid = servlet.connect(retry_for=0)
    grid.execute("CREATE TABLE t (n INT)")
    fill_table(grid, "t")
    with pytest.raises(rgma.PermanentError, match="max_answers_size"):
        grid.history("SELECT * FROM t")
    unread_result = grid.history("SELECT n FROM t")
    with pytest.raises(rgma.TemporaryError, match="max_answers_size"):
        grid.history("SELECT n FROM t")
    servlet.clock.advance(601)
    servlet.run_jobs("answers")
    with pytest.raises(rgma.PermanentError, match="run the query again"):
        list(unread_result)

    with ThreadPoolExecutor() as pool:
        slow_query = pool.submit(grid.history, "SELECT sum(sin(a.n + b.n + c.n)) FROM t a, t b, t c")

        def advance_clock_and_poll():
            servlet.clock.advance(61)
            servlet.run_jobs("slow-queries")
            return slow_query.done()

        wait_until(advance_clock_and_poll)
    assert (slow_query.exception().code, "max_query_time (1m)" in str(slow_query.exception())) == ("too_slow", True)
    assert len(list(grid.history("SELECT n FROM t"))) == ROW_COUNT


def test_small_result_is_sent_in_single_frame(shared_servlet):
    sql = " UNION ALL ".join(f"SELECT {number} AS n" for number in range(5))
    frame = wire.unpack(call_api(shared_servlet, "POST", "/v1/sql", {"sql": sql}, Accept=wire.MSGPACK).body)
    assert (frame["count"], frame["end"], "answer" in frame) == (5, True, False)


@pytest.mark.parametrize("copy_count", [1, 10])  # Few values are formatted by msgspec, and many by Arrow.
def test_json_formats_timestamps_in_utc_without_zero_fraction(shared_servlet, copy_count):
    timestamps = ["0001-01-01T00:00:00Z", "1969-12-31T23:59:59.040000Z", "9999-12-31T23:59:59.999999Z"]
    values = ", ".join(["($1), ($2), ($3), (NULL)"] * copy_count)
    sql = f"SELECT CAST(t AS TIMESTAMPTZ) AS t FROM (VALUES {values}) AS timestamps(t) ORDER BY 1"
    frame = json.loads(call_api(shared_servlet, "POST", "/v1/sql", {"sql": sql, "params": timestamps}).body)
    assert [row["t"] for row in frame["rows"]][::copy_count] == [*timestamps, None]
