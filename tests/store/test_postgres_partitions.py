"""Time partitions of a PostgreSQL history table."""

import random
import re
from dataclasses import replace

import psycopg

from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.archive.postgres import copy_encoding
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS
from tests.store.archive import DAY, HOUR, LOAD, NOON

TWO_DAY_RETENTION_TABLE = replace(LOAD, history_retention=2 * 86400)


def list_partitions(psql):
    names = psql("SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = 'keep'::regclass ORDER BY 1")
    return [name.removeprefix("rgma_1_") for (name,) in names]


def test_purge_creates_future_partitions(create_postgres_archive, psql):
    archive = create_postgres_archive()
    archive.purge_expired(NOON)
    archive.purge_expired(NOON + HOUR)
    assert list_partitions(psql) == ["20260310_00", "20260311_00", "20260312_00"]


def test_short_retention_uses_hourly_partitions(create_postgres_archive, psql):
    create_postgres_archive(table=replace(LOAD, history_retention=3600)).purge_expired(NOON)
    assert list_partitions(psql) == ["20260310_12", "20260310_13", "20260310_14"]


def test_older_tuples_get_wider_partitions(create_postgres_archive, psql):
    create_postgres_archive().add_rows(*[("a", 1, NOON - days * DAY) for days in (0, 3, 40, 41, 42, 100, 3000)])
    # January's monthly partition ends at the start of the existing daily partition for January 29.
    assert list_partitions(psql) == [
        "20170101_00",
        "20251101_00",
        "20260101_00",
        "20260129_00",
        "20260307_00",
        "20260310_00",
    ]


def test_scattered_timestamps_create_bounded_partition_count(create_postgres_archive, psql):
    archive, generator = create_postgres_archive(), random.Random(1)
    for earliest in (MIN_TIMESTAMP_MICROS, NOON - 20_000 * DAY, NOON - 1000 * DAY):
        archive.add_rows(*[("a", 1, generator.randrange(earliest, NOON)) for _ in range(1000)])
    assert len(list_partitions(psql)) < 150
    assert archive.read_rows("count(*)") == [(3000,)]


def test_time_bounded_scan_prunes_partitions(create_postgres_archive, psql, monkeypatch):
    archive, statements, original_open_copy = create_postgres_archive(), [], copy_encoding._open_copy
    archive.add_rows(*[("a", days, NOON - days * DAY) for days in range(6)])
    monkeypatch.setattr(
        copy_encoding, "_open_copy", lambda session, sql: statements.append(sql) or original_open_copy(session, sql)
    )
    assert archive.read_rows("v", ScanFilter(NOON - 3 * DAY, NOON - DAY - 12 * HOUR)) == [(2,), (3,)]
    plan = psql("EXPLAIN " + re.fullmatch(r"COPY \((.*)\) TO STDOUT.*", statements[0])[1])
    assert set(re.findall(r"rgma_1_(\d+)_00", str(plan))) == {"20260307", "20260308"}


def test_partition_is_dropped_when_all_rows_have_expired(create_postgres_archive, psql):
    archive = create_postgres_archive(table=TWO_DAY_RETENTION_TABLE)
    archive.add_rows(("a", 1, NOON - 3 * DAY), ("b", 2, NOON - 2 * DAY), ("c", 3, NOON - 2 * DAY + HOUR))
    archive.add_rows(("d", 4, NOON - 4 * DAY), RgmaExpires=NOON + 10 * DAY)
    archive.purge_expired(NOON)
    assert list_partitions(psql)[:3] == ["20260306_00", "20260308_00", "20260310_00"]
    assert archive.read_rows("v") == [(2,), (3,), (4,)]
    archive.purge_expired(NOON + HOUR)
    assert list_partitions(psql)[:2] == ["20260306_00", "20260310_00"]
    archive.purge_expired(NOON + 10 * DAY)
    assert list_partitions(psql) == ["20260320_00", "20260321_00", "20260322_00"]


def test_nonempty_partition_is_not_dropped_without_retention(create_postgres_archive):
    archive = create_postgres_archive()
    archive.add_rows(("a", 1))
    archive.add_rows(("b", 2), RgmaExpires=NOON + HOUR)
    archive.purge_expired(NOON + 1000 * DAY)
    assert archive.read_rows() == [("a", 1)]


def test_long_running_reader_delays_only_partition_drop(create_postgres_archive, database):
    archive = create_postgres_archive(table=TWO_DAY_RETENTION_TABLE)
    archive.add_rows(("old", 1, NOON - 5 * DAY))
    with psycopg.connect(database) as reader:
        reader.execute("TABLE keep")
        archive.add_rows(("late", 2, NOON - DAY))
        archive.purge_expired(NOON)
        assert len(archive.read_rows()) == 2
    archive.purge_expired(NOON)
    assert archive.read_rows() == [("late", 2)]


def test_detached_partition_is_replaced_and_unmodified(create_postgres_archive, psql):
    archive = create_postgres_archive()
    archive.add_rows(("a", 1))
    psql("ALTER TABLE keep DETACH PARTITION rgma_1_20260310_00")
    archive.add_rows(("b", 2))
    assert (archive.read_rows("host"), psql("SELECT host FROM rgma_1_20260310_00")) == ([("b",)], [("a",)])
