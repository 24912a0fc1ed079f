"""Uses the whole client API of release 0.1.0. `test_released_client` runs it with a released `rgma` package."""

from datetime import UTC, date, datetime, time
from pathlib import Path

import pyarrow as pa
import pytest

import rgma

REPORT = b"""<rteval><Measurements><Profile><hwlatdetect><RunParams duration="60" threshold="15" window="1" width="1"/>
<samples count="1"><sample timestamp="1352993574.25" duration="17"/></samples>
</hwlatdetect></Profile></Measurements></rteval>"""


def expect_error(code):
    return pytest.raises(rgma.PermanentError, check=lambda error: error.code == code)


def pop_values(consumer, count):
    return [consumer.pop(1, timeout=60)[0].v for _ in range(count)]


def check_column_types(grid):
    grid.execute("CREATE TABLE types (i INTEGER, d DOUBLE, b BOOLEAN, t TEXT, day DATE, hour TIME, moment TIMESTAMP)")
    rows = [(2**63 - 1, 0.1, True, "東京", date(1, 1, 1), time(23, 59), datetime(2026, 1, 1, tzinfo=UTC)), (None,) * 7]
    with grid.producer() as producer:
        producer.declare_table("types")
        producer.insert("types", rows)
    result = grid.history("SELECT * FROM types ORDER BY i")
    assert [row[:-1] for row in result] == rows
    assert result.to_arrow().shape == (2, 8)
    assert [column["name"] for column in grid.describe("types")["columns"]][:2] == ["i", "d"]


def check_producers_and_consumers(grid):
    producer = grid.producer(name="sensor")
    producer.declare_table(
        "load", "v < 100", create="CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE)", cleanup="v < 0"
    )
    consumer = grid.continuous("SELECT v FROM load WHERE v > ?", [0], name="reader")
    for _ in range(2):
        producer.insert("load", [("a", 1)], key="once")
    producer.insert("load", pa.table({"host": ["b"], "v": [2.0]}))
    producer.insert_sql("INSERT INTO load VALUES ('c', 3)")
    (rejection,) = producer.insert("load", [{"host": "d", "v": -1}, {"host": "e", "v": 100}], on_error="skip")
    assert (rejection.row, rejection.column) == (1, "v")
    producer.show_sign_of_life()
    producer = grid.reconnect(producer.disconnect())
    assert producer.clean("load") == 1

    assert pop_values(consumer, 1) == [1]
    consumer.commit()
    cursor = consumer.cursor
    consumer.close()
    for options in ({"name": "reader"}, {"cursor": cursor}):
        with grid.continuous("SELECT v FROM load WHERE v > ?", [0], **options) as consumer:
            assert pop_values(consumer, 2) == [2, 3]
    grid.drop_consumer("reader")
    with grid.continuous("SELECT v FROM load", snapshot=True) as consumer:
        assert sorted(pop_values(consumer, 3)) == [1, 2, 3]
    with grid.continuous("SELECT v FROM load", since="1h") as consumer:
        assert pop_values(consumer, 1) == [1]
        assert pop_values(grid.continuous("SELECT v FROM load", cursor=consumer.cursor), 1) == [2]

    with grid.producer(spool="spool") as spooling_producer:
        spooling_producer.declare_table("load")
        spooling_producer.insert("load", [("a", 4), ("a", "text")])
        assert [dead_letter.code for dead_letter in spooling_producer.flush()] == ["bad_value"]
    assert sorted(grid.latest("SELECT host, v FROM load")) == [("a", 4), ("b", 2), ("c", 3)]
    assert "sensor" in [entry["name"] for entry in grid.status()["producers"]]


def check_large_result(grid):
    with grid.producer() as producer:
        producer.declare_table("numbers", create="CREATE TABLE numbers (n INTEGER)")
        producer.insert("numbers", pa.table({"n": range(40_000)}))
    assert [row.n for row in grid.history("SELECT n FROM numbers ORDER BY n")] == list(range(40_000))


def check_republishers(grid):
    archiver = grid.archiver("archive", "SELECT * FROM load")
    rollup = grid.rollup("daily", "SELECT host, sum(v) AS total FROM load GROUP BY host", period="1d")
    watch = grid.watch("high", "SELECT v FROM load WHERE v > 3")
    for republisher in (archiver, rollup, watch):
        republisher.pause()
        assert republisher.status()["state"] == "paused"
        republisher.resume()
        republisher.flush()
    assert archiver.set_aside() == []
    assert rollup.restate("1h").windows >= 1
    assert list(grid.latest("SELECT total FROM daily WHERE host = 'b'")) == [(2,)]
    assert list(grid.history("SELECT host, event FROM high")) == [("a", "enter")]
    watch.drop()
    assert (len(grid.archivers()), len(grid.rollups()), grid.watches()) == (1, 1, [])


def check_administration(grid):
    with rgma.connect(token=grid.create_token("alice", groups=["RAL"])["token"]) as alice_grid:
        assert alice_grid.caller()["groups"] == ["RAL"]
        with expect_error("forbidden"):
            alice_grid.latest("FROM load")
        grid.revoke_token("alice")
        with expect_error("unauthorized"):
            alice_grid.caller()
    assert grid.submit(REPORT).wait(60)["rows"]["hwlatdetect_samples"] == 1
    assert [site["state"] for site in grid.sites()] == ["live"]
    assert grid.backup("site.rgma") == Path("site.rgma").stat().st_size


def main():
    assert Path(rgma.__file__).is_relative_to(Path.cwd()), f"{rgma.__file__} is not the released package"
    with rgma.connect() as grid:
        check_column_types(grid)
        check_producers_and_consumers(grid)
        check_large_result(grid)
        check_republishers(grid)
        check_administration(grid)


if __name__ == "__main__":
    main()
