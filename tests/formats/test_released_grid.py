"""What each release wrote still opens, with every object in it, and can be used further.

Each test runs on the data directory and on the restored backup. The tests share the servlets, so each changes only
tables that no other test reads.
"""

import json
from contextlib import ExitStack, closing
from datetime import timedelta
from types import SimpleNamespace

import duckdb
import pytest

import rgma
from tests.formats import decoders
from tests.formats.archives import ShiftedClockServlet, extract_archive, find_archives, rewind_wall_clock, sort_rows
from tests.formats.write_fixture import (
    ALL_TYPES,
    ALL_TYPES_ROWS,
    HARVEST_ARGUMENTS,
    PRODUCER_KINDS,
    START_TIME,
    get_timestamp,
    insert_row,
    pop_rows,
    send_request,
    write_line,
    write_prometheus_sample,
)
from tests.harness.load import expect_error, expect_temporary_error
from tests.harness.servlets import wait_until
from tests.maintenance.commands import run_command

ARCHIVES = find_archives("grid")


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def archive_path(request):
    return request.param


@pytest.fixture(scope="module", params=["data directory", "backup"])
def site(request, archive_path, tmp_path_factory):
    """The registry RAL, with CERN running too. `rgma check` must pass before and after the tests."""
    directory = extract_archive(archive_path, tmp_path_factory.mktemp("released"))
    is_restored = request.param == "backup"
    data_directory = directory / ("restored" if is_restored else "RAL")
    if is_restored:
        run_command("restore", directory / "RAL.rgma", "--data", data_directory)
    assert "is sound" in run_command("check", "--data", data_directory)
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        offset_ns = rewind_wall_clock(monkeypatch)
        servlet = stack.enter_context(closing(ShiftedClockServlet(data_directory, offset_ns, name="RAL")))
        grid = servlet.connect(retry_for=30)
        if is_restored:
            grid.confirm_access()
        settings = {"name": "CERN", "registry": servlet.url, "token_file": directory / "site.token"}
        remote_servlet = stack.enter_context(closing(ShiftedClockServlet(directory / "CERN", offset_ns, **settings)))
        wait_until(lambda: remote_servlet.url in [entry["url"] for entry in grid.sites()])
        yield SimpleNamespace(
            directory=directory,
            is_restored=is_restored,
            servlet=servlet,
            grid=grid,
            remote_grid=remote_servlet.connect(token=servlet.token),
            **json.loads((directory / "client.json").read_text()),
        )
    assert "is sound" in run_command("check", "--data", data_directory)


def test_archive_has_unapplied_log_records(archive_path, tmp_path):
    data_directory = extract_archive(archive_path, tmp_path) / "RAL"
    sql = "SELECT id FROM entries WHERE kind = 'table' AND content ->> 'name' = 'unapplied'"
    ((table_id,),) = decoders.query_sqlite(data_directory / "catalog.sqlite", sql)
    with duckdb.connect(data_directory / "store.duckdb") as store:
        ((applied_count,),) = store.execute(f"SELECT count(*) FROM history_{table_id}").fetchall()
    assert applied_count < len(decoders.read_log(data_directory / "logs" / table_id)) == 2


def test_unapplied_records_are_applied_and_deduplicated(site):
    assert sort_rows(site.grid.history("SELECT n FROM unapplied")) == ([(1,)] if site.is_restored else [(1,), (2,)])
    producer = site.grid.producer(name="unapplied")
    producer.declare_table("unapplied")
    insert_row(producer, "unapplied", 2, key="unapplied", n=2)
    assert sort_rows(site.grid.history("SELECT n FROM unapplied")) == [(1,), (2,)]


def test_values_of_all_column_types(site):
    columns = site.grid.describe("types")["columns"]
    sql_types = [column["type"] + (f"({column['length']})" if column["length"] else "") for column in columns]
    assert sql_types == [definition.split()[1] for definition in ALL_TYPES.split(", ")]
    producer = site.grid.producer()
    producer.declare_table("types")
    producer.insert("types", ALL_TYPES_ROWS)
    rows = site.grid.history("SELECT * FROM types ORDER BY RgmaTimestamp, i")
    assert [row[:-1] for row in rows] == ALL_TYPES_ROWS * 2


