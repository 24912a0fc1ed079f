"""Backup of a running servlet, and restore."""

import io
import os
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import rgma
from rgma_servlet.maintenance import backup_format, snapshot, upgrade
from tests.formats.decoders import read_backup
from tests.harness.disks import raise_io_error
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.harness.servlets import EmbeddedServlet, wait_until
from tests.maintenance.commands import (
    corrupt_byte,
    create_backup,
    find_segment,
    flush_store,
    list_segment_paths,
    read_contents,
    restore_and_restart,
    run_command,
)

SELECT_TUPLE_IDS = "SELECT RgmaTupleId AS id, v FROM load"


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "site.rgma"


@pytest.fixture(scope="module")
def valid_backup(tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid")
    with closing(EmbeddedServlet(directory / "data")) as servlet:
        publish_values(open_declared_producer(connect_with_load_table(servlet)), 1)
        create_backup(servlet, directory / "site.rgma")
    return directory / "site.rgma"


def test_backup_under_load_contains_all_acknowledged_tuples_without_gaps(start_process, start_embedded, tmp_path):
    servlet = start_process(segment_size=2000, replay_size=1)
    producer, acknowledged, stop_event = open_declared_producer(connect_with_load_table(servlet)), [], threading.Event()

    def insert_until_stopped():
        while not stop_event.is_set():
            publish_values(producer, len(acknowledged))
            acknowledged.append(None)

    (thread := threading.Thread(target=insert_until_stopped)).start()
    counts = [0]
    try:
        for index in range(2):
            wait_until(lambda: len(acknowledged) > counts[-1] + 50)
            counts.append(len(acknowledged))
            create_backup(servlet, tmp_path / f"{index}.rgma")
    finally:
        stop_event.set()
        thread.join()
    restored = start_embedded()
    for index, count in enumerate(counts[1:]):
        assert (tmp_path / f"{index}.rgma").stat().st_mode & 0o777 == 0o600
        restore_and_restart(restored, tmp_path / f"{index}.rgma")
        values = query_history_values(restored.connect(token=servlet.token))
        assert len(values) >= count
        assert values == list(range(len(values)))
        assert not [path for path in (restored.data / "logs").rglob("*") if path.stat().st_mode & 0o077]
    wait_until(lambda: not list((servlet.data / "scratch").iterdir()))


def test_backup_is_isolated_from_concurrent_inserts_trims_and_drops(start_embedded, backup_path, monkeypatch):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    publish_values(producer, 1, 2)
    run_trim_jobs(servlet)
    publish_values(producer, 3)
    tracker, write_manifest = servlet.servlet.tables.schema._tracker, snapshot.write_manifest
    sync = tracker.sync

    def insert_before_log_capture():
        tracker.sync = sync
        publish_values(producer, 4, 5)
        run_trim_jobs(servlet)
        sync()

    def insert_after_log_capture(*arguments):
        publish_values(producer, 6)
        run_trim_jobs(servlet)
        grid.execute("DROP TABLE load")
        servlet.run_jobs("flush", "compaction")
        return write_manifest(*arguments)

    tracker.sync = insert_before_log_capture
    monkeypatch.setattr(snapshot, "write_manifest", insert_after_log_capture)
    create_backup(servlet, backup_path)
    restore_and_restart(servlet, backup_path)
    assert query_history_values(grid) == [1, 2, 3, 4, 5]


def test_cursors_are_valid_only_up_to_restored_log_end(start_embedded, backup_path, tmp_path):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    producer.insert("load", [("a", 1), ("a", 2)])
    create_backup(servlet, backup_path)
    producer.insert("load", [("a", 3), ("a", 4)])
    cursors = [consumer.cursor, *(consumer.pop(1) and consumer.cursor for _ in range(4))]
    original_rows = list(grid.history(f"{SELECT_TUPLE_IDS} ORDER BY v"))

    def assert_cursors(*later_values):
        for read_count, cursor in enumerate(cursors[:3]):
            assert drain_values(grid.continuous(SELECT_ALL, cursor=cursor)) == [1, 2, *later_values][read_count:]
        for cursor in cursors[3:]:
            with pytest.raises(rgma.GapError, match="restored"):
                grid.continuous(SELECT_ALL, cursor=cursor)

    restore_and_restart(servlet, backup_path)
    assert_cursors()
    replay_consumer = grid.continuous(SELECT_ALL, since="1h")
    publish_values(producer, 5, 6)
    assert_cursors(5, 6)
    with pytest.raises(rgma.GapError) as exc_info:
        consumer.pop()
    assert drain_values(grid.continuous(SELECT_ALL, cursor=exc_info.value.cursor)) == [5, 6]
    stored = list(grid.history(f"{SELECT_TUPLE_IDS} ORDER BY v"))
    assert stored == grid.continuous(SELECT_TUPLE_IDS, since="1h").pop()
    assert stored[:2] == original_rows[:2]
    assert len({row.id for row in (*stored, *original_rows)}) == 6

    assert [row.v for row in replay_consumer.pop(1)] == [1]
    cursors[1] = replay_consumer.cursor  # Issued after the restore, for a position before it.
    assert drain_values(replay_consumer) == [2, 5, 6]
    create_backup(servlet, tmp_path / "second.rgma")
    restore_and_restart(servlet, tmp_path / "second.rgma")
    publish_values(producer, 7)
    assert_cursors(5, 6, 7)
    assert drain_values(replay_consumer) == [7]

    cursors.append(replay_consumer.cursor)
    restore_and_restart(servlet, backup_path)
    publish_values(producer, 8, 9, 10, 11)
    assert_cursors(8, 9, 10, 11)


def test_skipped_range_of_restored_log_does_not_validate_lost_cursor(start_embedded, backup_path):
    servlet = start_embedded()
    grid, sql = connect_with_load_table(servlet), f"{SELECT_ALL} WHERE v < 10"
    producer, consumer = open_declared_producer(grid), grid.continuous(sql, name="alarms")
    create_backup(servlet, backup_path)
    publish_values(producer, 1)
    assert drain_values(consumer) == [1]
    restore_and_restart(servlet, backup_path)
    publish_values(producer, 11, 12)
    assert drain_values(grid.continuous(sql, name="alarms")) == []
    with pytest.raises(rgma.GapError, match="restored"):
        grid.continuous(sql, name="alarms", cursor=consumer.cursor)


def test_snapshot_cursor_created_after_backup_raises_gap_error(start_embedded, backup_path):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    create_backup(servlet, backup_path)
    cursor = grid.continuous(SELECT_ALL, snapshot=True).cursor
    restore_and_restart(servlet, backup_path)
    publish_values(open_declared_producer(grid), 1)
    with pytest.raises(rgma.GapError, match="snapshot"):
        grid.continuous(SELECT_ALL, cursor=cursor).pop()


def test_restore_recovers_producers_keys_commits_and_tokens(start_embedded, backup_path):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    grid = connect_with_load_table(servlet)
    early_producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="alarms")
    early_producer.insert("load", [("a", 1)], key="one")
    assert drain_values(consumer) == [1]
    consumer.commit()
    publish_values(early_producer, 2)
    run_trim_jobs(servlet)
    revoked_token = grid.create_token("bob")["token"]
    create_backup(servlet, backup_path)
    grid.revoke_token("bob")
    late_producer, later_token = open_declared_producer(grid), grid.create_token("eve")["token"]
    early_producer.insert("load", [("a", 3)], key="three")

    restore_and_restart(servlet, backup_path)
    grid.confirm_access()
    early_producer.insert("load", [("a", 1)], key="one")
    early_producer.insert("load", [("a", 3)], key="three")
    publish_values(late_producer, 4)
    assert query_history_values(grid) == [1, 2, 3, 4]
    assert drain_values(grid.continuous(SELECT_ALL, name="alarms")) == [2, 3, 4]
    assert servlet.connect(token=revoked_token).caller()["name"] == "bob"
    with expect_error("unauthorized"):
        servlet.connect(token=later_token).caller()


