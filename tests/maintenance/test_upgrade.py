"""The upgrade of a 0.1.0 store: after crashes and kills, and for large tables. See also `tests.formats`."""

import json
import shutil
import subprocess
import sys
import zlib
from contextlib import closing, contextmanager
from types import SimpleNamespace

import duckdb
import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rgma_servlet.maintenance import upgrade
from rgma_servlet.maintenance.upgrade import conversion, database
from rgma_servlet.store import segment_writer
from rgma_servlet.store.manifest import Manifest
from tests.formats.archives import FIXTURE_DIRECTORY, extract_archive
from tests.formats.decoders import query_sqlite
from tests.harness.disks import raise_io_error
from tests.harness.load import expect_error, expect_temporary_error
from tests.maintenance.commands import corrupt_byte, read_contents, run_command

MEMORY_LIMIT = 64 << 20
# Of the table `load`.
TABLE_ID = 5
# For each N, a child process upgrades a copy, and is killed before its Nth file operation in that copy. All segments
# are written alike, so only one is counted.
KILLING_PROGRAM = """
import itertools, os, pathlib, shutil, signal, sys
from rgma_servlet.maintenance.upgrade import upgrade_directory

for kill_index in itertools.count():
    directory = shutil.copytree(sys.argv[1], pathlib.Path(sys.argv[2], str(kill_index)))
    if not os.fork():
        counter = itertools.count()

        def kill_if_due(event, arguments):
            path = str(arguments[0]) if event in ("open", "os.mkdir", "os.rename", "os.remove") else ""
            is_counted = str(directory) in path and ("/segments" not in path or "/5-history" in path)
            if is_counted and next(counter) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_if_due)
        upgrade_directory(directory, 64 << 20)
        os._exit(0)
    if (exit_code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(exit_code)
"""


@pytest.fixture
def directory(tmp_path):
    return extract_archive(FIXTURE_DIRECTORY / "data-0.1.0.tar.xz", tmp_path / "data")


@contextmanager
def open_old_store(directory):
    """Yield a connection that leaves its commits in DuckDB's write-ahead file, as a kill would."""
    with duckdb.connect(directory / "store.duckdb") as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; SET TimeZone = 'UTC'")
        yield connection


def add_history_rows(connection, row_count, columns_sql="'wn' || range % 7 AS host, range AS v"):
    connection.execute(f"""
        INSERT INTO history_{TABLE_ID} BY NAME
        SELECT {columns_sql}, make_timestamptz(range) AS RgmaTimestamp, now() AS RgmaInsertTime,
            1 AS RgmaHolder, 1 AS RgmaEpoch, range AS RgmaRecord, 0 AS RgmaRow
        FROM range({row_count})
    """)


def normalize_rows(table, names):
    """Return the rows in a canonical order, without their NULLs."""
    rows = table.select([name for name in table.column_names if name in names]).to_pylist()
    return sorted(repr(sorted((name, value) for name, value in row.items() if value is not None)) for row in rows)


def read_old_relations(directory):
    with open_old_store(directory) as connection:
        names = [name for (name,) in connection.execute("SHOW TABLES").fetchall() if name[-1].isdigit()]
        tables = {name: connection.sql(f"FROM {name}").to_arrow_table() for name in names}
    return {name: normalize_rows(table, table.column_names) for name, table in tables.items() if len(table)}


def read_new_relations(directory):
    with closing(Manifest(directory / "store/manifest.sqlite", must_exist=True)) as manifest:
        records = manifest.read_records()
    relations = {}
    for table_id, record in records.items():
        for kind, segments in record.segments.items():
            tables = [pq.read_table(directory / "store/segments" / segment.name) for segment in segments]
            table = pa.concat_tables(tables, promote_options="default")
            names = ["RgmaRecord", "RgmaRow"] if kind == "late" else table.column_names
            relations[f"{kind}_{table_id}"] = normalize_rows(table, names)
    return relations


def list_store_names(directory):
    return sorted(path.name for path in directory.glob("store*"))


