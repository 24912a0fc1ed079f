"""Backfill for a new archiver: reads the tuples that exist only in a log, because their producer stores none."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from rgma.codec import arrow
from rgma.errors import GapError
from rgma.serialization import to_dict
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.rpc_messages import BackfillRequest
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.store.applier import read_batch
from rgma_servlet.store.layout import LATEST
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.spans import Span

_BATCH_BYTES = 16 << 20
_TIMEOUT_SECONDS = 20.0


class BackfillBatch(NamedTuple):
    tuples: pa.Table | None
    next_record: int
    # If the log has been trimmed past such tuples: the insert time of the last trimmed record.
    trimmed_until: int | None


class BackfillReader:
    """Reads one archiver's backfill from the local log and from the logs of remote sites."""

    def __init__(self, reader: LogReader, peers: PeerClient, store: Store) -> None:
        self._reader = reader
        self._peers = peers
        self._store = store

    def read_sites(self, end_records: Mapping[str, int]) -> Iterator[BackfillBatch]:
        """Yield the unstored tuples that precede each active site's record in `end_records`."""
        for site in filter(self._peers.is_active, end_records):
            next_record = 0
            while next_record < end_records[site]:
                batch = self._read_batch(site, next_record, end_records[site])
                yield batch
                next_record = batch.next_record

    def _read_batch(self, site: str, start_record: int, end_record: int) -> BackfillBatch:
        if site == self._peers.local_site_id:
            return read_local_batch(self._reader, self._store, start_record, end_record)
        request = BackfillRequest(self._reader.definition.id, start_record, end_record)
        peer = self._peers.connect_site(site, self._reader.owner)
        response = peer.send_request("site", "backfill", content=to_dict(request), extra_timeout=_TIMEOUT_SECONDS)
        ipc_stream, next_record, trimmed_until = response["batch"]
        return BackfillBatch(ipc_stream and arrow.from_ipc(ipc_stream), next_record, trimmed_until)


def read_local_batch(reader: LogReader, store: Store, start_record: int, end_record: int) -> BackfillBatch:
    """Read one batch of unstored tuples from the local log, between `start_record` and `end_record`."""
    log, table_kind = reader.source, reader.table_kind
    progress = store.get_progress(log.table.id)
    is_complete = (
        progress.is_latest_complete if table_kind == LATEST else progress.complete_since == MIN_TIMESTAMP_MICROS
    )
    if is_complete and progress.next_record >= end_record:
        return BackfillBatch(None, end_record, None)
    entries = None
    while entries is None:
        first_record = max(start_record, log.segments.first)
        with suppress(GapError):  # The log was trimmed concurrently.
            entries, _ = read_batch(log, first_record, _BATCH_BYTES)
    if not entries:
        return BackfillBatch(None, end_record, None)
    first_unstored = store.get_progress(log.table.id).first_unstored_records.get(table_kind, end_record)
    is_trimmed = max(start_record, first_unstored) < min(first_record, end_record)
    unstored = [
        entry
        for entry in entries
        if entry.number < end_record and isinstance(entry.content, Vector) and not getattr(entry.content, table_kind)
    ]
    tuples = reader.select_tuples(Span(unstored, log.table)) if unstored else None
    return BackfillBatch(tuples, entries[-1].number + 1, entries[0].previous_time if is_trimmed else None)
