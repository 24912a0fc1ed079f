"""`rgma export` and `rgma import`."""

import pyarrow.parquet as pq

SELECT_WITH_METADATA = "SELECT *, RgmaInsertTime, RgmaProducer, RgmaTupleId FROM {} ORDER BY RgmaTimestamp"


def test_import_is_idempotent_after_retention_and_added_column(run_command, grid, create_table, tmp_path):
    table = create_table("host TEXT PRIMARY KEY, n INTEGER, up BOOLEAN, day DATE")
    export_path = tmp_path / "old.parquet"
    rows = [("007", 2**63 - 1, True, "2020-02-29", "2020-01-01"), ("", None, None, None, "2020-01-02")]
    with grid.producer() as producer:
        producer.declare_table(table)
        producer.insert(
            table, [*rows, ("x", 3, False, None, "2020-01-03")], columns=["host", "n", "up", "day", "RgmaTimestamp"]
        )
    original_rows = list(grid.history(SELECT_WITH_METADATA.format(table)))[:2]
    run_command("export", table, export_path, "--until", "2020-01-03")
    assert pq.read_table(export_path)["host"].to_pylist() == ["007", ""]
    assert "already exists" in run_command("export", table, export_path, code=1).stderr
    grid.execute(f"ALTER TABLE {table} SET (history_retention = '1d')")
    grid.execute(f"ALTER TABLE {table} ADD COLUMN later TEXT")
    assert len(grid.history(f"FROM {table}")) == 0
    for _ in range(2):
        run_command("import", table, export_path)
        assert list(grid.history(SELECT_WITH_METADATA.format(table))) == [
            (*row[:4], None, *row[4:]) for row in original_rows
        ]


def test_large_and_empty_exports_round_trip(run_command, grid, create_table, tmp_path):
    source, copy = create_table(), create_table()
    run_command("export", source, tmp_path / "empty")
    run_command("import", copy, tmp_path / "empty")
    with grid.producer() as producer:
        producer.declare_table(source)
        producer.insert(source, [(f"wn{n}", float(n)) for n in range(50_000)])
    run_command("export", source, tmp_path / "all")
    assert "of which 50,000 were" in run_command("import", copy, tmp_path / "all").stderr
    assert "of which 0 were" in run_command("import", copy, tmp_path / "all").stderr
    assert list(grid.history(f"SELECT count(*), sum(v) FROM {copy}")) == [(50_000, sum(range(50_000)))]


def test_import_rejects_file_that_is_not_an_export(run_command, grid, create_table, tmp_path, create_file):
    table = create_table()
    assert "not a valid Parquet file" in run_command("import", table, create_file("host,v\na,1\n"), code=1).stderr
    pq.write_table(grid.history("SELECT 'a' AS host").to_arrow(), tmp_path / "plain")
    assert "not an export" in run_command("import", table, tmp_path / "plain", code=1).stderr
