"""`rgma check --repair` on corrupt segments, and on a corrupt, missing or outdated manifest."""

import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import rgma
from rgma_servlet.store import table_state, transaction
from rgma_servlet.store.manifest import Manifest
from tests.formats.decoders import query_sqlite
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    get_log_range,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.maintenance.commands import (
    corrupt_byte,
    find_segment,
    flush_store,
    list_segment_paths,
    read_contents,
    repair_and_restart,
    run_command,
)


class Site:
    """A servlet in which each step becomes a segment of history and one of latest. The log is trimmed on request."""

    def __init__(self, servlet):
        self.servlet, self.grid = servlet, connect_with_load_table(servlet)
        self.producer = open_declared_producer(self.grid)
        self.manifest_path = servlet.data / "store/manifest.sqlite"

    def write_segment(self, **values_by_host):
        for host, value in values_by_host.items():
            publish_values(self.producer, value, host=host)
        flush_store(self.servlet)

    def trim_log(self):
        """Remove every record, except a last one that changes nothing."""
        self.grid.execute("DELETE FROM load WHERE v = -1")
        run_trim_jobs(self.servlet)
        first_record, end_record = get_log_range(self.grid)
        assert first_record == end_record - 1

    def corrupt_segment(self, kind, index, table_id=3):
        self.servlet.stop()
        corrupt_byte(path := list_segment_paths(self.servlet, kind, table_id)[index], 10)
        return path

    def read_tuples(self):
        sql = "SELECT RgmaTupleId, RgmaInsertTime, RgmaProducer, * FROM load"
        return sorted(self.grid.history(sql)), sorted(self.grid.latest(sql))


@pytest.fixture
def site(start_embedded, monkeypatch):
    for module in (table_state, transaction):  # Otherwise each flush rewrites a small latest as one segment.
        monkeypatch.setattr(module, "MAX_CACHED_BYTES", 0)
    return Site(start_embedded(**NO_REPLAY_SETTINGS))


@pytest.mark.parametrize("kind", ["history", "latest"])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_corrupt_segment_is_recovered_from_the_log(site, kind, index):
    site.write_segment(a=1, b=2, c=3)
    site.write_segment(a=4, d=5)
    site.grid.execute("DELETE FROM load WHERE v IN (2, 5)")
    site.write_segment(d=5, e=6)
    expected_tuples = site.read_tuples()
    path = site.corrupt_segment(kind, index)
    corrupt_content = path.read_bytes()
    output = repair_and_restart(site.servlet)
    assert f"{path} has a wrong checksum" in output
    assert f"load: discarded {path.name}. All of the " in output
    assert site.read_tuples() == expected_tuples
    assert [copy.read_bytes() for copy in site.servlet.data.glob(f"damaged/*/*/*/{path.name}")] == [corrupt_content]


@pytest.mark.parametrize("is_missing", [False, True])
def test_corrupt_segment_loses_only_its_rows_that_the_log_lacks(site, is_missing):
    site.write_segment(a=1)
    publish_values(site.producer, 2, 3)
    holder = site.grid.continuous(SELECT_ALL)
    site.write_segment(a=4)
    site.write_segment(a=5)
    run_trim_jobs(site.servlet)
    holder.close()
    path = site.corrupt_segment("history", 1)
    other_paths = {*list_segment_paths(site.servlet, "history"), *list_segment_paths(site.servlet, "latest")} - {path}
    if is_missing:
        path.unlink()
    assert "2 of the 3 rows of history, with timestamps from " in repair_and_restart(site.servlet)
    assert (query_history_values(site.grid), query_latest_values(site.grid)) == ([1, 4, 5], {"a": 5})
    assert all(map(Path.exists, other_paths))


@pytest.mark.parametrize("kind", ["history", "latest"])
def test_archiver_supplies_the_lost_rows(site, kind):
    archiver = site.grid.archiver("keep", SELECT_ALL, kind=kind)
    site.write_segment(a=1, b=2)
    site.write_segment(a=3)
    site.grid.execute("DELETE FROM load WHERE v = -1")
    archiver.flush()
    site.trim_log()
    expected_tuples = site.read_tuples()
    site.corrupt_segment(kind, 0)
    assert f"2 of the 2 rows of {kind}" in repair_and_restart(site.servlet)
    assert site.read_tuples() == expected_tuples


