"""Tests of file loads and continuous queries during servlet failures."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import rgma
from rgma_cli.loader import source

ROW_COUNT = 60_000
START = datetime(2024, 3, 1, tzinfo=UTC)


@pytest.fixture
def servlet(start_process):
    servlet = start_process()
    servlet.connect().execute("CREATE TABLE load (host TEXT PRIMARY KEY, n INTEGER)")
    return servlet


@pytest.fixture
def settings(servlet):
    return {"RGMA_DATA": str(servlet.data)}


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 100_000)
    return [(f"wn{n % 3}", n, START + timedelta(seconds=n)) for n in range(ROW_COUNT)]


@pytest.fixture
def rows_file(create_file, rows):
    return create_file("host,n,RgmaTimestamp\n" + "".join(f"{host},{n},{timestamp}\n" for host, n, timestamp in rows))


def fail_after_vectors(monkeypatch, vector_count, action):
    """Run `action` after `vector_count` vectors are stored, and drop the last response, as a crash would."""
    original_method, insert_targets = rgma.aio.Producer._request_once, []

    async def drop_response(producer, method, target, *arguments, **options):
        response = await original_method(producer, method, target, *arguments, **options)
        if target.endswith("/tuples"):
            insert_targets.append(target)
            if len(insert_targets) == vector_count:
                action()
                raise rgma.TemporaryError("unreachable", "the response was lost")
        return response

    monkeypatch.setattr(rgma.aio.Producer, "_request_once", drop_response)


def test_file_is_delivered_exactly_once_across_servlet_kill(
    servlet, run_command, start_command, rows, rows_file, monkeypatch
):
    query = "query", "--continuous", "SELECT * FROM load", "--name", "all", "--format", "csv"
    stream_process = start_command(*query, "--max-count", ROW_COUNT)
    assert stream_process.stdout.readline() == "host,n,RgmaTimestamp\n"
    with ThreadPoolExecutor() as executor:
        output_future = executor.submit(stream_process.stdout.readlines)

        def restart_servlet():
            servlet.stop()
            executor.submit(servlet.start)

        fail_after_vectors(monkeypatch, 5, restart_servlet)
        try:
            assert "stored 60,000 rows" in run_command("insert", "load", rows_file).stderr
            assert stream_process.wait(60) == 0
        finally:
            stream_process.kill()

    assert [
        (host, int(n), datetime.fromisoformat(timestamp)) for host, n, timestamp in csv.reader(output_future.result())
    ] == rows
    grid = servlet.connect()
    assert list(grid.history("SELECT * FROM load ORDER BY n")) == rows
    assert list(grid.latest("SELECT * FROM load ORDER BY n")) == rows[-3:]
    assert run_command(*query, "--timeout", 0).stdout == "host,n,RgmaTimestamp\n"


def test_failed_load_reports_stored_row_count(servlet, run_command, rows_file, monkeypatch):
    fail_after_vectors(monkeypatch, 3, servlet.stop)
    monkeypatch.setattr("rgma.producer._CLOSE_TIMEOUT_SECONDS", 0)

    message = run_command("insert", "load", rows_file, "--retry-for", 0, code=3).stderr
    counts = re.search(r"the first (\d+) of 60000 rows were stored and the next (\d+) may", message.replace(",", ""))
    servlet.start()
    assert list(servlet.connect().history("SELECT count(*) FROM load")) == [(int(counts[1]) + int(counts[2]),)]
