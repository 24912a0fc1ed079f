"""`LogWriter.write_group`: one sync for all requests and tables, with a separate outcome for each request."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest

from rgma import files
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.counters import Counters
from rgma_servlet.model.tables import Table
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.wal import deduplication
from rgma_servlet.wal.deduplication import EMPTY_DIGEST, SqliteDeduplicationIndex
from rgma_servlet.wal.key_expiry import KeyExpiry
from rgma_servlet.wal.log_manager import FileLogManager, get_table_log_name
from rgma_servlet.wal.records import IdempotencyRecord, Vector
from rgma_servlet.wal.table_log import LogWrite, TableLog
from tests.harness.disks import block_sync, raise_io_error, record_syncs, simulate_full_disk
from tests.harness.servlets import AdjustableClock, wait_until

# Large enough to be written as a draft segment.
DRAFT_BODY = bytes(range(256)) * (36 << 10)


class Storage:
    """The logs and the deduplication index of a servlet. Its backlog is never large enough to need a store."""

    def __init__(self, directory):
        directory.mkdir(exist_ok=True)
        self.directory, self.counters, self.logs = directory, Counters(), []
        self.manager = FileLogManager(directory, 16 << 20)
        self.index = SqliteDeduplicationIndex(directory / "receipts.sqlite")
        self.writer = LogWriter(Applier(None, Clock()), self.counters, Clock(), is_local=True)

    def open_logs(self, log_count):
        for table_id in range(log_count):
            log = self.manager.open(get_table_log_name(table_id))
            self.logs.append(TableLog(create_table(table_id), lambda log=log, **_: log, 0, self.index, Clock()))
        self.writer.write(self.logs[0], create_write(self.logs[0], b"").content, b"first", wait=True)
        return self.logs

    def write_group(self, *requests):
        """Return the error code of each request."""
        return [error and error.code for error in self.writer.write_group(requests)]

    def close(self):
        for resource in (*self.logs, self.manager.commit_log, self.index):
            resource.close()


def create_table(table_id):
    return Table(f"table{table_id}", columns=(), key=(), initial_column_count=0, id=table_id)


def create_record(key, digest=b"digest", number=0):
    return IdempotencyRecord(key.encode(), number, digest)


def create_write(log, body, idempotency_record=None, **options):
    return LogWrite(log, Vector(1, 1, 1, True, True, idempotency_record=idempotency_record), body, **options)


def read_bodies(log):
    entries = []
    while next_entries := log.read(len(entries), 1 << 30):
        entries += next_entries
    return [body for entry in entries if (body := bytes(entry.body)) != b"first"]


def read_after_restart(storage):
    """Return the first table's bodies from a copy of the files, which have no leftover draft."""
    assert all(path.name.endswith(".log.draft") for path in storage.directory.rglob("*.draft"))
    shutil.copytree(storage.directory / "logs", (directory := storage.directory / "copy") / "logs")
    with closing(Storage(directory)) as copy:
        segments = copy.manager.open(get_table_log_name(0))
        copy.logs.append(TableLog(create_table(0), lambda **_: segments, 0, copy.index, Clock()))
        return read_bodies(copy.logs[0])


@pytest.fixture
def storage(tmp_path):
    with closing(Storage(tmp_path)) as storage:
        yield storage


def test_request_to_2000_tables_takes_one_sync(storage):
    logs = storage.open_logs(2000)
    with record_syncs() as synced_inodes:
        assert storage.write_group([create_write(log, b"a", create_record("key")) for log in logs]) == [None]
    assert len(synced_inodes) == 1
    assert all(read_bodies(log) == [b"a"] for log in logs)


def test_rejected_request_appends_nothing_and_fails_alone(storage):
    first, second, dropped = storage.open_logs(3)
    dropped.close()
    assert storage.write_group(
        [create_write(second, b"a", create_record("key"))],
        [create_write(second, b"b", create_record("key", b"other"))],
        [create_write(first, b"c"), create_write(dropped, b"c")],
        [],
        [create_write(first, b"d"), create_write(second, b"d")],
    ) == [None, "key_conflict", "unknown_table", None, None]
    conflict = create_write(second, b"e", create_record("key", b"other"))
    with pytest.raises(PermanentError, match="already used"):
        storage.writer.write_request([create_write(first, b"e"), conflict])
    assert (read_bodies(first), read_bodies(second)) == ([b"d"], [b"a", b"d"])


