"""Producers, archivers, roll-ups and watches after a restore or a repair."""

import shutil

import pytest

from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    open_declared_producer,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.maintenance.commands import (
    corrupt_byte,
    create_backup,
    find_segment,
    repair_and_restart,
    restore_and_restart,
)

TOTAL_SQL = "SELECT sum(v) AS total FROM load"


def query_total(grid):
    grid.rollup("totals").flush()
    return grid.history("SELECT sum(total) FROM totals")[0][0]


def test_producer_redeclares_table_after_restore(start_embedded, tmp_path):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = grid.producer()
    create_backup(servlet, tmp_path / "file")
    producer.declare_table("load", "v > 0")
    restore_and_restart(servlet, tmp_path / "file")
    rejected_rows = producer.insert("load", [("a", 1), ("a", 0)], on_error="skip")
    assert [rejected_row.code for rejected_row in rejected_rows] == ["outside_predicate"]
    assert query_history_values(grid) == [1]


@pytest.mark.parametrize("is_external_store", [False, True])
def test_republishers_resume_from_restored_log(start_embedded, tmp_path, request, is_external_store):
    settings = {}
    if is_external_store:
        settings["stores"] = f"warehouse={request.getfixturevalue('postgres').create_database()}"
    servlet = start_embedded(**settings)
    grid = connect_with_load_table(servlet)
    republishers = [
        grid.archiver("keep", SELECT_ALL, store="warehouse" if is_external_store else None),
        grid.rollup("totals", TOTAL_SQL, period="1d"),
        grid.watch("high", "SELECT v FROM load WHERE v > 1"),
    ]
    producer = open_declared_producer(grid, kind="resilient")
    for value in (2, 1):
        publish_values(producer, value)
        for republisher in republishers:
            republisher.flush()
        if value == 2:
            create_backup(servlet, tmp_path / "file")
    restore_and_restart(servlet, tmp_path / "file")
    publish_values(producer, 4, 0)
    assert query_history_values(grid) == ([0, 1, 2, 4] if is_external_store else [0, 2, 4])
    assert query_total(grid) == 6
    republishers[2].flush()
    assert list(grid.history("SELECT event, v FROM high")) == [("enter", 2), ("leave", 0)]


def test_republisher_skips_and_reports_lost_records(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    grid.rollup("totals", TOTAL_SQL, period="1d")
    producer = open_declared_producer(grid)
    for host, value in (("first", 1), ("corrupted", 2), ("last", 4)):
        publish_values(producer, value, host=host)
    servlet.stop()
    corrupt_byte(find_segment(servlet, "corrupted"), "corrupted")
    repair_and_restart(servlet)
    assert query_total(grid) == 5
    assert grid.rollup("totals").status()["lost_records"] == 1


def test_republishers_restart_after_store_loss(start_embedded):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    grid = connect_with_load_table(servlet)
    republishers = [
        grid.archiver("keep", SELECT_ALL),
        grid.rollup("totals", TOTAL_SQL, period="1d"),
        grid.watch("every", SELECT_ALL),
    ]
    producer = open_declared_producer(grid)
    publish_values(producer, 1, 2, 4)
    for republisher in republishers:
        republisher.flush()
    run_trim_jobs(servlet)
    servlet.stop()
    shutil.rmtree(servlet.data / "store")
    repair_and_restart(servlet)
    publish_values(producer, 8)
    for republisher in republishers:
        republisher.flush()
    assert (query_history_values(grid), query_total(grid)) == ([4, 8], 15)
