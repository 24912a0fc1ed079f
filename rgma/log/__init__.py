"""A checksummed, segmented, append-only log, used for table logs, the session journal and spools."""

from rgma.log.format import CORRUPTION_ADVICE, LogCorruptionError, Record
from rgma.log.interface import Log, create_gap_error
from rgma.log.segments import SegmentLog

__all__ = ["CORRUPTION_ADVICE", "Log", "LogCorruptionError", "Record", "SegmentLog", "create_gap_error"]
