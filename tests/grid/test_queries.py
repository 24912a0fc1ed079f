"""Latest and history queries over three sites."""

import json
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from threading import Event

import pyarrow as pa

from rgma import TemporaryError
from rgma_servlet.query.local_fragment import QueryFragment
from tests.grid.conftest import SITE_NAMES, GridTable
from tests.harness.load import expect_error, expect_temporary_error, get_time_ago, open_declared_producer
from tests.harness.servlets import EmbeddedServlet, wait_until


def populate_table(table):
    for number, site in enumerate(SITE_NAMES):
        table.publish_values(site, 10 * number + 1, 10 * number + 2)
    return table


def test_every_site_returns_complete_result(create_grid_table, sites):
    table = populate_table(create_grid_table())
    for site in SITE_NAMES:
        assert table.get_history_values(site) == [1, 2, 11, 12, 21, 22]
        assert table.get_latest_values(site) == [2, 12, 22]
        result = sites.get_connection(site).history(
            f"SELECT count(*), avg(v), median(v), count(DISTINCT host) FROM {table.name}"
        )
        assert (list(result), result.warnings, result.missing) == ([(6, 11.5, 11.5, 1)], [], [])


def test_only_sites_with_matching_coverage_are_queried(create_grid_table, sites):
    table = create_grid_table()
    for site, predicate in [("RAL", "site = 'RAL' AND v < 10"), ("CERN", "site IN ('CERN', 'T0') AND v >= 10")]:
        with open_declared_producer(sites.get_connection(site), table.name, {"predicate": predicate}):
            pass
    for where, expected in [
        ("true", ["CERN", "RAL"]),
        ("site = 'T0'", ["CERN"]),
        ("site = 'T0' OR v = 9.5", ["CERN", "RAL"]),
        ("v BETWEEN 10 AND 20", ["CERN"]),
        ("10 > v", ["RAL"]),
        ("site = 'RAL' AND v = 10", []),
        ("site <> 'RAL'", ["CERN", "RAL"]),
    ]:
        assert table.get_chosen_sources(f"{table.select_all} WHERE {where}") == expected
        assert table.get_chosen_sources(f"{table.select_all} WHERE {where}", query_type="CONTINUOUS") == expected
    assert table.explain_query(f"{table.select_all} WHERE v = 1") == {
        "RAL": (True, "its coverage may match the query"),
        "CERN": (False, "its coverage cannot match the query"),
        "DESY": (False, "it has no tuples of the table"),
    }


def test_producer_with_unchecked_predicate_has_full_coverage(create_grid_table, sites):
    table = create_grid_table()
    open_declared_producer(
        sites.get_connection("CERN"), table.name, {"predicate": "site = 'CERN'"}, tuple_checking=False
    ).insert(table.name, [("RAL", "a", 1)])
    assert table.get_history_values("DESY", "site = 'RAL'") == [1]


def test_coverage_stays_small_and_correct_with_many_predicates(create_grid_table, sites):
    table, producer = create_grid_table(), sites.get_connection("CERN").producer()
    for host in range(140):
        producer.declare_table(table.name, predicate=f"site = 'CERN' AND host = 'wn{host}'")
        if host == 100:
            assert table.get_chosen_sources(f"{table.select_all} WHERE host = 'wn139'") == []
    producer.insert(table.name, [("CERN", "wn139", 1)])
    assert table.get_history_values(where="host = 'wn139'") == [1]
    assert table.get_chosen_sources(f"{table.select_all} WHERE site = 'RAL'") == []


def test_aggregation_and_limit_are_pushed_down(create_grid_table, sites):
    table = populate_table(create_grid_table())

    def get_pushdown_sql(sql):
        return {row.runs for row in sites.get_connection("RAL").execute(f"EXPLAIN {sql.format(table.name)}")}.pop()

    assert get_pushdown_sql("SELECT site, avg(v) FROM {} WHERE v > 1 GROUP BY 1").endswith("> 1) GROUP BY RgmaKey0")
    assert get_pushdown_sql("SELECT host FROM {} ORDER BY v DESC LIMIT 2 OFFSET 1").endswith("DESC LIMIT 3")
    assert get_pushdown_sql("SELECT DISTINCT host FROM {}").startswith('SELECT DISTINCT "host" FROM')
    assert get_pushdown_sql("SELECT median(v) FROM {}") == f'SELECT "v" FROM "{table.name}"'


