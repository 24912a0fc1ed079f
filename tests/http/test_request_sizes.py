"""A request is limited by its decoded size, however small its encoding is."""

import gzip
import json
import struct
from contextlib import closing

import pyarrow as pa
import pytest

from rgma.codec import arrow, wire
from tests.harness.load import expect_error
from tests.harness.servlets import ServletProcess
from tests.http.calls import call_api

MAX_REQUEST_SIZE = 2 << 20
TEXT = "é" * 5000


@pytest.fixture(scope="module")
def servlet(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("sizes") / "data"
    with closing(ServletProcess(data_directory, max_request_size=MAX_REQUEST_SIZE)) as process:
        yield process


@pytest.fixture
def grid(servlet):
    grid = servlet.connect(retry_for=0)
    grid.execute("CREATE TABLE t (message TEXT, n INTEGER)")
    yield grid
    grid.execute("DROP TABLE t")


def serialize_arrays(*arrays, column="message", **options):
    """Return an Arrow IPC stream with one batch for each array."""
    sink, batches = pa.BufferOutputStream(), [pa.record_batch({column: array}) for array in arrays]
    with pa.ipc.new_stream(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())


def make_dictionary(row_count, text_type=None):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, row_count).cast(pa.int8()), pa.array([TEXT], text_type))


def make_views(row_count):
    _, view, data = pa.array([TEXT], pa.string_view()).buffers()
    return pa.Array.from_buffers(pa.string_view(), row_count, [None, pa.py_buffer(bytes(view)[:16] * row_count), data])


def make_runs(row_count, text_type=None):
    return pa.RunEndEncodedArray.from_arrays([row_count], pa.array([TEXT], text_type))


ENCODINGS = {
    "dictionary": lambda row_count: serialize_arrays(make_dictionary(row_count)),
    "dictionary of views": lambda row_count: serialize_arrays(make_dictionary(row_count, pa.string_view())),
    "many batches": lambda row_count: serialize_arrays(*[make_dictionary(1)] * row_count),
    "run ends": lambda row_count: serialize_arrays(make_runs(row_count)),
    "run ends of views": lambda row_count: serialize_arrays(make_runs(row_count, pa.string_view())),
    "views": lambda row_count: serialize_arrays(make_views(row_count)),
    "extension": lambda row_count: serialize_arrays(pa.json_(pa.string_view()).wrap_array(make_views(row_count))),
    "lz4": lambda row_count: serialize_arrays(pa.repeat(TEXT, row_count), compression="lz4"),
    "zstd": lambda row_count: serialize_arrays(pa.repeat(TEXT, row_count), compression="zstd"),
}


def post_arrow(servlet, body, route="tuples"):
    assert len(body) < MAX_REQUEST_SIZE
    return call_api(servlet, "POST", f"/v1/tables/t/{route}", body, Content_Type=wire.ARROW)


def assert_too_large(response, grid):
    assert response.status == 413, response.body[:300]
    assert "max_request_size" in response.error["message"]
    assert list(grid.history("SELECT count(*) FROM t")) == [(0,)]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_arrow_is_limited_by_its_decoded_size(servlet, grid, encoding):
    for route in ("tuples", "import"):
        assert_too_large(post_arrow(servlet, ENCODINGS[encoding](220), route), grid)
    assert post_arrow(servlet, ENCODINGS[encoding](200)).json["stored"] == 200
    assert list(grid.history("SELECT message, count(*) FROM t GROUP BY message")) == [(TEXT, 200)]


def test_a_compressed_dictionary_counts_even_if_unused(servlet, grid):
    array = pa.DictionaryArray.from_arrays([0], ["a", "x" * 2 * MAX_REQUEST_SIZE])
    assert_too_large(post_arrow(servlet, serialize_arrays(array, compression="zstd")), grid)


def test_a_buffer_that_declares_a_huge_size_is_not_allocated(servlet, grid):
    body = serialize_arrays(pa.repeat(TEXT, 7), compression="zstd")
    assert_too_large(post_arrow(servlet, body.replace(struct.pack("<q", 70_000), struct.pack("<q", 1 << 50))), grid)


