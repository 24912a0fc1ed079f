"""Corruption in one table's log quarantines that table only, until a repair."""

import shutil

import pytest

from rgma.log import format
from tests.grid.conftest import GridTable, start_sites  # noqa: F401  (a fixture)
from tests.harness.load import (
    COLUMNS,
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import wait_until
from tests.http.calls import call_api
from tests.maintenance.commands import (
    corrupt_byte,
    create_backup,
    find_segment,
    read_contents,
    repair_and_restart,
    run_command,
)

HOSTS = ["AAAA", "BBBB", "CCCC"]


def expect_quarantine(table="load"):
    return expect_temporary_error("table_quarantined", f"table {table} is quarantined.*`rgma check --repair`")


def create_tables(servlet):
    """Return a connection and a producer. Table `load` has one vector for each of HOSTS, and `other` has one."""
    grid = connect_with_load_table(servlet, retry_for=0)
    grid.execute(f"CREATE TABLE other ({COLUMNS})")
    producer = open_declared_producer(grid, name="agent")
    producer.declare_table("other")
    for value, host in enumerate(HOSTS, 1):
        producer.insert("load", [(host, value)], key=host)
    publish_values(producer, 10, table="other")
    return grid, producer


def get_quarantined_names(servlet):
    return [log.table.name for log in servlet.servlet.tables.schema.get_quarantined_tables()]


def has_client_warning(caplog):
    return any(record.name == "rgma" and "table load is quarantined" in record.message for record in caplog.records)


def truncate_segment(path):
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b"BBBB")])


CORRUPTIONS = {
    "segment header": lambda path: corrupt_byte(path, 14),
    "record header": lambda path: corrupt_byte(path, format.SEGMENT_HEADER_SIZE + 5),
    "payload": lambda path: corrupt_byte(path, "BBBB"),
    "last byte": lambda path: corrupt_byte(path, -1),
    "epochs": lambda path: corrupt_byte(path.with_name("epochs"), 14),
    "truncated segment": truncate_segment,
    "missing segment": lambda path: path.unlink(),
    "missing directory": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_at_startup_quarantines_one_table(start_embedded, corruption, caplog):
    grid, producer = create_tables(servlet := start_embedded(replay_size=1))
    consumer = grid.continuous(SELECT_ALL, name="alarms")
    servlet.run_jobs("apply", "receipts")
    servlet.stop()
    CORRUPTIONS[corruption](path := find_segment(servlet, "BBBB"))
    files_before = read_contents(path.parent)

    servlet.start()
    for request in (
        lambda: query_history_values(grid),
        lambda: query_latest_values(grid),
        lambda: grid.continuous(SELECT_ALL),
        lambda: grid.execute("DELETE FROM load WHERE v = 1"),
        lambda: producer.insert("load", [("d", 4)], key="new"),
        # The first attempt may be the corrupt record, so a retry must not be acknowledged.
        lambda: producer.insert("load", [("BBBB", 2)], key="BBBB"),
    ):
        with expect_quarantine():
            request()
    assert drain_values(consumer) == []
    assert has_client_warning(caplog)
    publish_values(producer, 11, table="other")
    assert query_history_values(grid, "other") == [10, 11]
    servlet.run_jobs()
    assert get_quarantined_names(servlet) == ["load"]
    servlet.stop()
    assert read_contents(path.parent) == files_before

    repair_and_restart(servlet)
    producer.insert("load", [("d", 4)], key="new")
    assert (query_history_values(grid), get_quarantined_names(servlet)) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize("reader", ["apply job", "query", "consumer"])
@pytest.mark.parametrize("corruption", ["payload", "missing segment"])
def test_corruption_at_runtime_quarantines_one_table_across_restarts(start_embedded, corruption, reader, caplog):
    grid, producer = create_tables(servlet := start_embedded(**NO_REPLAY_SETTINGS))
    consumer = grid.continuous(SELECT_ALL, name="alarms", since="1h")
    servlet.run_jobs("receipts")
    CORRUPTIONS[corruption](path := find_segment(servlet, "BBBB"))
    files_before = read_contents(path.parent)
    if reader == "apply job":
        servlet.run_jobs("apply")
    elif reader == "query":
        with expect_quarantine():
            query_history_values(grid)
    else:
        assert drain_values(consumer) in ([], [1])
        assert has_client_warning(caplog)

    for _ in range(2):
        assert get_quarantined_names(servlet) == ["load"]
        for request in (lambda: query_latest_values(grid), lambda: publish_values(producer, 4)):
            with expect_quarantine():
                request()
        servlet.run_jobs()
        assert servlet.is_healthy()
        assert query_history_values(grid, "other") == [10]
        servlet.restart()
    servlet.stop()
    assert read_contents(path.parent).items() >= files_before.items()

    assert "discarded record 1" in repair_and_restart(servlet)
    producer.insert("load", [("BBBB", 2)], key="BBBB")
    assert query_history_values(grid) == [1, 2, 3]


def test_statements_for_several_tables_store_nothing_if_one_is_quarantined(start_embedded):
    grid, producer = create_tables(servlet := start_embedded())
    servlet.stop()
    corrupt_byte(find_segment(servlet, "BBBB"), "BBBB")
    servlet.start()
    with expect_quarantine():
        producer.insert_sql([f"INSERT INTO {table} VALUES ('d', 4)" for table in ("other", "load")])
    assert query_history_values(grid, "other") == [10]


def test_agent_receives_reason_with_status_503(start_embedded):
    servlet = start_embedded()
    assert call_api(servlet, "POST", "/write", b"disk,host=DDDD v=2").status == 204
    servlet.stop()
    corrupt_byte(find_segment(servlet, "DDDD"), "DDDD")
    servlet.start()
    for line in (b"disk,host=a v=3", b"disk,host=a v=3 1", b"disk,host=a added=4 1"):
        response = call_api(servlet, "POST", "/write", line)
        assert (response.status, "table disk is quarantined" in response.error) == (503, True)


def test_other_sites_report_the_quarantine_and_resume_their_streams(start_sites):  # noqa: F811
    sites = start_sites("RAL", "CERN")
    table = GridTable(sites)
    table.publish_values("RAL", 1)
    table.publish_values("CERN", 2)
    consumer = sites.get_connection("RAL").continuous(table.select_all)
    sites["CERN"].stop()
    corrupt_byte(sites["CERN"].data / "logs/3/epochs", 14)
    sites["CERN"].start()
    with expect_quarantine(table.name):
        table.get_history_values()
    partial_result = sites.get_connection("RAL").history(table.select_all, allow_partial=True)
    assert ([row.v for row in partial_result], partial_result.missing) == ([1], ["CERN"])
    table.publish_values("RAL", 3)
    assert [row.v for row in pop_exactly(consumer, 1)] == [3]
    sites["CERN"].stop()
    repair_and_restart(sites["CERN"])
    table.publish_values("CERN", 4)
    assert [row.v for row in pop_exactly(consumer, 1)] == [4]


def test_producer_of_a_quarantined_table_reopens_for_its_other_tables(start_embedded):
    grid, _ = create_tables(servlet := start_embedded())
    servlet.stop()
    corrupt_byte(find_segment(servlet, "BBBB"), "BBBB")
    servlet.start()
    publish_values(grid.producer(name="agent"), 11, table="other")
    assert query_history_values(grid, "other") == [10, 11]


def test_quarantined_registry_table_does_not_stop_producers(start_embedded):
    grid, _ = create_tables(servlet := start_embedded())
    servlet.run_jobs("registry")
    servlet.stop()
    corrupt_byte(find_segment(servlet, "agent"), "agent")
    servlet.start()
    publish_values(open_declared_producer(grid, name="second"), 4)
    servlet.run_jobs()
    assert query_history_values(grid) == [1, 2, 3, 4]
    with expect_quarantine("RgmaProducers"):
        grid.latest("SELECT name FROM RgmaProducers")
    servlet.stop()
    repair_and_restart(servlet)
    assert sorted(grid.latest("SELECT name FROM RgmaProducers")) == [("agent",), ("second",)]


@pytest.mark.parametrize("table", ["load", "totals"])
def test_republishers_resume_after_the_repair(start_embedded, table):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet, retry_for=0)
    rollup = grid.rollup("totals", "SELECT host, sum(v) AS v FROM load GROUP BY host", period="1d")
    archiver, watch = grid.archiver("copy", SELECT_ALL), grid.watch("high", f"{SELECT_ALL} WHERE v > 1")
    publish_values(producer := open_declared_producer(grid), 1)
    rollup.flush()
    table_id = servlet.servlet.tables.schema.find_by_name(table)[0].table.id
    servlet.stop()
    corrupt_byte(servlet.data / f"logs/{table_id}/epochs", 14)
    servlet.start()
    with expect_quarantine(table):
        rollup.flush()
    assert grid.rollups()[0]["state"] == "failing"
    assert len(grid.archivers() + grid.watches()) == 2
    servlet.stop()
    repair_and_restart(servlet)
    publish_values(producer, 2)
    for republisher in (rollup, archiver, watch):
        republisher.flush()
    assert sum(query_history_values(grid, "totals")) == 3
    assert list(grid.history("SELECT event FROM high")) == [("enter",)]


