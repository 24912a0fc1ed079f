import json


def list_consumers(run_command, name):
    rows = map(json.loads, run_command("consumer", "list", "--format", "jsonl").stdout.splitlines())
    return [row for row in rows if row["name"] == name]


def test_drop_removes_named_consumer_and_rejects_unknown_name(run_command, create_table):
    name = create_table()
    run_command("query", "--continuous", f"SELECT * FROM {name}", "--name", name, "--max-count", 0)
    assert len(list_consumers(run_command, name)) == 1
    run_command("consumer", "drop", name)
    assert list_consumers(run_command, name) == []
    assert f"no consumer {name}" in run_command("consumer", "drop", name, code=1).stderr


def test_dropping_other_users_consumer_requires_admin_and_id(run_command, settings, shared_servlet, grid, create_table):
    name = create_table()
    grid.execute(f"GRANT SELECT ON {name} TO PUBLIC")
    with shared_servlet.connect(token=grid.create_token("reader")["token"]).continuous(
        f"SELECT * FROM {name}", name=name
    ):
        (other_consumer,) = list_consumers(run_command, name)
    run_command("consumer", "drop", name, code=1)
    settings["RGMA_TOKEN"] = grid.create_token("monitoring", roles=["monitor"])["token"]
    run_command("consumer", "drop", other_consumer["id"], code=1)
    settings["RGMA_TOKEN"] = shared_servlet.token
    run_command("consumer", "drop", other_consumer["id"])
    assert list_consumers(run_command, name) == []
