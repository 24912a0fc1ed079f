"""The fast path of remote write, which must behave exactly as `AgentWriter` does."""

import math
import random
import struct
from itertools import batched

import msgpack
import pyarrow as pa
import pytest

from rgma_servlet.ingest.agents import series_encoder
from rgma_servlet.ingest.agents.remote_write import IrregularRequestError, split_labels, split_samples
from rgma_servlet.ingest.agents.sample_scanner import scan_samples
from rgma_servlet.ingest.agents.sample_writes import SampleWriter
from rgma_servlet.store.applier import read_batch
from rgma_servlet.validation.values import ConversionError
from rgma_servlet.wal import samples as sample_body
from rgma_servlet.wal.spans import Span
from tests.http.calls import call_api
from tests.ingest.test_partial_writes import create_agent_headers
from tests.ingest.test_prometheus import STALE_MARKER, encode_field, encode_varint, send_write_request

TIME = 1_700_000_000_000
TABLES = FAST, REFERENCE = "fast", "reference"
LABEL_NAMES = ["Zone", "a", "a0", "job", "k8s.pod", "value"]
LABEL_VALUES = ["", "x", "y", "a b", "a,b=c", "C:\\", "\\,", "é€", "\x12\x07\x10", "\x12\x10\t", "long" * 40]
VALUES = [0, 0, 1, -0.0, 2.5, 1e300, math.nan, -math.inf, STALE_MARKER, b"\x12\x07\x10\x80\x80\x80\x80\x12"]


def encode_labels(labels):
    pairs = labels.items() if isinstance(labels, dict) else labels
    return b"".join(
        encode_field(1, encode_field(1, name.encode()) + encode_field(2, value.encode(errors="surrogateescape")))
        for name, value in pairs
    )


def encode_sample(value, time):
    """As Prometheus does, omit a value whose bits are 0."""
    bits = value if isinstance(value, bytes) else struct.pack("<d", value)
    return encode_field(2, (b"\x09" + bits if any(bits) else b"") + b"\x10" + encode_varint(time % 2**64))


def encode_series(labels, value=1, time=TIME, suffix=b""):
    return encode_field(1, encode_labels(labels) + encode_sample(value, time) + suffix)


def encode_scrape(host_count, time):
    return [
        encode_series(
            {"__name__": f"node_{metric}_total", "cpu": str(cpu), "instance": f"wn{host}.example.org:9100"},
            cpu * time % 1000,
            time,
        )
        for host in range(host_count)
        for metric in ("busy_seconds", "interrupts", "throttles")
        for cpu in range(32)
    ]


def generate_labels(rng):
    labels = [("__name__", rng.choice(["up", "job:rate", "é"]))]
    labels += [(name, rng.choice(LABEL_VALUES)) for name in rng.sample(LABEL_NAMES, rng.randrange(4))]
    return sorted(labels) if rng.random() < 0.8 else rng.sample(labels, len(labels))


@pytest.fixture
def servlet(start_embedded, monkeypatch):
    """Only `AgentWriter` writes the table `reference`."""
    try_write = SampleWriter.try_write

    async def try_write_unless_reference(self, principal, name, *arguments):
        return None if name == REFERENCE else await try_write(self, principal, name, *arguments)

    monkeypatch.setattr(SampleWriter, "try_write", try_write_unless_reference)
    return start_embedded()


def write_both(servlet, *encoded_series, **headers):
    """Send a request to both tables, assert that the responses agree, and return the status."""
    fast, reference = (
        send_write_request(servlet, *encoded_series, target=f"/api/v1/write?table={table}", **headers)
        for table in TABLES
    )
    # A message may quote the servlet's clock.
    assert fast.body.split(b"clock")[0] == reference.body.replace(b"reference", b"fast").split(b"clock")[0]
    assert fast.status == reference.status
    return fast.status


def execute_on_both(servlet, statement):
    for table in TABLES:
        servlet.connect().execute(statement.format(table))


def check_equal_tables(servlet):
    """Return the number of tuples."""
    grid = servlet.connect()
    for run_query in (grid.latest, grid.history):
        fast, reference = (sorted(map(repr, map(tuple, run_query(f"SELECT * FROM {table}")))) for table in TABLES)
        assert fast == reference
    return len(fast)


def get_log(servlet):
    return servlet.servlet.tables.schema.find_by_name(FAST)[0]