def test_a_dictionary_that_batches_share_counts_once(servlet, grid):
    dictionary = pa.array(["a", "b", "x" * (MAX_REQUEST_SIZE // 2)])
    arrays = [pa.DictionaryArray.from_arrays([0, None, 1], dictionary)] * 5
    assert post_arrow(servlet, serialize_arrays(*arrays)).json["stored"] == 15
    assert [row.message for row in grid.history("SELECT message FROM t")] == ["a", None, "b"] * 5


def test_run_end_and_view_arrays_preserve_nulls(servlet, grid):
    runs = pa.RunEndEncodedArray.from_arrays([2, 3, 5], [7, None, 9])
    views = pa.array(["a", None, TEXT, "", None], pa.string_view())
    assert post_arrow(servlet, arrow.to_ipc(pa.table({"message": views, "n": runs}))).json["stored"] == 5
    assert list(grid.history("SELECT message, n FROM t")) == [("a", 7), (None, 7), (TEXT, None), ("", 9), (None, 9)]


@pytest.mark.parametrize("array", [pa.nulls(3_000_000), pa.RunEndEncodedArray.from_arrays([3_000_000], [1])])
def test_zero_byte_rows_count_toward_limit(servlet, grid, array):
    assert_too_large(post_arrow(servlet, serialize_arrays(array, column="n")), grid)


def test_a_nested_value_is_rejected_without_being_expanded(servlet, grid):
    response = post_arrow(servlet, serialize_arrays(pa.ListArray.from_arrays([0, 30_000_000], pa.nulls(30_000_000))))
    assert (response.error["code"], response.error["row"], response.error["column"]) == ("bad_value", 0, "message")
    assert "Arrow type list<item: null> is not text" in response.error["message"]


def test_empty_msgpack_containers_count_toward_limit(servlet, grid):
    body = gzip.compress(wire.pack([[[]] * 1000] * 1000))
    headers = {"Content_Type": wire.MSGPACK, "Content_Encoding": "gzip"}
    assert_too_large(call_api(servlet, "POST", "/v1/tables/t/tuples", body, **headers), grid)


def test_a_small_request_that_expands_waits_for_other_large_requests(start_embedded, monkeypatch):
    servlet = start_embedded(max_request_size="8MiB")
    grid = servlet.connect(retry_for=0)
    grid.execute("CREATE TABLE t (message TEXT)")
    monkeypatch.setattr("rgma_servlet.http.uploads.MAX_WAIT_SECONDS", 0)
    insert, statuses = servlet.servlet.ingest.insert_service.insert, []
    body = serialize_arrays(make_dictionary(600))

    def insert_with_concurrent_requests(*arguments):
        monkeypatch.setattr(servlet.servlet.ingest.insert_service, "insert", insert)
        statuses.append(post_arrow(servlet, body).status)
        statuses.append(post_arrow(servlet, serialize_arrays(make_dictionary(1))).status)
        return insert(*arguments)

    monkeypatch.setattr(servlet.servlet.ingest.insert_service, "insert", insert_with_concurrent_requests)
    assert post_arrow(servlet, body).status == 200
    assert statuses == [503, 200]
    assert post_arrow(servlet, body).status == 200


@pytest.fixture(scope="module")
def wide_tables(servlet):
    names = [f"wide{index}" for index in range(3)]
    for name in names:
        servlet.connect().execute(f"CREATE TABLE {name} ({', '.join(f'c{index} INTEGER' for index in range(200))})")
    return names


def test_omitted_columns_count_toward_limit(servlet, wide_tables):
    grid = servlet.connect(retry_for=0)
    with grid.producer() as producer:
        for name in wide_tables:
            producer.declare_table(name)
        for rows in ([{"c0": 1}] * 6000, [{}, {"c1": 1}] * 3000, pa.table({"c0": pa.nulls(6000)})):
            with expect_error("too_large", "max_request_size"):
                producer.insert("wide0", rows)
        with expect_error("too_large", "max_request_size"):
            producer.insert_sql([f"INSERT INTO {name} (c0) VALUES (1)" for name in wide_tables] * 2000)
        producer.insert("wide0", [{"c0": 1}] * 2000)
    assert [len(grid.history(f"SELECT c0 FROM {name}")) for name in wide_tables] == [2000, 0, 0]


def test_skipped_row_errors_count_toward_limit(servlet, grid):
    body = serialize_arrays(pa.RunEndEncodedArray.from_arrays([50_000], ["x"]), column="n")
    assert_too_large(post_arrow(servlet, body, "tuples?on_error=skip"), grid)


def encode_protobuf_field(number, content):
    length, varint = len(content), b""
    while length > 127:
        length, varint = length >> 7, varint + bytes([length & 127 | 128])
    return bytes([number << 3 | 2]) + varint + bytes([length]) + content


@pytest.mark.parametrize("labels", [{"__name__": "up", "job": TEXT}, {"__name__": TEXT}], ids=["label", "metric"])
def test_remote_write_labels_count_for_each_sample(servlet, grid, labels):
    series = b"".join(
        encode_protobuf_field(1, encode_protobuf_field(1, name.encode()) + encode_protobuf_field(2, value.encode()))
        for name, value in labels.items()
    )
    series += encode_protobuf_field(2, b"\x09" + struct.pack("<d", 1) + b"\x10\x01") * 2000
    body = pa.compress(encode_protobuf_field(1, series), "snappy", asbytes=True)
    response = call_api(servlet, "POST", "/api/v1/write", body, Content_Encoding="snappy")
    assert response.status == 413 and b"max_request_size" in response.body
    assert "prometheus" not in [row.name for row in grid.execute("SHOW TABLES")]


def test_sparse_fields_count_across_measurements(servlet, grid):
    lines = (f"sparse{index % 4} f{index // 4 % 200}=1 {index}" for index in range(8000))
    response = call_api(servlet, "POST", "/api/v2/write", "\n".join(lines).encode())
    assert response.status == 413 and b"max_request_size" in response.body
    assert "sparse0" not in [row.name for row in grid.execute("SHOW TABLES")]


def test_a_value_that_a_report_repeats_counts_for_each_row(start_embedded, tmp_path):
    mapping = 'format = "json"\n[tables.steps]\nrows = "steps"\n[tables.steps.columns]\nsite = ["TEXT", "/site"]\n'
    (tmp_path / "jobs.toml").write_text(mapping)
    servlet = start_embedded(mappings=tmp_path, max_report_size="1MiB")
    grid = servlet.connect()
    large_submission, small_submission = (
        grid.submit(json.dumps({"site": TEXT, "steps": [{}] * row_count}).encode(), "jobs") for row_count in (1000, 10)
    )
    servlet.run_jobs("reports-1")
    with expect_error("bad_report", "max_report_size"):
        large_submission.wait()
    assert small_submission.wait()["rows"] == {"steps": 10}
