"""Writes what the installed release stores in PostgreSQL and JetStream. It starts both on loopback.

    python -m tests.formats.write_server_fixture cluster tests/formats/fixtures/cluster-VERSION.tar.xz
    python -m tests.formats.write_server_fixture archiver tests/formats/fixtures/archiver-VERSION.tar.xz

Run both once for each release, and never replace a release's archive. The archives hold:

    database.sql      both: the schema and data of the PostgreSQL database
    streams.json      cluster: the JetStream streams of the clustered site RAL, after SIGKILL
    client.json       cluster: what clients keep: tokens and a cursor
    RAL/              archiver: the data directory of a servlet with the store `pg`, after SIGKILL

The wall clock starts at `START_TIME` in every R-GMA process. The signing keys and tokens are valid for these sites
alone.
"""

import json
import random
import shutil
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import psycopg

import rgma
from tests.formats.dumps import dump_database, dump_streams
from tests.formats.write_fixture import (
    REPORT,
    insert_row,
    pack_directory,
    pop_rows,
    run_rgma,
    run_servlet,
    send_request,
    start_fixture_clock,
)
from tests.harness.nats import Nats
from tests.harness.postgres import Postgres, find_bin_directory

# Even when compressed, it is larger than the `max_payload` of the writer's NATS servers, so it spans messages.
LONG_TEXT = random.Random(0).randbytes(6000).hex()


def connect_as_admin(url):
    return rgma.connect(url, token=Path("RAL/admin.token").read_text().strip())


def write_before_snapshot(grid):
    grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE)")
    grid.execute("GRANT SELECT ON load TO alice WHERE host = 'wn1'")
    grid.continuous("SELECT v FROM load", name="billing", termination_interval="1d").close()
    rollup = grid.rollup("hourly", "SELECT host, sum(v) AS total FROM load GROUP BY host", period="1h")
    producer = grid.producer(name="sensor", termination_interval="1d")
    producer.declare_table("load")
    for value, host in enumerate(["wn1", "wn2", "deleted"], 1):
        insert_row(producer, "load", value, key=f"row-{value}", host=host, v=value)
    producer.disconnect()
    rollup.flush()
    assert len(grid.history("FROM load")) == 3  # The query makes the store apply the log.


def write_after_snapshot(grid):
    """Change the store in each kind of transaction, and return what clients keep."""
    with grid.continuous("SELECT v FROM load", name="billing", termination_interval="1d") as consumer:
        pop_rows(consumer, 3)
        consumer.commit()
    grid.execute("DELETE FROM load WHERE host = 'deleted'")
    grid.execute("ALTER TABLE load ADD COLUMN rack TEXT")
    producer = grid.producer(name="sensor", termination_interval="1d")
    insert_row(producer, "load", 4, key="row-4", host="wn1", v=4, rack="r4")
    producer.disconnect()
    grid.rollup("hourly").flush()
    assert len(grid.history("FROM load")) == 3

    send_request(grid, "/v1/sql", {"sql": "CREATE TABLE notes (note TEXT)", "key": "create-notes"})
    archiver = grid.archiver("all_notes", "SELECT * FROM notes")
    unnamed_consumer = grid.continuous("SELECT note FROM notes", termination_interval="1d")
    # This kind stores nothing, so queries can find its tuples only in the archiver.
    producer = grid.producer("resilient", name="writer", termination_interval="1d")
    producer.declare_table("notes")
    insert_row(producer, "notes", 1, note="short")
    pop_rows(unnamed_consumer, 1)
    insert_row(producer, "notes", 2, note=LONG_TEXT)
    producer.disconnect()
    archiver.flush()

    grid.submit(REPORT.format(17).encode(), name="done").wait(120)
    tokens = {name: grid.create_token(name)["token"] for name in ("alice", "revoked")}
    grid.revoke_token("revoked")
    return {"tokens": tokens | {"admin": grid.endpoint().token}, "cursor": unnamed_consumer.cursor}


def write_cluster(database_url):
    with run_servlet("RAL") as url:
        write_before_snapshot(connect_as_admin(url))
    with closing(Nats("max_payload: 4KB")) as nats:
        options = ("--log", nats.url, "--database", database_url)
        run_rgma("move", "--in", "--data", "RAL", "--name", "RAL", *options)  # It writes a snapshot of the store.
        with run_servlet("RAL", *options) as url:
            grid = connect_as_admin(url)
            grid.execute("CREATE TABLE unapplied (n INTEGER)")
            client_state = write_after_snapshot(grid)
            send_request(grid, "/v1/tables/unapplied/tuples", [{"n": 1}], Idempotency_Key="row-1")
        Path("streams.json").write_text(dump_streams(nats.urls))
    Path("client.json").write_text(json.dumps(client_state, indent=2))
    shutil.rmtree("RAL")


def write_archiver(database_url):
    with psycopg.connect(database_url, autocommit=True) as database:
        with run_servlet("RAL", RGMA_STORES=f"pg={database_url}") as url:
            grid = connect_as_admin(url)
            grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE)")
            republishers = [
                grid.archiver("load_history", "SELECT * FROM load", store="pg", retention="30d"),
                grid.archiver("load_latest", "SELECT * FROM load", store="pg", kind="latest"),
                grid.rollup("hourly", "SELECT host, sum(v) AS total FROM load GROUP BY host", period="1h", store="pg"),
            ]
            for relation in ("load_history", "rgma_2_latest"):
                database.execute(f"ALTER TABLE {relation} ADD CONSTRAINT low CHECK (v < 100)")
            # This kind stores nothing, so queries can find its tuples only in PostgreSQL.
            producer = grid.producer("resilient", name="sensor", termination_interval="1d")
            producer.declare_table("load")
            for second, (host, value) in enumerate([("wn1", 1), ("wn1", 2), ("deleted", 3), ("rejected", 400)], 1):
                insert_row(producer, "load", second, host=host, v=value)
            grid.execute("DELETE FROM load WHERE host = 'deleted'")

            grid.execute("CREATE TABLE events (n INTEGER)")
            storing_producer = grid.producer(name="storing", store="pg", termination_interval="1d")
            storing_producer.declare_table("events")
            insert_row(storing_producer, "events", 1, n=1)
            for republisher in (*republishers, grid.archiver("hourly"), grid.archiver("events")):
                republisher.flush()

            # No archiver can commit until after the SIGKILL, so these tuples are only in the logs.
            database.execute("BEGIN; LOCK TABLE rgma_holdings")
            insert_row(producer, "load", 5, host="wn2", v=5)
            insert_row(storing_producer, "events", 2, n=2)
        database.execute("ROLLBACK")


def main():
    write_contents, archive_path = {"cluster": write_cluster, "archiver": write_archiver}[sys.argv[1]], sys.argv[2]
    start_fixture_clock()
    with closing(Postgres(find_bin_directory())) as postgres, tempfile.TemporaryDirectory() as directory:
        database_url = postgres.create_database()
        with chdir(directory):
            write_contents(database_url)
            Path("database.sql").write_text(dump_database(find_bin_directory() / "pg_dump", database_url))
        pack_directory(Path(directory), archive_path)


if __name__ == "__main__":
    main()
