"""Each failure appears in /health, /metrics and `rgma status`, and disappears when it ends."""

import pytest
from click.testing import CliRunner

from rgma_cli.main import root_group
from tests.harness.grids import Sites
from tests.harness.load import SELECT_ALL, connect_with_load_table, open_declared_producer, publish_values
from tests.harness.servlets import EmbeddedServlet, wait_until
from tests.http.calls import call_api
from tests.maintenance.commands import corrupt_byte, create_backup, find_segment, restore_and_restart
from tests.monitoring.test_metrics import scrape_metrics

OK = (200, "ok", {})


def get_health(servlet):
    response = call_api(servlet, "GET", "/health", Authorization=None)
    return response.status, response.json["status"], response.json["problems"]


def run_status(servlet):
    environment = {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    result = CliRunner().invoke(root_group, ["status"], env=environment, catch_exceptions=False)
    return " ".join(result.stdout.split())


@pytest.fixture
def warehouse_servlet(start_process, postgres):
    yield start_process(stores=f"warehouse={postgres.create_database()}")
    postgres.start()


def test_archiver_with_unreachable_database_is_reported(warehouse_servlet, postgres):
    servlet = warehouse_servlet
    grid = connect_with_load_table(servlet)
    archiver = grid.archiver("longterm", SELECT_ALL, store="warehouse")
    assert (archiver.warnings, get_health(servlet)) == ([], OK)
    assert "no problems" in run_status(servlet)

    postgres.stop()
    publish_values(open_declared_producer(grid), 1)
    wait_until(lambda: get_health(servlet) == (200, "degraded", {"republisher_failing": 1}))
    assert b"longterm" not in call_api(servlet, "GET", "/health", Authorization=None).body
    metrics = scrape_metrics(servlet)
    assert metrics["problems republisher_failing"] == metrics["republisher_failing longterm archiver"] == 1
    assert metrics["republisher_lag_vectors longterm archiver"] >= 1
    assert metrics["republisher_lag_seconds longterm archiver"] > 0
    output = run_status(servlet)
    assert "1 problem Problems archiver longterm is failing: " in output
    assert "longterm archiver load failing" in output
    other_user_status = servlet.connect(token=grid.create_token("other-user")["token"]).status()
    assert (other_user_status["problems"], other_user_status["republishers"]) == ([], [])

    archiver.pause()
    assert get_health(servlet) == OK
    assert scrape_metrics(servlet)["republisher_paused longterm archiver"] == 1
    postgres.start()
    archiver.resume()
    archiver.flush()
    assert get_health(servlet) == OK
    assert scrape_metrics(servlet)["republisher_lag_vectors longterm archiver"] == 0


def test_creating_a_republisher_while_its_database_is_down_warns(warehouse_servlet, postgres, caplog):
    grid = connect_with_load_table(warehouse_servlet)
    postgres.stop()
    archiver = grid.archiver("keep", SELECT_ALL, store="warehouse")
    rollup = grid.rollup("sums", "SELECT sum(v) AS total FROM load", period="1m", store="warehouse")
    for republisher in (archiver, rollup):
        (warning,) = republisher.warnings
        assert warning.startswith(f"archiver {republisher.name} is failing: ")
        assert warning in caplog.text


def test_watch_with_unreachable_site_is_reported(tmp_path, request):
    sites = Sites(tmp_path, "RAL", "CERN")
    request.addfinalizer(sites.close)
    grid = connect_with_load_table(sites["RAL"])
    publish_values(open_declared_producer(sites.get_connection("CERN")), 1)
    sites["CERN"].stop()
    (warning,) = grid.watch("overload", f"{SELECT_ALL} WHERE v > 4").warnings
    assert warning.startswith("watch overload is failing: site CERN cannot be reached")
    assert get_health(sites["RAL"])[2]["republisher_failing"] == 1
    sites["CERN"].start()
    wait_until(lambda: get_health(sites["RAL"]) == OK)


def test_silent_site_is_reported_until_retired(tmp_path, request):
    sites = Sites(tmp_path, "RAL", "CERN", kind=EmbeddedServlet)
    request.addfinalizer(sites.close)
    registry, member = sites["RAL"], sites.join_site("DESY")

    def refresh_health(servlet):
        servlet.run_jobs("site-states")
        return get_health(servlet)

    # Neither member has sent a heartbeat yet, as after a restart of the registry.
    assert refresh_health(registry) == OK
    sites["CERN"].run_jobs("catalog")
    sites["CERN"].stop()
    registry.clock.advance(100)
    member.run_jobs("catalog")
    for servlet in (registry, member):
        assert refresh_health(servlet) == (200, "degraded", {"site_silent": 1})
        assert scrape_metrics(servlet)["site_silence_seconds CERN"] >= 100
    assert "site CERN has sent no heartbeat for 1" in run_status(registry)

    sites.get_connection("RAL").retire_site("CERN")
    assert get_health(registry) == OK


def test_dropped_points_are_reported_for_ten_minutes_with_values_only_for_sender(start_embedded):
    servlet = start_embedded()
    assert call_api(servlet, "POST", "/write", b"ups v=0i").status == 204
    for _ in range(2):
        assert call_api(servlet, "POST", "/write", b"ups,rack=secret v=1.5\ncpu v=9").status == 400
    assert get_health(servlet) == (200, "degraded", {"points_dropped": 1})
    assert scrape_metrics(servlet)["dropped_points_total"] == 2
    assert "for table ups were dropped, 2 in all; last reason: ups,rack=secret" in run_status(servlet)

    monitor = servlet.connect(token=servlet.connect().create_token("prometheus", roles=["monitor"])["token"])
    report = monitor.status()
    assert [row["last_reason"] for row in report["dropped_points"]] == ["bad_value"]
    assert len(report["problems"]) == 1
    assert "secret" not in str(report)

    servlet.clock.advance(601)
    assert get_health(servlet) == OK
    assert "ups admin 2 ups,rack=secret" in run_status(servlet)


def test_quarantined_table_is_reported(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    grid.continuous(SELECT_ALL, name="alarms")
    grid.archiver("keep", SELECT_ALL)
    open_declared_producer(grid).insert("load", [("AAAA", 1)])
    servlet.run_jobs("apply", "receipts")
    servlet.stop()
    corrupt_byte(find_segment(servlet, "AAAA"), "AAAA")
    servlet.start()
    status_code, status, problems = get_health(servlet)
    assert (status_code, status, problems["table_quarantined"]) == (200, "degraded", 1)
    assert scrape_metrics(servlet)["problems table_quarantined"] == 1
    assert "table load is quarantined" in run_status(servlet)


def test_restore_is_reported_until_confirmed(start_embedded, tmp_path):
    servlet = start_embedded()
    create_backup(servlet, tmp_path / "backup")
    restore_and_restart(servlet, tmp_path / "backup")
    assert get_health(servlet) == (200, "degraded", {"access_unconfirmed": 1})
    assert "`rgma access confirm`" in run_status(servlet)
    servlet.connect().confirm_access()
    assert get_health(servlet) == OK