def list_compact_flags(servlet):
    entries, _ = read_batch(get_log(servlet), 0, 1 << 30)
    return [getattr(entry.content, "has_sample_body", None) for entry in entries]


def flush_store(servlet):
    for stored_table in servlet.servlet.storage.store.list_tables():
        stored_table.release_memory()


def test_random_requests_give_the_same_tuples_on_both_paths(servlet):
    rng = random.Random(1)
    assert write_both(servlet, encode_series(dict.fromkeys(["__name__", *LABEL_NAMES], "first"))) == 204
    label_sets, sample_count = [generate_labels(rng) for _ in range(300)], 1
    for number in range(12):
        request = []
        for labels in label_sets[rng.randrange(50) : rng.randrange(250, 300)]:
            time, suffix = TIME + rng.randrange(-(10**9), 10**9) * rng.randrange(2), b""
            if number % 4 == 3:  # A second sample, with a short or negative timestamp, and an exemplar.
                suffix = encode_sample(rng.choice(VALUES), rng.choice([-5, 5, TIME])) + encode_field(3, b"")
            request.append(encode_series(labels, rng.choice(VALUES), time, suffix))
            sample_count += 1 + bool(suffix)
        assert write_both(servlet, *request) == 204
        if number % 3 == 2:
            assert check_equal_tables(servlet) == sample_count
        if number == 5:
            flush_store(servlet)
    assert list_compact_flags(servlet) == [False] + [True] * 12
    with servlet.connect().continuous(f"SELECT * FROM {FAST}", since=3600) as consumer:
        rows = []
        while len(rows) < sample_count:
            rows += consumer.pop(timeout=30)
    assert sorted(map(repr, rows)) == sorted(map(repr, servlet.connect().history(f"SELECT * FROM {REFERENCE}")))
    servlet.restart()
    assert check_equal_tables(servlet) == sample_count


def test_missing_labels_are_null_in_conditions_on_unflushed_samples(servlet):
    label_sets = [{"__name__": "up", "job": job, "site": site} for job in ("", "a", "b") for site in ("", "RAL")]
    for time in (TIME, TIME + 1, TIME + 2):
        assert write_both(servlet, *(encode_series(labels, time=time) for labels in label_sets)) == 204
        if time == TIME:
            assert check_equal_tables(servlet) == 6
            flush_store(servlet)
    grid = servlet.connect()
    for sql in [
        "SELECT series FROM {} WHERE job IS NULL ORDER BY 1",
        "SELECT series FROM {} WHERE job IS NOT NULL ORDER BY 1",
        "SELECT series FROM {} WHERE job <> 'a' ORDER BY 1",
        "SELECT series FROM {} WHERE job = 'a' AND site IN ('RAL') ORDER BY 1",
        "SELECT job, count(*), count(site), min(site) FROM {} GROUP BY job ORDER BY 1",
        "SELECT series, count(job) FROM {} GROUP BY series ORDER BY 1",
    ]:
        for run_query in (grid.history, grid.latest):
            fast, reference = (list(run_query(sql.format(table))) for table in TABLES)
            assert fast == reference != [], sql
    execute_on_both(servlet, "DELETE FROM {} WHERE job IS NULL")
    assert check_equal_tables(servlet) == 12


def test_scanner_agrees_with_the_protobuf_runtime_on_damaged_requests():
    rng, accepted_count = random.Random(2), 0
    for _ in range(3000):
        body = bytearray().join(encode_series(generate_labels(rng), rng.choice(VALUES)) for _ in range(3))
        for _ in range(rng.randrange(3)):
            index = rng.randrange(len(body))
            body[index : index + rng.randrange(3)] = rng.choice([b"", b"\x10", b"\x12", b"\x0a", rng.randbytes(1)])
        try:
            samples = scan_samples(bytes(body))
            labels = list(map(split_labels, samples.label_sets.to_pylist()))
        except IrregularRequestError:
            continue
        expected = split_samples(bytes(body), 1 << 20)
        assert labels == list(map(split_labels, expected.label_sets.to_pylist()))
        assert (samples.bits.tolist(), samples.times.tolist()) == (expected.bits.tolist(), expected.times.tolist())
        accepted_count += 1
    assert 1000 < accepted_count < 2000


def test_labels_that_are_repeated_for_many_samples_are_limited_before_they_are_copied():
    body = encode_field(1, encode_labels({"__name__": "x" * 1000}) + encode_sample(1, TIME) * 1000)
    assert len(split_samples(body, 2_000_000).bits) == 1000
    with pytest.raises(ConversionError):
        split_samples(body, 1_000_000)


