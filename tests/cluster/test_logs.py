"""The contract of the file and JetStream logs, and the JetStream log's fencing and in-doubt writes."""

import itertools
import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import rgma
from rgma.log import SegmentLog
from rgma_servlet.cluster import jetstream
from rgma_servlet.cluster.jetstream import JetStream, Stream
from rgma_servlet.cluster.jetstream_log_manager import JetStreamLogManager
from rgma_servlet.wal.log_manager import FileLogManager
from tests.harness.load import expect_temporary_error
from tests.harness.nats import Nats, require_nats_server
from tests.harness.proxy import Proxy
from tests.harness.servlets import wait_until

LOG_NAME = "logs/1"
SEGMENT_BYTES = 100_000


@pytest.fixture(scope="module")
def connection(nats):
    with closing(JetStream(nats.urls, None)) as client:
        yield client


@pytest.fixture
def create_jetstream_manager(connection):
    """Return a factory whose each call creates the log manager of the next term, as at a takeover."""
    site, terms = secrets.token_hex(4), itertools.count(1)
    return lambda client=connection, term=None: JetStreamLogManager(client, site, term or next(terms), SEGMENT_BYTES)


@pytest.fixture(params=["file", "jetstream"])
def create_log_manager(request, tmp_path):
    if request.param == "file":
        return lambda: FileLogManager(tmp_path / "data", SEGMENT_BYTES)
    return request.getfixturevalue("create_jetstream_manager")


def append_and_sync(log, *payloads):
    for payload in payloads:
        log.append(payload, log.end)
    log.sync()


def read_payloads(log, start=None, max_bytes=1 << 20):
    number, payloads = log.first if start is None else start, []
    while records := log.read(number, max_bytes):
        assert [record.number for record in records] == list(range(number, number + len(records)))
        number += len(records)
        payloads += [bytes(record.payload) for record in records]
    return payloads


def test_record_is_readable_only_after_sync(create_log_manager):
    log = create_log_manager().open(LOG_NAME)
    log.append(b"a", 0)
    assert (log.end, log.synced, log.read(0, 100)) == (1, 0, [])
    log.sync()
    assert (log.synced, read_payloads(log)) == (1, [b"a"])


def test_append_rejects_unexpected_record_number(create_log_manager):
    append_and_sync(log := create_log_manager().open(LOG_NAME), b"a")
    for number in (0, 2):
        with expect_temporary_error("disk_error"):
            log.append(b"b", number)
    assert log.end == 1


def test_read_returns_at_least_one_record_and_respects_stop(create_log_manager):
    append_and_sync(log := create_log_manager().open(LOG_NAME), *(bytes([number]) * 1000 for number in range(10)))
    assert [record.number for record in log.read(3, 1)] == [3]
    assert [record.number for record in log.read(3, 1 << 20, 6)] == [3, 4, 5]
    assert len(log.read(0, 2500)) == 3
    assert log.read(6, 100, 6) == log.read(10, 100) == []


def test_trim_removes_complete_segments_and_reading_them_raises_gap(create_log_manager):
    log = create_log_manager().open(LOG_NAME)
    for number in range(3):
        append_and_sync(log, b"%d" % number, b"x" * 1000)
        log.roll()
    assert [first for first, _ in log.get_boundaries()] == [0, 2, 4, 6]
    assert log.get_boundaries()[0][1] == log.size > 3000
    with log.suspend_trimming():
        log.trim(6)
    assert log.first == 0
    log.trim(3)
    for opened_log in (log, create_log_manager().open(LOG_NAME)):
        assert (opened_log.first, read_payloads(opened_log)[::2]) == (2, [b"1", b"2"])
        assert 2000 < opened_log.size < 3000
        with pytest.raises(rgma.GapError):
            opened_log.read(1, 100)


def test_recreated_log_has_new_id(create_log_manager):
    append_and_sync(log := (log_manager := create_log_manager()).open(LOG_NAME), b"a")
    assert create_log_manager().list_names() == {LOG_NAME}
    log_manager.remove_log(LOG_NAME)
    assert not create_log_manager().has_log(LOG_NAME)
    recreated_log = create_log_manager().open(LOG_NAME)
    assert (recreated_log.end, recreated_log.id == log.id) == (0, False)