def test_altered_table(site):
    definition = site.grid.describe("altered")
    assert (definition["history_retention"], definition["latest_retention"]) == (30 * 86400, 2 * 86400)
    expected_rows = [("new", 2, "r2", get_timestamp(2)), ("old", 1, None, get_timestamp(1))]
    assert sort_rows(site.grid.history("FROM altered")) == sort_rows(site.grid.latest("FROM altered")) == expected_rows
    with expect_error("missing_value"):
        site.grid.execute("INSERT INTO altered (host) VALUES ('third')")
    site.grid.execute("INSERT INTO altered VALUES ('third', 3)")
    site.grid.execute("ALTER TABLE altered ADD COLUMN slot INTEGER")
    assert sort_rows(site.grid.latest("SELECT v, slot FROM altered")) == [(1, None), (2, None), (3, None)]


def test_dropped_table_stays_dropped_and_its_id_is_not_reused(site):
    with expect_error("unknown_table"):
        site.grid.describe("dropped")
    site.grid.execute("CREATE TABLE dropped (n INTEGER)")
    assert site.grid.describe("dropped")["id"] > site.grid.describe("unapplied")["id"]


def test_agents_tables(site):
    sql = "SELECT series, host, used, inodes, mount FROM disk"
    assert sort_rows(site.grid.latest(sql)) == [("disk,host=wn1", "wn1", 81.5, 52000, "/tmp")]
    write_line(site.grid, "disk,host=wn1 used=81.5,inodes=52000i", 1)  # A retry of a request that the release stored.
    assert len(site.grid.history("FROM disk")) == 2
    write_line(site.grid, "disk,host=wn1 used=90,spare=1i", 2)
    assert sort_rows(site.grid.latest("SELECT host, used, spare FROM disk")) == [("wn1", 90, 1)]
    write_prometheus_sample(site.grid, 0.0, 2)
    samples = site.grid.history("SELECT metric, job, value FROM prometheus ORDER BY RgmaTimestamp")
    assert list(samples) == [("up", "node", 1), ("up", "node", 0)]
    assert sort_rows(site.grid.latest("SELECT value FROM prometheus")) == [(0,)]


def test_producers_of_every_kind_keep_their_declarations_and_keys(site):
    statuses = {entry["name"]: entry for entry in site.grid.status()["producers"]}
    for number, kind in enumerate(PRODUCER_KINDS):
        assert (statuses[kind]["kind"], statuses[kind]["state"]) == (kind, "disconnected")
        producer = site.grid.producer(kind, name=kind)
        assert producer.id == statuses[kind]["id"]
        insert_row(producer, "kinds", number, key="first", host=kind, v=number)  # A retry.
        insert_row(producer, "kinds", number + 10, host=kind, v=number + 10)
        with expect_error("outside_predicate"):
            insert_row(producer, "kinds", number, host="other", v=0)
    assert sort_rows(site.grid.history("SELECT v FROM kinds")) == [(0,), (1,), (10,), (11,)]
    assert sort_rows(site.grid.latest("SELECT host, v FROM kinds")) == [("full", 10), ("latest", 12)]
    with site.grid.continuous("SELECT v FROM kinds", since="1d") as consumer:
        assert [row.v for row in pop_rows(consumer, 10)] == [*range(5), *range(10, 15)]


def test_cleanup_rule_delete_and_producer_handle(site):
    assert [(rule["table"], rule["predicate"]) for rule in site.grid.status()["cleanups"]] == [("cleaned", "v < 0")]
    assert sort_rows(site.grid.history("SELECT host FROM cleaned")) == [("retained",)]
    assert sort_rows(site.grid.latest("SELECT host FROM cleaned")) == [("retained",)]
    with site.grid.continuous("SELECT host FROM cleaned", since="1d") as consumer:
        assert pop_rows(consumer, 2) == [("negative",), ("retained",)]

    producer = site.grid.reconnect(site.handle)
    assert producer.id == site.producer_id
    with expect_error("missing_value"):  # It was opened with auto_timestamp=False.
        producer.insert("cleaned", [("unstamped", 0)])
    insert_row(producer, "cleaned", 1, host="negative", v=5)  # Older than the tuple that was cleaned up.
    insert_row(producer, "cleaned", 20, host="another", v=-2)
    assert producer.clean("cleaned") == 1
    assert sort_rows(site.grid.latest("SELECT host FROM cleaned")) == [("retained",)]