@pytest.mark.parametrize(
    "definition",
    [
        "series VARCHAR(30) PRIMARY KEY, job VARCHAR(3) NOT NULL, value DOUBLE NOT NULL",
        "metric TEXT, job TEXT, a INTEGER, PRIMARY KEY (metric, job)",
    ],
)
def test_unusual_series_get_the_same_response_on_both_paths(servlet, definition):
    execute_on_both(servlet, f"CREATE TABLE {{}} ({definition})")
    valid = {"__name__": "up", "job": "a"}
    assert write_both(servlet, encode_series(valid)) == 204
    unusual_series = [
        encode_series({"job": "a"}),
        encode_series({}),
        encode_series({"__name__": ""}),
        encode_series({"__name__": "up"}),
        encode_series(valid | {"__name__": "x" * 30}),
        encode_series(valid | {"__name__": "a=b c"}),
        encode_series(valid | {"job": "long"}),
        encode_series(valid | {"job": "\0"}),
        encode_series(valid | {"job": "\udcff"}),
        *(encode_series(valid | {name: "1"}) for name in ["a", "a", "b=", "b=", "c\\", "c\\", "JOB", "JOB"]),
        encode_series([*valid.items(), ("job", "b")]),
        encode_series(valid, math.nan),
        encode_series(valid, time=4_000_000_000_000),
        encode_series(valid, time=2**62),
        encode_series(valid, suffix=encode_field(4, b"")),
        encode_field(1, encode_labels(valid) + encode_field(4, b"") + encode_sample(1, TIME)),
        encode_field(1, encode_labels(valid)[:-1] + encode_sample(1, TIME)),
        encode_series(valid)[:-1],
    ]
    statuses = [
        write_both(servlet, encode_series(valid, index, TIME + index), series)
        for index, series in enumerate(unusual_series, 1)
    ]
    assert set(statuses) == {204, 400}
    assert write_both(servlet, encode_series(valid), encode_series(valid | {"job": "b"})) == 204
    assert list_compact_flags(servlet)[-1]
    assert check_equal_tables(servlet) > len(unusual_series)


def test_equal_bytes_with_other_boundaries_are_other_series(servlet):
    first, label, second = [("__name__", "first")], [("job", "a")], [("__name__", "second")]
    for time in (TIME, TIME + 1):
        assert write_both(servlet, encode_series(first + label, time=time), encode_series(second, time=time)) == 204
    assert write_both(servlet, encode_series(first), encode_series(label + second)) == 204
    assert (list_compact_flags(servlet), check_equal_tables(servlet)) == ([False, True, True], 6)


@pytest.mark.parametrize(
    "rule", ["WHERE site = 'RAL'", "WHERE md5(site) = md5('RAL')", "WITH OVERWRITE WHERE site = 'RAL' AND value < 5"]
)
def test_row_rule_applies_to_series_that_were_accepted_before(servlet, rule):
    ral, cern = ({"__name__": "up", "site": site} for site in ("RAL", "CERN"))
    headers = create_agent_headers(servlet.connect())
    for time in (TIME, TIME + 1):
        assert write_both(servlet, encode_series(ral, time=time), encode_series(cern, time=time)) == 204
    assert write_both(servlet, encode_series(ral), **headers) == 403
    execute_on_both(servlet, f"GRANT INSERT ON {{}} TO agent {rule}")
    assert [write_both(servlet, encode_series(ral, value), **headers) for value in (1, 2)] == [204, 204]
    assert list_compact_flags(servlet) == [False, True, True, True]
    assert write_both(servlet, encode_series(ral, 9), **headers) == (403 if "value" in rule else 204)
    for value in (3, 4):
        assert write_both(servlet, encode_series(ral, value), encode_series(cern), **headers) == 400
    execute_on_both(servlet, "GRANT INSERT ON {} TO agent")
    assert write_both(servlet, encode_series(ral, 4), encode_series(cern), **headers) == 204
    execute_on_both(servlet, "REVOKE INSERT ON {} FROM agent")
    assert write_both(servlet, encode_series(ral, 0), **headers) == 403
    assert check_equal_tables(servlet) == (9 if "value" in rule else 10)


