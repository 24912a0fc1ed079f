"""A point or a table that fails does not affect the rest of an agent's batch."""

import gzip
import os

import pytest
from influxdb import InfluxDBClient

from tests.harness import disks
from tests.harness.grids import Sites
from tests.harness.load import expect_error
from tests.harness.servlets import EmbeddedServlet
from tests.http.calls import call_api
from tests.ingest.test_influxdb import write_lines
from tests.ingest.test_prometheus import encode_series, send_write_request
from tests.maintenance.commands import corrupt_byte, find_segment

V1_PATH, V2_PATH, V3_PATH = "/write?precision=s", "/api/v2/write?precision=s", "/api/v3/write_lp?db=telegraf"
MAX_COLUMNS = 6


def get_values(grid, table):
    return [row.v for row in grid.history(f"SELECT v FROM {table} ORDER BY RgmaTimestamp, v")]


def get_dropped_counts(grid):
    return {row["table"]: row["count"] for row in grid.status()["dropped_points"]}


def create_agent_headers(grid):
    return {"Authorization": f"Token {grid.create_token('agent')['token']}"}


@pytest.fixture(scope="module")
def restricted_servlet(tmp_path_factory):
    """The user `agent` may write `cpu`, and `ups` where site is RAL. It has no grant on `secret`."""
    servlet = EmbeddedServlet(tmp_path_factory.mktemp("restricted") / "data", max_columns=MAX_COLUMNS)
    grid = servlet.connect()
    assert write_lines(servlet, "ups,site=RAL v=0i 1\ncpu v=0 1\nsecret v=0 1").status == 204
    grid.execute("GRANT INSERT ON cpu TO agent")
    grid.execute("GRANT INSERT ON ups TO agent WHERE site = 'RAL'")
    servlet.agent_headers = create_agent_headers(grid)
    yield servlet
    servlet.close()


@pytest.mark.parametrize(("path", "expected_status"), [(V1_PATH, 400), (V2_PATH, 422), (V3_PATH, 400)])
def test_each_kind_of_invalid_point_is_dropped_alone(restricted_servlet, path, expected_status):
    grid = restricted_servlet.connect()
    for table in ("cpu", "ups"):
        grid.execute(f"DELETE FROM {table} WHERE true")
    invalid_lines = {
        "ups v": "unable to parse",
        r"ups,site=C:\,host=wn1 v=1i 5": "unable to parse",
        "ups,site=RAL v=1.5 5": "1.5 is not an integer",
        'ups,site=RAL v="x" 5': "is not an integer",
        f"ups,site=RAL v={2**63}u 5": "64 bits",
        "ups,site=RAL v=1i,v=2 5": "two values",
        "ups,site=RAL v=1i,w=nan 5": "not a finite number",
        "ups,site=RAL v=1i 4999999999": "ahead of the servlet's clock",
        "ups,site=RAL a=1,b=1,c=1,d=1 5": "max_columns",
        "ups,site=RAL " + ",".join(f"f{index}=1" for index in range(5000)): "max_columns",
        f"ups,site=RAL {'k' * 200}=1 5": "a column's name",
        "ups,site=CERN v=1i 5": "what agent may publish",
        "secret v=1 5": "GRANT INSERT",
        "missing v=1 5": "role creator",
    }
    for value, (line, expected_reason) in enumerate(invalid_lines.items()):
        drop_count = sum(get_dropped_counts(grid).values())
        body = f"{line}\nups,site=RAL v={value}i {value}\ncpu v={value} {value}"
        response = write_lines(restricted_servlet, body, path, **restricted_servlet.agent_headers)
        assert response.status == expected_status, line
        assert expected_reason in response.body.decode()
        assert b"dropped=1" in response.body
        assert sum(get_dropped_counts(grid).values()) == drop_count + 1
        assert expected_reason in grid.status()["dropped_points"][0]["last_reason"]
    assert get_values(grid, "cpu") == get_values(grid, "ups") == list(range(len(invalid_lines)))
    assert [column["name"] for column in grid.describe("ups")["columns"]] == ["series", "site", "v"]


@pytest.mark.parametrize("path", [V1_PATH, V2_PATH, V3_PATH])
def test_batch_without_a_granted_point_gets_403(restricted_servlet, path):
    response = write_lines(
        restricted_servlet, "invalid\nsecret v=1 5\nmissing v=1 5", path, **restricted_servlet.agent_headers
    )
    assert (response.status, b"GRANT INSERT" in response.body) == (403, True)


def test_type_conflict_in_v2_write_returns_422_and_is_counted(start_embedded):
    servlet = start_embedded()
    assert write_lines(servlet, "ups v=0i", V2_PATH).status == 204
    assert write_lines(servlet, "ups v=1.5\ncpu v=9", V2_PATH).status == 422
    assert get_values(servlet.connect(), "cpu") == [9]
    assert b"rgma_dropped_points_total 1.0" in call_api(servlet, "GET", "/metrics").body


