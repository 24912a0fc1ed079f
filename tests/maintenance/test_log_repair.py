"""A log can be repaired after any corruption, and preserves every intact record."""

import pytest

from rgma import files
from rgma.log import SegmentLog, format, repair

PAYLOADS = [bytes([65 + number]) * 16 for number in range(5)]
RECORD_BYTES = format.HEADER_SIZE + 16 + 16


@pytest.fixture
def segments(tmp_path, monkeypatch):
    """The paths of two segments, with three and two records."""
    monkeypatch.setattr(files, "sync_file", lambda _: None)
    monkeypatch.setattr(files, "sync_path", lambda _: None)
    log = SegmentLog(tmp_path, 3 * RECORD_BYTES)
    for payload in PAYLOADS:
        log.append(payload, log.end)
        log.sync()
    log.close()
    return sorted(tmp_path.glob("*.log"))


def repair_and_read(directory):
    scan_result = repair.scan_log(directory)
    assert scan_result.corruptions
    repair.repair_log(scan_result, lambda *_: b"lost", lambda _: None)
    assert not repair.scan_log(directory).corruptions
    log, payloads = SegmentLog(directory, 1 << 20), []
    while records := log.read(len(payloads), 1 << 20):
        payloads += [bytes(record.payload) for record in records]
    log.close()
    return payloads


def test_flipped_byte_loses_only_its_record(segments, tmp_path):
    written = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, data in written.items():
        for offset in range(len(data)):
            for other_path, original in written.items():
                other_path.write_bytes(original)
            path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
            is_in_record = path in segments and offset >= format.SEGMENT_HEADER_SIZE
            record_index = (offset - format.SEGMENT_HEADER_SIZE) // RECORD_BYTES
            corrupt_record = int(path.stem) + record_index if is_in_record else None
            expected = [b"lost" if number == corrupt_record else payload for number, payload in enumerate(PAYLOADS)]
            assert repair_and_read(tmp_path) == expected, (path, offset)


def test_truncated_segment_loses_only_records_after_truncation(segments, tmp_path):
    data = segments[0].read_bytes()
    for length in range(0, len(data), 7):
        segments[0].write_bytes(data[:length])
        intact_count = max(length - format.SEGMENT_HEADER_SIZE, 0) // RECORD_BYTES
        assert repair_and_read(tmp_path) == PAYLOADS[:intact_count] + [b"lost"] * (3 - intact_count) + PAYLOADS[3:]


def test_zeroed_newest_segment_is_open_ended_loss(segments, tmp_path):
    segments[1].write_bytes(bytes(segments[1].stat().st_size))
    corruptions = repair.scan_log(tmp_path).corruptions
    assert [corruption.lost_records for corruption in corruptions if corruption.is_open_ended] == [range(3, 4)]
    assert repair_and_read(tmp_path) == [*PAYLOADS[:3], b"lost"]


def test_torn_tail_is_not_corruption(segments, tmp_path):
    segments[1].write_bytes(segments[1].read_bytes()[:-20])
    scan_result = repair.scan_log(tmp_path)
    assert (scan_result.corruptions, scan_result.end) == ([], 4)