def test_idempotency_keys_of_statements_and_inserts(site):
    send_request(site.grid, "/v1/sql", {"sql": "CREATE TABLE keyed (n INTEGER)", "key": "create-keyed"})
    send_request(site.grid, "/v1/tables/keyed/tuples", [{"n": 1}], Idempotency_Key="row-1")
    send_request(site.grid, "/v1/tables/keyed/tuples", [{"n": 2}], Idempotency_Key="row-2")
    assert sort_rows(site.grid.history("SELECT n FROM keyed")) == [(1,), (2,)]


def test_tokens(site):
    records = {record["name"]: record for record in site.grid.tokens()}
    assert records["bob"]["expires"] - records["bob"]["created"] == timedelta(days=2)
    assert [name for name, record in records.items() if record["revoked"]] == ["revoked"]
    principal = site.servlet.connect(token=site.tokens["alice"]).caller()
    assert (principal["name"], principal["groups"], principal["roles"]) == ("alice", ["RAL"], ["creator"])
    with expect_error("unauthorized"):
        site.servlet.connect(token=site.tokens["revoked"]).caller()


def test_grants_view_and_archiver_with_row_rule(site):
    alice_grid, bob_grid = (site.servlet.connect(token=site.tokens[name], retry_for=0) for name in ("alice", "bob"))
    assert sort_rows(alice_grid.history("SELECT id FROM jobs")) == [("1",)]
    assert sort_rows(bob_grid.latest("SELECT site, id FROM ral_jobs")) == [("RAL", "2")]
    with expect_error("forbidden"):
        bob_grid.history("FROM jobs")
    with expect_error("forbidden"):
        alice_grid.execute("INSERT INTO jobs VALUES ('CERN', '4', 'alice')")
    alice_grid.execute("INSERT INTO jobs VALUES ('RAL', '4', 'alice')")
    assert list(alice_grid.execute("DELETE FROM jobs WHERE id IN ('1', '2')")) == [(1,)]

    archiver = alice_grid.archiver("alice_jobs")
    archiver.flush()
    assert (archiver.status()["owner"], archiver.status()["last_error"]) == ("alice", None)
    # The archiver has only Alice's tuples, and must not be taken for a complete copy.
    assert sort_rows(site.grid.history("SELECT id FROM jobs")) == [("2",), ("3",), ("4",)]

    # Release 0.1.0 accepted a rule outside the primary key without WITH OVERWRITE.
    with expect_temporary_error("grant_suspended"):
        bob_grid.execute("INSERT INTO jobs VALUES ('RAL', '5', 'bob')")
    site.grid.execute("GRANT INSERT ON jobs TO bob WITH OVERWRITE WHERE owner = current_user")
    bob_grid.execute("INSERT INTO jobs VALUES ('RAL', '5', 'bob')")


def test_archivers_rollup_and_watch_resume(site):
    grid = site.grid
    states = {entry["name"]: entry["state"] for entry in [*grid.archivers(), *grid.rollups(), *grid.watches()]}
    assert [name for name, state in states.items() if state == "paused"] == ["paused"]
    assert sort_rows(grid.history("SELECT host, v FROM load WHERE v > 2")) == [("wn1", 3), ("wn2", 5)]
    assert sort_rows(grid.latest("SELECT host, v FROM load")) == [("wn1", 3), ("wn2", 5)]
    assert sort_rows(grid.latest("SELECT host, total, mean FROM hourly")) == [("wn1", 4, 2), ("wn2", 5, 5)]
    assert sort_rows(grid.history("SELECT host, event FROM alarms")) == [("wn2", "enter")]

    producer = grid.producer("resilient", name="load")
    insert_row(producer, "load", 4, host="wn1", v=8)
    insert_row(producer, "load", 5, host="wn2", v=6)  # Its alarm is raised already.
    insert_row(producer, "load", 6, host="wn2", v=-2)
    grid.archiver("paused").resume()
    for name in ("high_history", "all_latest", "paused"):
        grid.archiver(name).flush()
    grid.rollup("hourly").flush()
    grid.watch("alarms").flush()

    assert sort_rows(grid.history("SELECT v FROM load WHERE v > 2")) == [(3,), (5,), (6,), (8,)]
    assert sort_rows(grid.history("SELECT v FROM load WHERE v < 0")) == [(-2,)]
    assert sort_rows(grid.latest("SELECT host, v FROM load")) == [("wn1", 8), ("wn2", -2)]
    assert sort_rows(grid.latest("SELECT host, total, mean FROM hourly")) == [("wn1", 12, 4), ("wn2", 9, 3)]
    events = sort_rows(grid.history("SELECT host, event FROM alarms"))
    assert events == [("wn1", "enter"), ("wn2", "enter"), ("wn2", "leave")]


