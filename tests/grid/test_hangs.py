"""A server that accepts connections but never responds blocks only the operations that need it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.grid.conftest import GridTable
from tests.harness.load import expect_temporary_error, pop_exactly
from tests.harness.servlets import wait_until
from tests.http.calls import call_api

# Shorter than a republisher's timeout for a remote request.
_TIMEOUT_SECONDS = 25
_CIRCUIT_OPEN_MESSAGE = "does not respond to liveness probes"


def test_sites_keep_running_while_registry_hangs(start_sites):
    sites = start_sites()
    table, grid = GridTable(sites), sites.get_connection("DESY")
    table.publish_values("RAL", 1)
    table.publish_values("CERN", 2)
    grid.rollup("sums", f"SELECT sum(v) AS total FROM {table.name}", period=86400, idle_flush=0.01)
    consumer = grid.continuous(table.select_all)
    with sites["RAL"].suspend():
        sites["DESY"].restart()
        table.publish_values("CERN", 4)
        assert [row.v for row in pop_exactly(consumer, 1)] == [4]
        wait_until(lambda: list(grid.history("SELECT sum(total) FROM sums")) == [(7,)], _TIMEOUT_SECONDS)
    table.publish_values("RAL", 8)
    assert [row.v for row in pop_exactly(consumer, 1)] == [8]


def test_a_servlet_stops_without_waiting_for_a_site_that_hangs(start_sites, start_proxy):
    sites = start_sites("RAL", "CERN")
    proxy = start_proxy(sites["CERN"])
    sites["CERN"].settings["public_url"] = proxy.url
    sites["CERN"].restart()
    table = GridTable(sites)
    table.publish_values("CERN", 1)
    archiver = sites.get_connection("RAL").archiver("archive", table.select_all)
    proxy.requests = bytearray()
    proxy.responses_enabled.clear()
    with ThreadPoolExecutor() as pool:
        flush_future = pool.submit(archiver.flush)
        # A fetch of records (`wait` is nil), not a long poll.
        wait_until(lambda: b"wait\xc0" in proxy.requests)
        sites["RAL"].process.terminate()
        assert sites["RAL"].process.wait(_TIMEOUT_SECONDS) == 0
        assert flush_future.exception().code == "site_unreachable"


def test_registry_serves_queries_while_its_database_hangs(start_sites, start_proxy, postgres):
    proxy = start_proxy(postgres)
    sites = start_sites("RAL", database=postgres.create_database().replace(f":{postgres.port}/", f":{proxy.url[17:]}/"))
    table = GridTable(sites)
    table.publish_values("RAL", 1)
    proxy.responses_enabled.clear()
    assert table.get_history_values() == [1]
    assert [site["name"] for site in sites.get_connection("RAL").sites()] == ["RAL"]
    with expect_temporary_error("store_unreachable", _CIRCUIT_OPEN_MESSAGE):
        sites.get_connection("RAL").execute("CREATE TABLE notes (note TEXT)")
    proxy.responses_enabled.set()
    wait_until(lambda: not any(job["failing"] for job in call_api(sites["RAL"], "GET", "/health").json["jobs"]))
    sites.get_connection("RAL").execute("CREATE TABLE notes (note TEXT)")
    proxy.responses_enabled.clear()
    assert table.get_history_values() == [1]
    sites["RAL"].process.terminate()
    assert sites["RAL"].process.wait(_TIMEOUT_SECONDS) == 0


def test_every_kind_of_call_to_a_paused_site_fails_fast_until_sigcont(start_sites, start_proxy):
    sites = start_sites("RAL", "CERN")
    proxy = start_proxy(sites["CERN"])
    sites["CERN"].settings["public_url"] = proxy.url
    sites["CERN"].restart()
    table, grid = GridTable(sites), sites.get_connection("RAL")
    table.publish_values("RAL", 1)
    table.publish_values("CERN", 2)
    archiver = grid.archiver("archive", table.select_all)
    remote_watch = sites.get_connection("CERN").watch("high", table.select_all)
    with sites["CERN"].suspend():
        result = grid.history(f"SELECT v FROM {table.name} ORDER BY v", allow_partial=True)
        assert (list(result), result.missing) == ([(1,), (2,)], ["CERN"])
        proxy.requests = bytearray()
        for send_request in (
            table.get_history_values,
            table.get_latest_values,
            archiver.flush,
            grid.watch(remote_watch.name).flush,
            lambda: grid.execute(f"DELETE FROM {table.name} WHERE v = 1"),
            lambda: grid.continuous(table.select_all, snapshot=True),
        ):
            with expect_temporary_error("site_unreachable", f"site CERN .*{_CIRCUIT_OPEN_MESSAGE}"):
                send_request()
        assert [watch["state"] for watch in grid.watches()] == ["unreachable"]
        consumer = grid.continuous(table.select_all, since="1h")
        assert [row.v for row in pop_exactly(consumer, 1)] == [1]
        assert [source["reachable"] for source in consumer.sources] == [False, True]
        assert b"/v1/" not in proxy.requests
    assert [row.v for row in pop_exactly(consumer, 1)] == [2]
    assert table.get_history_values() == [1, 2]


def test_every_kind_of_call_to_a_paused_registry_fails_fast_until_sigcont(start_sites):
    sites = start_sites("RAL", "CERN")
    table, grid = GridTable(sites), sites.get_connection("CERN")
    table.publish_values("CERN", 1)
    create_table = partial(grid.execute, "CREATE TABLE notes (note TEXT)")
    with sites["RAL"].suspend():
        result = grid.history(f"SELECT v FROM {table.name}")
        assert (list(result), result.missing) == ([(1,)], [])
        assert _CIRCUIT_OPEN_MESSAGE in result.warnings[-1]
        for send_request in (
            create_table,
            lambda: grid.create_token("ann"),
            lambda: grid.execute(f"DELETE FROM {table.name} WHERE v = 1"),
            lambda: grid.producer().declare_table(table.name),
        ):
            with expect_temporary_error("no_registry", _CIRCUIT_OPEN_MESSAGE):
                send_request()
        assert [site["state"] for site in grid.sites()] == ["live", "unknown"]
    wait_until(lambda: not grid.history(table.select_all).warnings)
    create_table()
    assert list(sites.get_connection("RAL").history("SELECT count(*) FROM notes")) == [(0,)]