def test_backup_includes_unknown_files(start_embedded, backup_path):
    servlet = start_embedded()
    servlet.stop()
    (servlet.data / "spool").mkdir()
    (servlet.data / "spool/large").write_bytes(large := os.urandom(backup_format.MAX_PAYLOAD_BYTES + 1))
    servlet.start()
    with closing(sqlite3.connect(servlet.data / "spool/more.sqlite")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n); INSERT INTO t VALUES (7)")
        create_backup(servlet, backup_path)
    restore_and_restart(servlet, backup_path)
    servlet.stop()
    assert (servlet.data / "spool/large").read_bytes() == large
    with closing(sqlite3.connect(servlet.data / "spool/more.sqlite")) as database:
        assert database.execute("SELECT * FROM t").fetchall() == [(7,)]


def test_backup_has_every_acknowledged_tuple_in_segments(start_embedded, backup_path):
    servlet = start_embedded()
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1, 2)
    create_backup(servlet, backup_path)
    _, files = read_backup(backup_path)
    (content,) = (content for name, content in files.items() if name.startswith("store/segments/3-history-"))
    assert pq.read_table(io.BytesIO(content))["v"].to_pylist() == [1, 2]


def test_stalled_backup_blocks_no_write_and_retains_its_files(start_embedded, backup_path):
    servlet = start_embedded()
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    publish_values(producer, 1, 2)
    chunks = filter(None, backup := servlet.servlet.backup_service.stream_backup())
    header, (path,) = next(chunks), list_segment_paths(servlet, "history")
    publish_values(producer, 3)
    grid.execute("DELETE FROM load WHERE v < 3")
    grid.execute("ALTER TABLE load ADD COLUMN rack TEXT")
    flush_store(servlet)
    servlet.run_jobs("compaction")
    assert path not in list_segment_paths(servlet, "history")
    backup_path.write_bytes(b"".join([header, *chunks]))
    backup.close()
    servlet.run_jobs("compaction")
    assert not path.exists()
    restore_and_restart(servlet, backup_path)
    assert query_history_values(grid) == [1, 2]


