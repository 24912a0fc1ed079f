import pytest

from tests.harness.load import SELECT_ALL, expect_error, query_history_values, query_latest_values
from tests.republishers.scenario import SUMS_SQL, build_sums_sql

ALICE_RULE = "WHERE host = 'alice'"


@pytest.fixture
def alice(scenario, grid):
    """A user with the creator role, who may read the tuple of host alice but not that of host secret."""
    grid.execute(f"GRANT SELECT ON load TO alice {ALICE_RULE}")
    scenario.insert_tuples(("alice", 5.0, 0), ("secret", 70.0, 0))
    return scenario.connect_as("alice", "creator")


def test_archiver_applies_row_rules_of_owner_and_reader(scenario, grid, alice):
    alice.archiver("owned", SELECT_ALL)
    scenario.insert_tuples(("alice", 6.0, 1), ("secret", 71.0, 1), producer="stream")
    assert query_history_values(grid) == [5, 6, 70]
    assert "keeps no history" in grid.history(SELECT_ALL).warnings[0]
    for kind in ("history", "latest"):
        grid.archiver(kind, SELECT_ALL, kind=kind)
    scenario.insert_tuples(("secret", 72.0, 2), producer="stream")
    assert query_history_values(grid) == [5, 6, 70, 71, 72]
    assert (query_history_values(alice), query_latest_values(alice)) == ([5, 6], {"alice": 6})


def test_rollups_and_watches_apply_owner_row_rule_and_are_private(scenario, grid, alice):
    republishers = alice.rollup("sums", SUMS_SQL, period=60), alice.watch("hot", SELECT_ALL, stale_after=100)
    scenario.insert_tuples(("alice", 6.0, 1), ("secret", 71.0, 1))
    scenario.advance_clock(100)
    bob = scenario.connect_as("bob")
    for republisher in republishers:
        republisher.flush()
        with expect_error("forbidden"):
            query_history_values(bob, republisher.name)
        alice.execute(f"GRANT SELECT ON {republisher.name} TO bob")
    assert (query_history_values(bob, "sums"), query_history_values(bob, "hot")) == ([11], [5, 6])
    assert republishers[0].restate(scenario.to_datetime(0), scenario.to_datetime(60)) == (1, [])
    assert query_history_values(bob, "sums") == [11]


def test_condition_error_does_not_disclose_hidden_tuples(scenario, alice):
    where = "WHERE host = 'alice' OR CAST(host AS INTEGER) = 1"
    republishers = (
        alice.archiver("owned", f"{SELECT_ALL} {where}"),
        alice.rollup("sums", f"SELECT sum(v) AS v, max(CAST(host AS INTEGER)) FROM load {where}", period=60),
        alice.watch("hot", f"{SELECT_ALL} {where}"),
    )
    scenario.insert_tuples(("secret", 71.0, 1))
    for republisher in republishers:
        republisher.flush()
        assert "secret" not in str(republisher.status())
    assert not {70, 71} & {*query_history_values(alice, "sums"), *query_history_values(alice, "hot")}


def test_view_restricts_rollups_and_watches_and_cannot_be_archived(scenario, grid):
    grid.execute(f"CREATE VIEW restricted AS SELECT host FROM load {ALICE_RULE}")
    grid.execute("GRANT SELECT ON restricted TO bob")
    scenario.insert_tuples(("alice", 5.0, 0), ("secret", 70.0, 0))
    bob = scenario.connect_as("bob", "creator")
    with expect_error("unknown_column"):
        bob.rollup("sums", "SELECT sum(v) FROM restricted", period=60)
    with expect_error("unsupported_sql"):
        bob.archiver("keep", "SELECT * FROM restricted")
    rollup = bob.rollup("counts", "SELECT count(*) FROM restricted", period=60)
    rollup.flush()
    bob.watch("seen", "SELECT * FROM restricted").flush()
    assert [row[:-1] for name in ("counts", "seen") for row in bob.latest(f"FROM {name}")] == [(1,), ("alice", "enter")]
    grid.execute("DROP VIEW restricted")
    with expect_error("unknown_table"):
        rollup.flush()


