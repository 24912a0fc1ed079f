"""The commit log: its format, its replay after a crash, its checkpoints, and failed syncs."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rgma import files
from rgma.log import LogCorruptionError, format
from rgma_servlet.wal import commit_format
from rgma_servlet.wal.commit_format import SegmentWrite
from rgma_servlet.wal.log_manager import FileLogManager
from tests.harness.disks import block_sync, intercept_calls, raise_io_error, record_syncs
from tests.harness.load import expect_error, expect_temporary_error
from tests.maintenance.commands import corrupt_byte, read_contents

SALT = 0x0102030405060708
LARGE_PAYLOAD = b"L" * 100_000


class Disk:
    """The logs of tables 1 and 2 in `directory`."""

    def __init__(self, directory, segment_size=1 << 20):
        self.directory = directory
        self.manager = FileLogManager(directory, segment_size)
        self.commit_log = self.manager.commit_log
        self.logs = [self.manager.open(f"logs/{table_id}") for table_id in (1, 2)]

    @property
    def commit_paths(self):
        return sorted(self.directory.glob("logs/commits-*"))

    def get_segment_path(self, table_id=1):
        return max(self.directory.glob(f"logs/{table_id}/*.log"))

    def read_payloads(self):
        return [[bytes(log.read(number, 1)[0].payload) for number in range(log.first, log.synced)] for log in self.logs]

    def lose_table_writes(self):
        """Simulate a power loss before which only the commit log was synced."""
        for table_id in (1, 2):
            os.truncate(self.get_segment_path(table_id), format.SEGMENT_HEADER_SIZE)


def commit(log, payload):
    log.append(payload, log.end)
    log.start_sync()()


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "data")


@contextmanager
def fail_syncs(path):
    with intercept_calls(files, "sync_file", path, raise_io_error):
        yield


def test_format_is_stable(tmp_path):
    writes = [SegmentWrite(table_id=7, log_id=1 << 40, segment=3, offset=36, data=b"records")]
    header = bytes.fromhex("52474d412d434f4d010000000807060504030201a36e03c4215cd5e9")
    frame = bytes.fromhex(
        "1700000000000000566c8e8d156768c0b59775c3cae48e4b919507cf00000100000000000324c4077265636f726473"
    )
    data = header.ljust(512, b"\0") + frame.ljust(511, b"\0") + b"\xff"
    assert commit_format.encode_file_header(SALT) + commit_format.encode_frame(SALT, writes) == data
    (path := tmp_path / "commits").write_bytes(data + bytes(1024))
    assert commit_format.scan_file(path, may_be_torn=False) == (writes, [])


def test_newer_format_is_rejected(disk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(commit_format, "VERSION", commit_format.VERSION + 1)
        commit(disk.logs[0], b"a")
    with expect_error("newer_format"):
        Disk(disk.directory)


def test_torn_last_frame_is_ignored_and_any_flipped_bit_is_corruption(tmp_path):
    path, rng = tmp_path / "commits", random.Random(1)
    # The payload has zero sectors, and frames of another file at every alignment that matters.
    foreign_frame = commit_format.encode_frame(SALT + 1, [])
    first, last = (SegmentWrite(1, 2, 0, 36, data) for data in (b"a", b"x" * 477 + foreign_frame + bytes(1100) + b"y"))
    start = commit_format.encode_file_header(SALT) + commit_format.encode_frame(SALT, [first])
    frame = commit_format.encode_frame(SALT, [last])
    sectors = [frame[offset : offset + 512] for offset in range(0, len(frame), 512)]

    def scan_bytes(data, may_be_torn=True):
        path.write_bytes(data)
        return commit_format.scan_file(path, may_be_torn)

    torn_frames = {frame[:length] + bytes(padding) for length in range(0, len(frame), 7) for padding in (0, 4096)}
    torn_frames |= {b"".join(rng.choice([sector, bytes(512)]) for sector in sectors) for _ in range(100)}
    for torn_frame in torn_frames:
        assert scan_bytes(start + torn_frame) in (([first], []), ([first, last], []))
    assert scan_bytes(start + frame[:600], may_be_torn=False).corruptions
    assert scan_bytes(start[:512] + bytes(512) + frame).corruptions
    for offset in range(0, len(start + frame), 3):
        data = bytearray(start + frame + bytes(512))
        data[offset] ^= 1 << offset % 8
        writes, corruptions = scan_bytes(data)
        assert corruptions or writes == [first, last], offset  # The bit may be in the padding.


def test_replay_fills_holes_and_can_be_repeated(disk):
    payloads = [bytes([value]) * 700 for value in range(1, 9)]
    for payload in payloads:
        commit(disk.logs[0], payload)
        commit(disk.logs[1], payload[:1])
    disk.logs[0].append(b"unacknowledged" * 100, 8)
    os.truncate(disk.get_segment_path(2), format.SEGMENT_HEADER_SIZE)
    with disk.get_segment_path(1).open("r+b") as file:
        for offset in (512, 2048, 6656):
            file.seek(offset)
            file.write(bytes(512))
    with fail_syncs(disk.get_segment_path(2)), pytest.raises(OSError, match="Input/output"):
        Disk(disk.directory)
    assert Disk(disk.directory).read_payloads() == [payloads, [payload[:1] for payload in payloads]]
    assert disk.commit_paths == []


def test_corrupt_commit_log_is_reported_and_no_file_is_modified(disk):
    commit(disk.logs[0], b"acknowledged")
    disk.lose_table_writes()
    corrupt_byte(disk.commit_paths[0], "acknowledged")
    contents = read_contents(disk.directory)
    with pytest.raises(LogCorruptionError, match=r"commits-0+ is corrupt at offset 512"):
        Disk(disk.directory)
    assert read_contents(disk.directory) == contents


def test_large_record_and_roll_sync_only_the_table(tmp_path):
    disk = Disk(tmp_path, segment_size=len(LARGE_PAYLOAD) + 500)
    commit(disk.logs[0], b"a")
    first_segment = disk.get_segment_path()
    for payload in (LARGE_PAYLOAD, b"b" * 500):
        with record_syncs() as synced_inodes:
            commit(disk.logs[0], payload)
        assert synced_inodes[0] == first_segment.stat().st_ino
        assert disk.commit_paths[0].stat().st_ino not in synced_inodes
    commit(disk.logs[0], b"c")
    disk.logs[0].trim(3)
    disk.lose_table_writes()
    assert Disk(tmp_path).read_payloads() == [[b"c"], []]


def test_commits_continue_during_a_checkpoint_and_are_recovered_from_both_files(disk, tmp_path):
    commit(disk.logs[0], b"a")
    with ThreadPoolExecutor() as pool:
        with block_sync(disk.get_segment_path()) as sync_started:
            checkpoint = pool.submit(disk.commit_log.run_checkpoint)
            assert sync_started.wait(30)
            commit(disk.logs[0], b"b")
            commit(disk.logs[1], b"c")
            shutil.copytree(disk.directory, tmp_path / "crashed")
        checkpoint.result()
    assert [path.name[-1] for path in disk.commit_paths] == ["1"]
    for path in tmp_path.glob("crashed/logs/*/*.log"):
        os.truncate(path, format.SEGMENT_HEADER_SIZE)
    assert Disk(tmp_path / "crashed").read_payloads() == [[b"a", b"b"], [b"c"]]


def test_checkpoint_is_requested_before_the_file_is_full_and_the_next_file_is_larger(disk):
    commit(disk.logs[0], b"a")
    size = disk.commit_paths[0].stat().st_size
    while not disk.commit_log.wakeup_event.is_set():
        commit(disk.logs[0], b"a" * 1000)
    assert disk.commit_paths[0].stat().st_size == size
    disk.commit_log.run_checkpoint()
    assert [path.stat().st_size > size for path in disk.commit_paths] == [True]


def test_failed_checkpoint_keeps_the_commit_log_and_rewrites_the_table(disk):
    commit(disk.logs[0], b"a")
    (old_path,) = disk.commit_paths
    with fail_syncs(disk.get_segment_path()):
        for _ in range(2):
            with pytest.raises(OSError, match="Input/output"):
                disk.commit_log.run_checkpoint()
    assert (disk.commit_paths[0], len(disk.commit_paths)) == (old_path, 2)
    disk.lose_table_writes()  # The kernel has dropped the pages that it could not write.
    disk.commit_log.run_checkpoint()
    assert not old_path.exists()
    assert Disk(disk.directory).read_payloads() == [[b"a"], []]


def test_failed_commit_is_not_replayed_over_a_reused_record_number(disk):
    commit(disk.logs[0], b"a")
    with intercept_calls(os, "ftruncate", disk.commit_paths[0], raise_io_error), fail_syncs(disk.commit_paths[0]):
        with expect_temporary_error("disk_error"):
            commit(disk.logs[0], b"discarded")
        with expect_temporary_error("disk_error"):  # The failed frame is still in the file.
            commit(disk.logs[0], LARGE_PAYLOAD)
    commit(disk.logs[0], LARGE_PAYLOAD)
    commit(disk.logs[0], b"b")
    assert Disk(disk.directory).read_payloads() == [[b"a", LARGE_PAYLOAD, b"b"], []]


def test_commits_of_a_dropped_table_are_not_replayed_into_a_new_log_with_its_id(disk):
    for log in disk.logs:
        commit(log, b"dropped")
    with fail_syncs(disk.get_segment_path()):
        disk.logs[0].close()
    disk.manager.remove_log("logs/1")
    disk.manager.open("logs/1")
    shutil.copytree(disk.directory, copy_directory := disk.directory.with_name("copy"))
    assert Disk(copy_directory).read_payloads() == [[], [b"dropped"]]
    disk.commit_log.run_checkpoint()
    assert b"dropped" not in b"".join(path.read_bytes() for path in disk.commit_paths)


@pytest.mark.parametrize("is_disk_failing", [False, True])
def test_shutdown_removes_the_commit_log_only_if_the_tables_are_synced(disk, is_disk_failing):
    commit(disk.logs[0], b"a")
    with fail_syncs(disk.get_segment_path(1 if is_disk_failing else 2)):
        for resource in (*disk.logs, disk.commit_log):
            resource.close()
    assert len(disk.commit_paths) == is_disk_failing
    assert Disk(disk.directory).read_payloads() == [[b"a"], []]
