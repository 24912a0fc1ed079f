"""Log recovery: each test writes a log, corrupts its files, reopens it and appends."""

import pytest

from rgma import files
from rgma.errors import GapError
from rgma.log import LogCorruptionError, SegmentLog, format
from tests.harness.disks import raise_io_error
from tests.harness.load import expect_error

A, B, C = PAYLOADS = [b"A" * 24, b"B" * 40, b"C" * 16]
LARGE_BYTES = 1 << 20


@pytest.fixture(autouse=True)
def _disabled_syncs(monkeypatch):
    """Skip syncs, because these tests open thousands of logs and simulate no power failure."""
    monkeypatch.setattr(files, "sync_file", lambda _: None)
    monkeypatch.setattr(files, "sync_path", lambda _: None)


class LogFixture:
    def __init__(self, directory, payloads=PAYLOADS, segment_bytes=LARGE_BYTES, single_sync=False):
        self.directory = directory
        log = SegmentLog(directory, segment_bytes)
        self.end_offsets = [log.size]
        for payload in payloads:
            log.append(payload, log.end)
            self.end_offsets.append(log.size)
            if not single_sync:
                log.sync()
        log.close()
        self.segments = {path: path.read_bytes() for path in sorted(directory.glob("*.log"))}

    def read_after_corruption(self, corrupt, segment=-1):
        """Apply `corrupt` to a segment's bytes, and return the log's payloads. Assert that a new record persists."""
        for path in self.directory.glob("*.log"):
            path.unlink()
        for path, data in self.segments.items():
            path.write_bytes(data)
        self.path = list(self.segments)[segment]
        self.path.write_bytes(corrupt(self.segments[self.path]))
        payloads = self._read_payloads(payload_to_append=b"new")
        assert self._read_payloads() == [*payloads, b"new"]
        return payloads

    def assert_corruption_reported(self, corrupt, segment=-1):
        with pytest.raises(LogCorruptionError) as caught:
            self.read_after_corruption(corrupt, segment)
        assert str(self.path) in str(caught.value)
        assert self.path.read_bytes() == corrupt(self.segments[self.path])
        return str(caught.value)

    def _read_payloads(self, payload_to_append=None):
        log, payloads = SegmentLog(self.directory, LARGE_BYTES), []
        try:
            while records := log.read(len(payloads), LARGE_BYTES):
                payloads += [bytes(record.payload) for record in records]
            if payload_to_append:
                log.append(payload_to_append, len(payloads))
                log.sync()
        finally:
            log.close()
        return payloads


def flip_bit_at(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]


def zero_range(start, stop):
    return lambda data: data[:start] + bytes(len(data[start:stop])) + data[stop:]


@pytest.mark.parametrize("single_sync", [False, True])
def test_bit_flip_at_any_offset_is_reported_with_file_and_offset(tmp_path, single_sync):
    log = LogFixture(tmp_path, single_sync=single_sync)
    for offset in range(log.end_offsets[-1]):
        start = max(end for end in (0, *log.end_offsets) if end <= offset)
        assert f"offset {start}:" in log.assert_corruption_reported(flip_bit_at(offset))


def test_bit_flip_in_older_segment_is_reported_on_read(tmp_path):
    log = LogFixture(tmp_path, [A, B, C, A, B], segment_bytes=200)
    for offset in range(len(next(iter(log.segments.values())))):
        log.assert_corruption_reported(flip_bit_at(offset), segment=0)


def test_corrupt_last_record_with_zero_payload_is_not_treated_as_torn(tmp_path):
    log = LogFixture(tmp_path, [A, B + bytes(2048) + C])
    log.assert_corruption_reported(flip_bit_at(log.end_offsets[1] + format.HEADER_SIZE + 3))


@pytest.mark.parametrize("zero_count", [0, 4096])
def test_torn_tail_loses_only_incomplete_record(tmp_path, zero_count):
    log = LogFixture(tmp_path)
    for length in range(log.end_offsets[0], log.end_offsets[-1] + 1):
        intact_count = sum(end <= length for end in log.end_offsets[1:])
        payloads = log.read_after_corruption(lambda data, length=length: data[:length] + bytes(zero_count))
        assert payloads == PAYLOADS[:intact_count]


@pytest.mark.parametrize("sector", range(1, 6))
def test_unwritten_sector_is_treated_as_torn_write(tmp_path, sector):
    log = LogFixture(tmp_path, [A, B * 75 + bytes(2048), C], single_sync=True)
    assert log.read_after_corruption(zero_range(512 * sector, 512 * (sector + 1))) == [A]


def test_zero_sector_in_synced_record_is_corruption(tmp_path):
    LogFixture(tmp_path, [A, B * 75, C]).assert_corruption_reported(zero_range(1024, 1536))


@pytest.mark.parametrize("length", [0, 10, format.SEGMENT_HEADER_SIZE])
def test_empty_last_segment_is_not_corruption(tmp_path, length):
    assert LogFixture(tmp_path, segment_bytes=1).read_after_corruption(lambda data: data[:length]) == PAYLOADS


@pytest.mark.parametrize("segment", [0, 1, 2])
def test_truncated_segment_with_successor_is_corruption(tmp_path, segment):
    LogFixture(tmp_path, segment_bytes=1).assert_corruption_reported(lambda data: data[:-9], segment)


def test_newer_format_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format, "VERSION", format.VERSION + 1)
        LogFixture(tmp_path)
    with expect_error("newer_format"):
        SegmentLog(tmp_path, LARGE_BYTES)


def test_failed_trim_leaves_no_gap(tmp_path, monkeypatch):
    LogFixture(tmp_path, segment_bytes=1)
    log = SegmentLog(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: raise_io_error())
        log.trim(1)
    log.trim(2)
    log.close()

    log = SegmentLog(tmp_path, 1)
    assert (log.first, log.end) == (2, 3)
    with pytest.raises(GapError):
        log.read(1, LARGE_BYTES)
    log.close()
