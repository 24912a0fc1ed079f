"""Grids with TLS, with PostgreSQL, and with a data directory from an earlier release."""

import pytest

from tests.formats.archives import extract_archive, find_archives
from tests.grid.conftest import GridTable
from tests.harness.certificates import CertificateAuthority
from tests.harness.load import (
    SECONDS_PER_DAY,
    SELECT_ALL,
    expect_temporary_error,
    get_time_ago,
    open_declared_producer,
    pop_exactly,
)
from tests.harness.servlets import wait_until


def test_sites_trust_each_other_by_their_ca_file(start_process, tmp_path):
    authority = CertificateAuthority(tmp_path / "authority")
    tls_settings = authority.issue_certificate("127.0.0.1") | {"ca_file": authority.ca_file}

    def connect_with_tls(servlet):
        return servlet.connect(
            servlet.url.replace("http", "https"), token=ral.token, ca_file=authority.ca_file, retry_for=0
        )

    ral, token_file = start_process(name="RAL", **tls_settings), tmp_path / "site.token"
    token_file.write_text(connect_with_tls(ral).create_token("sites", roles=["site"])["token"])
    cern = start_process(name="CERN", registry=ral.url.replace("http", "https"), token_file=token_file, **tls_settings)
    connect_with_tls(cern).execute("CREATE TABLE load (v INT)")
    consumer = connect_with_tls(ral).continuous(SELECT_ALL)
    open_declared_producer(connect_with_tls(cern)).insert("load", [(1,)])
    assert [row.v for row in (*pop_exactly(consumer, 1), *connect_with_tls(ral).history(SELECT_ALL))] == [1, 1]
    ral.settings["ca_file"] = CertificateAuthority(tmp_path / "other").ca_file
    ral.restart()
    with expect_temporary_error("site_unreachable", "not trusted"):
        connect_with_tls(ral).history(SELECT_ALL)


def test_registries_survive_database_restart(start_sites, postgres):
    url = postgres.create_database()
    sites = start_sites("RAL", database=url)
    sites.start_site("CERN")
    table = GridTable(sites)
    table.publish_values("RAL", 1)
    consumer = sites.get_connection("RAL").continuous(table.select_all)
    try:
        postgres.stop()
        assert table.get_history_values() == [1]
        with expect_temporary_error("store_unreachable"):
            sites.get_connection("RAL").execute("CREATE TABLE rejected (v INT)")
    finally:
        postgres.start()
    table.publish_values("CERN", 2)  # RAL may not have resumed LISTEN yet, and no query forces a refresh.
    assert [row.v for row in pop_exactly(consumer, 1)] == [2]


def test_two_sites_write_to_one_postgresql_store(start_sites, postgres):
    url = postgres.create_database()
    sites = start_sites("RAL", "CERN", stores=f"warehouse={url}")
    table = GridTable(sites)
    for value, site in enumerate(sites):
        producer = open_declared_producer(sites.get_connection(site), table.name, store="warehouse")
        producer.insert(table.name, [(site, "a", value)])
    assert table.get_history_values("RAL") == table.get_history_values("CERN") == table.get_latest_values() == [0, 1]
    archiver = sites.get_connection("RAL").archiver("archive", table.select_all, store="warehouse")
    table.publish_values("CERN", 2, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
    sites["RAL"].restart()
    table.publish_values("CERN", 3)
    archiver.flush()
    assert postgres.execute(url, "SELECT v FROM archive ORDER BY v") == [(0,), (1,), (2,), (3,)]
    sites.get_connection("RAL").execute(f"ALTER TABLE {table.name} SET (history_retention = '1d')")
    assert table.get_history_values("CERN") == [0, 1, 2, 3]


@pytest.mark.parametrize("archive_path", find_archives("data"), ids=lambda path: path.name)
def test_data_directory_of_earlier_release_becomes_registry(start_sites, tmp_path, archive_path):
    extract_archive(archive_path, tmp_path / "RAL")
    sites = start_sites("RAL", "CERN")
    ral, cern = sites.get_connection("RAL"), sites.get_connection("CERN")
    cern_rows, ral_rows = (sorted(grid.history("SELECT i FROM kinds"), key=str) for grid in (cern, ral))
    assert cern_rows == ral_rows != []
    alarms = ral.continuous("SELECT host, v FROM load", name="alarms")
    open_declared_producer(cern).insert("load", [{"site": "NEW", "host": "wn9", "v": 9}])
    wait_until(lambda: ("wn9", 9) in alarms.pop(timeout=0.1))
    cern.rollup("daily").flush()
    assert list(cern.latest("SELECT total FROM daily WHERE site = 'NEW'")) == [(9,)]
