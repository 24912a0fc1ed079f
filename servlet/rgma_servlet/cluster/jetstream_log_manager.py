"""A site's logs in JetStream: one stream for each, on the subject rgma.SITE.log.NAME."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from rgma.log import Log, format, lineage
from rgma.log.format import SegmentHeader
from rgma_servlet.cluster.jetstream import JetStream, Stream
from rgma_servlet.cluster.jetstream_log import JetStreamLog
from rgma_servlet.cluster.message_format import MessageCache
from rgma_servlet.wal.log_manager import CapturedFile

_READ_BYTES = 4 << 20


class JetStreamLogManager:
    """The `LogManager` of a cluster. Opening a log fences the writers of terms before `term`."""

    def __init__(self, jetstream: JetStream, site_id: str, term: int, segment_size: int) -> None:
        self._jetstream = jetstream
        self._prefix = f"rgma.{site_id}.log"
        self._term = term
        self._segment_size = segment_size
        self._cache = MessageCache()
        self._open_logs: dict[str, JetStreamLog] = {}
        subjects = jetstream.list_subjects(self._prefix)
        self._names = {subject.removeprefix(f"{self._prefix}.").replace(".", "/") for subject in subjects}

    def open(self, name: str, origin: tuple[lineage.Lineage, int] | None = None, *, min_end: int = 0) -> JetStreamLog:
        """Opening a stream discards no record, so `min_end` needs no check here."""
        self._names.add(name)
        sizes = self._segment_size, self._jetstream.max_message_size
        self._open_logs[name] = JetStreamLog(self._get_stream(name), self._term, self._cache, *sizes, origin)
        return self._open_logs[name]

    def list_names(self) -> set[str]:
        return self._names.copy()

    def has_log(self, name: str) -> bool:
        return name in self._names

    def remove_log(self, name: str) -> None:
        self._get_stream(name).delete()
        self._open_logs.pop(name, None)
        self._names.discard(name)

    def capture_files(self, name: str, exit_stack: ExitStack) -> list[CapturedFile]:
        log = self._open_logs.get(name) or self.open(name)  # Raises for a quarantined log.
        exit_stack.enter_context(log.suspend_trimming())
        end = log.synced
        segment_starts = sorted({first for first, _ in log.get_boundaries() if first < end}) or [end]
        segments = (
            CapturedFile(format.get_segment_path(Path(name), first), _encode_segment_file(log, first, stop))
            for first, stop in zip(segment_starts, [*segment_starts[1:], end], strict=True)
        )
        return [*segments, CapturedFile(Path(name, lineage.FILE_NAME), iter([log.lineage.encode()]))]

    def import_log(self, name: str, source: Log) -> None:
        """Copy `source` with the same record numbers and lineage, so that cursors and tuple ids stay valid."""
        log = self.open(name, (source.lineage, source.first))
        while records := source.read(log.end, _READ_BYTES):
            for record in records:
                log.append(bytes(record.payload), record.number)
            log.sync()

    def _get_stream(self, name: str) -> Stream:
        return Stream(self._jetstream, f"{self._prefix}.{name.replace('/', '.')}")


def _encode_segment_file(log: Log, number: int, stop: int) -> Iterator[bytes]:
    """Yield the records from `number` up to `stop` as the chunks of one segment file."""
    chunk, offset = format.encode_segment_header(SegmentHeader(log.id, number)), 0
    while chunk:
        yield chunk
        offset += len(chunk)
        encoded = bytearray()
        for record in log.read(number, _READ_BYTES, stop):
            buffers = format.encode_record(offset + len(encoded), number, record.epoch, number, bytes(record.payload))
            encoded += b"".join(buffers)
            number += 1
        chunk = bytes(encoded)