def test_corrupt_segment_of_an_archiver_loses_only_its_rows(site):
    archiver = site.grid.archiver("keep", SELECT_ALL)
    producer = open_declared_producer(site.grid, kind="resilient")
    for value in (1, 2):
        publish_values(producer, value)
        archiver.flush()
    site.servlet.stop()
    ((archiver_id,),) = query_sqlite(site.manifest_path, "SELECT id FROM store_tables WHERE republisher_state NOT NULL")
    path = site.corrupt_segment("history", 0, archiver_id)
    assert f"archiver keep: discarded {path.name}. 1 of the 1 rows of history" in repair_and_restart(site.servlet)
    publish_values(producer, 3)
    assert query_history_values(site.grid) == [2, 3]


def test_rows_that_a_lost_segment_had_replaced_are_reported(site):
    site.write_segment(a=1, b=2, c=3)
    publish_values(site.producer, 4)
    site.grid.execute("DELETE FROM load WHERE host = 'b'")
    site.trim_log()
    site.corrupt_segment("latest", 1)
    output = repair_and_restart(site.servlet)
    assert "Up to 2 of the 2 rows of latest" in output
    assert "latest has the older one again. That includes removed rows: repeat each DELETE since 2" in output
    assert query_latest_values(site.grid) == {"a": 1, "b": 2, "c": 3}


def test_lost_latest_segment_is_recovered_from_a_partly_trimmed_log(site):
    site.write_segment(a=1, b=2)
    holder = site.grid.continuous(SELECT_ALL)
    site.write_segment(c=3)
    publish_values(site.producer, 4)
    site.grid.execute("DELETE FROM load WHERE host = 'b'")
    run_trim_jobs(site.servlet)
    assert get_log_range(site.grid)[0] == 2
    holder.close()
    site.corrupt_segment("latest", 2)
    assert "All of the 2 rows of latest are recovered" in repair_and_restart(site.servlet)
    assert query_latest_values(site.grid) == {"a": 4, "c": 3}


def test_corrupt_segment_and_corrupt_log_record(site):
    site.write_segment(first=1, corrupted=2, last=3)
    site.corrupt_segment("history", 0)
    corrupt_byte(find_segment(site.servlet, "corrupted"), "corrupted")
    assert "1 of the 3 rows of history" in repair_and_restart(site.servlet)
    assert query_history_values(site.grid) == [1, 3]


def test_corrupt_segment_of_late_tuples_causes_a_gap_error(site):
    consumer = site.grid.continuous(SELECT_ALL, snapshot=True, name="alarms")
    assert drain_values(consumer) == []
    site.producer.insert("load", [{"host": "a", "v": value, "RgmaTimestamp": value} for value in (2, 1)])
    flush_store(site.servlet)
    site.corrupt_segment("late", 0)
    assert "No tuple is lost" in repair_and_restart(site.servlet)
    with pytest.raises(rgma.GapError):
        drain_values(consumer)


def test_corrupt_segment_of_a_rollup_is_recovered_from_its_log(site):
    rollup = site.grid.rollup("totals", "SELECT host, sum(v) AS v FROM load GROUP BY host", period="1000w")
    for values_by_host in ({"a": 1, "b": 2}, {"a": 4}):
        site.write_segment(**values_by_host)
        rollup.flush()
        flush_store(site.servlet)
    site.corrupt_segment("history", -1, table_id=4)
    assert "All of the " in repair_and_restart(site.servlet)
    assert query_history_values(site.grid, "totals") == [2, 5]


def replace_segment_name(path):
    query_sqlite(path, "UPDATE store_segments SET entry = replace(entry, '3-history', '3-hystory')")


MANIFEST_CORRUPTIONS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "garbage": lambda path: path.write_bytes(b"junk" * 5000),
    "changed name": replace_segment_name,
    "lost row": lambda path: query_sqlite(path, "DELETE FROM store_segments WHERE ordinal = 0"),
    "lost table": lambda path: query_sqlite(path, "DROP TABLE store_format"),
}


