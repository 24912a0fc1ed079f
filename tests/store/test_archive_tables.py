"""The `ArchiveTable` contract, tested on each implementation."""

import random
from dataclasses import replace
from datetime import UTC, date, datetime, time

import pytest

from rgma_servlet.model.tables import Column, Table
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter
from tests.store.archive import DAY, HOUR, LOAD, NOON, ROLLUP_TABLE

parametrize_table_kind = pytest.mark.parametrize("table_kind", ["history", "latest"])

TEXTS = [
    "\ufeffmark",
    "",
    "NULL",
    r"\N",
    "it's C:\\tmp\\",
    "a\n\\.\nb",
    "\\.",
    '"',
    "\r\n",
    " , ",
    "Zürich 東京 🙂",
    "%s",
]
VALUES = {
    "TEXT": TEXTS,
    "BIGINT": [2**63 - 1, -(2**63), 0, -1],
    "DOUBLE": [-0.0, 0.0, 0.1 + 0.2, 5e-324, 2.2250738585072014e-308, 1.7976931348623157e308, 1e23, -1 / 3],
    "BOOLEAN": [True, False],
    "DATE": [date.min, date.max, date(1582, 10, 10), date(1999, 12, 31)],
    "TIME": [time.min, time.max, time(1, 2, 3, 400)],
    "TIMESTAMP": [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), datetime(1969, 1, 1, tzinfo=UTC)],
}


@parametrize_table_kind
def test_values_round_trip_exactly(create_any_archive, table_kind):
    columns = (Column("id", "BIGINT"), *(Column(f"a {name}", name) for name in VALUES))
    archive = create_any_archive(table_kind, Table("all_types", columns, ("id",), len(columns)))
    value_lists = [*([*values, None] for values in VALUES.values()), VALUES["TIMESTAMP"]]
    rows = [(index, *(values[index % len(values)] for values in value_lists)) for index in range(len(TEXTS) + 1)]
    tuples = archive.build_tuples(*rows, RgmaHolder=2**64 - 2, RgmaEpoch=2**63 - 1, RgmaExpires=NOON + 1)
    with archive.archive_table.begin_transaction(archive.table, {}) as transaction:
        transaction.add_tuples(tuples[:1])  # A column with no NULLs, or only NULLs, uses another code path.
        transaction.add_tuples(tuples[1:-1])
        transaction.add_tuples(tuples[-1:])
    expected = tuples.drop_columns("RgmaRemoved")
    actual = archive.read("ORDER BY id").select(expected.column_names)
    assert actual.schema == expected.schema
    assert repr(actual.to_pylist()) == repr(expected.to_pylist())


@parametrize_table_kind
def test_arbitrary_column_names_are_supported(create_any_archive, table_kind):
    names = ['a"; DROP TABLE keep; --', "100% :x %(y)s", "xmin", "user", "é" * 100 + "1", "é" * 100 + "2", "it's"]
    archive = create_any_archive(
        table_kind, Table("special_names", tuple(Column(name, "TEXT") for name in names), tuple(names[:3]), 7)
    )
    archive.archive_table.open(archive.table)
    archive.add_rows(names, ["other", *names[1:]])
    assert archive.remove_rows('"a""; DROP TABLE keep; --" = \'other\' AND "XMIN" = \'xmin\'') == 1
    actual = archive.read('WHERE "user" IS NOT NULL', ScanFilter(text_values={names[1]: [names[1]]}))
    assert actual.select(names).to_pylist() == [{name: name for name in names}]


def test_history_stores_every_tuple(create_any_archive):
    archive = create_any_archive()
    archive.add_rows(*[(f"host{index % 7}" * 50, index) for index in range(20_000)])
    archive.add_rows(("host0" * 50, 0))
    assert archive.read_rows("count(*), count(DISTINCT v), count(DISTINCT host)") == [(20_001, 20_000, 7)]


def test_state_commits_atomically_with_rows(create_any_archive):
    archive, state = create_any_archive(), {"next": 2**63 - 1, "copied": None}
    with archive.archive_table.begin_transaction(LOAD, state) as transaction:
        transaction.add_tuples(archive.build_tuples(("a", 1)))
    with pytest.raises(ZeroDivisionError), archive.archive_table.begin_transaction(LOAD, {"next": 0}) as transaction:
        transaction.add_tuples(archive.build_tuples(("b", 2, NOON - 9 * DAY)))
        transaction.remove_tuples("true", NOON, ScanFilter())
        raise ZeroDivisionError
    assert archive.archive_table.open(LOAD) == state
    archive.add_rows(("c", 3, NOON - 9 * DAY))
    assert archive.read_rows() == [("a", 1), ("c", 3)]


@parametrize_table_kind
def test_columns_can_be_added(create_any_archive, table_kind):
    archive = create_any_archive(table_kind)
    archive.add_rows(("a", 1))
    archive.table = replace(LOAD, columns=(*LOAD.columns, Column("Jobs", "INTEGER")))
    archive.archive_table.open(archive.table)
    archive.add_rows(("b", 2, 7))
    assert archive.read_rows("host, v, jobs") == [("a", 1, None), ("b", 2, 7)]


def test_latest_orders_by_timestamp_then_insert_order(create_any_archive):
    archive = create_any_archive("latest")
    archive.add_rows(("a", 1), ("b", 1), ("c", 1))
    archive.add_rows(("a", 2, NOON - 1), ("b", 2), ("c", 2, NOON + 1), ("C", 2))
    assert archive.read_rows() == [("C", 2), ("a", 1), ("b", 2), ("c", 2)]


