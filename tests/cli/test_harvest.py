"""`rgma harvest`, from a paged service and from databases."""

import random
import sqlite3
import time
from contextlib import closing

import psycopg
import pytest

from rgma.codec import wire
from rgma_cli.harvester.checkpoints import CheckpointStore
from rgma_cli.harvester.time_formats import TIME_FORMATS
from tests.harness.paged import COLUMNS, PagedLog
from tests.harness.servlets import wait_until

SECOND = 10**6
START = 1_700_000_000 * SECOND
RENAME_FLAGS = ("--rename", "dateLogged=RgmaTimestamp")


@pytest.fixture
def service(request):
    with closing(PagedLog(max_page_size=7, as_xml=getattr(request, "param", False))) as paged_log:
        yield paged_log


@pytest.fixture
def table(create_table, settings, tmp_path):
    settings["XDG_STATE_HOME"] = str(tmp_path)
    return create_table(COLUMNS)


def get_stored_ids(grid, table):
    return [row.entryId for row in grid.history(f"SELECT entryId FROM {table} ORDER BY 1")]


def get_recent_timestamp():
    return time.time_ns() // 1000 - SECOND


@pytest.mark.parametrize("service", [False, True], indirect=True, ids=["json", "xml"])
def test_ranges_are_bisected_and_only_minimal_range_is_paged(run_command, grid, table, service):
    service.add_records((id_, "007", START + id_ * SECOND) for id_ in range(60))
    service.add_records((id_, "burst", START + 30 * SECOND + id_) for id_ in range(60, 100))
    requests = []
    service.on_request = requests.append
    arguments = ("harvest", table, service.url, "--page-size", 10, *RENAME_FLAGS)
    assert "stored 100 new records" in run_command(*arguments).stderr
    assert get_stored_ids(grid, table) == list(range(100))
    assert list(grid.history(f"SELECT event, epoch(RgmaTimestamp) FROM {table} WHERE entryId = 1")) == [
        ("007", 1_700_000_001)
    ]
    high_offset_ranges = {
        (parameters["fromDate"], parameters["toDate"]) for parameters in requests if int(parameters["start"]) > 10
    }
    assert high_offset_ranges == {("2023-11-14T22:13:50.000Z", "2023-11-14T22:13:50.001Z")}
    page_start_times = [parameters["fromDate"] for parameters in requests if parameters["count"] == "10"]
    assert page_start_times == sorted(page_start_times)
    assert "stored 0 new records" in run_command(*arguments).stderr


def test_literal_percent_sign_in_url_leaves_other_escapes_intact(run_command, grid, table, service):
    service.add_records([(1, "read", START)])
    requests = []
    service.on_request = requests.append
    run_command("harvest", table, f"{service.url}?host=wn%&sites=a%2Cb", *RENAME_FLAGS)
    assert get_stored_ids(grid, table) == [1]
    assert {(parameters["host"], parameters["sites"]) for parameters in requests} == {("wn%", "a,b")}


def test_time_formats_encode_utc():
    assert {name: time_format.encode(START) for name, time_format in TIME_FORMATS.items()} == {
        "iso": "2023-11-14T22:13:20.000Z",
        "iso-seconds": "2023-11-14T22:13:20Z",
        "epoch": "1700000000",
        "epoch-ms": "1700000000000",
    }


def test_late_and_equal_records_are_stored(run_command, grid, table, service):
    timestamp, arguments = get_recent_timestamp(), ("harvest", table, service.url, *RENAME_FLAGS)
    service.add_records([(1, "read", timestamp)] * 2)
    run_command(*arguments)
    service.add_records(
        [(1, "read", timestamp), (2, "late", timestamp - 600 * SECOND), (3, "too late", timestamp - 7200 * SECOND)]
    )
    run_command(*arguments)
    run_command(*arguments, "--look-back", "1d")
    assert get_stored_ids(grid, table) == [1, 1, 1, 2]