def test_random_operations_match_list_model(create_log_manager):
    rng, model, log = random.Random(1), [], create_log_manager().open(LOG_NAME)
    lineage = log.lineage
    for _ in range(60):
        sizes = [rng.choice([0, 1, 7, 8, 900, 30_000, 65_200, 200_000]) for _ in range(rng.choice([1, 1, 6]))]
        append_and_sync(log, *(payloads := [rng.randbytes(size) for size in sizes]))
        model += payloads
        if rng.random() < 0.1:
            log.trim(keep_from := rng.randrange(log.first, log.end))
            assert log.first <= keep_from
        if rng.random() < 0.1:
            first, log = log.first, create_log_manager().open(LOG_NAME)
            assert (log.first, log.end, log.lineage) == (first, len(model), lineage)
        start = rng.randrange(log.first, log.end)
        records = log.read(start, rng.choice([1, 50_000, 1 << 20]))
        assert records and [bytes(record.payload) for record in records] == model[start : start + len(records)]
    assert read_payloads(log) == model[log.first :]


def test_concurrent_reader_sees_growing_prefix(create_log_manager):
    log, payloads = create_log_manager().open(LOG_NAME), [b"%d" % number * 3000 for number in range(200)]

    def read_until_complete():
        received = []
        while len(received) < len(payloads):
            received += read_payloads(log, len(received))
        return received

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read_until_complete)
        for start in range(0, 200, 10):
            append_and_sync(log, *payloads[start : start + 10])
    assert reader.result() == payloads


def test_captured_files_form_segment_log_of_durable_records(create_log_manager, tmp_path):
    log = (log_manager := create_log_manager()).open(LOG_NAME)
    for number in range(6):
        append_and_sync(log, bytes([number]) * 60_000)
    log.trim(2)
    with ExitStack() as exit_stack:
        captured_files = log_manager.capture_files(LOG_NAME, exit_stack)
        append_and_sync(log, b"later")
        log.trim(6)
        (tmp_path / LOG_NAME).mkdir(parents=True)
        for name, chunks in captured_files:
            (tmp_path / name).write_bytes(b"".join(chunks))
    copy = SegmentLog(tmp_path / LOG_NAME, SEGMENT_BYTES)
    assert (copy.lineage, read_payloads(copy)) == (log.lineage, [bytes([number]) * 60_000 for number in range(2, 6)])


def test_import_preserves_positions(create_jetstream_manager, tmp_path):
    append_and_sync(source := SegmentLog(tmp_path, 1), b"a")
    source.lineage.start_epoch(1).save(tmp_path)
    (source := SegmentLog(tmp_path, 1)).roll()
    append_and_sync(source, b"b", b"c")
    source.trim(1)
    create_jetstream_manager().import_log(LOG_NAME, source)
    copy = create_jetstream_manager().open(LOG_NAME)
    assert (copy.lineage, copy.first, copy.read(1, 100)) == (source.lineage, 1, source.read(1, 100))


def test_previous_writer_is_fenced(create_jetstream_manager):
    append_and_sync(old_log := create_jetstream_manager().open(LOG_NAME), b"a")
    append_and_sync(new_log := create_jetstream_manager().open(LOG_NAME), b"b")
    for payload in (b"small", b"large" * 100_000):
        with expect_temporary_error("standby"):
            append_and_sync(old_log, payload)
    with expect_temporary_error("standby"):
        create_jetstream_manager(term=1).open(LOG_NAME)
    append_and_sync(new_log, b"c")
    assert (old_log.synced, read_payloads(create_jetstream_manager().open(LOG_NAME))) == (1, [b"a", b"b", b"c"])


@pytest.mark.parametrize("stored_parts", [0, 1, 3])
def test_multipart_record_is_atomic(create_jetstream_manager, monkeypatch, stored_parts):
    append_and_sync(log := create_jetstream_manager().open(LOG_NAME), b"a")
    append, allowed_appends = Stream.start_append, iter(range(stored_parts))

    def append_until_crash(*arguments):
        if next(allowed_appends, None) is None:
            raise SystemExit
        return append(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Stream, "start_append", append_until_crash)
        append_and_sync(log, b"x" * 200_000)
    append_and_sync(create_jetstream_manager().open(LOG_NAME), b"y" * 200_000)
    assert read_payloads(create_jetstream_manager().open(LOG_NAME)) == [b"a", b"y" * 200_000]


def test_write_with_lost_acknowledgement_is_stored_once(create_jetstream_manager, monkeypatch):
    log, request, replies = create_jetstream_manager().open(LOG_NAME), JetStream.send_request, itertools.count()

    async def drop_alternate_replies(self, subject, *arguments):
        reply = await request(self, subject, *arguments)
        if subject.startswith("rgma.") and next(replies) % 2 == 0:
            raise jetstream._RetryableError("timeout")
        return reply

    monkeypatch.setattr(JetStream, "send_request", drop_alternate_replies)
    append_and_sync(log, b"a", b"b" * 200_000)
    assert read_payloads(create_jetstream_manager().open(LOG_NAME)) == [b"a", b"b" * 200_000]


