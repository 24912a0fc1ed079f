"""SELECT privileges, row rules and views."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rgma
from tests.harness.load import expect_error
from tests.harness.servlets import wait_until


def run_all_query_types(grid, sql):
    with grid.continuous(sql, since=3600) as stream, grid.continuous(sql, snapshot=True) as snapshot:
        results = [grid.history(sql), grid.latest(sql), stream.pop(timeout=0), snapshot.pop(timeout=0)]
    first_result, *other_results = map(sorted, results)
    assert other_results == [first_result] * 3
    return first_result


def test_access_is_denied_by_default(connect_as, jobs_table):
    client = connect_as("unprivileged", groups=["RAL"], roles=["monitor", "creator"])
    for table in (jobs_table, "RgmaProducers", "RgmaConsumers"):
        for run_query in (client.history, client.latest, client.continuous, client.execute):
            with expect_error("forbidden", "GRANT SELECT"):
                run_query(f"SELECT * FROM {table}")
    for sql in (
        f"SELECT (SELECT count(*) FROM {jobs_table})",
        f"WITH j AS (SELECT 1 FROM {jobs_table}) SELECT 1",
        f"DESCRIBE {jobs_table}",
        f"DROP TABLE {jobs_table}",
        f"ALTER TABLE {jobs_table} ADD COLUMN x TEXT",
        f"ALTER TABLE {jobs_table} SET (history_retention = '1s')",
        f"GRANT SELECT ON {jobs_table} TO unprivileged",
        f"REVOKE SELECT ON {jobs_table} FROM PUBLIC",
        f"CREATE VIEW v AS SELECT * FROM {jobs_table}",
        f"INSERT INTO {jobs_table} (id) VALUES ('9')",
    ):
        with expect_error("forbidden"):
            client.execute(sql)
    assert list(client.execute("SHOW TABLES")) == list(client.execute("SHOW GRANTS")) == []
    with expect_error("unknown_table") as exc_info:
        client.history(f"SELECT * FROM x{jobs_table}")
    assert "did you mean" not in str(exc_info.value)


def test_row_rule_applies_to_all_query_types_joins_and_subqueries(grid, connect_as, jobs_table):
    grid.execute(f"GRANT SELECT ON {jobs_table} TO PUBLIC WHERE owner = current_user")
    alice, bob = connect_as("alice"), connect_as("bob")
    assert run_all_query_types(alice, f"SELECT id FROM {jobs_table}") == [("1",), ("3",)]
    assert run_all_query_types(bob, f"SELECT id FROM {jobs_table}") == [("2",)]
    assert run_all_query_types(alice, f"SELECT id FROM {jobs_table} WHERE id = '2' OR owner = 'bob'") == []
    for sql, expected in {
        f"SELECT count(*) FROM {jobs_table} a, {jobs_table} b": 4,
        f"SELECT (SELECT max(note) FROM {jobs_table})": "30",
        f"WITH {jobs_table} AS (SELECT * FROM {jobs_table}) SELECT count(*) FROM {jobs_table}": 2,
        f"SELECT count(*) FROM (FROM {jobs_table} UNION ALL FROM {jobs_table})": 4,
        f"SELECT 'secret' IN (SELECT note FROM {jobs_table})": False,
    }.items():
        assert list(alice.history(sql)) == list(alice.latest(sql)) == [(expected,)], sql


@pytest.mark.parametrize("rule", ["owner = current_user", "md5(owner) = md5(current_user) OR lower(site) LIKE '%x%'"])
def test_evaluation_error_does_not_leak_hidden_tuple(grid, connect_as, jobs_table, rule):
    grid.execute(f"GRANT SELECT ON {jobs_table} TO alice WHERE {rule}")
    sql = f"SELECT id FROM {jobs_table} WHERE CAST(note AS INTEGER) > 10"
    assert run_all_query_types(connect_as("alice"), sql) == [("3",)]
    with expect_error("evaluation_failed", "secret"):
        grid.history(sql)


def test_a_tuple_on_which_the_rule_fails_is_hidden(grid, connect_as, jobs_table):
    grid.execute(f"GRANT SELECT ON {jobs_table} TO alice WHERE CAST(note AS INTEGER) > 10")
    assert run_all_query_types(connect_as("alice"), f"SELECT id FROM {jobs_table}") == [("3",)]


def test_grants_are_additive_and_replaced_per_grantee(grid, connect_as, jobs_table):
    sql = f"SELECT id FROM {jobs_table}"
    grid.execute(f"GRANT SELECT ON {jobs_table} TO GROUP 'site admins' WHERE member_of(site)")
    carol = connect_as("carol", groups=["site admins", "CERN", "it's"])
    assert run_all_query_types(carol, sql) == [("2",)]
    grid.execute(f"GRANT SELECT ON {jobs_table} TO carol")
    assert len(carol.history(sql)) == 3
    grid.execute(f"GRANT SELECT ON {jobs_table} TO carol WHERE id = '1';")
    assert run_all_query_types(carol, sql) == [("1",), ("2",)]
    assert sorted(carol.execute("SHOW GRANTS")) == [
        (jobs_table, "SELECT", "GROUP", "site admins", "member_of(site)"),
        (jobs_table, "SELECT", "USER", "carol", "id = '1'"),
    ]
    with expect_error("forbidden"):
        connect_as("CERN", groups=["carol"]).history(sql)


def test_row_rule_applies_after_latest_selection(grid, connect_as, jobs_table):
    grid.execute(f"GRANT SELECT ON {jobs_table} TO alice WHERE site = 'RAL'")
    grid.execute(f"INSERT INTO {jobs_table} VALUES ('1', 'alice', 'CERN', 'moved')")
    assert list(connect_as("alice").latest(f"SELECT id FROM {jobs_table}")) == [("3",)]


def test_view_exposes_only_its_columns(grid, connect_as, jobs_table):
    view = f"{jobs_table}_public"
    grid.execute(f"CREATE VIEW {view} AS SELECT site, ID FROM {jobs_table} WHERE owner = current_user")
    grid.execute(f"GRANT SELECT ON {view} TO alice WHERE id <> '1'")
    grid.execute(f"ALTER TABLE {jobs_table} ADD COLUMN later TEXT")
    alice = connect_as("alice")
    assert [row[:-1] for row in run_all_query_types(alice, f"SELECT * FROM {view}")] == [("RAL", "3")]
    assert [row.name for row in alice.execute(f"DESCRIBE {view}")] == ["site", "id", "RgmaTimestamp"]
    assert [(row.name, row.type) for row in alice.execute("SHOW TABLES")] == [(view, "view")]
    assert "note" not in str(alice.describe(view))
    for run_query in (alice.history, alice.continuous):
        with expect_error("unknown_column"):
            run_query(f"SELECT id FROM {view} WHERE note = '30'")
        with expect_error("forbidden"):
            run_query(f"SELECT id FROM {jobs_table}")
    with alice.continuous(f"SELECT CAST(site AS INTEGER) FROM {view}", since=3600) as failing_consumer:
        with expect_error("evaluation_failed", "site=RAL") as exc_info:
            failing_consumer.pop(timeout=0)
        assert "note" not in str(exc_info.value)
    grid.execute(f"DROP VIEW {view}")
    with expect_error("unknown_table"):
        alice.history(f"SELECT * FROM {view}")


def test_grant_changes_apply_to_open_stream(grid, connect_as, jobs_table):
    grid.execute(f"GRANT SELECT ON {jobs_table} TO alice")
    with connect_as("alice").continuous(f"SELECT id FROM {jobs_table}") as stream, ThreadPoolExecutor() as executor:
        grid.execute(f"GRANT SELECT ON {jobs_table} TO alice WHERE site = 'RAL'")
        grid.execute(f"INSERT INTO {jobs_table} (id, site) VALUES ('4', 'CERN'), ('5', 'RAL')")
        assert stream.pop(timeout=10) == [("5",)]
        pending_pop = executor.submit(stream.pop)
        wait_until(lambda: grid.status()["open_streams"])
        grid.execute(f"REVOKE SELECT ON {jobs_table} FROM alice")
        with expect_error("forbidden"):
            pending_pop.result()


def test_grant_change_invalidates_stored_result_and_snapshot(grid, connect_as, create_table):
    table = create_table("n INTEGER PRIMARY KEY")
    with grid.producer() as producer:
        producer.declare_table(table)
        producer.insert(table, [(n,) for n in range(40_000)])
    grid.execute(f"GRANT SELECT ON {table} TO alice")
    alice = connect_as("alice")
    result = alice.history(f"SELECT n FROM {table}")
    with alice.continuous(f"SELECT n FROM {table}", snapshot=True) as snapshot:
        with pytest.raises(rgma.GapError):
            connect_as("root", roles=["admin"]).continuous(f"SELECT n FROM {table}", cursor=snapshot.cursor).pop()
        grid.execute(f"GRANT SELECT ON {table} TO alice WHERE n < 10")
        with expect_error("forbidden", "has changed"):
            list(result)
        with expect_error("gap"):
            snapshot.pop()


def test_registry_details_require_a_grant(grid, connect_as, jobs_table):
    grid.execute(f"GRANT ALL ON {jobs_table} TO dora")
    dora = connect_as("dora")
    with (
        grid.producer("stream", name="private name") as other_producer,
        dora.producer("stream", name="dora_probe") as dora_producer,
    ):
        other_producer.declare_table(jobs_table)
        dora_producer.declare_table(jobs_table)
        assert dora.history(f"SELECT id FROM {jobs_table}").warnings == [
            f"producer dora_probe is of kind stream, and keeps no history tuples of {jobs_table}",
            f"some producers of other users keep no history tuples of {jobs_table}",
        ]
        status = dora.status()
        assert [producer["name"] for producer in status["producers"]] == ["dora_probe"]
        assert (status["tables"], status["jobs"]) == ([], [])
        grid.execute("GRANT SELECT ON RgmaProducers TO dora WHERE owner = current_user")
        assert list(dora.latest("SELECT name FROM RgmaProducers")) == [("dora_probe",)]


def test_invalid_grant_and_view_statements_are_rejected(grid, jobs_table):
    grid.execute(f"CREATE VIEW {jobs_table}_v AS SELECT id FROM {jobs_table}")
    for sql, code in {
        f"REVOKE SELECT ON {jobs_table} FROM nobody": "no_such_grant",
        f"GRANT SELECT ON {jobs_table} TO alice WHERE nosuch = 1": "unknown_column",
        f"GRANT SELECT ON {jobs_table} TO alice WHERE id IN (SELECT id FROM {jobs_table})": "unsupported_sql",
        f"GRANT SELECT ON {jobs_table} TO alice WHERE": "bad_sql",
        f"GRANT SELECT ON {jobs_table} TO alice WHERE true; DROP TABLE {jobs_table}": "bad_sql",
        f"GRANT SELECT ON {jobs_table} TO alice WITH GRANT OPTION": "bad_sql",
        f"GRANT SELECT (id) ON {jobs_table} TO alice": "bad_sql",
        f"GRANT SELECT ON {jobs_table}_v TO alice WHERE note = ''": "unknown_column",
        f"GRANT INSERT ON {jobs_table}_v TO alice": "bad_sql",
        "GRANT INSERT ON RgmaProducers TO alice": "reserved_name",
        f"CREATE VIEW {jobs_table} AS SELECT id FROM {jobs_table}": "table_exists",
        f"CREATE TABLE {jobs_table}_v (a TEXT)": "table_exists",
        f"CREATE VIEW w AS SELECT count(*) FROM {jobs_table}": "bad_sql",
        f"DROP TABLE {jobs_table}_v": "bad_sql",
        f"DROP VIEW {jobs_table}": "bad_sql",
    }.items():
        with expect_error(code):
            grid.execute(sql)
    assert [row for row in grid.execute("SHOW GRANTS") if row.name.startswith(jobs_table)] == []
