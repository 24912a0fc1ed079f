"""Reads the commit log that a crash has left, and replays it into the segment files of the table logs."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rgma import files
from rgma.log import format, repair
from rgma.log.repair import Corruption, Redo
from rgma_servlet.wal import commit_format


class CommitLogScan(NamedTuple):
    # The commit log's files, oldest first. A clean shutdown leaves none.
    paths: list[Path]
    redo: Redo
    corruptions: list[Corruption]


def get_commit_log_path(directory: Path, generation: int) -> Path:
    return directory / f"commits-{generation:020}"


def scan_commit_log(directory: Path) -> CommitLogScan:
    """Read the commit log in `directory`, which also contains the table logs. Modifies nothing."""
    paths = sorted(directory.glob("commits-" + "[0-9]" * 20))
    writes: list[commit_format.SegmentWrite] = []
    corruptions: list[Corruption] = []
    for path in reversed(paths):
        file_scan = commit_format.scan_file(path, may_be_torn=not writes)
        writes[:0], corruptions[:0] = file_scan
    writes_by_segment = defaultdict(list)
    for write in writes:
        writes_by_segment[write.table_id, write.log_id, write.segment].append((write.offset, write.data))
    redo = {}
    for (table_id, log_id, segment), segment_writes in writes_by_segment.items():
        path = format.get_segment_path(directory / str(table_id), segment)
        # Otherwise the segment was trimmed, or its table was dropped. A corrupt segment header has no log id.
        if path.exists() and repair.read_log_id(path) in (log_id, None):
            redo[path] = segment_writes
    return CommitLogScan(paths, redo, corruptions)


def replay_writes(redo: Redo) -> None:
    """Write `redo` durably. Committed bytes never change, so this can be repeated after a crash."""
    for path, writes in redo.items():
        descriptor = os.open(path, os.O_WRONLY)
        try:
            for offset, data in writes:
                files.write_buffers(descriptor, [data], offset)
            files.sync_file(descriptor)
        finally:
            os.close(descriptor)


def remove_files(paths: list[Path]) -> None:
    """Remove files of the commit log durably, oldest first."""
    for path in paths:
        path.unlink(missing_ok=True)
        files.sync_path(path.parent)
