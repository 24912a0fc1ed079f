"""Rows that exceed a limit of PostgreSQL: 8,160 bytes for a row, or 2,704 for a B-tree entry."""

import math
import random
from dataclasses import replace
from datetime import UTC, date, datetime, time

import pytest

from rgma_servlet.model.tables import Column
from tests.harness.load import open_declared_producer
from tests.store.archive import DAY, LOAD, NOON

FILLER_COUNT = 997
WIDE = replace(LOAD, columns=(*LOAD.columns, *(Column(f"c{index}", "DOUBLE") for index in range(FILLER_COUNT))))
LAYOUTS = {
    "history": ("history", WIDE),
    "latest": ("latest", WIDE),
    "revised": ("history", replace(WIDE, generator_type="rollup")),
}


def make_row(host, value, double_count=FILLER_COUNT):
    return (host, value, *[0.5] * double_count, *[None] * (FILLER_COUNT - double_count))


@pytest.fixture(params=LAYOUTS)
def archive(request, create_postgres_archive):
    return create_postgres_archive(*LAYOUTS[request.param])


def test_oversized_row_is_dead_lettered_and_other_rows_are_stored(archive):
    archive.add_rows(make_row("a", 1, 3), make_row("b", 2), make_row("c", 3, 3))
    archive.add_rows(make_row("d", 4, 3))
    assert archive.retry_dead_letters() == 0
    assert archive.read_rows("host, v, c2, c3") == [("a", 1, 0.5, None), ("c", 3, 0.5, None), ("d", 4, 0.5, None)]
    count, (row,) = archive.archive_table.list_dead_letters(10)
    assert (count, tuple(row["values"].values())[:-1]) == (1, make_row("b", 2))
    assert "row is too big" in row["reason"]


def test_each_row_near_limit_is_stored_or_dead_lettered(archive):
    double_counts = range(988, FILLER_COUNT + 1)
    for count in double_counts:
        archive.add_rows(make_row(f"h{count}", count, count))
    stored, rejected = archive.read_rows(), archive.list_dead_letters()
    assert stored and rejected
    assert [value for _, value in stored + rejected] == list(double_counts)


def test_delete_evaluates_the_values_of_oversized_rows(archive, psql):
    archive.add_rows(make_row("a", 1), make_row("b", 271828))
    assert archive.remove_rows("v = 271828 AND c996 = 0.5") == 1
    assert archive.list_dead_letters() == [("a", 1)]
    assert psql("SELECT count(*) FROM rgma_1_set_aside AS entry WHERE entry::text LIKE '%271828%'") == [(0,)]


@pytest.mark.parametrize("table_kind", ["history", "latest"])
def test_retention_removes_oversized_rows(create_postgres_archive, table_kind):
    archive = create_postgres_archive(table_kind, replace(WIDE, history_retention=86400, latest_retention=86400))
    archive.add_rows(make_row("a", 1), (*make_row("b", 2), NOON - 3 * DAY))
    archive.purge_expired(NOON)
    assert archive.list_dead_letters() == [("a", 1)]


@pytest.mark.parametrize("layout", ["latest", "revised"])
def test_newer_row_supersedes_an_oversized_row(create_postgres_archive, layout):
    archive = create_postgres_archive(*LAYOUTS[layout])
    archive.add_rows(make_row("a", 1), make_row("b", 2))
    archive.add_rows(make_row("a", 3, 0))
    archive.add_rows(make_row("b", 4))
    assert (archive.read_rows(), archive.list_dead_letters()) == ([("a", 3)], [("b", 4)])


def test_values_of_every_type_survive_in_a_batch_with_an_oversized_row(create_postgres_archive):
    values = {
        "TEXT": ['"\\\n\u00e9\U0001f600', "", "null"],
        "DOUBLE": [-0.0, math.inf, 0.1 + 0.2, 5e-324, math.nan],
        "BIGINT": [-(2**63), 2**63 - 1],
        "BOOLEAN": [True, False],
        "DATE": [date(1, 1, 1), date(9999, 12, 31)],
        "TIME": [time(23, 59, 59, 999999)],
        "TIMESTAMP": [datetime(1, 1, 1, 0, 0, 0, 1, UTC)],
    }
    samples = [(kind, value) for kind, examples in values.items() for value in examples]
    columns = [Column(f'it\'s "{index}" {"x" * 70}', kind) for index, (kind, _) in enumerate(samples)]
    fillers = [Column(f"t{index}", "TEXT") for index in range(500)]
    archive = create_postgres_archive(table=replace(LOAD, columns=(*columns, *fillers), key=()))
    expected = [value for _, value in samples]
    archive.add_rows((*expected, *["x" * 40] * len(fillers)), (*expected, *[None] * len(fillers)))
    (stored,), (rejected,) = archive.read("SELECT *").to_pylist(), archive.archive_table.list_dead_letters(10)[1]
    for row in (stored, rejected["values"]):
        actual = list(row.values())[: len(expected)]
        assert list(map(str, actual)) == list(map(str, expected))


def test_oversized_primary_key_is_dead_lettered(create_postgres_archive):
    key = tuple(Column(f"k{index}", "TEXT") for index in range(700))
    archive = create_postgres_archive(
        table=replace(LOAD, columns=(*LOAD.columns, *key), key=tuple(column.name for column in key))
    )
    archive.add_rows(("a", 1, *["x" * 40] * len(key)), ("b", 2, *["x"] * len(key)))
    assert (archive.read_rows(), archive.list_dead_letters()) == ([("b", 2)], [("a", 1)])


@pytest.mark.parametrize("byte_count", [2000, 10_000])
def test_oversized_index_entry_is_dead_lettered(create_postgres_archive, psql, byte_count):
    archive, host = create_postgres_archive(), random.Random(1).randbytes(byte_count).hex()
    psql("CREATE INDEX ON keep (host)")
    archive.add_rows(("a", 1), (host, 2))
    assert (archive.read_rows(), archive.list_dead_letters()) == ([("a", 1)], [(host, 2)])


def test_format_1_is_upgraded_on_open(create_postgres_archive, psql):
    archive = create_postgres_archive(table=WIDE)
    psql("ALTER TABLE keep ADD CHECK (v < 100)")
    archive.add_rows(make_row("a", 101, 0))
    psql('ALTER TABLE rgma_1_set_aside DROP COLUMN IF EXISTS "RgmaPacked"; UPDATE rgma_holdings SET format = 1')
    archive.archive_table.open(WIDE)
    archive.add_rows(make_row("b", 2))
    assert archive.list_dead_letters() == [("a", 101), ("b", 2)]


def test_archiver_continues_after_999_doubles(start_process, database, psql):
    grid = start_process(stores=f"warehouse={database}").connect()
    grid.execute(f"CREATE TABLE wide ({', '.join(f'c{index} DOUBLE' for index in range(999))})")
    archiver = grid.archiver("keep", "SELECT * FROM wide", store="warehouse")
    producer = open_declared_producer(grid, "wide")
    producer.insert("wide", [(1.5,) * 999])
    producer.insert("wide", [{"c0": 2.5}])
    archiver.flush()
    assert psql("SELECT c0 FROM keep") == [(2.5,)]
    assert [row["values"]["c998"] for row in archiver.set_aside()] == [1.5]
