import json
import signal
from datetime import UTC, date, datetime, time
from multiprocessing.connection import wait

import pytest

from tests.harness.servlets import wait_until

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)


@pytest.fixture
def publish_rows(grid):
    def insert_rows(table, rows, kind="full"):
        with grid.producer(kind) as producer:
            producer.declare_table(table)
            producer.insert(table, rows)

    return insert_rows


@pytest.fixture
def table(create_table, publish_rows):
    name = create_table()
    publish_rows(name, [{"host": "007", "v": 1.0, "RgmaTimestamp": NOON}, ("007", 2.5), ("wn2", None)])
    return name


def test_latest_and_history_in_each_format(run_command, table):
    select = f"SELECT host, v FROM {table} ORDER BY host, v"
    assert run_command("query", "--latest", select).stdout == "host     v\n----  ----\n007    2.5\nwn2   NULL\n"
    assert run_command("query", "--history", select, "--format", "csv").stdout == "host,v\n007,1.0\n007,2.5\nwn2,\n"
    output = run_command("query", "--history", f"SELECT * FROM {table}", "--until", "1h", "--format", "jsonl").stdout
    assert output == '{"host":"007","v":1.0,"RgmaTimestamp":"2024-03-01T12:00:00Z"}\n'
    assert run_command("query", "--latest", select, "--until", "2024-01-01").stdout == "host  v\n----  -\n"


def test_params_and_since(run_command, table):
    select = f"SELECT v FROM {table} WHERE host = ? AND v > ?"
    flags = "--param", "007", "--param", "0.5", "--since", "1h", "--format", "csv"
    assert run_command("query", "--history", select, *flags).stdout == "v\n2.5\n"


def test_jsonl_prints_infinity_large_integers_and_lists(run_command):
    numbers = "SELECT 9223372036854775807 AS n UNION ALL SELECT 9e18::BIGINT"
    select = f"SELECT 1/0 AS a, sum(n) AS b, list(n) AS c FROM ({numbers})"
    row = json.loads(run_command("query", "--history", select, "--format", "jsonl").stdout)
    assert (row["a"], row["b"], sorted(row["c"])) == ("Infinity", 2**63 - 1 + 9 * 10**18, [9 * 10**18, 2**63 - 1])


@pytest.mark.parametrize("format_name", ["csv", "jsonl"])
def test_values_survive_a_round_trip(run_command, create_file, grid, create_table, publish_rows, format_name):
    columns = "t TEXT, k INTEGER, v DOUBLE, up BOOLEAN, day DATE, clock TIME, seen TIMESTAMP"
    texts = [None, "", "NULL", "NA", " padded ", "it's C:\\tmp\\", "Zürich 東京", 'a,"b"\r\nc\u2028', "=1+1", "\x1b[2J"]
    numbers = [0.1 + 0.2, -0.0, 5e-324, 1.7976931348623157e308, 1e22, 2.0**53 + 2, None, 1.0, 1e-7, 123456.789]
    temporal_values = date(1, 1, 1), time(1, 2, 3, 40000), NOON.replace(microsecond=1)
    original, copy = create_table(columns), create_table(columns)
    publish_rows(original, [(t, 2**63 - 1 - k, numbers[k], k % 2 == 0, *temporal_values) for k, t in enumerate(texts)])
    publish_rows(original, [(None, 0, None, None, None, None, None)])

    run_command(
        "insert",
        copy,
        create_file(
            run_command("query", "--history", f"SELECT * FROM {original}", "--format", format_name).stdout_bytes
        ),
    )
    original_rows, copied_rows = (
        list(map(repr, grid.history(f"SELECT * FROM {name} ORDER BY k"))) for name in (original, copy)
    )
    assert copied_rows == original_rows


def test_table_format_escapes_control_characters(run_command, create_table, publish_rows):
    publish_rows(table := create_table(), [("[red]x[/] \x1b]0;t\x07\x9b2J\u202e\n", 1.0)])
    escaped = r"[red]x[/] \x1b]0;t\x07\x9b2J\u202e\n"
    assert run_command("query", "--latest", f"SELECT host FROM {table}").stdout.splitlines()[2:] == [escaped]
    assert (
        run_command("query", "--latest", f"SELECT CAST(host AS INTEGER) FROM {table}", code=1).stderr[:-1].isprintable()
    )


def test_warnings_go_to_standard_error(run_command, grid, table):
    with grid.producer("stream", name="fleeting") as producer:
        producer.declare_table(table)
        result = run_command("query", "--history", f"SELECT count(*) AS n FROM {table}", "--format", "csv")
    assert result.stdout == "n\n3\n"
    assert "fleeting" in result.stderr


def test_name_or_cursor_resumes_after_last_printed_row(run_command, table):
    query = "query", "--continuous", f"SELECT host FROM {table}", "--format", "csv"
    first_result = run_command(*query, "--name", table, "--since", "1h", "--max-count", 2, "--show-cursor")
    assert first_result.stdout == "host\n007\n007\n"
    assert run_command(*query, "--name", table, "--timeout", 0).stdout == "host\nwn2\n"
    assert run_command(*query, "--cursor", first_result.stderr.split()[-1], "--timeout", 0).stdout == "host\nwn2\n"
    assert "pass --replace" in run_command(*query, "--name", table, "--snapshot", code=1).stderr
    snapshot = run_command(*query, "--name", table, "--snapshot", "--replace", "--max-count", 2).stdout
    assert sorted(snapshot.split()) == ["007", "host", "wn2"]


def test_cursor_of_another_table_is_gap_error(run_command, grid, table, create_table):
    with grid.continuous(f"SELECT * FROM {create_table()}") as other_consumer:
        run_command("query", "--continuous", f"SELECT * FROM {table}", "--cursor", other_consumer.cursor, code=4)


def test_rows_are_flushed_and_redelivered_after_broken_pipe(start_command, grid, table, publish_rows):
    def get_lag():
        return next(consumer["lag_records"] for consumer in grid.status()["consumers"] if consumer["name"] == table)

    query = "query", "--continuous", f"SELECT host FROM {table}", "--name", table, "--format", "csv"
    first_process = start_command(*query)
    assert first_process.stdout.readline() == "host\n"
    publish_rows(table, [("read", 1.0)])
    assert first_process.stdout.readline() == "read\n"
    wait_until(lambda: get_lag() == 0)
    first_process.stdout.close()
    publish_rows(table, [("unread", 1.0)])
    assert (first_process.wait(30), first_process.stderr.read()) == (141, "")

    second_process = start_command(*query)
    assert [second_process.stdout.readline() for _ in range(2)] == ["host\n", "unread\n"]
    second_process.send_signal(signal.SIGINT)
    assert (second_process.wait(30), second_process.stderr.read()) == (130, "")


def test_idle_query_exits_when_pipe_closes(start_command, table):
    process = start_command("query", "--continuous", f"SELECT host FROM {table}", "--format", "csv")
    assert process.stdout.readline() == "host\n"
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (141, "")


def test_unread_rows_in_pipe_are_redelivered(run_command, start_command, table):
    query = "query", "--continuous", f"SELECT host FROM {table}", "--name", table, "--since", "1h", "--format", "jsonl"
    process = start_command(*query)
    assert wait([process.stdout], 30)
    process.stdout.close()
    assert process.wait(30) == 141
    assert len(run_command(*query, "--timeout", 0).stdout.splitlines()) == 3
