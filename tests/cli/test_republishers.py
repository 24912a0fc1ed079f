import json

import pytest


def list_states(run_command, group_name, name):
    rows = map(json.loads, run_command(group_name, "list", "--format", "jsonl").stdout.splitlines())
    return [(row["state"], row["last_error"]) for row in rows if row["name"] == name]


@pytest.mark.parametrize(
    ("group_name", "select", "flags"),
    [
        ("archiver", "SELECT * FROM {}", ["--retention", "1d"]),
        ("rollup", "SELECT sum(v) AS total FROM {}", ["--period", "1h"]),
        ("watch", "SELECT * FROM {} WHERE v > 1", ["--stale-after", "1h"]),
    ],
)
def test_create_list_pause_and_drop(run_command, create_table, group_name, select, flags):
    table = create_table()
    name = f"{table}_{group_name}"
    run_command(group_name, "create", name, select.format(table), *flags)
    assert "--replace" in run_command(group_name, "create", name, select.format(table), flags[0], "2d", code=1).stderr
    run_command(group_name, "pause", name)
    assert list_states(run_command, group_name, name) == [("paused", None)]
    run_command(group_name, "resume", name)
    run_command(group_name, "flush", name)
    assert list_states(run_command, group_name, name) == [("running", None)]
    assert f"did you mean {name}" in run_command(group_name, "drop", f"{name}x", code=1).stderr
    run_command(group_name, "drop", name)
    assert list_states(run_command, group_name, name) == []


def test_rollup_list_shows_dropped_tuples(run_command, grid, create_table):
    table = create_table()
    name = f"{table}_total"
    run_command(
        "rollup", "create", name, f"SELECT sum(v) AS total FROM {table}", "--period", "1h", "--history-retention", "1d"
    )
    grid.execute(f"INSERT INTO {table} (host, v, RgmaTimestamp) VALUES ('a', 1, '2020-01-01')")
    run_command("rollup", "flush", name)
    rows = map(json.loads, run_command("rollup", "list", "--format", "jsonl").stdout.splitlines())
    assert [row["dropped_tuples"] for row in rows if row["name"] == name] == [1]
    run_command("rollup", "drop", name)