def test_every_row_and_every_field_of_the_progress_is_kept(directory, monkeypatch):
    table_id, messages = TABLE_ID, []
    old_progress = [4, 3, 2, 1000, False, [[1, "true", 5, None]], [77], 99, {"history": 3}]
    with open_old_store(directory) as connection:
        add_history_rows(connection, 10_000)
        connection.execute(f"DELETE FROM history_{table_id} WHERE v BETWEEN 100 AND 5000")
        connection.execute(f"INSERT INTO late_{table_id} VALUES (2, 0), (3, 1)")
        connection.execute(f"UPDATE progress SET state = ? WHERE id = {table_id}", [msgpack.packb(old_progress)])
        expected_states = sorted(connection.execute("FROM followers").fetchall())
    expected_relations = read_old_relations(directory)
    monkeypatch.setattr(database, "_MAX_BATCH_BYTES", 50_000)
    monkeypatch.setattr(conversion, "_SEGMENT_BYTES", 100_000)
    monkeypatch.setattr(conversion, "_REPORT_INTERVAL_SECONDS", -1)
    upgrade.upgrade_directory(directory, MEMORY_LIMIT, messages.append)

    assert read_new_relations(directory) == expected_relations
    manifest_path = directory / "store/manifest.sqlite"
    ((progress,),) = query_sqlite(manifest_path, "SELECT progress FROM store_tables WHERE id = ?", table_id)
    assert json.loads(progress) == [4, 2, 1000, False, [[1, "true", 5, None]], [77], {"history": 3}]
    sql = "SELECT id, republisher_state FROM store_tables WHERE republisher_state NOT NULL ORDER BY id"
    assert query_sqlite(manifest_path, sql) == expected_states != []
    percentages = [int(message.split()[-1].rstrip("%")) for message in messages[1:-1]]
    assert (percentages, percentages[-1]) == (sorted(percentages), 100)
    assert any(10 < percentage < 90 for percentage in percentages)  # A table is written before all of it is read.
    assert list_store_names(directory) == ["store", "store.duckdb"]


@pytest.mark.long
def test_upgrade_survives_a_kill_at_any_point(directory, tmp_path):
    with open_old_store(directory) as connection:
        add_history_rows(connection, 10)
    expected_relations = read_old_relations(directory)
    subprocess.run([sys.executable, "-c", KILLING_PROGRAM, directory, tmp_path / "copies"], check=True)
    outcomes = set()
    for copy_directory in (tmp_path / "copies").iterdir():
        try:  # Release 0.1.0 must find either all of its data, or a newer format.
            assert read_old_relations(copy_directory) == expected_relations
            outcomes.add("old")
        except duckdb.IOException as error:
            assert "newer version of DuckDB" in str(error)
            outcomes.add("new" if (copy_directory / "store").exists() else "draft")
        upgrade.upgrade_directory(copy_directory, MEMORY_LIMIT)
        assert read_new_relations(copy_directory) == expected_relations
        assert list_store_names(copy_directory) == ["store", "store.duckdb"]
    assert outcomes == {"old", "draft", "new"}


def test_release_0_1_0_cannot_start_in_a_new_directory(start_embedded):
    with pytest.raises(duckdb.IOException, match="newer version of DuckDB"):
        duckdb.connect(start_embedded().data / "store.duckdb")


def test_torn_write_ahead_file_is_truncated_at_its_last_complete_commit(directory):
    with open_old_store(directory) as connection:
        add_history_rows(connection, 10)
    expected_relations = read_old_relations(directory)
    with open_old_store(directory) as connection:
        add_history_rows(connection, 1000)
    corrupt_byte(wal_path := directory / "store.duckdb.wal", wal_path.stat().st_size - 2000)
    assert "is corrupt" in run_command("check", "--data", directory, exit_code=1)
    assert "is sound" in run_command("check", "--data", directory, "--repair")
    assert read_new_relations(directory) == expected_relations


