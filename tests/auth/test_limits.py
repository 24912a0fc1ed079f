"""A request that exceeds a limit is rejected with the setting's name, and other clients are unaffected."""

import gzip
import http.client
import json
from contextlib import closing

import pytest

import rgma
from rgma.codec import wire
from tests.harness.load import expect_error, expect_temporary_error
from tests.harness.servlets import ServletProcess, wait_until

INFINITE_QUERY = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT 1 FROM r) SELECT count(*) FROM r"
MILLION_ROWS_QUERY = (
    "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 1000) SELECT a.n FROM r a, r b"
)


@pytest.fixture(scope="module")
def limited_servlet(tmp_path_factory):
    limits = {"max_request_size": "1MiB", "max_sql_length": 500, "max_columns": 3, "max_queries": 1}
    with closing(
        ServletProcess(tmp_path_factory.mktemp("limited") / "data", store_memory="64MiB", **limits)
    ) as servlet:
        servlet.connect().execute("CREATE TABLE t (a TEXT)")
        yield servlet


def start_post(servlet, path, body, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", servlet.port)
    connection.request("POST", path, body, {"Authorization": f"Bearer {servlet.token}", **headers})
    return connection


def test_request_size_limit_applies_after_decompression(limited_servlet):
    def send_gzip(body):
        headers = {"Content-Encoding": "gzip"}
        with closing(start_post(limited_servlet, "/v1/tables/t/tuples", body, **headers)) as connection:
            reply = json.load(connection.getresponse())
        return reply.get("stored") or reply["error"]["code"]

    rows = json.dumps([{"a": "zipped"}] * 1000).encode()
    assert send_gzip(gzip.compress(rows[:100]) + gzip.compress(rows[100:])) == 1000
    assert send_gzip(gzip.compress(b"[" + b" " * (50 << 20) + b"]")) == "too_large"
    assert send_gzip(gzip.compress(rows)[:-9]) == send_gzip(rows) == "bad_request"
    assert len(limited_servlet.connect().history("SELECT a FROM t WHERE a = 'zipped'")) == 1000


def test_sql_length_depth_and_column_limits_are_enforced(limited_servlet):
    grid = limited_servlet.connect()
    nested_condition = "(" * 33 + "a = ''" + ")" * 33
    with grid.producer() as producer:
        for operation, setting in [
            (lambda: grid.history("SELECT 1" + " " * 500), "max_sql_length"),
            (lambda: grid.continuous(f"SELECT a FROM t WHERE {nested_condition}"), "max_sql_depth"),
            (lambda: producer.declare_table("t", cleanup=nested_condition), "max_sql_depth"),
            (lambda: grid.execute("CREATE TABLE wide (a TEXT, b TEXT, c TEXT, d TEXT)"), "max_columns"),
        ]:
            with expect_error("too_large", setting):
                operation()
    assert list(grid.history(f"SELECT '{'(' * 40}' FROM t WHERE {nested_condition[1:-1]}")) == []


@pytest.mark.parametrize(("accept", "keepalive_byte"), [("application/json", b" "), (wire.ARROW, b"\xff")])
def test_query_is_cancelled_when_client_disconnects(limited_servlet, accept, keepalive_byte):
    no_retry_client = limited_servlet.connect(retry_for=0)
    body = json.dumps({"sql": INFINITE_QUERY})
    with closing(start_post(limited_servlet, "/v1/sql", body, Accept=accept)) as connection:
        response = connection.getresponse()
        with response:
            assert response.read(1) == keepalive_byte
            with expect_temporary_error("busy", "max_queries"):
                no_retry_client.history("SELECT 1")
            assert list(no_retry_client.execute("INSERT INTO t VALUES ('meanwhile')")) == [(1,)]

    def is_query_slot_free():
        try:
            return list(no_retry_client.history("SELECT 1")) == [(1,)]
        except rgma.TemporaryError:
            return False

    wait_until(is_query_slot_free)


def test_nested_replace_with_excessive_growth_is_rejected(limited_servlet):
    def build_nested_replace(depth):
        return "replace(" * depth + "'a'" + ", 'a', 'aaaaaaaaaa')" * depth

    grid = limited_servlet.connect()
    result = grid.history(f"SELECT length({build_nested_replace(4)}), length({build_nested_replace(3)})")
    assert list(result) == [(10_000, 1000)]
    for sql in (
        f"SELECT {build_nested_replace(5)}",
        f"SELECT {build_nested_replace(3)} FROM (SELECT {build_nested_replace(3)} AS a)",
    ):
        with expect_error("too_large", "10,000 times as long"):
            grid.history(sql)


def test_out_of_memory_query_does_not_affect_later_requests(limited_servlet):
    grid = limited_servlet.connect()
    with expect_error("too_large", "store_memory"):
        grid.history(f"SELECT length(string_agg(lpad('', 300, 'x') || n, '')) FROM ({MILLION_ROWS_QUERY})")
    grid.execute("INSERT INTO t VALUES ('afterwards')")
    assert len(grid.history("SELECT a FROM t WHERE a = 'afterwards'")) == 1


@pytest.mark.parametrize(
    "padding",
    ["lpad(a, 1000000000, 'x')", "rpad(a, length(a), 'x')", "printf('%900000000s', a)", "format('{:>{}}', a, 9)"],
)
def test_unbounded_padding_width_is_rejected(limited_servlet, padding):
    for run_query in (limited_servlet.connect().history, limited_servlet.connect().continuous):
        with expect_error("too_large"):
            run_query(f"SELECT {padding} FROM t")


def test_instance_limits_count_only_open_instances(start_embedded):
    grid = start_embedded(max_producers=2, max_consumers=1).connect(retry_for=0)
    grid.execute("CREATE TABLE t (a TEXT)")
    with grid.producer() as producer, grid.continuous("SELECT a FROM t") as consumer:
        producer.declare_table("t")
        for _ in range(3):
            grid.producer().close()
        with grid.producer(), expect_temporary_error("busy", "max_producers"):
            grid.producer()
        with expect_temporary_error("busy", "max_consumers"):
            grid.continuous("SELECT a FROM t")
        producer.insert("t", [("x",)])
        assert consumer.pop(timeout=10) == [("x",)]
