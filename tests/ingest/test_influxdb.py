"""Writes from InfluxDB's official clients, and line protocol over HTTP."""

import gzip
import itertools

import pytest
from influxdb import InfluxDBClient
from influxdb.exceptions import InfluxDBClientError
from influxdb_client import InfluxDBClient as InfluxDBV2Client
from influxdb_client import Point
from influxdb_client.client.write_api import SYNCHRONOUS
from influxdb_client.rest import ApiException

from tests.harness.load import drain_values, expect_error
from tests.http.calls import call_api

_table_numbers = itertools.count()


@pytest.fixture
def table_name(grid):
    yield (unique_name := f"measured{next(_table_numbers)}")
    grid.watch(f"{unique_name}_high").drop()
    grid.execute(f"DROP TABLE IF EXISTS {unique_name}")


def write_lines(servlet, body, path="/write?precision=s", **headers):
    return call_api(servlet, "POST", path, body.encode() if isinstance(body, str) else body, **headers)


def to_dicts(result):
    return [
        {name: value for name, value in row._asdict().items() if value is not None and name != "RgmaTimestamp"}
        for row in result
    ]


def test_influxdb_v1_client_writes(shared_servlet, grid, table_name):
    client = InfluxDBClient(
        "127.0.0.1", shared_servlet.port, "anyone", shared_servlet.token, "telegraf", gzip=True, retries=1
    )
    assert client.ping().startswith("1.")
    client.create_database("telegraf")
    point = {"measurement": table_name, "tags": {"site": "RAL", "host": "wn 1"}, "fields": {"load": 0.5, "jobs": 3}}
    assert client.write_points([point | {"time": "2026-03-31T14:30:00.123456789Z"}])
    (row,) = grid.latest(f"SELECT * FROM {table_name}")
    assert row[:-1] == (rf"{table_name},host=wn\ 1,site=RAL", "wn 1", "RAL", 3, 0.5)
    assert row.RgmaTimestamp.isoformat() == "2026-03-31T14:30:00.123456+00:00"
    with pytest.raises(InfluxDBClientError, match=r"400: .*partial write: .*jobs: 1.5 is not an integer dropped=1"):
        client.write_points([f"{table_name} jobs=1.5", f"{table_name} jobs=4i"], protocol="line")
    assert [row.jobs for row in grid.history(f"SELECT jobs FROM {table_name} ORDER BY 1")] == [3, 4]
    with pytest.raises(InfluxDBClientError, match="InfluxQL"):
        client.query(f"DROP MEASUREMENT {table_name}", method="POST")


def test_influxdb_v2_client_writes(shared_servlet, grid, table_name):
    with InfluxDBV2Client(shared_servlet.url, shared_servlet.token, org="any", enable_gzip=True) as client:
        assert client.ping()
        writer = client.write_api(SYNCHRONOUS)
        writer.write(
            "bucket", record=Point(table_name).tag("host", "a").field("up", True).field("note", 'two\n"lines"')
        )
        with pytest.raises(ApiException, match="unable to parse") as caught:
            writer.write("bucket", record=[f"{table_name} up=false", f"{table_name} up"])
        assert (caught.value.status, '"code":"unprocessable entity"' in caught.value.body) == (422, True)
        with pytest.raises(ApiException, match="unable to parse") as caught:
            writer.write("bucket", record=f"{table_name} up")
    assert (caught.value.status, '"code":"invalid"' in caught.value.body) == (400, True)
    assert to_dicts(grid.history(f"SELECT * FROM {table_name} ORDER BY series")) == [
        {"series": table_name, "up": False},
        {"series": f"{table_name},host=a", "host": "a", "up": True, "note": 'two\n"lines"'},
    ]


def test_partial_points_merge_in_latest_and_stay_separate_in_history(start_embedded, postgres):
    servlet = start_embedded(stores=f"warehouse={(url := postgres.create_database())}")
    grid = servlet.connect()
    assert write_lines(servlet, "cpu,host=a old=1,idle=1 9\ncpu,host=b idle=2 9").status == 204
    archiver = grid.archiver("now", "SELECT * FROM cpu", kind="latest", store="warehouse")
    for body in ("cpu,host=a idle=5 10\ncpu,host=b sys=3 8\ncpu,host=a usr=6 10", "cpu,host=a sys=7,usr=8 10"):
        assert write_lines(servlet, iter([gzip.compress(body.encode())]), Content_Encoding="gzip").status == 204
        archiver.flush()
        merged = to_dicts(grid.latest("SELECT host, old, idle, usr, sys FROM cpu ORDER BY host"))
    assert merged == [{"host": "a", "idle": 5, "usr": 8, "sys": 7}, {"host": "b", "idle": 2}]
    assert postgres.execute(url, "SELECT old, idle, usr, sys FROM now WHERE host = 'a'") == [(None, 5, 8, 7)]
    assert len(grid.history("SELECT * FROM cpu")) == 6


def test_partial_point_without_watched_field_does_not_clear_alarm(shared_servlet, grid, table_name):
    write_lines(shared_servlet, f"{table_name} used=1,free=1 1")
    watch = grid.watch(f"{table_name}_high", f"SELECT * FROM {table_name} WHERE used > 90")
    write_lines(
        shared_servlet, f"{table_name} used=95 2\n{table_name} free=5 2\n{table_name} free=4 3\n{table_name} used=96 3"
    )
    watch.flush()
    assert [row.event for row in grid.history(f"SELECT event FROM {table_name}_high")] == ["enter"]


