"""Commits the small inserts of concurrent requests together, with one sync for all their tables.

It calls each request back, because a task and a future for each would cost as much as the rest of its commit.
"""

import asyncio
from collections.abc import Callable, Sequence
from itertools import compress

import msgspec

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.ingest.row_checks import Evaluation, RowChecker, can_evaluate_on_loop
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.wal.table_log import LogWrite, TableLog

# The number of tuples that a request has stored, its error, or None if it needs the full path, which reports why.
type Outcome = int | Exception | None
type OutcomeCallback = Callable[[Outcome], None]

_MAX_QUEUED_BYTES = 32 << 20
# An estimate of the state of a request that waits for its commit, apart from its body.
_BYTES_PER_REQUEST = 4 << 10
# A group with more tables would occupy the event loop for several milliseconds.
_MAX_TABLES_ON_LOOP = 64
# `try_write_single` would copy a larger record, and then decline it.
_MAX_SINGLE_BODY_BYTES = 32 << 10


class SmallInsert(msgspec.Struct):
    """One request's validated tuples."""

    writes: list[LogWrite]
    # The row checks that must pass before anything is written.
    evaluations: Sequence[Evaluation]
    tuple_count: int
    body_size: int
    # Called once, on the event loop. It must not raise.
    on_outcome: OutcomeCallback
    # Set if the next requests take longer to decode than this one to sync, so that the two should overlap.
    needs_thread: bool = False


class GroupCommitter:
    """Commits all the inserts that were submitted since the last commit.

    A quick group is committed on the loop, because passing it to a thread and back takes about 100 µs. Any other is
    committed on the committer's thread, while the next group grows.

    Inserts for a table that is busy with a large vector, or whose store is far behind, are passed to
    `delayed_committer`, so that they delay no other table. That has none itself, and always uses its thread.
    """

    def __init__(
        self, name: str, log_writer: LogWriter, row_checker: RowChecker, delayed_committer: GroupCommitter | None
    ) -> None:
        self._log_writer = log_writer
        self._row_checker = row_checker
        self._delayed_committer = delayed_committer
        self._pool = ThreadPool(name, 1)
        self._queue: list[SmallInsert] = []
        self._queued_bytes = 0
        self._threaded_commit: asyncio.Task[None] | None = None

    def submit(self, insert: SmallInsert) -> None:
        """Add `insert` to the next group. The caller must then call `start_commit`."""
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            insert.on_outcome(TemporaryError(ErrorCode.BUSY, "too many inserts are waiting to be committed"))
        else:
            self._queue.append(insert)
            self._queued_bytes += insert.body_size + _BYTES_PER_REQUEST

    def start_commit(self) -> None:
        """Commit the group now, or else after the running commit. Outcomes may be reported before this returns."""
        if self._queue and not self._threaded_commit:
            group, self._queue, self._queued_bytes = self._queue, [], 0
            if len(group) > 1 or not self._try_commit_single(group[0]):
                self._commit_group(group)

    def _try_commit_single(self, insert: SmallInsert) -> bool:
        """A lone publisher waits for every step, so its usual insert skips those that only a group needs."""
        if len(insert.writes) > 1 or insert.evaluations or insert.needs_thread or not self._delayed_committer:
            return False
        if len(insert.writes[0].body) > _MAX_SINGLE_BODY_BYTES:
            return False
        try:
            if not self._log_writer.try_write_single(insert.writes[0], insert.tuple_count):
                return False
        except Exception as error:
            _report_outcomes([insert], [error])
        else:
            insert.on_outcome(insert.tuple_count)
        return True

    def _commit_group(self, group: list[SmallInsert]) -> None:
        logs: set[TableLog] = set()
        evaluations: list[Evaluation] = []
        needs_thread = False
        for insert in group:
            evaluations += insert.evaluations
            needs_thread |= insert.needs_thread
            for write in insert.writes:
                logs.add(write.log)
        if self._delayed_committer:
            if not all(map(self._log_writer.is_ready, logs)):
                return self._delay_inserts(group, logs, self._delayed_committer)
            can_run_on_loop = not needs_thread and self._log_writer.is_sync_fast and len(logs) <= _MAX_TABLES_ON_LOOP
            if can_run_on_loop and (not evaluations or can_evaluate_on_loop(evaluations)):
                return _report_outcomes(group, self._write_group(group, evaluations))
        self._threaded_commit = asyncio.create_task(self._commit_on_thread(group, evaluations))
        return None

    def _delay_inserts(self, group: list[SmallInsert], logs: set[TableLog], delayed_committer: GroupCommitter) -> None:
        ready_logs, ready_inserts = set(filter(self._log_writer.is_ready, logs)), []
        for insert in group:
            if all(write.log in ready_logs for write in insert.writes):
                ready_inserts.append(insert)
            else:
                delayed_committer.submit(insert)
        delayed_committer.start_commit()
        if ready_inserts:
            self._commit_group(ready_inserts)

    async def _commit_on_thread(self, group: list[SmallInsert], evaluations: list[Evaluation]) -> None:
        _report_outcomes(group, await self._pool.run(self._write_group, group, evaluations))
        self._threaded_commit = None
        self.start_commit()

    def _write_group(self, group: list[SmallInsert], evaluations: list[Evaluation]) -> Sequence[Exception | None]:
        """Return the error of each insert, or None."""
        try:
            if evaluations and not self._row_checker.evaluate_checks(evaluations):
                return self._write_accepted(group)
            return self._log_writer.write_group([insert.writes for insert in group], not self._delayed_committer)
        except Exception as error:
            return [error] * len(group)

    def _write_accepted(self, group: list[SmallInsert]) -> list[Exception | None]:
        is_accepted = [all(evaluation.is_accepted for evaluation in insert.evaluations) for insert in group]
        errors = iter(self._write_group(list(compress(group, is_accepted)), []))
        rejection = PermanentError(ErrorCode.BAD_ROW, "a row fails a row rule or a declared predicate")
        return [next(errors) if is_written else rejection for is_written in is_accepted]


def _report_outcomes(group: list[SmallInsert], errors: Sequence[Exception | None]) -> None:
    for index, insert in enumerate(group):
        if (error := errors[index]) is None:
            insert.on_outcome(insert.tuple_count)
        else:
            insert.on_outcome(None if isinstance(error, PermanentError) else error)