@pytest.mark.parametrize("corruption", MANIFEST_CORRUPTIONS)
def test_corrupt_manifest_is_rebuilt_from_the_files(site, corruption):
    site.write_segment(a=1, b=2)
    site.write_segment(a=3, c=4)
    segment_directory = site.servlet.data / "store/segments"
    obsolete_contents = read_contents(segment_directory)
    site.grid.execute("DELETE FROM load WHERE host = 'c'")
    site.servlet.run_jobs("apply")
    site.servlet.clock.advance(3600)
    site.servlet.run_jobs("compaction", "compaction", "compaction")
    site.trim_log()
    site.write_segment(b=5)
    expected_tuples = site.read_tuples()
    site.servlet.stop()
    for path, content in obsolete_contents.items():  # As if a crash had prevented their removal.
        if "latest" in path.name:
            path.write_bytes(content)
    (path := list_segment_paths(site.servlet, "history")[0]).copy(path.with_name(f"3-history-{'0' * 16}.parquet"))
    path.with_name(f"3-history-{'1' * 16}.parquet").write_bytes(path.read_bytes()[:100])
    MANIFEST_CORRUPTIONS[corruption](site.manifest_path)
    original_contents = read_contents(segment_directory)
    with expect_error("data_damaged", f"{site.manifest_path} is (missing|corrupt).*run `rgma check`"):
        site.servlet.start()
    assert read_contents(segment_directory) == original_contents

    output = repair_and_restart(site.servlet)
    assert "load: history and latest are rebuilt from " in output
    assert f"discarded 3-history-{'1' * 16}.parquet, which is incomplete" in output
    assert site.read_tuples() == expected_tuples
    preserved_contents = {path.name: path.read_bytes() for path in site.servlet.data.glob("damaged/*/*/segments/*")}
    assert preserved_contents == {path.name: content for path, content in original_contents.items()}


@pytest.mark.parametrize("is_compacted", [False, True])
def test_outdated_manifest_loses_no_tuple(site, is_compacted):
    site.write_segment(a=1, b=2)
    shutil.copy(site.manifest_path, outdated_path := site.servlet.data.with_name("outdated"))
    site.write_segment(a=3, c=4)
    site.trim_log()
    if is_compacted:
        site.servlet.clock.advance(3600)
        site.servlet.run_jobs("compaction")
    expected_tuples = site.read_tuples()
    site.servlet.stop()
    outdated_path.replace(site.manifest_path)
    site.servlet.start()
    site.servlet.run_jobs("flush")
    site.servlet.stop()
    repair_and_restart(site.servlet)
    assert site.read_tuples() == expected_tuples


def test_files_of_an_archiver_are_preserved_when_the_manifest_is_lost(site):
    archiver = site.grid.archiver("keep", SELECT_ALL)
    site.write_segment(a=1)
    archiver.flush()
    site.servlet.stop()
    site.manifest_path.unlink()
    assert "archiver keep: its state is lost, so it starts again" in repair_and_restart(site.servlet)
    assert len(list(site.servlet.data.glob("damaged/*/store/segments/??????????*-history-*"))) == 1
    archiver.flush()
    assert query_history_values(site.grid) == [1]
    site.servlet.stop()
    assert "is sound" in run_command("check", "--data", site.servlet.data)


def test_no_changed_byte_of_the_manifest_goes_undetected(site, tmp_path):
    site.write_segment(a=1)
    site.servlet.stop()
    content = site.manifest_path.read_bytes()
    with closing(Manifest(site.manifest_path)) as manifest:
        expected_records = manifest.read_records()
    for offset in random.Random(0).sample([offset for offset, byte in enumerate(content) if byte], 300):
        (path := tmp_path / "corrupt.sqlite").write_bytes(content)
        corrupt_byte(path, offset)
        try:
            with closing(Manifest(path, must_exist=True)) as manifest:
                assert manifest.read_records() == expected_records
        except rgma.RGMAError:
            continue