def test_conflicting_names_and_types_lose_no_value(shared_servlet, grid, table_name):
    body = f"{table_name},series=s,x=tag x=1,RgmaOwn=2i,n=1i 1\n{table_name} n=1.5,Case=1 2\n{table_name} case=2 3"
    assert write_lines(shared_servlet, body).status == 204
    stored_rows = grid.history(f"SELECT * EXCLUDE (series, RgmaTimestamp) FROM {table_name} ORDER BY RgmaTimestamp")
    assert stored_rows.to_arrow().to_pylist() == [
        {"_series": "s", "x": "tag", "x_field": 1, "_RgmaOwn": 2, "n": 1, "Case": None, "case_2": None},
        {"_series": None, "x": None, "x_field": None, "_RgmaOwn": None, "n": 1.5, "Case": 1, "case_2": None},
        {"_series": None, "x": None, "x_field": None, "_RgmaOwn": None, "n": None, "Case": None, "case_2": 2},
    ]
    assert write_lines(shared_servlet, rf"rgma\ {table_name} v=1").status == 204
    assert list(grid.latest(f"SELECT series FROM _rgma_{table_name}")) == [(rf"rgma\ {table_name}",)]


def test_keys_with_same_name_get_separate_columns(shared_servlet, grid, table_name):
    for line in (f"{table_name},name=y,Name=x,state=a state=1 1", f"{table_name} state=2 2"):
        assert write_lines(shared_servlet, line).status == 204
    stored_rows = grid.history(f"SELECT Name, name_2, state, state_field FROM {table_name} ORDER BY RgmaTimestamp")
    assert list(stored_rows) == [("x", "y", "a", 1), (None, None, None, 2)]


def test_rejected_line_adds_no_column_and_affects_no_other_line(start_embedded):
    servlet = start_embedded(max_columns=4)
    grid = servlet.connect()
    agent_headers = {"Authorization": f"Token {grid.create_token('agent')['token']}"}
    assert write_lines(servlet, 'cpu load="x" 99999999999', "/api/v2/write?precision=s").status == 422
    with expect_error("unknown_table"):
        grid.describe("cpu")
    response = write_lines(servlet, f'cpu,site=RAL v=1 1\ncpu load="x" 99999999999\ncpu {"k" * 200}=1 1')
    assert (response.status, response.error.endswith("dropped=2")) == (400, True)
    grid.execute("GRANT INSERT ON cpu TO agent WHERE site = 'RAL'")
    assert write_lines(servlet, 'cpu,site=CERN load="x" 2', **agent_headers).status == 403
    response = write_lines(servlet, "cpu,site=RAL load=0.5 3\ncpu,site=RAL excess=1 4", **agent_headers)
    assert "max_columns" in response.error
    assert list(grid.history("SELECT * EXCLUDE RgmaTimestamp FROM cpu ORDER BY RgmaTimestamp")) == [
        ("cpu,site=RAL", "RAL", 1, None),
        ("cpu,site=RAL", "RAL", None, 0.5),
    ]


def test_retry_is_deduplicated_unless_untimed_or_after_delete(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()

    def write_and_count_rows():
        assert write_lines(servlet, "timed v=1 1\nuntimed v=1").status == 204
        return [len(grid.history(f"FROM {table}")) for table in ("timed", "untimed")]

    assert write_and_count_rows() == [1, 1]
    servlet.restart()
    servlet.clock.advance(600)
    assert write_and_count_rows() == [1, 2]
    grid.execute("DELETE FROM timed WHERE true")
    assert write_and_count_rows() == [1, 3]


def test_grants_and_max_columns_are_enforced(start_embedded):
    servlet = start_embedded(max_columns=4)
    grid = servlet.connect()
    agent_headers = {"Authorization": f"Token {grid.create_token('agent')['token']}"}
    grid.execute("CREATE TABLE cpu (series TEXT PRIMARY KEY, site TEXT) WITH (merge_fields = true)")
    grid.execute("CREATE TABLE plain (site TEXT PRIMARY KEY, v DOUBLE)")
    for line in ("new v=1", "cpu,site=RAL v=1"):
        assert write_lines(servlet, line, **agent_headers).status == 403
    for table in ("cpu", "plain"):
        grid.execute(f"GRANT INSERT ON {table} TO agent WHERE site = 'RAL'")
    with grid.continuous("SELECT v FROM plain") as consumer:
        assert write_lines(servlet, "cpu,site=RAL v=1\nplain,site=RAL v=2", **agent_headers).status == 204
        for line, expected_reason in [
            ("cpu,site=CERN v=3", "what agent may publish"),
            ("plain,site=RAL w=4", "may not change"),
            ("cpu,site=RAL a=5,b=6", "max_columns"),
        ]:
            response = write_lines(servlet, line, **agent_headers)
            assert (response.status // 100, expected_reason in response.error) == (4, True)
        assert drain_values(consumer) == [2]
    assert list(grid.history("SELECT series, v FROM cpu")) == [("cpu,site=RAL", 1)]
    assert write_lines(servlet, "cpu v=1", Authorization="Basic eDp5").status == 401


def test_overload_returns_retryable_503(start_embedded):
    servlet = start_embedded(max_log_size=1, segment_size=1)
    write_lines(servlet, "cpu v=1 1")
    with servlet.connect().continuous("SELECT * FROM cpu", since="1h"):
        assert 503 in [write_lines(servlet, f"cpu v=1 {time}").status for time in range(2, 5)]