def test_torn_checkpoint_is_rolled_back(directory):
    with open_old_store(directory) as connection:
        connection.execute("CHECKPOINT")
        sql = "SELECT min(block_id), any_value(block_size) FROM pragma_metadata_info(), pragma_database_size()"
        ((block_id, block_size),) = connection.execute(sql).fetchall()
    expected_relations, content = read_old_relations(directory), (path := directory / "store.duckdb").read_bytes()
    offset = 3 * 4096 + block_id * block_size
    saved_blocks = msgpack.packb([1, content[: 3 * 4096], [(offset, content[offset : offset + block_size])]])
    corrupt_byte(path, offset + 100)
    with expect_error("data_damaged", f"{path} is corrupt"):
        upgrade.upgrade_directory(directory, MEMORY_LIMIT)
    (directory / "store.duckdb.metadata").write_bytes(saved_blocks + zlib.crc32(saved_blocks).to_bytes(4, "little"))
    upgrade.upgrade_directory(directory, MEMORY_LIMIT)
    assert read_new_relations(directory) == expected_relations


def test_corrupt_store_is_left_to_the_old_release(directory):
    with open_old_store(directory) as connection:
        add_history_rows(connection, 200_000, "'a' AS host, random() AS v")
        connection.execute("CHECKPOINT")
        blocks = f"pragma_storage_info('history_{TABLE_ID}') WHERE column_name = 'v'"
        ((block_id,),) = connection.execute(f"SELECT arg_max(block_id, count) FROM {blocks}").fetchall()
        ((block_size,),) = connection.execute("SELECT block_size FROM pragma_database_size()").fetchall()
    corrupt_byte(path := directory / "store.duckdb", 3 * 4096 + block_id * block_size + 100)
    original_content = path.read_bytes()
    for flags in ([], ["--repair"]):
        output = run_command("check", "--data", directory, *flags, exit_code=1)
        assert "`rgma check --repair` of release 0.1.0" in output
    assert (path.read_bytes(), list_store_names(directory)) == (original_content, ["store.duckdb"])


def test_lack_of_disk_space_changes_nothing(directory, monkeypatch):
    original_contents, expected_relations = read_contents(directory), read_old_relations(directory)
    with monkeypatch.context() as patch, expect_temporary_error("disk_error", "needs .* which has 1,000 free"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        upgrade.upgrade_directory(directory, MEMORY_LIMIT)
    assert read_contents(directory).keys() == original_contents.keys()
    monkeypatch.setattr(segment_writer, "write_batch", raise_io_error)
    with expect_temporary_error("disk_error"):
        upgrade.upgrade_directory(directory, MEMORY_LIMIT)
    assert not (directory / "store.draft").exists()
    assert read_old_relations(directory) == expected_relations


def test_old_store_never_replaces_a_new_one(directory):
    old_content = (directory / "store.duckdb").read_bytes()
    upgrade.upgrade_directory(directory, MEMORY_LIMIT)
    (directory / "store.duckdb").write_bytes(old_content)
    original_contents = read_contents(directory / "store")
    with expect_error("data_damaged", "are two stores"):
        upgrade.upgrade_directory(directory, MEMORY_LIMIT)
    assert read_contents(directory / "store") == original_contents


def test_column_that_the_catalog_lacks_is_not_dropped(directory):
    with open_old_store(directory) as connection:
        connection.execute(f"ALTER TABLE history_{TABLE_ID} ADD COLUMN extra BIGINT DEFAULT 1")
    with expect_error("data_damaged", "the column extra of load, which is not in the catalog"):
        upgrade.upgrade_directory(directory, MEMORY_LIMIT)


def test_wide_table_and_long_text_are_read_in_bounded_batches(tmp_path, monkeypatch):
    columns = ", ".join(f"CASE WHEN range % 300 = {index} THEN range END AS c{index}" for index in range(300))
    with duckdb.connect(path := tmp_path / "store.duckdb") as connection:
        text_sql = "CASE WHEN range >= 1990 THEN repeat('x', 500_000) END"
        connection.execute(f"CREATE TABLE wide AS SELECT {columns}, {text_sql} AS note FROM range(2000)")
    monkeypatch.setattr(database, "_MAX_BATCH_BYTES", 2 << 20)
    with upgrade.open_database(path, MEMORY_LIMIT) as connection:
        batches = list(upgrade.DatabaseReader(connection).read_batches("wide"))
    assert max(batch.nbytes for batch in batches) < 2.1 * 2**20
    table = pa.concat_tables(map(pa.table, batches), promote_options="default")
    assert table["c299"].to_pylist() == [number if number % 300 == 299 else None for number in range(2000)]
    assert table["note"].null_count == 1990
