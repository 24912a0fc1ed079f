"""`rgma check`: the corruption that it detects, and the data that a repair preserves or discards."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import rgma
from rgma.codec import wire
from rgma.log import format
from rgma.runtime.threads import run_blocking
from rgma_servlet.sessions import tracker
from rgma_servlet.store import manifest
from rgma_servlet.wal import deduplication, records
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
    query_latest_values,
    run_trim_jobs,
)
from tests.maintenance.commands import corrupt_byte, find_segment, read_contents, repair_and_restart, run_command

HOSTS = ["AAAA", "BBBB", "CCCC"]


class PopulatedServlet:
    """A servlet with the vectors A, B and C, and a named consumer that has read none of them."""

    def __init__(self, servlet):
        self.servlet, self.grid = servlet, connect_with_load_table(servlet)
        self.producer = open_declared_producer(self.grid)
        self.consumer = self.grid.continuous(SELECT_ALL, name="alarms")
        self.insert_vectors()

    def insert_vectors(self):
        for value, host in enumerate(HOSTS, 1):
            self.producer.insert("load", [(host, value)], key=host)

    def resume_after_gap(self, consumer):
        with pytest.raises(rgma.GapError) as exc_info:
            consumer.pop(timeout=0)
        return self.grid.continuous(SELECT_ALL, name=consumer.name, cursor=exc_info.value.cursor)


def test_check_requires_stopped_servlet_and_passes_after_kill(start_process, tmp_path):
    servlet = start_process()
    assert query_history_values(PopulatedServlet(servlet).grid) == [1, 2, 3]
    for flags in ([], ["--repair"]):
        assert "stop it first" in run_command("check", "--data", servlet.data, *flags, exit_code=1)
    servlet.stop()
    original_contents = read_contents(servlet.data)
    for flags in ([], ["--repair"]):
        assert "is sound: 3 tables" in run_command("check", *flags, env={"RGMA_DATA": str(servlet.data)})
    assert read_contents(servlet.data) == original_contents
    assert "not a servlet's data directory" in run_command("check", "--data", tmp_path / "typo", exit_code=1)
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("segment_size", [1, "1MiB"])
@pytest.mark.parametrize("is_applied", [False, True])
def test_lost_middle_record_is_reported_as_gap(start_embedded, is_applied, segment_size):
    site = PopulatedServlet(servlet := start_embedded(segment_size=segment_size))
    servlet.run_jobs("receipts", *["apply"] * is_applied)
    caught_up_consumer = site.grid.continuous(SELECT_ALL)
    servlet.stop()
    corrupt_byte(path := find_segment(servlet, "BBBB"), "BBBB")
    corrupt_bytes = path.read_bytes()
    offset = corrupt_bytes.rindex(b"RGR1", 0, corrupt_bytes.index(b"RBBB"))

    output = repair_and_restart(servlet)
    assert f"{path} is corrupt at offset {offset}: record 1 " in output
    outcome = "Surviving tuples: 1 in history, 1 in latest" if is_applied else "Neither history nor latest"
    assert f"load: discarded record 1 of its log. {outcome}" in output
    (preserved_path,) = servlet.data.glob("damaged/*/logs/*/*")
    assert preserved_path.read_bytes() == corrupt_bytes
    assert query_history_values(site.grid) == ([1, 2, 3] if is_applied else [1, 3])
    site.insert_vectors()
    assert query_history_values(site.grid) == [1, 2, 3]

    retried = [] if is_applied else [2]
    for consumer in (site.consumer, site.grid.continuous(SELECT_ALL, since="1h")):
        assert [row.v for row in consumer.pop()] == [1]
        assert drain_values(site.resume_after_gap(consumer)) == [3, *retried]
    assert drain_values(caught_up_consumer) == retried


def test_retried_series_stores_only_lost_vectors(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)

    def send_series():
        for number in range(7):
            headers = {"Idempotency-Key": "series", "Rgma-Sequence": str(number)}
            rows = {"rows": [[f"host-{number}", number]]}
            target = f"/v1/producers/{producer.id}/tables/load/tuples"
            run_blocking(grid._wrapped._transport.call_once("POST", target, rows, headers))

    send_series()
    servlet.run_jobs("receipts")
    servlet.stop()
    for number in (0, 2, 3, 6):
        corrupt_byte(find_segment(servlet, "host-1"), f"host-{number}")
    assert "removed 4 idempotency records" in repair_and_restart(servlet)
    assert query_history_values(grid) == [1, 4, 5]
    for _ in range(2):
        send_series()
        servlet.run_jobs("receipts")
        assert query_history_values(grid) == list(range(7))


@pytest.mark.parametrize("reader", ["store", "deduplication index", "consumer"])
def test_truncated_log_is_detected_and_positions_are_not_reused(start_embedded, reader):
    site = PopulatedServlet(servlet := start_embedded())
    assert drain_values(site.consumer) == [1, 2, 3]
    if reader == "consumer":
        site.consumer.commit()
    else:
        servlet.run_jobs("apply" if reader == "store" else "receipts")
    servlet.stop()
    data = (path := find_segment(servlet, "BBBB")).read_bytes()
    path.write_bytes(data[: data.index(b"BBBB")])
    assert "discarded records 1 to 2 and any that followed" in repair_and_restart(servlet)
    publish_values(site.producer, 4, 5, 6)
    assert drain_values(site.resume_after_gap(site.consumer)) == [4, 5, 6]
    assert query_history_values(site.grid) == ([1, 2, 3, 4, 5, 6] if reader == "store" else [1, 4, 5, 6])


@pytest.mark.parametrize(
    ("lost", "discarded_range", "expected_values"),
    [("AAAA", "record 0", [2, 3]), ("BBBB", "record 1", [1, 3]), ("all", "record 0 and any that followed", [])],
)
def test_repair_discards_missing_segments(start_embedded, lost, discarded_range, expected_values):
    site = PopulatedServlet(servlet := start_embedded(segment_size=1))
    servlet.stop()
    for path in find_segment(servlet, "AAAA").parent.glob("*.log") if lost == "all" else [find_segment(servlet, lost)]:
        path.unlink()
    assert f"load: discarded {discarded_range}" in repair_and_restart(servlet)
    publish_values(site.producer, 4)
    assert query_history_values(site.grid) == [*expected_values, 4]
    with pytest.raises(rgma.GapError):
        drain_values(site.consumer)


def test_missing_epochs_file_loses_no_tuple_or_cursor(start_embedded):
    site = PopulatedServlet(servlet := start_embedded())
    servlet.stop()
    (find_segment(servlet, "AAAA").parent / "epochs").unlink()
    servlet.start()
    with expect_temporary_error("table_quarantined", "epochs is missing.*run `rgma check --repair`"):
        query_history_values(servlet.connect(retry_for=0))
    servlet.stop()
    assert "no record is lost" in repair_and_restart(servlet)
    publish_values(site.producer, 4)
    assert drain_values(site.consumer) == [1, 2, 3, 4]


@pytest.mark.parametrize("corruption", ["command", "snapshot", "all"])
def test_corrupt_journal_loses_no_tuple(start_embedded, corruption):
    site = PopulatedServlet(servlet := start_embedded(segment_size=1))
    servlet.servlet.tables.schema._tracker.write_snapshot()
    other_producer = open_declared_producer(site.grid, name="OTHER")
    site.grid.continuous(SELECT_ALL, name="later", since="1h")
    servlet.stop()
    paths = sorted(servlet.data.glob("journal/*.log"))
    if corruption == "command":
        corrupt_byte(paths[2], "OTHER")
    elif corruption == "snapshot":
        paths[0].unlink()
    else:
        shutil.rmtree(servlet.data / "journal")
    assert "the journal: discarded record" in repair_and_restart(servlet)
    names = {consumer["name"] for consumer in site.grid.status()["consumers"]}
    assert names == {"command": {"alarms", "later"}, "snapshot": {"later"}, "all": set()}[corruption]
    other_producer.declare_table("load")
    publish_values(other_producer, 4)
    publish_values(site.producer, 5)
    assert query_history_values(site.grid) == [1, 2, 3, 4, 5]


def overwrite_with_garbage(path):
    path.write_bytes(b"junk" * 5000)


@pytest.mark.parametrize(
    "corrupt_file", [overwrite_with_garbage, lambda path: path.unlink()], ids=["corrupt", "missing"]
)
def test_deduplication_index_is_rebuilt_from_retained_log(start_embedded, corrupt_file):
    site = PopulatedServlet(servlet := start_embedded(**NO_REPLAY_SETTINGS))
    site.consumer.pop(1)
    site.consumer.commit()
    run_trim_jobs(servlet)
    servlet.stop()
    corrupt_file(path := servlet.data / "receipts.sqlite")
    if corrupt_file is overwrite_with_garbage:
        with expect_error("data_damaged", f"{path} is corrupt.*run `rgma check`"):
            servlet.start()
    assert "load: no idempotency records for record 0" in repair_and_restart(servlet)
    site.insert_vectors()
    assert query_history_values(site.grid) == [1, 1, 2, 3]
    assert len(list(servlet.data.glob("damaged/*/receipts.sqlite"))) == (corrupt_file is overwrite_with_garbage)


def test_missing_store_is_rebuilt_from_retained_log(start_embedded):
    site = PopulatedServlet(servlet := start_embedded(**NO_REPLAY_SETTINGS))
    site.consumer.pop(1)
    site.consumer.commit()
    run_trim_jobs(servlet)
    servlet.stop()
    shutil.rmtree(servlet.data / "store")
    assert "load: discarded record 0, whose tuples are in neither history nor latest" in repair_and_restart(servlet)
    site.insert_vectors()
    assert (query_history_values(site.grid), query_latest_values(site.grid)) == ([2, 3], {"BBBB": 2, "CCCC": 3})


@pytest.mark.parametrize("corruption", ["corrupt", "older"])
def test_corrupt_catalog_requires_backup(start_embedded, corruption):
    servlet = start_embedded()
    older_catalog = (path := servlet.data / "catalog.sqlite").read_bytes()
    PopulatedServlet(servlet)
    servlet.stop()
    if corruption == "corrupt":
        overwrite_with_garbage(path)
        expected_error = expect_error("data_damaged", f"{path} is corrupt")
    else:
        path.write_bytes(older_catalog)
        expected_error = expect_error("log_damaged", "rgma check")
    with expected_error:
        servlet.start()
    original_contents = read_contents(servlet.data)
    output = run_command("check", "--data", servlet.data, "--repair", exit_code=1)
    assert str(path) in output
    assert "restore a backup" in output
    assert read_contents(servlet.data) == original_contents


def test_newer_formats_are_rejected_and_never_repaired(start_embedded, monkeypatch):
    PopulatedServlet(servlet := start_embedded())
    servlet.stop()
    original_contents = read_contents(servlet.data)
    for module in (format, deduplication, records, tracker, manifest):
        with monkeypatch.context() as patch:
            patch.setattr(module, "VERSION", module.VERSION - 1)
            assert "newer R-GMA" in run_command("check", "--data", servlet.data, "--repair", exit_code=1)
    assert read_contents(servlet.data) == original_contents

    with closing(sqlite3.connect(path := servlet.data / "catalog.sqlite")) as catalog, catalog:
        catalog.execute("UPDATE alembic_version SET version_num = 'later'")
    output = run_command("check", "--data", servlet.data, "--repair", exit_code=1)
    assert f"{path} was written by a newer R-GMA" in output
    with expect_error("newer_format", str(path)):
        servlet.start()


def test_newer_cursor_or_handle_is_rejected(load_table, monkeypatch):
    with monkeypatch.context() as patch:
        pack = wire.pack
        patch.setattr(wire, "pack", lambda content: pack([content[0] + 1, content[1]]))
        cursor, handle = wire.encode_opaque("cursor", []), wire.encode_opaque("handle", [])
    with expect_error("bad_cursor", "newer R-GMA"):
        load_table.open_consumer(cursor=cursor)
    with expect_error("bad_handle", "newer R-GMA"):
        load_table.grid.reconnect(handle)