def test_republisher_stops_while_owner_lacks_select_privilege(scenario, grid, alice):
    republishers = (
        alice.archiver("owned", SELECT_ALL),
        alice.rollup("sums", SUMS_SQL, period=60),
        alice.watch("hot", SELECT_ALL),
    )
    republishers[1].flush()
    scenario.step_runners()
    grid.execute("REVOKE SELECT ON load FROM alice")
    scenario.insert_tuples(("alice", 6.0, 1), producer="resilient")
    for republisher in republishers:
        with expect_error("forbidden"):
            republisher.flush()
        assert republisher.status()["state"] == "failing"
    assert (query_history_values(grid), query_history_values(alice, "sums")) == ([5, 70], [5])
    assert "archiver owned has stopped" in grid.history(SELECT_ALL).warnings[-1]
    grid.execute(f"GRANT SELECT ON load TO alice {ALICE_RULE}")
    republishers[1].flush()
    assert (query_history_values(grid), query_history_values(alice, "sums")) == ([5, 6, 70], [11])


def test_row_rule_on_rollup_groups_applies_to_higher_rollup(scenario, grid, alice):
    grid.rollup("sums", SUMS_SQL, period=60)
    grid.execute("GRANT SELECT ON sums TO alice WHERE v < 10")
    with expect_error("forbidden", "rule on its aggregates"):
        alice.rollup("owned", build_sums_sql("sums"), period=600)
    grid.execute(f"GRANT SELECT ON sums TO alice {ALICE_RULE}")
    alice_rollup = alice.rollup("owned", build_sums_sql("sums"), period=600)
    alice_rollup.flush()
    scenario.insert_tuples(("alice", 6.0, 1), ("secret", 71.0, 1))
    alice_rollup.flush()
    assert query_history_values(alice, "owned") == [11]
    grid.execute("GRANT SELECT ON sums TO alice WHERE v < 10")
    scenario.insert_tuples(("alice", 1.0, 2))
    with expect_error("forbidden", "rule on its aggregates"):
        alice_rollup.flush()


def test_creating_listing_and_changing_republishers_needs_authorization(scenario, grid, alice):
    grid.execute("GRANT SELECT ON load TO bob")
    bob, carol = scenario.connect_as("bob"), scenario.connect_as("carol", "creator")
    for user in (bob, carol):
        with expect_error("forbidden"):
            user.archiver("keep", SELECT_ALL)
        with expect_error("forbidden"):
            user.rollup("sums", SUMS_SQL, period=60)
    with expect_error("forbidden", "external store"):
        alice.archiver("keep", SELECT_ALL, store="warehouse")
    grid.archiver("keep", SELECT_ALL)
    with expect_error("name_conflict", "another user"):
        alice.archiver("keep", SELECT_ALL, retention=1, replace=True)
    for action in ("status", "pause", "flush", "drop", "set_aside"):
        with expect_error("unknown_follower"):
            getattr(alice.archiver("keep"), action)()
    assert (alice.archivers(), len(scenario.connect_as("ops", "monitor").archivers())) == ([], 1)


def test_delete_is_separate_logged_privilege_with_row_rule(scenario, grid, alice, caplog):
    grid.execute("GRANT INSERT ON load TO alice")
    with expect_error("forbidden", "GRANT DELETE"):
        alice.execute("DELETE FROM load WHERE true")
    scenario.insert_tuples(("alice", 6.0, 1))
    grid.execute("GRANT DELETE ON load TO alice WHERE v > 5")
    assert list(alice.execute("DELETE FROM load WHERE v = 1 OR true")) == [(1,)]
    assert query_history_values(grid) == [5, 70]
    assert "alice deleted 1 tuples of load" in caplog.text


def test_delete_does_not_disclose_rollups_of_other_users(scenario, grid, alice):
    grid.execute("GRANT DELETE ON load TO alice")
    rollup = grid.rollup("totals", SUMS_SQL, period=60)
    scenario.insert_tuples(("secret", 71.0, 1), producer="resilient")
    assert alice.execute("DELETE FROM load WHERE true").warnings[0] == "another user's rollup is not corrected"
    assert "it counts 3 tuples" in rollup.status()["warnings"][0]