def test_retries_are_stored_and_counted_once(storage):
    (log,) = storage.open_logs(1)
    original = create_write(log, b"a", create_record("old"))
    in_next_window = create_write(log, b"a", create_record("new"), earlier_records=[create_record("old")])
    for _ in range(2):
        assert storage.write_group([original], [original], [in_next_window]) == [None] * 3
        log.flush_idempotency_records()
    assert read_bodies(log) == [b"a"]
    assert storage.counters.registry.get_sample_value("rgma_inserted_vectors_total") == 2


def test_retry_waits_for_a_first_attempt_that_did_not_wait(storage):
    (log,) = storage.open_logs(1)
    storage.write_group([create_write(log, b"a", create_record("key"), waits_for_sync=False)])
    assert read_bodies(log) == []
    storage.write_group([create_write(log, b"a", create_record("key"))])
    assert read_bodies(log) == [b"a"]


def test_failed_write_fails_its_retry_but_not_other_tables(storage):
    healthy, failing = storage.open_logs(2)
    request = [create_write(failing, b"a", create_record("key"))]
    with simulate_full_disk(storage.directory / "logs/1"):
        assert storage.write_group(request, [create_write(healthy, b"b")], request) == [
            "disk_error",
            None,
            "disk_error",
        ]
    assert storage.write_group(request) == [None]
    assert (read_bodies(healthy), read_bodies(failing)) == ([b"b"], [b"a"])


def test_threads_share_a_sync(storage):
    logs = storage.open_logs(5)
    with ThreadPoolExecutor(5) as pool, record_syncs() as synced_inodes:
        with block_sync(storage.directory / "logs") as sync_started:
            writes = [pool.submit(storage.write_group, [create_write(logs[0], b"a")])]
            assert sync_started.wait(30)
            assert not storage.writer.is_sync_fast
            writes += [pool.submit(storage.write_group, [create_write(log, b"a")]) for log in logs[1:]]
            wait_until(lambda: len(storage.manager.commit_log._queue) == 4)
        assert [write.result() for write in writes] == [[None]] * 5
    assert len(synced_inodes) == 2


def test_large_record_does_not_block_other_tables(storage):
    small, large = storage.open_logs(2)
    with ThreadPoolExecutor() as pool:
        with block_sync(storage.directory / "logs/1") as sync_started:
            write = pool.submit(storage.write_group, [create_write(large, b"a" * 1_000_000), create_write(small, b"a")])
            assert sync_started.wait(30)
            assert (storage.writer.is_ready(small), storage.writer.is_ready(large)) == (True, False)
            assert storage.write_group([create_write(small, b"b")]) == [None]
            assert (read_bodies(small), read_bodies(large)) == ([b"a", b"b"], [])
        assert write.result() == [None]
    assert storage.writer.is_ready(large)


def test_small_writes_commit_while_a_draft_is_written_to_their_table(storage):
    (log,) = storage.open_logs(1)
    with ThreadPoolExecutor() as pool:
        with block_sync(storage.directory / "logs/0") as sync_started:
            write = pool.submit(storage.write_group, [create_write(log, DRAFT_BODY, create_record("key"))])
            assert sync_started.wait(30)
            assert storage.writer.is_ready(log)
            assert storage.write_group([create_write(log, b"a")]) == [None]
        assert write.result() == [None]
    with simulate_full_disk(storage.directory / "logs"):  # A retry writes nothing.
        assert storage.write_group([create_write(log, DRAFT_BODY, create_record("key"))]) == [None]
    assert storage.write_group([create_write(log, b"b")]) == [None]
    assert read_bodies(log) == read_after_restart(storage) == [b"a", DRAFT_BODY, b"b"]
    entries = log.read(1, 1) + log.read(2, 1)
    assert entries[0].time == entries[1].previous_time <= entries[1].time


@pytest.mark.parametrize("name", ["sync_file", "sync_path", "write_buffers"])
def test_each_failure_of_a_draft_leaves_the_log_usable(tmp_path, name):
    original = getattr(files, name)
    for failing_call in count():
        calls = count()

        def fail_once(*arguments, calls=calls, failing_call=failing_call):
            return raise_io_error() if next(calls) == failing_call else original(*arguments)

        with closing(Storage(tmp_path / str(failing_call))) as storage:
            (log,) = storage.open_logs(1)
            with patch.object(files, name, fail_once):
                (error_code,) = storage.write_group([create_write(log, DRAFT_BODY)])
            assert storage.write_group([create_write(log, b"a")]) == [None]
            expected_bodies = [b"a"] if error_code == "disk_error" else [DRAFT_BODY, b"a"]
            assert read_bodies(log) == read_after_restart(storage) == expected_bodies
        if next(calls) <= failing_call:
            assert failing_call > 1
            return