def test_consumers_resume_at_both_sites(site):
    assert sorted(entry["name"] for entry in site.grid.sites()) == ["CERN", "RAL"]
    assert sort_rows(site.remote_grid.latest("SELECT site, v FROM usage")) == [("CERN", 20), ("RAL", 2)]
    assert {entry["name"] for entry in site.grid.status()["consumers"]} >= {"billing", None}
    named_consumer = site.grid.continuous("SELECT * FROM usage", name="billing")
    unnamed_consumer = site.grid.continuous("SELECT v FROM usage", cursor=site.cursor)
    site.remote_grid.execute("INSERT INTO usage VALUES ('CERN', 30)")
    for consumer in (named_consumer, unnamed_consumer):
        with consumer:
            assert sorted(row.v for row in pop_rows(consumer, 3)) == [2, 20, 30]


def test_result_files_survive_a_restart_but_are_not_in_a_backup(site):
    sql = "SELECT n FROM numbers WHERE n < 3"
    if site.is_restored:
        with expect_error("gap"):
            site.grid.continuous(sql, name="snapshot", snapshot=True).pop(timeout=30)
        return
    with site.grid.continuous(sql, name="snapshot", snapshot=True) as consumer:
        assert sorted([site.first_snapshot_value, *(row.n for row in pop_rows(consumer, 2))]) == [0, 1, 2]
    frame = json.loads(send_request(site.grid, f"/v1/answers/{site.result_id}?row=39799"))
    assert (frame["total"], frame["rows"]) == (40_000, [{"n": 198}] + [{"n": 199}] * 200)


def test_submissions(site):
    ids = {entry["name"]: entry["id"] for entry in site.grid.submissions()}
    assert ids.keys() == ({"done", "failed"} if site.is_restored else {"done", "failed", "queued"})
    assert site.grid.submission(ids["done"]).status()["rows"]["hwlatdetect_samples"] == 1
    failed_submission = site.grid.submission(ids["failed"])
    assert failed_submission.status()["state"] == "failed"
    failed_submission.retry()
    with pytest.raises(rgma.PermanentError, match="XML"):
        failed_submission.wait(60)
    if not site.is_restored:
        site.grid.submission(ids["queued"]).wait(60)
    durations = sort_rows(site.grid.history("SELECT duration FROM hwlatdetect_samples"))
    assert durations == ([(17,)] if site.is_restored else [(17,), (18,)])


def test_spool_sends_only_its_unsent_tuples(site):
    spool_directory = site.directory / "spool"
    with site.grid.producer(name="spooler", spool=spool_directory, termination_interval="1d") as producer:
        producer.insert("spooled", [(5,)])
        producer.flush()
    rows = list(site.grid.history("SELECT n, RgmaTimestamp FROM spooled ORDER BY n"))
    assert [row.n for row in rows] == [1, 2, 3, 4, 5]
    # A spooled tuple has the time of the publisher's call, not that of its delivery.
    assert rows[3].RgmaTimestamp < START_TIME + timedelta(minutes=5) < rows[4].RgmaTimestamp
    dead_letters = map(json.loads, (spool_directory / "refused.jsonl").read_text().splitlines())
    assert [dead_letter["values"] for dead_letter in dead_letters] == [[100], [200]]


def test_harvest_stores_only_new_records(site, monkeypatch):
    monkeypatch.chdir(site.directory)
    decoders.query_sqlite("source.sqlite", "INSERT INTO log VALUES (2, 'late'), (4, 'd')")
    environment = {"RGMA_URL": site.servlet.url, "RGMA_TOKEN": site.servlet.token}
    run_command(*HARVEST_ARGUMENTS, "--state", "harvest.sqlite", env=environment)
    assert sort_rows(site.grid.history("SELECT id, event FROM harvested")) == [
        (1, "a"),
        (2, "late"),
        (3, "c"),
        (4, "d"),
    ]
