"""`rgma check` and backups of a data directory that has a commit log."""

import os
import shutil

import pytest

import rgma
from rgma.log import format
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.maintenance.commands import (
    corrupt_byte,
    create_backup,
    find_segment,
    read_contents,
    repair_and_restart,
    restore_and_restart,
    run_command,
)


@pytest.fixture
def servlet(start_embedded):
    servlet = start_embedded()
    producer = open_declared_producer(connect_with_load_table(servlet))
    for value, host in enumerate(("AAAA", "BBBB", "CCCC")):
        publish_values(producer, value, host=host)
    return servlet


def lose_power(servlet):
    """Stop `servlet`, and leave the table's records only in the commit log. Return the path of that file."""
    (path,) = servlet.data.glob("logs/commits-*")
    shutil.copy(path, copy_path := servlet.data.with_name("commits"))
    servlet.stop()
    copy_path.rename(path)
    os.truncate(find_segment(servlet, "AAAA"), format.SEGMENT_HEADER_SIZE)
    return path


def test_check_counts_the_records_in_the_commit_log_and_modifies_nothing(servlet):
    servlet.run_jobs("apply", "receipts")  # These positions are then ahead of the table's file.
    lose_power(servlet)
    contents = read_contents(servlet.data)
    assert "is sound" in run_command("check", "--data", servlet.data)
    assert read_contents(servlet.data) == contents
    servlet.start()
    assert query_history_values(servlet.connect()) == [0, 1, 2]


@pytest.mark.parametrize(("host", "expected_values"), [("BBBB", [0, 2]), ("CCCC", [0, 1])])
def test_repair_keeps_the_intact_commits(servlet, host, expected_values):
    corrupt_byte(path := lose_power(servlet), host)
    with expect_error("log_damaged", path.name):
        servlet.start()
    assert "the commit log: discarded the corrupt commits" in repair_and_restart(servlet)
    assert query_history_values(servlet.connect()) == expected_values
    assert list(servlet.data.glob(f"damaged/*/logs/{path.name}"))


def test_cursor_beyond_a_lost_commit_does_not_skip_new_tuples(servlet):
    grid = servlet.connect()
    with grid.continuous(SELECT_ALL) as consumer:
        publish_values(open_declared_producer(grid), 3, host="DDDD")
        assert drain_values(consumer) == [3]
        cursor = consumer.cursor
    corrupt_byte(lose_power(servlet), "DDDD")
    repair_and_restart(servlet)
    publish_values(open_declared_producer(grid), 4)
    with expect_error(None, kind=rgma.GapError):
        drain_values(grid.continuous(SELECT_ALL, cursor=cursor))


def test_backup_has_the_committed_records_but_no_commit_log(servlet, tmp_path):
    create_backup(servlet, tmp_path / "backup")
    assert b"commits-" not in (tmp_path / "backup").read_bytes()
    restore_and_restart(servlet, tmp_path / "backup")
    assert query_history_values(servlet.connect()) == [0, 1, 2]
