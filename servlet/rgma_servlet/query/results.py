"""Converts query results to frames, through a result file if they need more than one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.engine import connections
from rgma_servlet.query.frames import Frame, coalesce_batches, split_batch
from rgma_servlet.query.result_files import ResultFile, ResultFiles
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer

type BatchConverter = Callable[[pa.RecordBatch], pa.RecordBatch]


class ResultService:
    """Checks on every read of a result file that its owner still has the permissions with which it was written."""

    def __init__(self, authorizer: Authorizer, result_files: ResultFiles) -> None:
        self._authorizer = authorizer
        self._result_files = result_files

    def create_frames(
        self,
        principal: Principal,
        authorized_tables: list[AuthorizedTable],
        batches: Iterator[pa.RecordBatch],
        fields: Mapping[str, object],
        convert_batch: BatchConverter = connections.to_result_batch,
    ) -> Iterator[Frame]:
        """Consume all `batches` and return their frames. The first frame has `fields`."""
        frame_batches = _rebatch_for_frames(batches, convert_batch)
        if len(first_batches := list(islice(frame_batches, 2))) == 1:
            return iter([Frame(first_batches[0], {"total": len(first_batches[0]), **fields, "end": True})])
        result = self._write_result(principal, authorized_tables, chain(first_batches, frame_batches))
        return self._read_frames(principal, result, 0, fields)

    def resume_result(self, principal: Principal, result_id: str, start_row: int) -> Iterator[Frame]:
        """Return the frames of a result file from `start_row` on."""
        result = self._get_result(principal, result_id)
        if start_row > result.row_count:
            reason = f"row is {start_row:,}, but the result has only {result.row_count:,} rows"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        return self._read_frames(principal, result, start_row, {"warnings": []})

    def write_snapshot(
        self, principal: Principal, authorized_table: AuthorizedTable, batches: Iterator[pa.RecordBatch]
    ) -> ResultFile:
        """Write `batches` to a result file, whatever their size."""
        frame_batches = _rebatch_for_frames(batches, connections.to_result_batch)
        return self._write_result(principal, [authorized_table], frame_batches)

    def replicate_snapshot(self, snapshot: ResultFile) -> None:
        self._result_files.replicate_result(snapshot)

    def read_batch(self, principal: Principal, result_id: str, start_row: int) -> tuple[pa.RecordBatch, int]:
        """Return the batch of a result file that starts at `start_row`, and the file's total row count."""
        result = self._get_result(principal, result_id)
        with closing(self._result_files.read_batches(result, start_row)) as batches:
            return next(batches), result.row_count

    def _get_result(self, principal: Principal, result_id: str) -> ResultFile:
        result = self._result_files.get_result(result_id, principal.name)
        for name, permission_hash in result.permission_hashes.items():
            if self._authorizer.authorize_select(principal, name).permission_hash != permission_hash:
                reason = f"the access of {principal.name} to {name} has changed; run the query again"
                raise PermanentError(ErrorCode.FORBIDDEN, reason)
        return result

    def _write_result(
        self, principal: Principal, authorized_tables: list[AuthorizedTable], batches: Iterator[pa.RecordBatch]
    ) -> ResultFile:
        permission_hashes = {authorized.table.name: authorized.permission_hash for authorized in authorized_tables}
        first_batch = next(batches)
        return self._result_files.write_result(
            principal.name, permission_hashes, first_batch.schema, chain([first_batch], batches)
        )

    def _read_frames(
        self, principal: Principal, result: ResultFile, next_row: int, extra_fields: Mapping[str, object]
    ) -> Iterator[Frame]:
        fields = {"answer": result.id, "total": result.row_count, **extra_fields}
        for batch in self._result_files.read_batches(result, next_row):
            self._get_result(principal, result.id)  # The permissions may change during a long download.
            next_row += len(batch)
            result.is_evictable = is_last = next_row == result.row_count
            yield Frame(batch, fields | {"end": True} if is_last else fields)
            fields = {}


def _rebatch_for_frames(batches: Iterator[pa.RecordBatch], convert_batch: BatchConverter) -> Iterator[pa.RecordBatch]:
    """Coalesce, convert and split `batches`, so that each fits in one frame."""
    for batch in coalesce_batches(batches):
        yield from split_batch(convert_batch(batch))