def test_long_keys_and_negative_zero_keys_match(create_any_archive):
    archive = create_any_archive("latest", replace(LOAD, key=("host", "v")))
    long_host = random.Random(1).randbytes(9000).hex()
    archive.add_rows((long_host, 0.0))
    archive.add_rows((long_host, -0.0, NOON + 1))
    assert archive.read_rows("host, epoch_us(RgmaTimestamp)") == [(long_host, NOON + 1)]


def test_tombstone_suppresses_older_tuples_for_a_week(create_any_archive):
    archive = create_any_archive("latest")
    archive.add_rows(("a", 1), ("b", 2), ("c", 3))
    assert archive.remove_rows("v = 1") == 1
    assert archive.remove_rows("host = 'a'") == 0
    archive.add_rows(("b", None), RgmaRemoved=NOON)
    archive.add_rows(("a", 4, NOON - 1), ("b", 5, NOON - 1))
    archive.purge_expired(NOON + 7 * DAY)
    assert archive.read_rows("host, v, epoch_us(RgmaRemoved)") == [("a", None, NOON), ("b", None, NOON), ("c", 3, None)]
    archive.add_rows(("b", 6, NOON + 1))
    archive.purge_expired(NOON + 7 * DAY + 1)
    assert archive.read_rows("host, v, RgmaRemoved") == [("b", 6, None), ("c", 3, None)]


def test_revision_replaces_or_removes_row(create_any_archive):
    archive = create_any_archive("history", ROLLUP_TABLE)
    archive.add_rows(("a", 1), (None, 2), ("", 3), ("a", 4, NOON - DAY), ("b", 5))
    archive.add_rows(("a", 10), (None, 20))
    archive.add_rows(("b", None), ("c", None), RgmaRemoved=NOON)
    assert archive.read_rows() == [("", 3), ("a", 4), ("a", 10), (None, 20)]


@pytest.mark.parametrize("key", [(), ("host",)])
@pytest.mark.parametrize(("table_kind", "expected"), [("history", [(2,), (3,)]), ("latest", [(2,)])])
def test_rollup_key_may_be_empty_or_null(create_any_archive, key, table_kind, expected):
    archive = create_any_archive(table_kind, replace(ROLLUP_TABLE, key=key))
    for row in ((None, 1), (None, 2), (None, 3, NOON - 1)):
        archive.add_rows(row)
    assert archive.read_rows("v") == expected


@pytest.mark.parametrize(
    ("condition", "expected_hosts"),
    [
        ("v::BIGINT / 2 = 3.5", ["B", "c"]),
        ("host < 'a'", ["a", "c"]),
        ("v NOT IN (1, 2)", ["B", "c"]),
        ("host::INTEGER = 1", ["B", "a", "c"]),
        ("\"RgmaProducer\" = 'ffffffffffffffff'", ["B", "a"]),
        ("true", []),
    ],
)
def test_removal_condition_has_duckdb_semantics(create_any_archive, condition, expected_hosts):
    archive = create_any_archive()
    archive.add_rows(("a", 7), ("B", 1, NOON - DAY))
    archive.add_rows(("c", None, NOON - 2 * DAY), RgmaHolder=2**64 - 1)
    assert archive.remove_rows(layout.build_delete_condition(condition)) == 3 - len(expected_hosts)
    assert archive.read_rows("host") == [(host,) for host in expected_hosts]


def test_scan_returns_all_rows_matching_filter(create_any_archive):
    archive = create_any_archive()
    archive.add_rows(("it's\\", 1), ("it's\\", 2, NOON + 1), ("b", 3))
    scan_filter = ScanFilter(NOON, NOON + 1, {"host": ["it's\\", "\0"]}, ["v"])
    assert ("it's\\", 1) in archive.read_rows(scan_filter=scan_filter)
    assert len(archive.read_rows(scan_filter=ScanFilter(-(2**62), 2**62))) == 3


def test_latest_scan_returns_superseding_rows_despite_filter(create_any_archive):
    archive = create_any_archive("latest", replace(LOAD, columns=(LOAD.columns[0], Column("v", "TEXT"))))
    archive.add_rows(("a", "Done"))
    assert archive.read_rows(scan_filter=ScanFilter(until=NOON, text_values={"v": ["Running"]})) == [("a", "Done")]


@parametrize_table_kind
def test_purge_removes_only_expired_rows(create_any_archive, table_kind):
    archive = create_any_archive(table_kind, replace(LOAD, history_retention=2 * 86400, latest_retention=2 * 86400))
    archive.add_rows(("old", 1, NOON - 5 * DAY), ("new", 2, NOON - DAY), ("same_partition", 3, NOON - 9 * DAY))
    archive.add_rows(("long_lived", 4, NOON - 9 * DAY), RgmaExpires=NOON + 30 * DAY)
    archive.add_rows(("short_lived", 5, NOON - DAY), RgmaExpires=NOON - HOUR)
    archive.purge_expired(NOON)
    assert {("new", 2), ("long_lived", 4)} <= set(archive.read_rows())
    archive.purge_expired(NOON + 2 * DAY)
    assert [row for row in archive.read_rows() if row[1]] == [("long_lived", 4)]


def test_removed_future_tuple_does_not_block_its_key(create_any_archive):
    archive = create_any_archive("latest")
    archive.add_rows(("a", 1, NOON + HOUR))
    assert archive.remove_rows("v = 1") == 1
    archive.add_rows(("a", 2, NOON + 1))
    assert archive.read_rows() == [("a", 2)]
