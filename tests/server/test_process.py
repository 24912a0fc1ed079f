"""The servlet's process life cycle and its data directory."""

import socket
import subprocess
from contextlib import ExitStack

import pytest

import rgma
from rgma_servlet.sessions import tracker
from rgma_servlet.store import manifest
from rgma_servlet.wal import deduplication, records
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.harness.servlets import RGMA_COMMAND, wait_until
from tests.harness.sockets import open_raw_stream, send_raw_post
from tests.harness.traffic import Traffic


def test_second_servlet_fails_to_start_and_first_stays_discoverable(shared_servlet, monkeypatch):
    second = subprocess.run(
        [*RGMA_COMMAND, "serve", "--data", shared_servlet.data, "--port", "0"], capture_output=True, text=True
    )
    assert second.returncode != 0
    assert "another servlet is running" in second.stderr
    monkeypatch.setenv("RGMA_DATA", str(shared_servlet.data))
    with rgma.connect() as grid:
        assert grid.status()["tables"]


def test_token_is_not_sent_to_process_that_reuses_port(start_process, monkeypatch):
    servlet = start_process()
    monkeypatch.setenv("RGMA_DATA", str(servlet.data))
    grids = [rgma.connect(retry_for=0), rgma.connect(servlet.url, retry_for=0)]
    for grid in grids:
        assert grid.status()["tables"]
    servlet.stop()
    assert (servlet.data / "servlet.json").exists()

    with socket.create_server(("127.0.0.1", servlet.port)) as other_server:
        for grid in (*grids, rgma.connect(retry_for=0)):
            with expect_temporary_error("unreachable", "no servlet is running"):
                grid.status()
        other_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_server.accept()

    servlet.port = 0
    servlet.start()
    assert grids[0].status()["tables"]


def test_local_token_is_not_sent_to_other_urls(shared_servlet, start_proxy, monkeypatch):
    monkeypatch.setenv("RGMA_DATA", str(shared_servlet.data))
    with rgma.connect(start_proxy(shared_servlet).url) as grid, expect_error("unauthorized", "needs a token"):
        grid.status()


@pytest.mark.usefixtures("fast_retries")
def test_sigterm_stops_servlet_cleanly_with_open_streams(start_process):
    servlet = start_process()
    with Traffic(servlet) as traffic:
        with open_raw_stream(servlet, f"{SELECT_ALL} WHERE host = 'never'"):
            traffic.wait_for_progress()
            servlet.process.terminate()
            assert servlet.process.wait(15) == 0
        assert not (servlet.data / "servlet.json").exists()
        servlet.start()
        traffic.wait_for_progress()
    assert "Traceback" not in servlet.output


def test_stalled_clients_do_not_block_shutdown(start_process):
    servlet = start_process()
    grid = connect_with_load_table(servlet)
    with ExitStack() as stalled_clients:
        stalled_clients.enter_context(open_raw_stream(servlet, SELECT_ALL))
        stalled_clients.enter_context(send_raw_post(servlet, "/v1/sql", {"sql": "SHOW TABLES"}, withheld_bytes=5))
        wait_until(lambda: grid.status()["open_streams"])
        open_declared_producer(grid, kind="resilient").insert("load", [("wn" * 500, 1)] * 30_000)
        servlet.process.terminate()
        assert servlet.process.wait(15) == 0


@pytest.mark.parametrize("module", [deduplication, records, tracker, manifest])
def test_data_from_newer_version_is_rejected(start_embedded, monkeypatch, module):
    servlet = start_embedded()
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1)
    servlet.stop()
    with monkeypatch.context() as patch, expect_error("newer_format"):
        patch.setattr(module, "VERSION", module.VERSION - 1)
        servlet.start()
    servlet.start()
    assert query_history_values(servlet.connect()) == [1]


def test_log_corruption_stops_readers_without_truncating_results(start_embedded):
    servlet = start_embedded(segment_size=1)
    grid = connect_with_load_table(servlet, retry_for=0)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    for host in ("AAAA", "BBBB", "CCCC"):
        publish_values(producer, 1, host=host)
    (path,) = (path for path in servlet.data.glob("logs/*/*.log") if b"BBBB" in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"BBBB", b"BXBB"))

    assert [row.host for row in consumer.pop()] == ["AAAA"]
    assert consumer.pop(timeout=0) == []
    for _ in range(2):
        with expect_temporary_error("table_quarantined", f"{path} is corrupt at offset"):
            query_history_values(grid)
        servlet.restart()
    assert b"BXBB" in path.read_bytes()


@pytest.mark.parametrize("missing_file", ["store/manifest.sqlite", "receipts.sqlite", "journal/*.log"])
def test_data_directory_with_missing_file_is_rejected(start_embedded, missing_file):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1, 2, 3)
    run_trim_jobs(servlet)
    servlet.stop()
    min(servlet.data.glob(missing_file)).unlink()
    with expect_error("data_damaged" if "manifest" in missing_file else "log_damaged", "missing"):
        servlet.start()