def test_records_of_failed_sync_are_sent_by_next_sync(create_jetstream_manager, nats):
    with closing(Proxy(int(nats.urls[0].rpartition(":")[2]))) as proxy:
        client = JetStream([proxy.url.replace("http", "nats")], None)
        with closing(client):
            log = create_jetstream_manager(client).open(LOG_NAME)
            proxy.is_down = True
            proxy.disconnect_all()
            client.disable_retries()
            with expect_temporary_error("disk_error", "JetStream"):
                append_and_sync(log, b"a")
            assert (log.end, log.synced) == (1, 0)
            proxy.is_down, client._max_retry_timeout = False, 30
            append_and_sync(log, b"b")
    assert read_payloads(create_jetstream_manager().open(LOG_NAME)) == [b"a", b"b"]


def test_every_stream_has_three_replicas(create_jetstream_manager, nats):
    create_jetstream_manager().open(LOG_NAME)
    assert {len(stream["cluster"]["replicas"]) + 1 for stream in nats.get_streams().values()} == {3}


def test_large_record_is_fetched_with_bounded_concurrency(create_jetstream_manager, monkeypatch):
    """With unbounded reads, a server would disconnect the servlet as a slow consumer at every attempt."""
    append_and_sync(create_jetstream_manager().open(LOG_NAME), payload := secrets.token_bytes(2 << 20))
    log = create_jetstream_manager().open(LOG_NAME)
    request = JetStream.send_request
    in_flight = set()
    in_flight_counts = []

    async def count_in_flight(self, subject, data):
        in_flight.add(data)
        in_flight_counts.append(len(in_flight))
        try:
            return await request(self, subject, data)
        finally:
            in_flight.remove(data)

    monkeypatch.setattr(JetStream, "send_request", count_in_flight)
    assert read_payloads(log) == [payload]
    assert max(in_flight_counts) == jetstream._MAX_CONCURRENT_READS


def test_compression_shrinks_messages_and_never_grows_them(create_jetstream_manager, nats):
    existing_streams = nats.get_streams().keys()
    payloads = [b"wn1.example.org " * 50_000, secrets.token_bytes(200_000)]
    append_and_sync(create_jetstream_manager().open(LOG_NAME), *payloads)
    (stored_bytes,) = (
        stream["state"]["bytes"] for name, stream in nats.get_streams().items() if name not in existing_streams
    )
    assert 200_000 < stored_bytes < 210_000
    assert read_payloads(create_jetstream_manager().open(LOG_NAME)) == payloads


@pytest.mark.parametrize("can_purge_safely", [False, True])
def test_trim_of_many_messages_completes(create_jetstream_manager, nats, monkeypatch, can_purge_safely):
    monkeypatch.setattr(JetStream, "can_purge_safely", can_purge_safely)
    monkeypatch.setattr(jetstream, "_MAX_DELETIONS_PER_STEP", 3)
    existing_streams, log = nats.get_streams().keys(), create_jetstream_manager().open(LOG_NAME)
    for number in range(40):
        append_and_sync(log, b"%d" % number)
        if number % 10 == 9:
            log.roll()
    log.trim(30)
    (name,) = nats.get_streams().keys() - existing_streams
    wait_until(lambda: nats.get_streams()[name]["state"]["messages"] == 12)  # Includes two markers.
    assert read_payloads(create_jetstream_manager().open(LOG_NAME)) == [b"%d" % number for number in range(30, 40)]


def test_server_restart_after_trim_retains_remaining_messages():
    require_nats_server()
    with closing(Nats()) as nats, closing(JetStream(nats.urls, None)) as connection:
        log = JetStreamLogManager(connection, "site", 1, 1).open(LOG_NAME)
        for number in range(6):
            append_and_sync(log, b"%d" % number)
        log.trim(2)
        append_and_sync(log, b"6")
        ((name, stream),) = nats.get_streams().items()
        follower = (stream["leader"] + 1) % 3

        def get_sequence_range(server):
            state = nats.get_replicas(server).get(name, {}).get("state", {})
            return state.get("first_seq"), state.get("last_seq")

        wait_until(lambda: get_sequence_range(follower) == get_sequence_range(stream["leader"]))
        nats.kill(follower)
        nats.start()
        append_and_sync(log, b"7")
        wait_until(lambda: get_sequence_range(follower)[1] == 17)
        assert get_sequence_range(follower) == (5, 17)