@pytest.mark.parametrize("vector_rows", [1, 20_000])
def test_equal_records_without_timestamp_are_each_stored_once(
    run_command, grid, table, service, monkeypatch, vector_rows
):
    monkeypatch.setattr("rgma_cli.harvester.harvest._TARGET_VECTOR_ROWS", vector_rows)
    service.transform_entry = lambda entry: {"entryId": entry["entryId"]}
    generator, now, expected_count = random.Random(1), START, 0
    for _ in range(12):
        interval = generator.choice([10, 50, 130, 400]) * SECOND
        times = [now + generator.randrange(-60 * SECOND, interval) for _ in range(generator.randrange(12))]
        service.add_records((1, "", timestamp) for timestamp in times)
        now, expected_count = now + interval, expected_count + len(times)
        until = wire.from_micros(now).isoformat()
        run_command("harvest", table, service.url, "--until", until, "--look-back", 60, "--page-size", 4)
        assert len(get_stored_ids(grid, table)) == expected_count


def test_record_deleted_from_source_does_not_mask_equal_record(run_command, grid, table, service):
    service.transform_entry = lambda entry: {"entryId": entry["entryId"]}
    for timestamp in (START, START + 10 * SECOND):
        service.delete_records(before=timestamp)
        service.add_records([(1, "", timestamp)])
        run_command("harvest", table, service.url, "--until", wire.from_micros(timestamp + SECOND).isoformat())
    assert get_stored_ids(grid, table) == [1, 1]


def test_ids_beyond_64_bits_are_distinct(run_command, grid, table, service):
    service.transform_entry = lambda entry: {"entryId": entry["entryId"], "id": 2**70 + entry["entryId"]}
    service.add_records([(1, "", START), (2, "", START)])
    run_command("harvest", table, service.url, "--id", "id", "--ignore", "id")
    assert get_stored_ids(grid, table) == [1, 2]


def test_shifted_pages_and_service_errors_lose_no_records(run_command, grid, table, service):
    service.add_records((id_, "burst", START) for id_ in range(1, 21))
    error_statuses = [503, 429]

    def inject_failure(parameters):
        if parameters["start"] == "7" and error_statuses:
            if len(error_statuses) == 1:
                service.add_records([(0, "shifts the pages", START)])
            return error_statuses.pop()
        return None

    service.on_request = inject_failure
    assert "retrying" in run_command("harvest", table, service.url, "--id", "entryId", *RENAME_FLAGS).stderr
    assert get_stored_ids(grid, table) == list(range(21))
    service.on_request = lambda _: 404
    assert "404" in run_command("harvest", table, service.url, code=1).stderr