def test_a_lone_write_is_stored_once_and_not_after_a_failed_sync(storage):
    (log,) = storage.open_logs(1)
    write_single = partial(storage.writer.try_write_single, row_count=1)
    with patch.object(LogWriter, "is_sync_fast", True):
        assert write_single(create_write(log, b"a", create_record("key")))
        assert not write_single(create_write(log, b"a", create_record("key")))
        with patch.object(files, "sync_file", raise_io_error), pytest.raises(TemporaryError, match="cannot write"):
            write_single(create_write(log, b"b", create_record("failed")))
        assert storage.write_group([create_write(log, b"c", create_record("failed"))]) == [None]
        assert write_single(create_write(log, b"d"))
    assert read_bodies(log) == read_after_restart(storage) == [b"a", b"c", b"d"]


def test_keys_of_a_group_are_looked_up_and_saved_in_few_statements(storage):
    logs = storage.open_logs(2)
    requests = [[create_write(log, b"a", create_record(f"key {number}")) for log in logs] for number in range(300)]
    queries, changes = [], []
    storage.index._reader.set_trace_callback(queries.append)
    storage.index._writer.set_trace_callback(changes.append)
    assert storage.write_group(*requests) == [None] * 300
    logs[0].flush_idempotency_records()
    assert (len(queries), len(changes)) == (1, 4)  # BEGIN, the ranges, the position and COMMIT.
    storage.index._max_numbers.clear()
    assert storage.write_group(*requests) == [None] * 300
    assert [len(read_bodies(log)) for log in logs] == [300, 300]


def test_new_keys_need_no_query_and_keys_saved_while_the_filter_loads_are_found(storage, monkeypatch):
    monkeypatch.setattr(deduplication, "_PAGE_ROWS", 3)
    monkeypatch.setattr(deduplication, "_MAX_PAGES_PER_LOAD", 1)
    monkeypatch.setattr(deduplication, "_MIN_RELOAD_COUNT", 1)
    index, stored, queries = storage.index, [], []
    for round_number in range(40):
        for table_id in range(2):
            record = create_record(f"key {len(stored) * 7 % 101}", EMPTY_DIGEST if round_number == 3 else b"digest")
            index.save_records(table_id, {record: 0}, 1, 0)
            stored.append((table_id, record))
        if round_number > 5:
            index.load_filter()
        assert all(index.find_digest(*entry) for entry in stored)
    index._reader.set_trace_callback(queries.append)
    assert index.find_digest(0, create_record("new")) is None
    assert queries == []


def test_failed_lookup_fails_only_the_requests_with_unknown_series(storage):
    (log,) = storage.open_logs(1)
    storage.write_group([create_write(log, b"a", create_record("known"))])
    storage.index.close()
    with pytest.raises(TemporaryError):
        storage.index.load_series([(0, b"unknown")])
    assert storage.write_group(
        [create_write(log, b"b", create_record("unknown"))],
        [create_write(log, b"c", create_record("known", number=1))],
        [create_write(log, b"d")],
    ) == ["stopping", None, None]


def test_consecutive_numbers_share_a_row_across_saves(storage):
    for position, numbers in enumerate([(0, 1), (2, 5), (3, 6)]):
        storage.index.save_records(
            1, {create_record("series", number=number): number for number in numbers}, position, 0
        )
    with closing(sqlite3.connect(storage.directory / "receipts.sqlite")) as connection:
        assert connection.execute("SELECT first, last FROM runs").fetchall() == [(0, 3), (5, 6)]


def test_keys_of_agents_expire_after_25_minutes_of_uptime(storage, monkeypatch):
    monkeypatch.setattr("rgma_servlet.wal.deduplication._PURGE_BATCH_ROWS", 1)
    clock = AdjustableClock()
    records = [create_record("user"), *(create_record(f"agent {number}", EMPTY_DIGEST) for number in range(4))]

    def count_after_purge():
        key_expiry.purge_expired()
        return sum(storage.index.find_digest(1, record) is not None for record in records)

    for record in records[:4]:
        storage.index.save_records(1, {record: 0}, 1, clock.now())
    clock.advance(86400)  # Downtime.
    key_expiry = KeyExpiry(storage.index, clock)
    clock.advance(20 * 60)
    storage.index.save_records(1, {records[4]: 0}, 1, clock.now())
    clock.step_wall_clock(3600)
    assert count_after_purge() == 5
    clock.advance(6 * 60)
    assert count_after_purge() == 2
    clock.advance(20 * 60)
    assert count_after_purge() == 1
    assert storage.index.find_digest(1, records[0])
