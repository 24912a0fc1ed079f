from rgma_schemas import standard_tables


def test_statements_from_an_argument_a_file_and_standard_input(run_command, create_file, create_table):
    table = create_table()
    run_command("sql", f"INSERT INTO {table} VALUES ('a;b', 1); -- a comment; not a statement")
    run_command("sql", "-f", create_file(f"\ufeffINSERT INTO {table} VALUES ('é', 2);\r\n"))
    assert (
        run_command("sql", "--format", "csv", stdin=f"SELECT host FROM {table} ORDER BY v").stdout == "host\na;b\né\n"
    )


def test_a_script_stops_at_its_first_failure(run_command, grid, create_table):
    table = create_table()
    message = run_command("sql", f"SELECT * FROM nowhere; INSERT INTO {table} VALUES ('a', 1)", code=1).stderr
    assert "no table nowhere" in message
    assert "statement 1 of 2" in message
    assert list(grid.history(f"SELECT * FROM {table}")) == []


def test_standard_tables(run_command, grid):
    run_command("sql", "--standard-tables")
    assert set(standard_tables()) <= {row.name for row in grid.execute("SHOW TABLES")}
