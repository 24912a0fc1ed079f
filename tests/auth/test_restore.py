"""After a restore, only the administrator has access until the restored tokens and grants are confirmed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.auth.test_issuer import AUDIENCE, issuer  # noqa: F401  (a fixture)
from tests.grid.conftest import start_sites  # noqa: F401  (a fixture)
from tests.harness.load import (
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until
from tests.http.calls import call_api
from tests.maintenance.commands import create_backup, restore_and_restart, run_command


def expect_unconfirmed():
    return expect_temporary_error("restore_unconfirmed", "`rgma access confirm`")


def run_as_administrator(servlet, *arguments):
    return run_command(*arguments, env={"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token})


def get_http_status(servlet, token):
    return call_api(servlet, "GET", "/v1/caller", Authorization=f"Bearer {token}").status


def create_tokens(admin, *names, **claims):
    return [admin.create_token(name, **claims)["token"] for name in names]


def test_revoked_tokens_and_grants_do_not_work_after_a_restore(start_embedded, tmp_path):
    admin = connect_with_load_table(servlet := start_embedded())
    admin.execute("GRANT SELECT ON load TO PUBLIC")
    bob, carol = create_tokens(admin, "bob", "carol")
    (second_admin,) = create_tokens(admin, "second_admin", roles=["admin"])
    create_backup(servlet, tmp_path / "backup")
    admin.revoke_token("bob")
    admin.revoke_token("second_admin")
    admin.execute("REVOKE SELECT ON load FROM PUBLIC")
    output = restore_and_restart(servlet, tmp_path / "backup")

    for _ in range(2):
        for token in (bob, carol, second_admin):
            with expect_unconfirmed():
                query_history_values(servlet.connect(token=token, retry_for=0))
        servlet.restart()
    assert "rgma access review" in output
    assert call_api(servlet, "POST", "/v1/access/confirm", {}, Authorization=f"Bearer {second_admin}").status == 503
    assert call_api(servlet, "POST", "/write", b"load v=1", Authorization=f"Token {carol}").status == 503
    assert get_http_status(servlet, "nonsense") == 401

    assert [problem["type"] for problem in admin.status()["problems"]] == ["access_unconfirmed"]
    assert call_api(servlet, "GET", "/health", Authorization=None).json["status"] == "degraded"
    review = admin.review_access()
    assert review["unconfirmed_restore"]["sites_confirmed"] is False
    assert [token["name"] for token in review["tokens"]] == ["admin", "bob", "carol", "second_admin"]
    assert [(grant["name"], grant["grantee_type"]) for grant in review["grants"]] == [("load", "PUBLIC")]
    run_as_administrator(servlet, "token", "revoke", "bob")
    run_as_administrator(servlet, "sql", "REVOKE SELECT ON load FROM PUBLIC")
    output = run_as_administrator(servlet, "access", "review")
    assert ["carol" in output, "bob" in output, "PUBLIC" in output] == [True, False, False]
    run_as_administrator(servlet, "access", "confirm")

    for _ in range(2):
        assert get_http_status(servlet, bob) == 401
        with expect_error("forbidden"):
            query_history_values(servlet.connect(token=carol))
        assert call_api(servlet, "GET", "/v1/access").json["unconfirmed_restore"] is None
        servlet.restart()
    for method, route in (("GET", "/v1/access"), ("POST", "/v1/access/confirm")):
        assert call_api(servlet, method, route, Authorization=f"Bearer {carol}").status == 403


def test_a_new_admin_token_revokes_the_restored_one(start_embedded, tmp_path):
    create_backup(servlet := start_embedded(), tmp_path / "backup")
    old_token = servlet.token
    restore_and_restart(servlet, tmp_path / "backup")
    (servlet.data / "admin.token").unlink()
    servlet.restart()
    assert [get_http_status(servlet, token) for token in (old_token, servlet.token)] == [401, 200]


@pytest.mark.usefixtures("fast_retries")
def test_producer_retries_until_confirmation(start_embedded, tmp_path):
    admin = connect_with_load_table(servlet := start_embedded())
    admin.execute("GRANT INSERT ON load TO agent")
    producer = open_declared_producer(servlet.connect(token=create_tokens(admin, "agent")[0]))
    create_backup(servlet, tmp_path / "backup")
    restore_and_restart(servlet, tmp_path / "backup")
    with ThreadPoolExecutor() as pool:
        pending_insert = pool.submit(publish_values, producer, 1)
        wait_until(
            lambda: b'code="restore_unconfirmed"' in call_api(servlet, "GET", "/metrics").body or pending_insert.done()
        )
        assert query_history_values(admin) == []
        admin.confirm_access()
        pending_insert.result()
    assert query_history_values(admin) == [1]


def test_oidc_token_is_rejected_until_confirmation(start_embedded, issuer, tmp_path):  # noqa: F811
    servlet = start_embedded(issuer=issuer.url, audience=AUDIENCE)
    create_backup(servlet, tmp_path / "backup")
    restore_and_restart(servlet, tmp_path / "backup")
    assert get_http_status(servlet, issuer.create_token(sub="admin")) == 503
    assert issuer.url in run_as_administrator(servlet, "access", "review")
    servlet.connect().confirm_access()
    assert get_http_status(servlet, issuer.create_token()) == 200


def test_a_restored_member_site_waits_only_for_its_registry(start_sites, tmp_path):  # noqa: F811
    sites = start_sites("RAL", "CERN")
    bob, carol = create_tokens(sites.get_connection("CERN"), "bob", "carol")
    create_backup(sites["CERN"], tmp_path / "backup")
    sites.get_connection("RAL").revoke_token("bob")
    (dave,) = create_tokens(sites.get_connection("RAL"), "dave")
    sites["RAL"].stop()
    restore_and_restart(sites["CERN"], tmp_path / "backup")
    assert [get_http_status(sites["CERN"], token) for token in (bob, carol, dave)] == [503, 503, 503]
    sites["RAL"].start()
    wait_until(lambda: get_http_status(sites["CERN"], carol) == 200)
    assert [get_http_status(sites["CERN"], token) for token in (bob, dave)] == [401, 200]


def test_a_restored_registry_merges_the_sites_changes_before_accepting_users(start_sites, tmp_path):  # noqa: F811
    sites = start_sites("RAL", "CERN", "DESY")
    registry, site_token = sites["RAL"], sites.token_file.read_text()
    bob, carol = create_tokens(sites.get_connection("DESY"), "bob", "carol")
    create_backup(sites["DESY"], tmp_path / "member")
    create_backup(registry, tmp_path / "registry")
    sites["DESY"].stop()
    sites.get_connection("CERN").revoke_token("bob")
    restore_and_restart(registry, tmp_path / "registry")
    assert [get_http_status(registry, token) for token in (bob, carol, site_token)] == [503, 503, 503]
    assert [get_http_status(sites["CERN"], token) for token in (bob, carol)] == [401, 200]
    assert "rgma access confirm --sites" in run_as_administrator(registry, "access", "review")

    run_as_administrator(registry, "access", "confirm", "--sites")
    wait_until(lambda: "bob" not in [token["name"] for token in sites.get_connection("RAL").review_access()["tokens"]])
    # A restored member must not treat an unconfirmed registry's catalog as current.
    restore_and_restart(sites["DESY"], tmp_path / "member")
    assert [get_http_status(servlet, carol) for servlet in (registry, sites["DESY"])] == [503, 503]

    sites.get_connection("RAL").confirm_access()
    wait_until(lambda: get_http_status(sites["DESY"], carol) == 200)
    assert [get_http_status(sites[name], bob) for name in sites] == [401, 401, 401]


@pytest.mark.parametrize(("is_database_lost", "expected_status"), [(False, 401), (True, 503)])
def test_restored_replica_needs_confirmation_only_if_postgres_catalog_is_lost(
    start_embedded, postgres, tmp_path, is_database_lost, expected_status
):
    servlet = start_embedded(database=postgres.create_database())
    (bob,) = create_tokens(admin := servlet.connect(), "bob")
    create_backup(servlet, tmp_path / "backup")
    admin.revoke_token("bob")
    if is_database_lost:
        servlet.settings["database"] = postgres.create_database()
    restore_and_restart(servlet, tmp_path / "backup")
    assert get_http_status(servlet, bob) == expected_status
    assert (admin.review_access()["unconfirmed_restore"] is not None) == is_database_lost
