"""One table of the store: its current state, and the commits that make it durable.

The segments of the current state always hold exactly the records before the committed log position. The tails hold
the later ones, which a restart replays from the log.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import replace
from typing import NamedTuple, Protocol

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.engine import connections
from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import Table
from rgma_servlet.store import layout, table_state
from rgma_servlet.store.manifest import Manifest, TableRecord
from rgma_servlet.store.progress import Progress
from rgma_servlet.store.relations import Relation, RelationSchema, Segment
from rgma_servlet.store.segment_files import SegmentFiles, SegmentReplica
from rgma_servlet.store.table_state import TableState
from rgma_servlet.store.transaction import Transaction


class StoreReplicator(SegmentReplica, Protocol):
    """The durable store of a cluster. It replaces the `Manifest`, and the local files are only a cache."""

    def replicate_segments(self, segments: Sequence[Segment]) -> None:
        """Copy new files, which a later record may list."""

    def read_records(self) -> dict[int, TableRecord]: ...

    def write_record(self, table_id: int, record: TableRecord | None, base: TableRecord | None) -> None: ...


class StoreResources(NamedTuple):
    """What all tables of one store share."""

    manifest: Manifest | StoreReplicator
    segment_files: SegmentFiles
    replicator: StoreReplicator | None
    open_session: Callable[[], AbstractContextManager[Connection]]
    # The size in bytes at which a table's tails are flushed.
    flush_size: int
    clock: Clock


class StoredTable:
    """`lock` serializes changes. A flush or a compaction writes its files without it."""

    def __init__(self, table_id: int, record: TableRecord, resources: StoreResources) -> None:
        self.id = table_id
        self._resources = resources
        self.lock = threading.RLock()
        self._flush_changed = threading.Condition(self.lock)
        self._is_flushing = False
        # One item for each flush that waits for `lock`. List operations are atomic.
        self._waiting_flushes: list[None] = []
        self.state = TableState.from_record(record)
        self.committed = record
        # By relation kind. It is empty until `define_table`.
        self.schemas: dict[str, RelationSchema] = {}
        self._schema_lock = threading.Lock()
        self.memory_size = 0
        # Monotonic times: of the oldest change that is not committed, and of the newest record, flush and commit.
        self.dirty_time = math.inf
        self.last_write_time = self.last_flush_time = self.last_commit_time = -math.inf
        self.is_dropped = False
        # Counts the changes that make a concurrent flush's files invalid.
        self._generation = 0
        # The files of failed commits. Those may have taken effect, so they stay until another commit succeeds.
        self._in_doubt_names: set[str] | None = None

    @property
    def table(self) -> Table:
        return self.schemas[layout.HISTORY].table

    def define_table(self, table: Table) -> None:
        """Set the table's definition, unless it has fewer columns than the present one."""
        with self._schema_lock:
            if not self.schemas or (table is not self.table and len(table.columns) >= len(self.table.columns)):
                kinds = layout.HISTORY, layout.LATEST, layout.LATE
                self.schemas = {kind: RelationSchema(table, kind) for kind in kinds}

    @contextmanager
    def begin_transaction(self, is_durable: bool) -> Iterator[Transaction]:
        """Yield a transaction, whose changes readers see at once when the block ends without an error.

        If `is_durable`, they have then been committed. Otherwise they may be committed only by a later flush.
        """
        resources = self._resources
        with self.lock, _convert_write_errors(), ExitStack() as exit_stack:
            self.check_not_dropped()
            transaction = Transaction(
                self.state,
                self.schemas,
                resources.segment_files,
                lambda: exit_stack.enter_context(resources.open_session()),
                resources.flush_size,
            )
            transaction.is_durable = is_durable
            with self._track_new_segments(transaction.created_segments):
                yield transaction
                self._finish_transaction(transaction)

    def pin_relation(self, kind: str) -> Relation:
        """Return the current relation `kind`, with its segments pinned. Only pending tuples need the table's lock."""
        segment_files = self._resources.segment_files
        with segment_files.lock:
            relation = self.state.get_relation(kind)
            self.check_not_dropped()
            if not relation.pending:
                segment_files.pin_files(segment.name for segment in relation.segments)
                return relation
        with self.lock:
            self._resolve_pending(kind)
            return self.pin_relation(kind)

    def flush(self) -> None:
        """Commit the changes that were made before this call. Writers wait only while the manifest is written."""
        self._waiting_flushes.append(None)
        with self.lock:
            self._waiting_flushes.pop()
            self._flush_changed.notify_all()
            self.wait_for_flush()
            if self.dirty_time == math.inf or self.is_dropped:
                return
            for kind in self.state.relations:
                self._resolve_pending(kind)
            flushed, generation, self._is_flushing = self.state, self._generation, True
        try:
            self._flush_state(flushed, generation)
        finally:
            with self.lock:
                self._is_flushing = False
                self._flush_changed.notify_all()

    def wait_for_flush(self) -> None:
        """Wait until no flush is running. Meanwhile, `lock` is released even if the caller holds it."""
        with self.lock:
            self._flush_changed.wait_for(lambda: not self._is_flushing)

    def yield_to_flush(self) -> None:
        """Let a flush that waits for `lock` take it first. A busy writer would otherwise take it again and again."""
        with self.lock:
            self._flush_changed.wait_for(lambda: not self._waiting_flushes)

    def release_memory(self) -> None:
        """Flush, and also drop the tails that are only caches."""
        with self.lock:
            self.flush()
            relations = {kind: Relation(relation.segments) for kind, relation in self.state.relations.items()}
            self._install_state(self.state._replace(relations=relations))

    def replace_segments(self, kind: str, inputs: Sequence[Segment], merged: Segment | None) -> None:
        """Commit `merged` in place of `inputs`, unless one of those has been removed since."""
        created_segments = [merged] if merged else []
        with _convert_write_errors(), self._track_new_segments(created_segments):
            self._replicate_segments(created_segments)
            with self.lock:
                relation = self.state.get_relation(kind)
                names = [segment.name for segment in relation.segments]
                if self.is_dropped or not {segment.name for segment in inputs}.issubset(names):
                    return
                start = names.index(inputs[0].name)
                end = start + len(inputs)
                merged = merged and _add_later_removals(merged, inputs, relation.segments[start:end])
                outputs = [merged] if merged and merged.removed_count < merged.row_count else []
                segments = (*relation.segments[:start], *outputs, *relation.segments[end:])
                self._commit_segments(self.state.replace_relation(kind, relation._replace(segments=segments)))

    def drop(self) -> None:
        with self.lock:
            self.is_dropped = True
            self._generation += 1
            self._commit(None, TableState.from_record(TableRecord()))

    def check_not_dropped(self) -> None:
        if self.is_dropped:
            raise create_dropped_error()

    def _resolve_pending(self, kind: str) -> None:
        if self.state.get_relation(kind).pending:
            with self.begin_transaction(is_durable=False) as transaction:
                transaction.get_relation(kind)

    def _finish_transaction(self, transaction: Transaction) -> None:
        if transaction.is_durable:
            transaction.flush_tails()
        state = transaction.state._replace(progress=transaction.progress)
        if state.progress.next_record != self.state.progress.next_record:
            self.last_write_time = self._resources.clock.monotonic()
        self._generation += transaction.is_durable or transaction.has_removed_tail_rows
        if transaction.is_durable:
            live_names = set(state.to_record().list_file_names())
            self._replicate_segments(
                [segment for segment in transaction.created_segments if segment.name in live_names]
            )
            self._commit(state.to_record(), state)
            self.last_flush_time = self.last_commit_time
        elif state.to_record().segments != self.committed.segments:
            self._commit_segments(state)
        else:
            self._install_state(state)

    def _flush_state(self, flushed: TableState, generation: int) -> None:
        resources, created_segments = self._resources, list[Segment]()
        segments_by_kind = defaultdict[str, list[Segment]](list)
        with _convert_write_errors(), self._track_new_segments(created_segments):
            for kind, segments in table_state.write_tails(
                resources.segment_files, self.schemas, flushed, 2 * resources.flush_size
            ):
                segments_by_kind[kind] += segments
                created_segments += segments
            self._replicate_segments(created_segments)
            with self.lock:
                if self._generation == generation:
                    self._finish_flush(flushed, segments_by_kind)
                elif not self.is_dropped:
                    with self.begin_transaction(is_durable=True):
                        pass

    def _finish_flush(self, flushed: TableState, segments_by_kind: dict[str, list[Segment]]) -> None:
        state = self.state
        for kind, segments in segments_by_kind.items():
            relation = table_state.replace_tail(
                state.get_relation(kind), flushed.relations[kind], segments, self.schemas[kind]
            )
            state = state.replace_relation(kind, relation)
        self._generation += 1
        self._commit_segments(state, flushed.progress)
        self.last_flush_time = self.last_commit_time

    def _commit_segments(self, state: TableState, progress: Progress | None = None) -> None:
        """Commit `state` without its tails. Its segments have the records up to `progress`, or the same as before."""
        progress = (progress or self.committed.progress).merge_completeness(state.progress)
        self._commit(state.to_record()._replace(progress=progress), state)

    def _commit(self, record: TableRecord | None, state: TableState) -> None:
        """Write `record` to the manifest, or remove the table's record if it is None. Then install `state`."""
        manifest, segment_files, *_ = self._resources
        base = self.committed if self._in_doubt_names is None else None
        names = set(record.list_file_names() if record else ())
        self._in_doubt_names = (self._in_doubt_names or set()) | names
        manifest.write_record(self.id, record, base)
        obsolete_names = self._in_doubt_names.union(self.committed.list_file_names()) - names
        self.last_commit_time = self._resources.clock.monotonic()
        if not record or record.progress.next_record != self.committed.progress.next_record:
            self.dirty_time = math.inf
        self.committed, self._in_doubt_names = record or TableRecord(), None
        self._install_state(state)
        segment_files.discard_files(obsolete_names)

    def _install_state(self, state: TableState) -> None:
        self.state, self.memory_size = state, state.get_memory_size()
        is_dirty = state.progress != self.committed.progress or any(
            relation.pending or table_state.has_unflushed_tail(relation) for relation in state.relations.values()
        )
        self.dirty_time = min(self.dirty_time, self._resources.clock.monotonic()) if is_dirty else math.inf

    def _replicate_segments(self, segments: Sequence[Segment]) -> None:
        if segments and (replicator := self._resources.replicator):
            replicator.replicate_segments(segments)

    @contextmanager
    def _track_new_segments(self, segments: list[Segment]) -> Iterator[None]:
        """When the block ends, discard those of `segments` that no commit lists."""
        try:
            yield
        finally:
            if segments:
                with self.lock:
                    listed_names = {*self.committed.list_file_names(), *(self._in_doubt_names or ())}
                self._resources.segment_files.discard_files({segment.name for segment in segments} - listed_names)


def create_dropped_error() -> TemporaryError:
    return TemporaryError(ErrorCode.BUSY, "a table or an archiver was dropped during the query")


def _add_later_removals(merged: Segment, before: Sequence[Segment], after: Sequence[Segment]) -> Segment:
    """Return `merged` with the removals that have turned its inputs `before` into `after` while it was written."""
    for old, new in zip(before, after, strict=True):
        if new.purge_times and new.purge_times != old.purge_times:
            merged = merged.add_purge(*new.purge_times)
        conditions = (*merged.delete_conditions, *new.delete_conditions[len(old.delete_conditions) :])
        merged = replace(
            merged,
            delete_conditions=tuple(dict.fromkeys(conditions)),
            removed_count=merged.removed_count + new.removed_count - old.removed_count,
            erasure_count=merged.erasure_count + new.erasure_count - old.erasure_count,
        )
    return merged


@contextmanager
def _convert_write_errors() -> Iterator[None]:
    try:
        with connections.convert_errors():
            yield
    except PermanentError as error:
        # Whoever happens to do the store's work, such as an insert, has asked for nothing wrong.
        reason = f"the servlet cannot write its store: {error.__cause__ or error}"
        raise TemporaryError(ErrorCode.STORE_ERROR, reason) from error