def test_resent_request_is_stored_once_until_a_delete(servlet):
    requests = [encode_series({"__name__": "up"}, value) for value in (1, math.nan)]
    for action in (lambda: None, lambda: servlet.clock.advance(600), servlet.restart):
        assert [write_both(servlet, request) for request in requests * 2] == [204] * 4
        action()
    assert b"rgma_null_samples_total 0.0" in call_api(servlet, "GET", "/metrics").body
    assert write_both(servlet, requests[1]) == 204
    assert b"rgma_null_samples_total 2.0" in call_api(servlet, "GET", "/metrics").body
    assert (list_compact_flags(servlet), check_equal_tables(servlet)) == ([False, True], 2)
    execute_on_both(servlet, "DELETE FROM {} WHERE metric = 'up'")
    assert write_both(servlet, requests[1]) == 204
    assert check_equal_tables(servlet) == 1


@pytest.mark.parametrize("max_cache_bytes", [10_000, 1 << 30])
def test_scrapes_take_few_bytes_wherever_requests_start(servlet, monkeypatch, max_cache_bytes):
    monkeypatch.setattr(series_encoder, "_MAX_CACHE_BYTES", max_cache_bytes)
    assert write_both(servlet, encode_scrape(1, TIME)[0]) == 204
    samples = [series for scrape in range(1, 6) for series in encode_scrape(15, TIME + scrape)]
    for request in batched(samples, 500, strict=False):
        assert write_both(servlet, *request) == 204
    assert write_both(servlet, *encode_scrape(80, TIME + 6)) == 204  # Too large for the event loop.
    sample_count = check_equal_tables(servlet)
    assert all(list_compact_flags(servlet)[1:]) and get_log(servlet).segments.size < 16 * sample_count
    assert servlet.servlet.ingest.sample_writer._budget.cached_bytes < max_cache_bytes + (4 << 20)
    flush_store(servlet)
    assert check_equal_tables(servlet) == sample_count == 1 + 96 * (5 * 15 + 80)


@pytest.mark.parametrize("max_text_bytes", [20_000, 1 << 30])
def test_request_that_ends_within_known_blocks_stores_only_its_samples(servlet, monkeypatch, max_text_bytes):
    monkeypatch.setattr(sample_body, "_MAX_TEXT_BYTES", max_text_bytes)
    rng = random.Random(1)
    for time in (TIME, TIME + 1):
        assert write_both(servlet, *encode_scrape(10, time)) == 204
    for number in range(2, 22):
        request = encode_scrape(10, TIME + number)[rng.randrange(200) : rng.randrange(700, 960)]
        if number % 3 == 0:  # The ends then only resemble those of known blocks.
            del request[1], request[-2]
        assert write_both(servlet, *request) == 204
    check_equal_tables(servlet)
    entries, _ = read_batch(get_log(servlet), 1, 1 << 30)
    assert sum(msgpack.unpackb(entry.body)[2] > 0 for entry in entries) > 5
    flush_store(servlet)
    check_equal_tables(servlet)


def test_log_reads_are_limited_by_decoded_size_with_later_columns(servlet):
    for scrape in range(21):
        assert write_both(servlet, *encode_scrape(5, TIME + scrape)) == 204
    max_bytes, record_counts = 500_000, []
    assert get_log(servlet).segments.size < max_bytes
    for labels in ({}, {f"label{number}": "x" for number in range(50)}):
        assert write_both(servlet, encode_series({"__name__": "up", **labels})) == 204
        log = get_log(servlet)
        entries = log.read(1, max_bytes)
        assert Span(entries[1:], log.table).tuples.nbytes < max_bytes
        record_counts.append(len(entries))
    assert 10 > record_counts[0] > record_counts[1]


def test_sample_body_format(servlet):
    for value in (1, 2):
        request = (
            encode_series({"__name__": "up", "job": "a b"}, value),
            encode_series({"__name__": "up"}, STALE_MARKER),
        )
        assert write_both(servlet, *request) == 204
    (entry,) = get_log(servlet).read(1, 1)
    [[row_count, text_size, frame]], numbers, skipped_count = msgpack.unpackb(entry.body)
    assert (row_count, pa.decompress(frame, text_size, "zstd", True)) == (2, b"up\0job=a\\ b\xffup\xff")
    assert skipped_count == 0
    expected_numbers = struct.pack("<d8sqq", 2, STALE_MARKER, TIME * 1000, TIME * 1000)
    assert pa.decompress(numbers, 32, "lz4_raw", True) == expected_numbers