@pytest.mark.parametrize(
    "invalid_line",
    ['cpu v="x" 99999999999', "cpu a=1,b=1,c=1 99999999999", "cpu a=1,b=1,c=1,d=1 1", "cpu,v=tag w=nan 1"],
)
def test_invalid_point_does_not_determine_the_columns_of_a_new_table(start_embedded, invalid_line):
    servlet = start_embedded(max_columns=4)
    response = write_lines(servlet, f"{invalid_line}\ncpu v=1 2", V2_PATH)
    assert (response.status, b"dropped=1" in response.body) == (422, True)
    assert list(servlet.connect().history("SELECT * EXCLUDE RgmaTimestamp FROM cpu")) == [("cpu", 1)]


def test_remote_write_drops_only_the_invalid_samples(start_embedded):
    servlet = start_embedded(max_columns=MAX_COLUMNS)
    grid = servlet.connect()
    corrupt_label = b"\x0a\x08\x0a\x02\x0a\x7f\x12\x02\x10\x01"
    too_wide = encode_series(1, __name__="wide", a="1", b="1", c="1")
    response = send_write_request(servlet, too_wide, corrupt_label, encode_series(2, __name__="up", job="node"))
    assert (response.status, b"dropped=2" in response.body) == (400, True)
    assert list(grid.history("SELECT series, value FROM prometheus")) == [("up,job=node", 2)]
    assert get_dropped_counts(grid) == {"prometheus": 2}