def test_backup_includes_the_quarantined_log(start_embedded, tmp_path):
    grid, _ = create_tables(servlet := start_embedded())
    servlet.stop()
    corrupt_byte(find_segment(servlet, "BBBB"), "BBBB")
    servlet.start()
    create_backup(servlet, tmp_path / "backup")
    servlet.stop()
    servlet.data = tmp_path / "restored"
    assert "record 1 cannot be read" in run_command("restore", tmp_path / "backup", "--data", servlet.data)
    repair_and_restart(servlet)
    assert (query_history_values(grid), query_history_values(grid, "other")) == ([1, 3], [10])


def test_quarantined_table_can_be_dropped(start_embedded):
    grid, producer = create_tables(servlet := start_embedded())
    servlet.stop()
    corrupt_byte(path := find_segment(servlet, "BBBB"), "BBBB")
    servlet.start()
    grid.execute("DROP TABLE load")
    with expect_error("unknown_table"):
        publish_values(producer, 4)
    assert (get_quarantined_names(servlet), path.parent.exists()) == ([], False)


@pytest.mark.usefixtures("fast_retries")
def test_spool_delivers_after_the_repair(start_process, tmp_path, caplog):
    grid, _ = create_tables(servlet := start_process())
    assert len(query_latest_values(grid)) == 3  # The store now has the record that the repair will discard.
    with servlet.connect().producer(spool=tmp_path / "spool") as producer:
        producer.declare_table("load")
        producer.flush()
        servlet.process.terminate()  # This flushes the store, and empties the commit log, which has a copy.
        servlet.process.wait(30)
        corrupt_byte(find_segment(servlet, "BBBB"), "BBBB")
        servlet.start()
        assert "table load is quarantined" in servlet.output
        publish_values(producer, 4, 5)
        wait_until(lambda: has_client_warning(caplog))
        servlet.stop()
        repair_and_restart(servlet)
        producer.flush()
    assert query_history_values(grid) == [1, 2, 3, 4, 5]