@pytest.mark.parametrize("corrupt_file", [lambda path: corrupt_byte(path, 10), Path.unlink], ids=["corrupt", "missing"])
def test_corrupt_segment_fails_the_backup(start_embedded, backup_path, corrupt_file):
    servlet = start_embedded()
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1)
    flush_store(servlet)
    corrupt_file(path := list_segment_paths(servlet, "history")[0])
    assert f"{path} is missing or has a wrong checksum" in create_backup(servlet, backup_path, exit_code=1)
    assert not backup_path.exists()


def test_rejected_or_failed_backup_preserves_existing_file(start_embedded, backup_path, monkeypatch):
    servlet = start_embedded()
    grid = servlet.connect(retry_for=0)
    backup_path.write_text("earlier")
    token = grid.create_token("watcher", roles=["monitor", "creator"])["token"]
    assert "role admin" in create_backup(servlet, backup_path, token=token, exit_code=1)
    assert "not a regular file" in create_backup(servlet, backup_path.parent, exit_code=1)
    with monkeypatch.context() as patch:
        patch.setattr(backup_format.BackupEncoder, "encode_block", raise_io_error)
        assert "cannot use its disk" in create_backup(servlet, backup_path, "--retry-for", 0, exit_code=3)
    with (
        closing(servlet.servlet.backup_service.stream_backup()) as first_backup,
        closing(servlet.servlet.backup_service.stream_backup()) as second_backup,
    ):
        next(first_backup), next(second_backup)
        with expect_temporary_error("busy"):
            grid.backup(backup_path)
    assert [path.read_text() for path in backup_path.parent.glob("site*")] == ["earlier"]
    assert grid.backup(backup_path) == backup_path.stat().st_size > 100