def test_body_that_is_resent_after_a_grant_stores_exactly_the_missing_points(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    headers = create_agent_headers(grid)
    assert write_lines(servlet, "cpu,site=RAL v=0 0").status == 204
    grid.execute("GRANT INSERT ON cpu TO agent WHERE site = 'RAL'")
    body = "cpu,site=RAL v=1 1\ncpu,site=CERN v=2 2"
    assert write_lines(servlet, body, V1_PATH, **headers).status == 400
    servlet.restart()
    assert [write_lines(servlet, body, V1_PATH, **headers).status for _ in range(2)] == [400, 400]
    grid.execute("GRANT INSERT ON cpu TO agent")
    assert [write_lines(servlet, body, V1_PATH, **headers).status for _ in range(2)] == [204, 204]
    assert get_values(grid, "cpu") == [0, 1, 2]


@pytest.fixture
def blocked_servlet(start_embedded):
    """Inserts into the table `blocked` fail with log_full, until `servlet.consumer` is closed."""
    servlet = start_embedded(max_log_size=1, segment_size=1)
    assert write_lines(servlet, "blocked v=0 0").status == 204
    with servlet.connect().continuous("SELECT * FROM blocked", since="1h") as servlet.consumer:
        assert 503 in [write_lines(servlet, f"blocked v=0 {time}").status for time in range(1, 4)]
        yield servlet


def test_retries_after_a_temporary_error_add_no_duplicates(blocked_servlet):
    grid, body = blocked_servlet.connect(), "blocked v=1 10\nuntimed v=1"
    # Telegraf adds its newer points to each retry.
    for value, field in enumerate(["idle=1", 'state="up"', "count=2i"]):
        body += f"\ncpu v={value},{field} {value}"
        assert write_lines(blocked_servlet, body, V2_PATH).status == 503
        assert get_values(grid, "cpu") == []
    blocked_servlet.restart()
    blocked_servlet.consumer.close()
    assert write_lines(blocked_servlet, body + "\ncpu v=3 3", V2_PATH).status == 204
    assert (get_values(grid, "cpu"), get_values(grid, "untimed")) == ([0, 1, 2, 3], [1])
    assert write_lines(blocked_servlet, body + "\ncpu v=3 3", V2_PATH).status == 204
    assert (get_values(grid, "cpu"), get_values(grid, "blocked").count(1), get_dropped_counts(grid)) == (
        [0, 1, 2, 3],
        1,
        {},
    )


def test_persistently_failing_table_stops_blocking_agent(blocked_servlet):
    grid, statuses = blocked_servlet.connect(), []
    for _ in range(3):
        statuses.append(write_lines(blocked_servlet, "blocked v=1 10\ncpu v=1 1", V2_PATH).status)
        blocked_servlet.clock.advance(160)
    assert statuses == [503, 503, 422]
    assert write_lines(blocked_servlet, "blocked v=2 11\ncpu v=2 2", V2_PATH).status == 422
    assert write_lines(blocked_servlet, "blocked v=3 12", V2_PATH).status == 503
    assert (get_values(grid, "cpu"), get_dropped_counts(grid)) == ([1, 2], {"blocked": 2})


def test_quarantined_table_does_not_block_other_tables_in_remote_write(start_embedded):
    servlet, target = start_embedded(), "/api/v1/write?table=*"
    assert send_write_request(servlet, encode_series(0, __name__="disk", host="DDDD"), target=target).status == 204
    servlet.stop()
    corrupt_byte(find_segment(servlet, "DDDD"), "DDDD")
    servlet.start()
    grid, samples = servlet.connect(), [encode_series(1, __name__="disk", host="a"), encode_series(2, __name__="up")]
    for expected_status, expected_rows in ((503, []), (503, []), (400, [(2,)])):
        assert send_write_request(servlet, *samples, target=target).status == expected_status
        assert list(grid.history("SELECT value FROM up")) == expected_rows
        servlet.clock.advance(160)
    assert "table disk is quarantined" in grid.status()["dropped_points"][0]["last_reason"]


def test_batch_that_is_resent_after_a_disk_error_is_stored_once(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    assert write_lines(servlet, "first v=0 0\nfailing v=0 0\nlast v=0 0").status == 204
    log_directory = servlet.data / "logs" / str(grid.describe("failing")["id"])
    body = "first v=1 1\nfailing v=1 1\nlast v=1 1"
    with disks.intercept_calls(os, "pwritev", log_directory, disks.raise_io_error):
        assert write_lines(servlet, body, V2_PATH).status == 503
    assert write_lines(servlet, body, V2_PATH).status == 204
    assert [get_values(grid, table) for table in ("first", "failing", "last")] == [[0, 1]] * 3


@pytest.fixture
def sites(tmp_path):
    sites = Sites(tmp_path, "RAL", "CERN", kind=EmbeddedServlet)
    yield sites
    sites.close()


def test_grant_newer_than_catalog_replica_drops_no_point(sites):
    registry = sites.get_connection("RAL")
    headers = create_agent_headers(registry)
    assert write_lines(sites["RAL"], "cpu v=0 0\nups v=0 0").status == 204
    registry.execute("GRANT INSERT ON cpu TO agent")
    assert write_lines(sites["CERN"], "cpu v=1 1", **headers).status == 204
    registry.execute("GRANT INSERT ON ups TO agent")
    assert write_lines(sites["CERN"], "cpu v=2 2\nups v=2 2", **headers).status == 204


def test_registry_outage_delays_only_batches_that_need_a_new_column(sites):
    site, headers = sites["CERN"], {"Authorization": f"Token {sites.registry.token}"}
    sites.get_connection("RAL").execute(
        "CREATE TABLE cpu (series TEXT PRIMARY KEY, v DOUBLE, w DOUBLE) WITH (merge_fields = true)"
    )
    assert write_lines(site, "cpu v=0 0", **headers).status == 204
    sites.registry.stop()
    body = "cpu v=1,added=1 1\ncpu v=2,w=2 2\nmem v=3 3"
    assert write_lines(site, body, V2_PATH, **headers).status == 503
    assert write_lines(site, "cpu v=4,w=4 4", V2_PATH, **headers).status == 204
    assert get_values(sites.get_connection("CERN"), "cpu") == [0, 4]
    sites.registry.start()
    site.restart()
    site.servlet.replica.refresh()
    assert write_lines(site, body, V2_PATH, **headers).status == 204
    grid = sites.get_connection("CERN")
    assert (get_values(grid, "cpu"), get_values(grid, "mem")) == ([0, 1, 2, 4], [3])


def test_v1_write_accepts_the_token_as_the_parameter_p(start_embedded):
    servlet = start_embedded()
    credentials = f"u=telegraf&p={servlet.token}"
    assert write_lines(servlet, "cpu v=1 1", f"{V1_PATH}&{credentials}", Authorization=None).status == 204
    assert write_lines(servlet, "q=CREATE+DATABASE+x", f"/query?{credentials}", Authorization=None).status == 200
    client = InfluxDBClient("127.0.0.1", servlet.port, retries=1)  # It also sends root:root in a header.
    client.write(["cpu v=2 2"], {"db": "telegraf", "precision": "s", "u": "any", "p": servlet.token}, protocol="line")
    assert get_values(servlet.connect(), "cpu") == [1, 2]
    assert write_lines(servlet, "cpu v=3 3", f"{V1_PATH}&u=telegraf&p=wrong", Authorization=None).status == 401
    assert call_api(servlet, "GET", f"/v1/status?{credentials}", Authorization=None).status == 401


def test_v3_write_infers_the_precision_and_honours_accept_partial(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    response = write_lines(servlet, "cpu v=1 1774967400\ncpu v", f"{V3_PATH}&accept_partial=false")
    assert (response.status, "unable to parse" in response.error) == (400, True)
    with expect_error("unknown_table"):
        grid.describe("cpu")
    body = gzip.compress(b"cpu v=1u 1774967400000000000\ncpu v=2u 1774967401\n")
    assert write_lines(servlet, body, V3_PATH, Content_Encoding="gzip").status == 204
    assert write_lines(servlet, "cpu v=3i 1774967402000", f"{V3_PATH}&precision=millisecond&no_sync=true").status == 204
    assert write_lines(servlet, 'cpu v=4i 1\ncpu v="x" 2', f"{V3_PATH}&accept_partial=false").status == 400
    stored_rows = grid.history("SELECT v, epoch(RgmaTimestamp) FROM cpu ORDER BY v")
    assert list(stored_rows) == [(1, 1774967400), (2, 1774967401), (3, 1774967402)]
    assert get_dropped_counts(grid) == {"cpu": 4}
