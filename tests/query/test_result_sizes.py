"""A result is read and sent in batches of bounded size, or rejected."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest

from rgma.codec import wire
from tests.harness.load import expect_error, open_declared_producer, pop_exactly
from tests.harness.servlets import ServletProcess
from tests.http.calls import call_api

MIB = 1 << 20
TEXT = "x" * 200_000
LONG_NAME = "n" * 20_000


def fill_tables(grid):
    grid.execute("CREATE TABLE texts (message TEXT)")
    grid.execute("CREATE TABLE numbers (n INTEGER)")
    open_declared_producer(grid, "texts").insert("texts", [(TEXT,)])
    open_declared_producer(grid, "numbers").insert("numbers", [(n,) for n in range(30_000)])


@pytest.fixture(scope="module")
def servlet(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("results") / "data"
    with closing(ServletProcess(data_directory, store_memory="128MiB")) as process:
        fill_tables(process.connect())
        yield process


@pytest.fixture
def grid(servlet):
    return servlet.connect(retry_for=0)


def get_peak_rss(servlet):
    status = Path(f"/proc/{servlet.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT message, n FROM texts, numbers",
        "SELECT (SELECT message FROM texts) FROM numbers",
        "SELECT [message] FROM texts, numbers",
        "SELECT (SELECT list(n) FROM numbers) FROM numbers",
        "SELECT message, unnest(string_split(left(message, 30000), '')) FROM texts",
        "SELECT $text AS n FROM numbers",
        "SELECT * REPLACE ($text AS n) FROM numbers",
        "SELECT $text AS message FROM texts UNION ALL SELECT $text FROM numbers",
    ],
)
def test_result_that_repeats_large_value_is_rejected(servlet, grid, sql):
    with expect_error("too_large", "store_memory"):
        grid.history(sql, {"text": TEXT})
    assert get_peak_rss(servlet) < 1024 * MIB
    assert list(grid.history("SELECT count(*) FROM numbers")) == [(30_000,)]


@pytest.mark.parametrize("accept", ["application/json", wire.MSGPACK, wire.ARROW])
def test_size_error_is_reported_in_every_format(servlet, accept):
    response = call_api(servlet, "POST", "/v1/sql", {"sql": "SELECT message FROM texts, numbers"}, Accept=accept)
    assert b"too_large" in response.body and b"within 2,048 consecutive rows" in response.body


@pytest.mark.parametrize("large_row_count", [1, 180])
def test_large_rows_among_small_ones_arrive_in_order_in_small_frames(servlet, grid, large_row_count):
    message = f"CASE WHEN n < {large_row_count} THEN message ELSE 'short' END"
    result = grid.history(f"SELECT n, {message} AS message, n FROM texts, numbers ORDER BY 1 DESC")
    assert result.columns == ["n", "message", "n_1"]
    assert list(result) == [(n, TEXT if n < large_row_count else "short", n) for n in reversed(range(30_000))]
    assert max(batch.nbytes for batch in result.to_arrow_batches()) <= 8 * MIB
    assert {path.suffix for path in (servlet.data / "answers").iterdir()} <= {".arrow", ".json"}


def test_result_counts_its_actual_size_against_max_answers_size(start_embedded):
    grid = start_embedded(max_answers_size="32MiB").connect(retry_for=0)
    fill_tables(grid)
    assert len(grid.history("SELECT left(message, 1000) FROM texts, numbers LIMIT 25000")) == 25_000


def test_json_frames_count_the_column_names(servlet):
    response = call_api(servlet, "POST", "/v1/sql", {"sql": f"SELECT n AS {LONG_NAME} FROM numbers LIMIT 2000"})
    assert max(map(len, response.body.splitlines())) < 20 * MIB
    assert [row[LONG_NAME] for row in response.rows] == list(range(2000))


def test_excessively_repeated_params_are_rejected(grid):
    with expect_error("too_large", "repeated params"):
        grid.history(f"SELECT {', '.join(['length($text)'] * 200)}", {"text": TEXT})


@pytest.mark.parametrize("where", ["n < 3000", "n < 3000 AND RgmaProducer <> ''"])
@pytest.mark.parametrize("outputs", [f"n, n AS {LONG_NAME}", f"n, '{TEXT[:30_000]}' AS message"], ids=["name", "text"])
def test_expanding_projection_streams_in_bounded_frames(servlet, outputs, where):
    request = {"sql": f"SELECT {outputs} FROM numbers WHERE {where}", "since": "1h"}
    consumer = call_api(servlet, "POST", "/v1/consumers", request).json
    cursor, values = consumer["cursor"], []
    while len(values) < 3000:
        response = call_api(servlet, "POST", f"/v1/consumers/{consumer['id']}/pop", {"cursor": cursor})
        assert len(response.body) < 40 * MIB
        frame = json.loads(response.body)
        cursor, values = frame["cursor"], values + [row["n"] for row in frame["rows"]]
    assert values == list(range(3000))


@pytest.mark.parametrize("output", ["message", "trim(message)"])
def test_stream_error_identifies_tuple_with_oversized_row(grid, output):
    grid.execute("CREATE TABLE notes (message TEXT)")
    open_declared_producer(grid, "notes").insert("notes", [("first",), (TEXT * 5,), ("last",)])
    sql = f"SELECT {', '.join(f'{output} AS c{index}' for index in range(50))} FROM notes"
    try:
        with grid.continuous(sql, since="1h") as consumer:
            assert pop_exactly(consumer, 1) == [("first",) * 50]
            with expect_error("evaluation_failed", "fails on tuple") as exc_info:
                consumer.pop(timeout=10)
        with grid.continuous(sql, cursor=exc_info.value.cursor) as consumer:
            assert pop_exactly(consumer, 1) == [("last",) * 50]
    finally:
        grid.execute("DROP TABLE notes")