def test_preexisting_corruption_is_reported_on_restore_and_repairable(start_embedded, backup_path, tmp_path):
    servlet = start_embedded()
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1, host="AAAA")
    corrupt_byte(find_segment(servlet, "AAAA"), "AAAA")
    create_backup(servlet, backup_path)
    assert "record 0 cannot be read. This predates" in run_command("restore", backup_path, "--data", tmp_path / "new")
    assert "discarded record 0" in run_command("check", "--data", tmp_path / "new", "--repair")


def run_failing_restore(backup_path, tmp_path):
    output = run_command("restore", backup_path, "--data", tmp_path / "new/data", exit_code=1)
    assert list(tmp_path.iterdir()) == [backup_path]
    return output


def test_corrupt_or_truncated_backup_is_rejected(valid_backup, backup_path, tmp_path):
    data = valid_backup.read_bytes()
    for offset in [*range(40), *range(40, len(data), len(data) // 40), *range(len(data) - 30, len(data))]:
        backup_path.write_bytes(data[:offset])
        assert str(backup_path) in run_failing_restore(backup_path, tmp_path)
        backup_path.write_bytes(data)
        corrupt_byte(backup_path, offset)
        assert str(backup_path) in run_failing_restore(backup_path, tmp_path)
    backup_path.write_bytes(data + b"\0")
    assert "after its end" in run_failing_restore(backup_path, tmp_path)


def repack_backup(valid_backup, *names):
    encoder, (_, *blocks) = backup_format.BackupEncoder(), backup_format.read_blocks(valid_backup)
    blocks += [(backup_format.FILE, name.encode()) for name in names]
    start = encoder.encode_header({"began": "2026-01-01T00:00:00Z"})
    return start + b"".join(encoder.encode_block(*block) for block in [*blocks, (backup_format.END, b"")])


@pytest.mark.parametrize("name", ["../../out", "logs/../../../out", "{}/out", "", "a\0b"])
def test_path_traversal_in_backup_is_rejected(valid_backup, backup_path, tmp_path, name):
    backup_path.write_bytes(repack_backup(valid_backup, name.format(tmp_path)))
    assert "unsafe name" in run_failing_restore(backup_path, tmp_path)


def test_newer_backup_format_is_rejected(valid_backup, backup_path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backup_format, "VERSION", backup_format.VERSION + 1)
        backup_path.write_bytes(repack_backup(valid_backup))
    assert "newer R-GMA" in run_failing_restore(backup_path, tmp_path)


def test_failed_restore_leaves_no_files(valid_backup, backup_path, tmp_path):
    backup_path.write_bytes(repack_backup(valid_backup, "catalog.sqlite"))
    assert "File exists" in run_failing_restore(backup_path, tmp_path)


def test_restore_requires_empty_directory_or_unfinished_restore(valid_backup, start_embedded, monkeypatch):
    servlet = start_embedded()
    servlet.stop()
    original_contents = read_contents(servlet.data)
    assert "not empty" in run_command("restore", valid_backup, "--data", servlet.data, exit_code=1)
    assert read_contents(servlet.data) == original_contents

    servlet.data = servlet.data.with_name("empty")
    servlet.data.mkdir()
    leftover_files = {}

    def capture_files_and_fail(*_):
        """Capture the files that a kill at this step would leave."""
        leftover_files.update(read_contents(servlet.data))
        raise_io_error()

    with monkeypatch.context() as patch:
        patch.setattr(upgrade, "upgrade_restored_directory", capture_files_and_fail)
        run_command("restore", valid_backup, "--data", servlet.data, exit_code=1)
    assert not read_contents(servlet.data)
    for path, data in sorted(leftover_files.items()):
        path.mkdir() if data is False else path.write_bytes(data)
    with expect_error("data_damaged", "did not finish"):
        servlet.start()
    assert "did not finish" in run_command("check", "--data", servlet.data, exit_code=1)
    run_command("restore", valid_backup, "--data", servlet.data)
    servlet.start()
    assert query_history_values(servlet.connect()) == [1]
