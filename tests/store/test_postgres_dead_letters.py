"""Dead-letter rows: those that the database rejects."""

from dataclasses import replace

import pytest

from rgma.codec import wire
from rgma_servlet.model.tables import Column
from tests.store.archive import DAY, LOAD, NOON, ROLLUP_TABLE

TRIGGER = """
    CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN IF NEW.v > 100 THEN RAISE 'too high' USING ERRCODE = '{}'; END IF; RETURN NEW; END $$;
    CREATE CONSTRAINT TRIGGER reject AFTER INSERT ON keep INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION reject()
"""


@pytest.fixture(params=[("latest", LOAD), ("history", ROLLUP_TABLE)], ids=["latest", "revised"])
def replacing_archive(request, create_postgres_archive, psql):
    """An archive whose rows replace each other, and which rejects v > 100 until `drop_constraint()` is called."""
    archive = create_postgres_archive(*request.param)
    rows_table = "keep" if archive.table_kind == "history" else "rgma_1_latest"
    psql(f"ALTER TABLE {rows_table} ADD CONSTRAINT low CHECK (v <= 100)")
    archive.drop_constraint = lambda: psql(f"ALTER TABLE {rows_table} DROP CONSTRAINT low")
    return archive


@pytest.mark.parametrize(
    ("ddl_statement", "reason"),
    [
        ("ALTER TABLE keep ADD CONSTRAINT low CHECK (v < 100)", 'check constraint "low"'),
        (TRIGGER.format("P0001"), "too high"),
        (TRIGGER.format("U1234"), "too high"),
        ("ALTER TABLE keep ALTER v TYPE smallint", "smallint out of range"),
        ("ALTER TABLE keep ALTER v TYPE bigint", "v does not fit the type bigint"),
        ("ALTER TABLE keep ALTER host TYPE varchar(3)", "host does not fit the type character varying(3)"),
    ],
    ids=["check", "trigger", "custom sqlstate", "range", "rounding", "truncation"],
)
def test_only_rejected_row_of_batch_is_dead_lettered(create_postgres_archive, psql, ddl_statement, reason):
    archive = create_postgres_archive()
    psql(ddl_statement)
    archive.add_rows(("a", 1), ("long", 99999.5), ("c", 3))
    assert archive.read_rows() == [("a", 1), ("c", 3)]
    count, (row,) = archive.archive_table.list_dead_letters(10)
    assert (count, row["values"]) == (1, {"host": "long", "v": 99999.5, "RgmaTimestamp": wire.from_micros(NOON)})
    assert reason in row["reason"]


def test_retry_inserts_each_row_once_and_preserves_identity(create_postgres_archive, psql):
    archive = create_postgres_archive()
    psql("ALTER TABLE keep ADD CONSTRAINT one CHECK (v::int % 1000 <> 1), ADD CONSTRAINT two CHECK (v <> 2)")
    archive.add_rows(*[("a", index) for index in range(5000)], RgmaHolder=2**64 - 1)
    assert [v for _, v in archive.list_dead_letters()] == [1, 2, 1001, 2001, 3001, 4001]
    assert archive.archive_table.list_dead_letters(0) == (6, [])
    assert archive.retry_dead_letters() == 0
    psql("ALTER TABLE keep DROP CONSTRAINT one")
    assert [archive.retry_dead_letters(), archive.retry_dead_letters()] == [5, 0]
    assert archive.list_dead_letters() == [("a", 2)]
    assert archive.read_rows("v, RgmaRow, RgmaHolder") == [
        (index, index, 2**64 - 1) for index in range(5000) if index != 2
    ]


def test_every_row_of_batch_can_be_rejected(replacing_archive):
    rows = [(f"host{index:03}", 101) for index in range(500)]
    replacing_archive.add_rows(*rows)
    assert (replacing_archive.read_rows(), replacing_archive.list_dead_letters()) == ([], rows)
    replacing_archive.drop_constraint()
    assert (replacing_archive.retry_dead_letters(), replacing_archive.read_rows()) == (500, rows)


def test_column_names_are_escaped_during_bisection(create_postgres_archive, psql):
    columns = (Column("found", "TEXT"), Column("it's $$ {0} 100%", "DOUBLE"), Column("sqlstate", "TEXT"))
    archive = create_postgres_archive(table=replace(ROLLUP_TABLE, columns=columns, key=("found",)))
    psql('ALTER TABLE keep ALTER "it\'s $$ {0} 100%" TYPE real')
    archive.add_rows(("a", 0.5, "x"), ("b", 0.1, "y"))
    assert (archive.read_rows("found, sqlstate"), archive.archive_table.list_dead_letters(0)[0]) == ([("a", "x")], 1)


def test_dead_letters_roll_back_with_transaction(replacing_archive):
    with (
        pytest.raises(ZeroDivisionError),
        replacing_archive.archive_table.begin_transaction(replacing_archive.table, {}) as transaction,
    ):
        transaction.add_tuples(replacing_archive.build_tuples(("a", 101)))
        raise ZeroDivisionError
    assert replacing_archive.list_dead_letters() == []


def test_removal_and_retention_apply_to_dead_letters(create_postgres_archive, psql):
    archive = create_postgres_archive(table=replace(LOAD, history_retention=2 * 86400))
    psql("ALTER TABLE keep ADD CHECK (v <= 100)")
    archive.add_rows(("a", 1), ("a", 101), ("b", 102), ("c", 103, NOON - 3 * DAY))
    assert archive.remove_rows("host = 'a'") == 2
    archive.purge_expired(NOON)
    assert archive.list_dead_letters() == [("b", 102)]


def test_retry_never_overwrites_newer_row(replacing_archive):
    replacing_archive.add_rows(("inserted", 101), ("removed", 102), ("rejected", 103), ("first", 104))
    replacing_archive.add_rows(("inserted", 1), ("rejected", 105))
    replacing_archive.add_rows(("removed", None), RgmaRemoved=NOON)
    replacing_archive.drop_constraint()
    assert replacing_archive.retry_dead_letters() == 2
    assert [row for row in replacing_archive.read_rows() if row[1]] == [
        ("first", 104),
        ("inserted", 1),
        ("rejected", 105),
    ]


def test_older_row_does_not_supersede_dead_letter(create_postgres_archive, psql):
    archive = create_postgres_archive("latest")
    psql("ALTER TABLE rgma_1_latest ADD CONSTRAINT low CHECK (v <= 100)")
    for row in (("a", 101), ("a", 102, NOON - 2), ("a", 1, NOON - 1)):
        archive.add_rows(row)
    psql("ALTER TABLE rgma_1_latest DROP CONSTRAINT low")
    assert (archive.retry_dead_letters(), archive.read_rows()) == (1, [("a", 101)])


def test_removing_dead_letter_removes_superseded_row(replacing_archive):
    replacing_archive.add_rows(("a", 1))
    replacing_archive.add_rows(("a", 101))
    assert replacing_archive.remove_rows("v = 101") == 1
    assert replacing_archive.list_dead_letters() == []
    assert [row for row in replacing_archive.read_rows() if row[1]] == []
