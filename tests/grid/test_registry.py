"""The catalog that all sites share: joining, authorization, and operation while the registry is down."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

import rgma
from tests.grid.conftest import SITE_NAMES, GridTable
from tests.harness.load import expect_error, expect_temporary_error, open_declared_producer, pop_exactly
from tests.harness.servlets import wait_until
from tests.http.calls import call_api
from tests.maintenance.commands import create_backup, restore_and_restart


def get_table_names(grid):
    return {row.name for row in grid.execute("SHOW TABLES")}


def test_tables_created_concurrently_at_all_sites_exist_everywhere(sites):
    def create_tables(site):
        for number in range(4):
            sites.get_connection(site).execute(f"CREATE TABLE created_{site}_{number} (v INT)")

    with ThreadPoolExecutor() as pool:
        list(pool.map(create_tables, SITE_NAMES))
    created_tables = {f"created_{site}_{number}" for site in SITE_NAMES for number in range(4)}
    assert all(created_tables <= get_table_names(sites.get_connection(site)) for site in SITE_NAMES)
    with expect_error("table_exists"):
        sites.get_connection("DESY").execute("CREATE TABLE created_CERN_0 (v INT)")
    for name in created_tables:
        sites.get_connection("CERN").execute(f"DROP TABLE {name}")
    assert not created_tables & get_table_names(sites.get_connection("DESY"))


def test_tokens_and_row_rules_apply_at_every_site(create_grid_table, sites):
    table, admin = create_grid_table(key="host"), sites.get_connection("CERN")
    admin.execute(f"GRANT SELECT ON {table.name} TO bob WHERE v < 5")
    admin.execute(f"CREATE VIEW {table.name}_v AS SELECT v FROM {table.name} WHERE v > 1")
    admin.execute(f"GRANT SELECT ON {table.name}_v TO bob")
    bob = sites.connect_as("DESY", admin.create_token("bob")["token"])
    stream = bob.continuous(table.select_all)
    table.publish_values("RAL", 1, 7)
    table.publish_values("CERN", 2, host="b")
    table.publish_values("CERN", 8, host="c")
    table.publish_values("RAL", 3, host="d")
    table.publish_values("CERN", 9, host="d")
    assert sorted(row.v for row in pop_exactly(stream, 3)) == [1, 2, 3]
    assert list(bob.history(f"SELECT sum(v) FROM {table.name}")) == [(6,)]
    assert [row.v for row in bob.latest(table.select_all)] == [2]
    assert sorted(bob.latest(f"SELECT v FROM {table.name}_v")) == [(2,), (7,), (8,), (9,)]
    with expect_error("forbidden", "a plan would reveal others"):
        bob.execute(f"EXPLAIN {table.select_all}")
    sites.get_connection("RAL").revoke_token("bob")
    for operation in (lambda: bob.history(table.select_all), stream.pop):
        with expect_error("unauthorized", "revoked"):
            operation()
    sites.get_connection("DESY").drop_consumer(stream.id)


def test_peer_requests_use_delegation_tokens_and_peer_routes_reject_users(start_sites, start_proxy):
    sites = start_sites("RAL", "CERN")
    proxy = start_proxy(sites["CERN"])
    proxy.requests = bytearray()
    sites["CERN"].settings["public_url"] = proxy.url
    sites["CERN"].restart()
    table, token = GridTable(sites), sites.registry.token
    table.publish_values("CERN", 1)
    assert table.get_history_values() == [1]
    assert token.encode() not in proxy.requests
    delegation_token = proxy.requests.partition(b"Bearer ")[2].split()[0].decode()
    assert jwt.decode(delegation_token, options={"verify_signature": False})["sub"] == "admin"
    with expect_error("unauthorized"):
        sites.connect_as("RAL", delegation_token).history(table.select_all)
    with expect_error("unauthorized", "no record"):
        sites.connect_as("RAL", sites["CERN"].token).history(table.select_all)
    response = call_api(sites["CERN"], "POST", "/v1/site/state", {"table": table.name})
    assert response.error["code"] == "forbidden"

    sites.get_connection("RAL").revoke_token("sites")
    table.publish_values("RAL", 2)
    with expect_temporary_error("site_unreachable", "the token with which it joined is revoked"):
        table.get_history_values("CERN")


def test_existing_tables_and_coverage_work_while_registry_is_down(start_sites):
    sites = start_sites()
    table = GridTable(sites)
    table.publish_values("CERN", 1)
    stream = sites.get_connection("DESY").continuous(table.select_all)
    assert [(site["name"], site["state"]) for site in sites.get_connection("DESY").sites()] == [
        (site, "live") for site in sorted(SITE_NAMES)
    ]
    sites["RAL"].stop()
    sites["CERN"].restart()
    table.publish_values("CERN", 2)
    open_declared_producer(sites.get_connection("CERN"), table.name, {"predicate": "site = 'CERN' AND v > 2"}).insert(
        table.name, [("CERN", "a", 3)]
    )
    assert [row.v for row in pop_exactly(stream, 2)] == [2, 3]
    assert (table.get_history_values("DESY"), table.get_latest_values("DESY")) == ([1, 2, 3], [3])
    assert "the registry cannot be reached" in sites.get_connection("DESY").history(table.select_all).warnings[0]
    sites.get_connection("DESY").execute(f"CREATE TABLE IF NOT EXISTS {table.name} (v INT)")
    for change in (
        lambda: sites.get_connection("DESY").execute("CREATE TABLE other (v INT)"),
        lambda: table.publish_values("DESY", 4),
    ):
        with expect_temporary_error("no_registry"):
            change()
    sites["RAL"].start()
    table.publish_values("DESY", 4)
    assert table.get_history_values("CERN") == [1, 2, 3, 4]


def test_data_directory_cannot_join_another_grid_or_leave_its_grid(start_sites):
    sites = start_sites("RAL", "CERN")
    standalone_servlet = sites.start_site("DESY")
    standalone_servlet.connect().execute("CREATE TABLE standalone (v INT)")
    join_settings = {"registry": sites.registry.url, "token_file": sites.token_file}
    for servlet, settings, reason in [
        (standalone_servlet, join_settings, "tables or tokens of another grid"),
        (sites["CERN"], {"registry": ""}, "follows a registry"),
    ]:
        servlet.settings |= settings
        with pytest.raises(AssertionError, match=reason):
            servlet.restart()
    shutil.rmtree(sites["CERN"].data)
    with pytest.raises(AssertionError, match="another site called CERN"):
        sites.join_site("CERN")
    with pytest.raises(AssertionError, match="may not POST /v1/registry/updates"):
        sites.token_file.write_text(sites.get_connection("RAL").create_token("user")["token"])
        sites.join_site("NIKHEF")


@pytest.mark.parametrize("recovery_method", ["restored", "replaced"])
def test_sites_restore_catalog_entries_that_registry_lost(start_sites, tmp_path, recovery_method):
    sites = start_sites()
    create_backup(sites["RAL"], tmp_path / "backup")
    table = GridTable(sites)
    table.publish_values("CERN", 1)
    sites["CERN"].stop()
    sites["DESY"].stop()
    if recovery_method == "restored":
        restore_and_restart(sites["RAL"], tmp_path / "backup")
        sites.get_connection("RAL").confirm_access()
    else:
        sites["RAL"].stop()
        sites["DESY"].settings["registry"], sites["CERN"].settings["registry"] = "self", sites["DESY"].url
        sites["DESY"].start()
    registry = sites.get_connection("RAL" if recovery_method == "restored" else "DESY")
    registry.execute("CREATE TABLE meanwhile (w TEXT)")
    sites["CERN"].start()
    wait_until(lambda: table.name in get_table_names(registry))
    assert [row.v for row in registry.history(table.select_all)] == [1]
    assert {table.name, "meanwhile"} <= get_table_names(sites.get_connection("CERN"))


def test_registries_share_a_catalog_in_postgresql(start_sites, postgres):
    sites = start_sites("RAL")
    table, url = GridTable(sites), postgres.create_database()
    table.publish_values("RAL", 1)
    sites["RAL"].settings["database"] = url
    sites["RAL"].restart()
    second_registry = sites.start_site("CERN", database=url)
    sites.join_site("DESY", registry=f"{sites.registry.url},{second_registry.url}")
    stream = sites.get_connection("CERN").continuous(table.select_all)
    table.publish_values("DESY", 2)
    assert [row.v for row in pop_exactly(stream, 1)] == [2]
    wait_until(lambda: {site["state"] for site in sites.get_connection("RAL").sites()} == {"live"})
    sites["RAL"].stop()
    sites.get_connection("DESY").execute("CREATE TABLE later (v INT)")
    assert "later" in get_table_names(sites.get_connection("CERN"))
    sites["RAL"].start()
    assert table.get_history_values("CERN") == [1, 2]


def test_late_long_poll_response_does_not_mask_registry_rejection(start_embedded):
    replica = start_embedded().servlet.replica
    original_get_updates = replica.primary.fetch_updates

    def reject_during_long_poll(version, wait=0, heartbeat=None):
        if not wait:
            raise rgma.TemporaryError("registry_refused", "its token is revoked")
        assert not replica.try_refresh()
        return original_get_updates(version)

    replica.primary.fetch_updates = reject_during_long_poll
    replica.refresh(wait=10)
    assert (replica.is_connected, replica.is_rejected) == (False, True)