def test_latest_tracks_key_that_moves_between_sites(create_grid_table, sites):
    table = create_grid_table(key="host", has_predicate=False)
    table.publish_values("RAL", 9, timestamp=get_time_ago(30))
    table.publish_values("CERN", 1, timestamp=(shared_timestamp := get_time_ago(20)))
    table.publish_values("DESY", 7, timestamp=get_time_ago(40))
    assert table.get_latest_values("DESY") == [1]
    assert table.get_latest_values("DESY", "v > 5") == table.get_latest_values(where="site = 'RAL'") == []
    table.publish_values("RAL", 2, timestamp=shared_timestamp)
    assert table.get_latest_values("CERN") == [2]
    assert sites.get_connection("DESY").execute(f"DELETE FROM {table.name} WHERE v = 2")[0].deleted == 1
    assert table.get_latest_values() == []


def test_a_site_that_cannot_match_may_still_have_the_newer_tuple(create_grid_table):
    table = create_grid_table(key="host")
    table.publish_values("RAL", 1, timestamp=get_time_ago(30))
    table.publish_values("CERN", 2, timestamp=get_time_ago(20))
    assert table.get_latest_values(where="site = 'RAL'") == []


def test_tables_at_different_sites_can_be_joined(create_grid_table, sites):
    first, second = create_grid_table(), create_grid_table()
    first.publish_values("CERN", 1, 2)
    second.publish_values("DESY", 2, 3)
    sql = f"SELECT a.v, b.v AS w FROM {first.name} a LEFT JOIN {second.name} b USING (v) WHERE b.site IS NULL"
    assert list(sites.get_connection("RAL").history(sql)) == [(1, None)]


def test_large_fragment_is_streamed(create_grid_table, sites):
    table, count = create_grid_table(), 100_000
    tuples = pa.table({"site": pa.repeat("CERN", count), "host": pa.repeat("a", count), "v": pa.arange(0, count)})
    table.get_producer("CERN").insert(table.name, tuples)
    assert table.get_history_values("DESY") == list(range(count))


def test_query_can_be_restricted_to_producers(create_grid_table, sites):
    table = populate_table(create_grid_table())
    open_declared_producer(sites.get_connection("CERN"), table.name).insert(table.name, [("CERN", "b", 13)])
    assert table.get_history_values(producers=[f"{table.name}-CERN"]) == [11, 12]
    assert table.get_latest_values("DESY", producers=[f"{table.name}-CERN", table.get_producer("RAL").id]) == [2, 12]
    with sites.get_connection("RAL").continuous(
        table.select_all, since="1h", producers=[f"{table.name}-CERN"]
    ) as consumer:
        assert [row.v for row in consumer.pop(timeout=0)] == [11, 12]
    with expect_error("unknown_producer", "no producer nobody"):
        table.get_history_values(producers=["nobody"])


def test_the_registry_tables_list_every_site(create_grid_table, sites):
    table = populate_table(create_grid_table())
    rows = sites.get_connection("DESY").latest(
        "SELECT servlet FROM RgmaProducers WHERE tables = ? ORDER BY 1", [table.name]
    )
    assert [row.servlet for row in rows] == sorted(SITE_NAMES)


def test_delete_reaches_every_site(create_grid_table, sites):
    table = populate_table(create_grid_table())
    assert sites.get_connection("CERN").execute(f"DELETE FROM {table.name} WHERE v % 10 = ?", [1])[0].deleted == 3
    assert table.get_history_values() == [2, 12, 22]


def test_import_restores_deleted_tuples_without_duplicates_across_sites(create_grid_table, sites):
    table = populate_table(create_grid_table())
    export = (
        sites.get_connection("RAL")
        .history(f"SELECT *, RgmaInsertTime, RgmaProducer, RgmaTupleId FROM {table.name}")
        .to_arrow()
    )
    sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v > 11")
    assert [sites.get_connection(site).import_tuples(table.name, export) for site in SITE_NAMES] == [3, 0, 0]
    assert table.get_history_values() == [1, 2, 11, 12, 21, 22]


def test_unreachable_site_is_reported_until_retired(start_sites):
    sites = start_sites()
    table = populate_table(GridTable(sites))
    sites["CERN"].stop()
    for query in (
        table.get_history_values,
        table.get_latest_values,
        lambda: sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v > 0"),
    ):
        with expect_temporary_error("site_unreachable", "site CERN cannot be reached"):
            query()
    assert table.get_history_values("DESY", "site <> 'RAL' AND site = 'DESY'") == [21, 22]
    partial_result = sites.get_connection("DESY").history(f"SELECT sum(v) FROM {table.name}", allow_partial=True)
    assert (list(partial_result), partial_result.missing) == ([(46,)], ["CERN"])
    assert f"tuples of {table.name} may be missing" in partial_result.warnings[0]
    assert sites.get_connection("RAL").latest("SELECT * FROM RgmaProducers").missing == ["CERN"]

    sites.get_connection("DESY").retire_site("cern")
    assert table.get_history_values() == [1, 2, 21, 22]
    sites["CERN"].start()
    with expect_temporary_error("site_unreachable", "retired"):
        table.get_history_values("CERN")
    sites.get_connection("RAL").retire_site("CERN", retired=False)
    assert len(table.get_history_values()) == 6


