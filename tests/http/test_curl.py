"""The HTTP API is usable with curl alone."""

import json
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def build_curl_command(servlet, target, *options):
    token = f"Authorization: Bearer {servlet.token}"
    return ["curl", "-q", "-sSN", "--noproxy", "*", "-H", token, *options, f"{servlet.url}/v1/{target}"]


def post_with_curl(servlet, target, content, *options):
    arguments = build_curl_command(servlet, target, "--data-binary", "@-", "-w", "%{http_code}", *options)
    output = subprocess.check_output(arguments, input=json.dumps(content), text=True)
    return int(output[-3:]), json.loads(output[:-3])


def test_table_can_be_created_written_and_queried(shared_servlet):
    create_request = {"sql": "CREATE TABLE samples (host TEXT PRIMARY KEY, v DOUBLE)"}
    assert post_with_curl(shared_servlet, "sql", create_request)[0] == 200
    rows = [{"host": "a", "v": 1.5, "RgmaTimestamp": "2024-03-01T10:00:00Z"}]
    for _ in range(2):
        response = post_with_curl(shared_servlet, "tables/samples/tuples", rows, "-H", "Idempotency-Key: one")
        assert response == (200, {"stored": 1, "rejected": []})
    status, response = post_with_curl(
        shared_servlet, "tables/samples/tuples", [{"host": "b"}], "-H", "Idempotency-Key: one"
    )
    assert (status, response["error"]["code"]) == (409, "key_conflict")
    status, response = post_with_curl(
        shared_servlet, "tables/samples/tuples", [{"host": "b"}, {"host": "c", "v": "high"}]
    )
    assert (status, response["error"]["row"], response["error"]["column"]) == (400, 1, "v")
    for query_type in ("latest", "history"):
        request = {"type": query_type, "sql": "SELECT * FROM samples WHERE v > ?", "params": [1], "since": "2024-01-01"}
        status, response = post_with_curl(shared_servlet, "query", request)
        assert (status, response["rows"], response["end"]) == (200, rows, True)
    assert post_with_curl(shared_servlet, "sql", {"sql": "DROP TABLE samples"})[0] == 200
    assert post_with_curl(shared_servlet, "tables/samples/tuples", rows)[0] == 404


@pytest.mark.parametrize("header", ["Transfer-Encoding: chunked", "Expect: 100-continue"])
def test_multi_megabyte_body_is_accepted(shared_servlet, grid, create_table, header):
    table = create_table("s TEXT")
    content = {"columns": ["s"], "rows": [["x" * 1000]] * 9000}
    response = post_with_curl(shared_servlet, f"tables/{table}/tuples", content, "-H", header)
    assert response == (200, {"stored": 9000, "rejected": []})
    assert list(grid.execute(f"SELECT sum(length(s)) FROM {table}")) == [(9_000_000,)]


def test_stream_resumes_from_cursor(shared_servlet, create_table):
    table, cursor = create_table(), None

    def read_next_frame(process, required_field):
        return next(frame for frame in map(json.loads, process.stdout) if frame.get(required_field))

    for host in ("a", "b"):
        request = {"type": "continuous", "sql": f"SELECT host FROM {table} WHERE v > 4", "cursor": cursor}
        command = build_curl_command(shared_servlet, "query", "-d", json.dumps(request))
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                assert read_next_frame(process, "columns")["columns"] == [{"name": "host", "type": "text"}]
                rows = [{"host": "idle", "v": 1}, {"host": host, "v": 5}]
                post_with_curl(shared_servlet, f"tables/{table}/tuples", rows)
                frame = read_next_frame(process, "rows")
            finally:
                process.kill()
        assert frame["rows"] == [{"host": host}]
        cursor = frame["cursor"]
