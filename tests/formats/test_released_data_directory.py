"""A standalone servlet's data directory of release 0.1.0 still opens.

Unlike the grid archive, it has no signing key, its journal starts with a snapshot, and its table `load` was altered
after the last record that the store applied. Its rows were written from `WRITE_TIME`.
"""

from contextlib import closing
from datetime import UTC, datetime, timedelta

from tests.formats.archives import FIXTURE_DIRECTORY, ShiftedClockServlet, extract_archive, rewind_wall_clock
from tests.formats.write_fixture import ALL_TYPES_ROWS
from tests.harness.load import drain_values, expect_error, query_history_values, query_latest_values
from tests.maintenance.commands import run_command

WRITE_TIME = datetime(2026, 1, 1, tzinfo=UTC)


def insert_load_row(producer, values, second, **options):
    row = dict(zip(["site", "host", "v", "rack"], values, strict=False))
    producer.insert("load", [row | {"RgmaTimestamp": WRITE_TIME + timedelta(seconds=second)}], **options)


def test_data_directory_opens_with_all_objects(tmp_path, monkeypatch):
    data_directory = extract_archive(FIXTURE_DIRECTORY / "data-0.1.0.tar.xz", tmp_path / "data")
    assert not {"signing.key", "admin.token"} & {path.name for path in data_directory.iterdir()}
    assert "is sound: 6 tables" in run_command("check", "--data", data_directory)

    with closing(ShiftedClockServlet(data_directory, rewind_wall_clock(monkeypatch), name="fixture")) as servlet:
        grid = servlet.connect()
        status = grid.status()
        producers = {(entry["name"], entry["kind"], entry["state"]) for entry in status["producers"]}
        assert producers == {("ral", "full", "disconnected"), (None, "history", "closed")}
        assert [(rule["table"], rule["predicate"]) for rule in status["cleanups"]] == [("load", "v < 0")]
        assert grid.describe("load")["history_retention"] == 30 * 86400
        rows = grid.history("SELECT * FROM kinds ORDER BY RgmaTimestamp, i")
        assert [row[:-1] for row in rows] == ALL_TYPES_ROWS * 2

        producer = grid.producer(name="ral")
        # Retries of a vector that the store had applied, and of one that was only in the log.
        insert_load_row(producer, ("RAL", "wn1", 1.0), 1, key="applied")
        insert_load_row(producer, ("RAL", "wn1", 5.0, "rack 5"), 5, key="unapplied")
        insert_load_row(producer, ("RAL", "wn2", 0.0), 1)  # Older than the tuple that was cleaned up.
        with expect_error("outside_predicate"):
            insert_load_row(producer, ("CERN", "wn3", 6.0), 6)
        assert query_history_values(grid) == [-2, 0, 1, 3, 4, 5]
        assert query_latest_values(grid) == {"wn1": 5, "wn4": 4}
        assert list(grid.history("SELECT v, rack FROM load WHERE rack IS NOT NULL")) == [(5, "rack 5")]
        assert drain_values(grid.continuous("SELECT host, v FROM load", name="alarms")) == [-2, 3, 4, 5, 0]
        grid.rollup("daily").flush()
        assert sorted(grid.latest("SELECT site, total FROM daily")) == [("CERN", 3), ("RAL", 8)]
        grid.watch("high").flush()
        assert sorted(grid.history("SELECT host, event FROM high")) == [("wn1", "enter"), ("wn4", "enter")]

        user_grid = servlet.connect(token=grid.create_token("bob", groups=["ral"])["token"])
        assert {row.host for row in user_grid.history("SELECT host FROM hosts")} == {"wn1", "wn2", "wn4"}
        with expect_error("forbidden"):
            user_grid.history("SELECT v FROM load")
    assert "is sound" in run_command("check", "--data", data_directory)
