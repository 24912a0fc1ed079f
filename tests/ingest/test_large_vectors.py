"""A request has the same outcome in a worker process as on a thread, and a large record is stored intact."""

import json
import random
from itertools import count

import pytest

from rgma import files
from rgma.codec import wire
from rgma_servlet.common import worker_processes
from rgma_servlet.store import applier
from tests.harness.disks import intercept_calls, raise_io_error
from tests.harness.load import expect_temporary_error
from tests.http.calls import call_api

COLUMNS = "host VARCHAR(8) NOT NULL, load DOUBLE, jobs INTEGER"
# Enough for a body that the event loop leaves to a thread.
ROWS = [{"host": f"wn{index}", "load": index / 2, "jobs": index} for index in range(2000)]
INVALID_ROWS = [{"host": "a", "jobs": 1.5}, {"load": 1}, {"host": "b", "colour": 1}, 7, {"host": "far too long"}]
OUTSIDE_PREDICATE = {"host": "c", "jobs": -1}
STATEMENTS = [f"INSERT INTO <table> VALUES ('wn{index}', 0.5, {index})" for index in range(2000)]
LINES = "".join(f'<table>,host=wn\\ {index} load={index},note="a b" {index}000\n' for index in range(2000))
TUPLES_PATH, STATEMENTS_PATH = "/v1/producers/<producer>/tables/<table>/tuples", "/v1/producers/<producer>/statements"

# The path, the content, and the expected status and number of stored tuples.
REQUESTS = {
    "valid rows": (TUPLES_PATH, ROWS, 200, 2000),
    "invalid rows": (TUPLES_PATH, ROWS + INVALID_ROWS, 400, 0),
    "predicate before an invalid row": (TUPLES_PATH, [*ROWS, OUTSIDE_PREDICATE, *INVALID_ROWS], 400, 0),
    "skipped rows": (f"{TUPLES_PATH}?on_error=skip", [*INVALID_ROWS, *ROWS, OUTSIDE_PREDICATE], 200, 2000),
    "malformed body for an unknown table": ("/v1/tables/missing/tuples", json.dumps(ROWS)[:-1], 400, 0),
    "statements": (STATEMENTS_PATH, {"statements": STATEMENTS}, 200, 2000),
    "skipped statements": (
        f"{STATEMENTS_PATH}?on_error=skip",
        {"statements": ["INSERT", *STATEMENTS, "INSERT INTO <table> VALUES (1, 2, 3)"]},
        200,
        2000,
    ),
    "lines": ("/write", LINES, 204, 2000),
    "invalid lines": ("/write", f"{LINES}<table> load=\n", 400, 2000),
}


@pytest.mark.parametrize(("path", "content", "status", "stored_count"), REQUESTS.values(), ids=REQUESTS)
def test_worker_process_gives_the_same_outcome(start_embedded, monkeypatch, path, content, status, stored_count):
    servlet = start_embedded()
    grid = servlet.connect()

    def send_request(table):
        producer = grid.producer()
        if path != "/write":
            producer.declare_table(table, "jobs >= 0", create=f"CREATE TABLE {table} ({COLUMNS})")
        body = (content if isinstance(content, str) else json.dumps(content)).replace("<table>", table)
        target = path.replace("<table>", table).replace("<producer>", producer.id)
        response = call_api(servlet, "POST", target, body.encode())
        rows = list(grid.history(f"SELECT host, load FROM {table} ORDER BY host"))
        return response.status, len(rows), response.body.replace(table.encode(), b"<table>"), rows

    expected = send_request("on_thread")
    assert expected[:2] == (status, stored_count)
    monkeypatch.setattr(worker_processes, "MIN_OFFLOADED_BYTES", 0)
    assert send_request("in_worker") == expected


def test_packed_text_must_be_utf8(start_embedded):
    servlet = start_embedded()
    servlet.connect().execute("CREATE TABLE notes (note TEXT)")
    body = wire.pack({"packed": [{"type": "text", "data": b"a" * 20_000 + b"\xff"}]})
    response = call_api(servlet, "POST", "/v1/tables/notes/tuples", body, Content_Type=wire.MSGPACK)
    assert (response.status, response.error["code"]) == (400, "bad_request")


def open_notes_producer(servlet):
    producer = servlet.connect(retry_for=0).producer()
    producer.declare_table("notes", create="CREATE TABLE notes (n INTEGER, note TEXT)")
    return producer


def build_notes(mebibytes):
    generator = random.Random(1)
    return [(index, generator.randbytes(1 << 19).hex()) for index in range(mebibytes)]


def test_large_record_is_stored_once_after_a_failed_partial_sync(start_embedded):
    servlet = start_embedded()
    producer, notes, sync_numbers = open_notes_producer(servlet), build_notes(20), count()

    def fail_second_sync(sync_file, descriptor):
        (raise_io_error if next(sync_numbers) == 1 else sync_file)(descriptor)

    producer.insert("notes", [(-1, "before")])
    with intercept_calls(files, "sync_file", servlet.data / "logs", fail_second_sync):
        with expect_temporary_error("disk_error"):
            producer.insert("notes", notes)
        producer.insert("notes", notes)
    servlet.restart()
    assert list(servlet.connect().history("SELECT n, note FROM notes ORDER BY n")) == [(-1, "before"), *notes]


def test_backlog_of_a_large_vector_delays_only_large_vectors(start_embedded, monkeypatch):
    for name in ("_APPLY_THRESHOLD_BYTES", "_MAX_BACKLOG_BYTES"):
        monkeypatch.setattr(applier, name, 1 << 19)
    servlet = start_embedded()
    producer, notes = open_notes_producer(servlet), build_notes(1)
    table_id = servlet.servlet.tables.schema.find_by_name("notes")[0].table.id
    producer.insert("notes", notes)
    producer.insert("notes", [(1, "small")])
    assert servlet.servlet.storage.store.get_position(table_id) == 0
    producer.insert("notes", notes)
    assert servlet.servlet.storage.store.get_position(table_id) == 2