@pytest.mark.parametrize("method_name", ["get_pending", "commit_pending"])
def test_harvest_resumes_after_crash_before_or_after_insert(
    run_command, grid, table, service, monkeypatch, method_name
):
    service.add_records((id_, "read", START + id_ * SECOND) for id_ in range(30))
    arguments = ("harvest", table, service.url, "--page-size", 7, *RENAME_FLAGS)
    calls, original_method = [], getattr(CheckpointStore, method_name)

    def interrupt_third_call(checkpoint_store):
        calls.append(method_name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original_method(checkpoint_store)

    monkeypatch.setattr("rgma_cli.harvester.harvest._TARGET_VECTOR_ROWS", 1)
    monkeypatch.setattr(CheckpointStore, method_name, interrupt_third_call)
    with pytest.raises(AssertionError):
        run_command(*arguments)
    assert 0 < len(get_stored_ids(grid, table)) < 30
    run_command(*arguments)
    assert get_stored_ids(grid, table) == list(range(30))


def test_interval_harvest_polls_service_and_locks_checkpoint(run_command, start_command, grid, table, service):
    service.add_records([(1, "read", get_recent_timestamp())])
    process = start_command("harvest", table, service.url, "--interval", 0.05, *RENAME_FLAGS)
    wait_until(lambda: get_stored_ids(grid, table) == [1])
    assert "another harvest is using" in run_command("harvest", table, service.url, code=1).stderr
    service.add_records([(2, "read", get_recent_timestamp())])
    wait_until(lambda: get_stored_ids(grid, table) == [1, 2])
    process.kill()
    process.wait()
    run_command("harvest", table, service.url, *RENAME_FLAGS)
    assert get_stored_ids(grid, table) == [1, 2]


def test_invalid_record_is_reported_and_can_be_skipped(run_command, grid, table, service):
    service.add_records([(1, "read", START), ("two", "read", START + 1), (3, "read", START + 2)])
    assert "no column dateLogged" in run_command("harvest", table, service.url, "--skip-bad-rows", code=1).stderr
    assert '"entryId":"two"' in run_command("harvest", table, service.url, *RENAME_FLAGS, code=1).stderr
    assert "skipped" in run_command("harvest", table, service.url, *RENAME_FLAGS, "--skip-bad-rows").stderr
    assert get_stored_ids(grid, table) == [1, 3]


def test_row_committed_out_of_id_order_is_stored(run_command, grid, table, postgres):
    url = postgres.create_database()
    postgres.execute(url, 'CREATE TABLE "Log" (id serial, event uuid, at timestamp DEFAULT now())')
    renames = ("--rename", "id=entryId", "--rename", "at=RgmaTimestamp")
    arguments = ("harvest", table, url, "--from-table", "public.Log", *renames)
    insert = 'INSERT INTO "Log" (event) VALUES (gen_random_uuid())'
    with psycopg.connect(url) as slow_connection:
        slow_connection.execute(insert)
        postgres.execute(url, insert)
        run_command(*arguments)
        assert get_stored_ids(grid, table) == [2]
    run_command(*arguments)
    assert get_stored_ids(grid, table) == [1, 2]
    assert "secret" not in run_command("harvest", table, f"{url}x", "--from-table", "Log", code=3).stderr


def test_sqlite_table_is_read_in_pages(run_command, grid, table, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "log.db")) as database, database:
        database.execute("CREATE TABLE log (entryId INTEGER PRIMARY KEY, event)")
        database.executemany("INSERT INTO log VALUES (?, 'read')", [(id_ * 7,) for id_ in range(25)])
    arguments = ("harvest", table, f"sqlite:///{path}", "--from-table", "log", "--page-size", 10)
    assert "name the id with --id" in run_command(*arguments, code=1).stderr
    for _ in range(2):
        run_command(*arguments, "--id", "entryId")
    assert get_stored_ids(grid, table) == [id_ * 7 for id_ in range(25)]


def test_duplicate_id_or_rejected_row_fails_harvest_until_fixed(run_command, grid, table, tmp_path):
    grid.execute(f"ALTER TABLE {table} ADD COLUMN up BOOLEAN")
    url = f"sqlite:///{tmp_path}/log.db"
    arguments = ("harvest", table, url, "--from-table", "log", "--id", "entryId", *RENAME_FLAGS)
    with closing(sqlite3.connect(tmp_path / "log.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE log (entryId INTEGER, up BOOLEAN, dateLogged)")
        database.execute("INSERT INTO log VALUES (1, 1, '2026-01-01'), (1, 0, '2099-01-01'), (90000, 1, '2026-01-01')")
        assert "several rows have entryId 1" in run_command(*arguments, "--page-size", 1, code=1).stderr
        database.execute("UPDATE log SET entryId = 2 WHERE NOT up")
        assert "ahead of the servlet's clock" in run_command(*arguments, code=1).stderr
        database.execute("UPDATE log SET dateLogged = '2026-01-01'")
    run_command(*arguments)
    assert list(grid.history(f"SELECT entryId, up FROM {table} ORDER BY 1")) == [(1, True), (2, False), (90000, True)]


@pytest.mark.parametrize("service", [True], indirect=True)
def test_nested_xml_is_stored_as_json(run_command, grid, table, service):
    service.add_records([(1, "<vo>cms</vo><tag>a</tag><tag>b</tag>", START)])
    run_command("harvest", table, service.url, *RENAME_FLAGS)
    assert list(grid.history(f"SELECT event FROM {table}")) == [('{"vo":"cms","tag":["a","b"]}',)]


def test_missing_checkpoint_requires_again_flag(run_command, grid, table, service, tmp_path):
    service.add_records([(1, "read", START)])
    arguments = ("harvest", table, service.url, *RENAME_FLAGS)
    run_command(*arguments, "--state", tmp_path / "lost")
    for _ in range(2):
        assert "--again" in run_command(*arguments, code=1).stderr
    assert get_stored_ids(grid, table) == [1]
    run_command(*arguments, "--again")
    run_command(*arguments)
    assert get_stored_ids(grid, table) == [1, 1]