def test_a_scalar_subquery_counts_tuples_and_not_sites(create_grid_table, sites):
    table = populate_table(create_grid_table())
    assert list(sites.get_connection("RAL").history(f"SELECT 1 + (SELECT count(*) FROM {table.name})")) == [(7,)]


def test_since_applies_when_equal_to_unix_epoch(create_grid_table, sites):
    table, epoch = create_grid_table(), datetime(1970, 1, 1, tzinfo=UTC)
    sites.get_connection("RAL").archiver(table.name, f"{table.select_all} WHERE v < 5")
    producer = open_declared_producer(sites.get_connection("CERN"), table.name, kind="resilient")
    producer.insert(table.name, [{"site": "CERN", "host": "a", "v": 0, "RgmaTimestamp": epoch - timedelta(2)}])
    for days in (-1, 1):
        table.publish_values("CERN", days, timestamp=epoch + timedelta(days))
    assert table.get_history_values("DESY", since=epoch) == [1]


def test_archived_tuple_supersedes_older_tuple_regardless_of_filter(create_grid_table, sites):
    table = create_grid_table(key="host", has_predicate=False)
    sites.get_connection("DESY").archiver(table.name, f"{table.select_all} WHERE v > 5", kind="latest")
    table.publish_values("RAL", 1, timestamp=get_time_ago(30))
    open_declared_producer(sites.get_connection("CERN"), table.name, kind="resilient").insert(
        table.name, [("CERN", "a", 9)]
    )
    assert (table.get_latest_values(), table.get_latest_values(where="v < 3")) == ([9], [])


def test_site_hidden_by_view_is_not_queried(create_grid_table, sites):
    table = populate_table(create_grid_table())
    sites.get_connection("RAL").execute(
        f"CREATE VIEW {table.name}Cern AS SELECT host, v FROM {table.name} WHERE site = 'CERN'"
    )
    assert table.get_chosen_sources(f"SELECT * FROM {table.name}Cern") == ["CERN"]


def test_merged_query_warns_only_about_matching_producers(create_grid_table, sites):
    table = populate_table(create_grid_table(key="host"))
    open_declared_producer(sites.get_connection("CERN"), table.name, {"predicate": "site = 'T0'"}, kind="history")
    warning_counts = [
        len(sites.get_connection("RAL").latest(f"{table.select_all} WHERE site = ?", [site]).warnings)
        for site in ("T0", "CERN")
    ]
    assert warning_counts == [1, 0]


class EndlessFragment:
    """Makes one site's fragment of each query run until it is interrupted."""

    def __init__(self, site, monkeypatch):
        self._site, self.started, self._finished = site, Event(), Event()
        monkeypatch.setattr(
            site.servlet.queries.fragment_executor,
            "prepare_fragment",
            lambda *_: QueryFragment(self._run_endless_query, []),
        )

    def _run_endless_query(self, connection):
        self.started.set()
        try:
            return connection.execute("SELECT sum(range) FROM range(1000000000000000)")
        finally:
            self._finished.set()

    def has_finished(self):
        self._site.run_jobs("slow-queries")
        return self._finished.is_set()


def test_client_disconnect_cancels_remote_fragments(start_sites, monkeypatch):
    sites = start_sites("RAL", "CERN", kind=EmbeddedServlet)
    (table := GridTable(sites)).publish_values("CERN", 1)
    fragment, client = EndlessFragment(sites["CERN"], monkeypatch), HTTPConnection("127.0.0.1", sites["RAL"].port)
    headers = {"Authorization": f"Bearer {sites['RAL'].token}", "Content-Type": "application/json"}
    client.request("POST", "/v1/query", json.dumps({"type": "history", "sql": table.select_all}), headers)
    wait_until(fragment.started.is_set)
    assert not fragment.has_finished()
    client.close()
    wait_until(fragment.has_finished)


def test_failure_at_one_site_cancels_other_fragments(start_sites, monkeypatch):
    sites = start_sites("RAL", "CERN", kind=EmbeddedServlet)
    sites.join_site("DESY")  # Two catalogs cannot be created concurrently in one process.
    table, fragment = populate_table(GridTable(sites)), EndlessFragment(sites["CERN"], monkeypatch)

    def raise_disk_error(*_):
        wait_until(fragment.started.is_set)
        raise TemporaryError("disk_error", "no disk")

    monkeypatch.setattr(sites["DESY"].servlet.queries.fragment_executor, "prepare_fragment", raise_disk_error)
    with expect_temporary_error("disk_error", "at site DESY"):
        table.get_history_values()
    wait_until(fragment.has_finished)
