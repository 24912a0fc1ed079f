"""Remote write, from a Prometheus server and from requests that the tests encode."""

import math
import struct
import subprocess

import pyarrow as pa

from tests.harness.programs import require_program
from tests.harness.servlets import wait_until
from tests.http.calls import call_api

CONFIG = """
global: {{scrape_interval: 200ms, scrape_timeout: 200ms}}
scrape_configs:
  - job_name: servlet
    authorization: {{credentials_file: {token}}}
    static_configs: [{{targets: ["127.0.0.1:{port}"]}}]
remote_write:
  - url: http://127.0.0.1:{port}/api/v1/write
    authorization: {{credentials_file: {token}}}
    queue_config: {{batch_send_deadline: 200ms}}
"""
STALE_MARKER = struct.pack("<Q", 0x7FF0000000000002)


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode_varint(number >> 7)


def encode_field(number, content):
    return bytes([number << 3 | 2]) + encode_varint(len(content)) + content


def encode_series(value, /, **labels):
    pairs = b"".join(
        encode_field(1, encode_field(1, key.encode()) + encode_field(2, text.encode())) for key, text in labels.items()
    )
    bits = value if isinstance(value, bytes) else struct.pack("<d", value)
    return encode_field(1, pairs + encode_field(2, b"\x09" + bits + b"\x10\x01") + encode_field(9, b"unknown"))


def send_write_request(servlet, *encoded_series, target="/api/v1/write", **headers):
    body = pa.compress(b"".join(encoded_series), "snappy", asbytes=True)
    return call_api(servlet, "POST", target, body, **{"Content_Encoding": "snappy"} | headers)


def test_prometheus_server_writes_scraped_samples(start_process, tmp_path):
    require_program("prometheus", "prometheus")
    servlet = start_process()
    (config := tmp_path / "prometheus.yml").write_text(
        CONFIG.format(port=servlet.port, token=servlet.data / "admin.token")
    )
    grid, options = servlet.connect(), [f"--config.file={config}", "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen(
        ["prometheus", *options, f"--storage.tsdb.path={tmp_path / 'tsdb'}"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: "prometheus" in [row.name for row in grid.execute("SHOW TABLES")], 90)
            sql = "SELECT job, instance FROM prometheus WHERE metric = 'rgma_taking_inserts' AND value = 1"
            assert wait_until(lambda: list(grid.latest(sql)), 60) == [("servlet", f"127.0.0.1:{servlet.port}")]
        finally:
            process.kill()


def test_non_finite_samples_are_stored_as_null(start_embedded):
    servlet = start_embedded()
    encoded_series = [
        encode_series(value, __name__="up", job=str(job))
        for job, value in enumerate([1.5, math.nan, math.inf, STALE_MARKER])
    ]
    assert [
        send_write_request(servlet, *encoded_series).status,
        send_write_request(servlet, *encoded_series).status,
        send_write_request(servlet).status,
    ] == [204] * 3
    assert list(servlet.connect().history("SELECT series, metric, job, value, stale FROM prometheus ORDER BY 1")) == [
        ("up,job=0", "up", "0", 1.5, False),
        ("up,job=1", "up", "1", None, False),
        ("up,job=2", "up", "2", None, False),
        ("up,job=3", "up", "3", None, True),
    ]
    assert b"rgma_null_samples_total 4.0" in call_api(servlet, "GET", "/metrics").body


def test_each_metric_can_have_its_own_table(start_embedded):
    servlet = start_embedded()
    response = send_write_request(
        servlet,
        encode_series(1, __name__="job:up", value="label"),
        encode_series(2, job="no name"),
        target="/api/v1/write?table=*",
    )
    assert (response.status, "__name__, and UTF-8 dropped=1" in response.error["message"]) == (400, True)
    assert list(servlet.connect().latest("SELECT series, _value, value FROM job_up")) == [
        ("job:up,value=label", "label", 1)
    ]


def test_malformed_request_is_rejected_permanently(shared_servlet):
    assert send_write_request(shared_servlet, b"\x0a\x7f").status == 400
    version_2_type = "application/x-protobuf;proto=io.prometheus.write.v2.Request"
    assert send_write_request(shared_servlet, Content_Type=version_2_type).status == 415
    for body, status in [(b"\x05junk", 400), (b"\xff\xff\xff\xff\x0f", 413)]:
        assert call_api(shared_servlet, "POST", "/api/v1/write", body, Content_Encoding="snappy").status == status
