"""The manual's program for reading a backup without R-GMA gives the results of queries."""

import subprocess
import sys
from pathlib import Path

from rgma_servlet.store import table_state, transaction
from tests.docs.pages import extract_examples
from tests.formats.decoders import query_sqlite
from tests.harness.load import connect_with_load_table, get_time_ago, open_declared_producer, publish_values
from tests.maintenance.commands import create_backup, flush_store

PROGRAM = extract_examples("docs/reference/file-formats.md", "py")


def test_documented_program_reads_history_and_latest(start_embedded, tmp_path, monkeypatch):
    for module in (table_state, transaction):  # Otherwise each flush rewrites a small latest as one segment.
        monkeypatch.setattr(module, "MAX_CACHED_BYTES", 0)
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    rollup = grid.rollup("totals", "SELECT host, sum(v) AS v FROM load GROUP BY host", period="1000w")
    producer = open_declared_producer(grid)
    producer.insert("load", [{"host": "replaced", "v": 0, "RgmaTimestamp": get_time_ago(7200)}])
    for value, host in enumerate(["replaced", "deleted", "unchanged"], 1):
        publish_values(producer, value, host=host)
    rollup.flush()
    flush_store(servlet)
    grid.execute("ALTER TABLE load ADD COLUMN rack TEXT")
    grid.execute("DELETE FROM load WHERE host = 'deleted' AND rack IS NULL")
    producer.insert("load", [("replaced", 4, "r1")])
    rollup.flush()
    grid.execute("ALTER TABLE load SET (history_retention = '1h')")
    servlet.run_jobs("apply", "retention")
    create_backup(servlet, tmp_path / "site.rgma")

    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("unchanged") == 2
    entries = str(query_sqlite(tmp_path / "site/store/manifest.sqlite", "SELECT entry FROM store_segments"))
    assert "delete_conditions" in entries
    assert "purge_times" in entries
    exec(PROGRAM, program := {"__name__": "read_backup"})
    for table_name, kind, row_count in (("load", "history", 3), ("load", "latest", 2), ("totals", "history", 2)):
        rows = program["read_relation"](Path(tmp_path, "site"), table_name, kind).to_arrow_table().to_pylist()
        expected_rows = getattr(grid, kind)(f"SELECT * FROM {table_name}").to_arrow().to_pylist()
        assert len(rows) == row_count
        assert sorted(rows, key=str) == sorted(expected_rows, key=str)
