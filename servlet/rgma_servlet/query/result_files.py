"""Large query results, each written once to an Arrow file that a client can read from any row.

`ID.json` is written after `ID.arrow` is synced, so a result that has both files is complete, even after a crash.
"""

import json
import secrets
import threading
from bisect import bisect_right
from collections.abc import Collection, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.store.spill import get_disk_quota

FORMAT_VERSION = 1
_IDLE_TIMEOUT_SECONDS = 600.0
# Counts only readers that continue past their first batch. Each occupies a server thread, however slow its client.
MAX_RESULT_READERS = 128


@dataclass
class ResultFile:
    id: str
    owner: str
    # By table or view name: the fingerprint of the owner's permissions when the result was computed.
    permission_hashes: dict[str, str]
    # The first row of each batch, followed by the total row count.
    batch_starts: list[int]
    size: int = 0
    last_used: float = 0.0
    # Set once the result has been read to the end. It may then be evicted before it expires.
    is_evictable: bool = False

    @property
    def row_count(self) -> int:
        return self.batch_starts[-1]


class ResultFiles:
    """The result files in `directory`. They use at most `max_size` bytes, and at most half of the free disk space."""

    def __init__(self, directory: Path, max_size: int, file_replicator: FileReplicator, clock: Clock) -> None:
        self._file_replicator = file_replicator
        self._directory = directory
        self._max_size = max_size
        self._clock = clock
        self._reader_slots = threading.Semaphore(MAX_RESULT_READERS)
        self._lock = threading.Lock()  # Guards `_results` and `_total_size`.
        self._results: dict[str, ResultFile] = {}
        self._total_size = 0
        files.create_directory(directory)
        self._recover_results()

    def write_result(
        self, owner: str, permission_hashes: dict[str, str], schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> ResultFile:
        """Write `batches` to a new result file, evicting fully read results if necessary.

        Raises `too_large` if the result alone exceeds the quota, and `busy` if other results fill it.
        """
        result = ResultFile(secrets.token_hex(16), owner, permission_hashes, [0])
        path = self._get_path(result.id)
        try:
            with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as ipc_writer:
                for batch in batches:
                    self._reserve_space(result, batch.nbytes)
                    ipc_writer.write_batch(batch)
                    result.batch_starts.append(result.row_count + len(batch))
            files.sync_path(path)
            metadata = {
                "version": FORMAT_VERSION,
                "owner": owner,
                "marks": permission_hashes,
                "starts": result.batch_starts,
            }
            files.write_atomically(path.with_suffix(".json"), json.dumps(metadata).encode())
        except BaseException:
            with self._lock:
                self._remove_result(result)
            raise
        result.last_used = self._clock.monotonic()
        with self._lock:
            self._results[result.id] = result
        return result

    def replicate_result(self, result: ResultFile) -> None:
        """Replicate the result's files, so that a consumer's snapshot survives a failover. It cannot be recomputed."""
        for suffix in (".arrow", ".json"):
            self._file_replicator.replicate(self._get_path(result.id).with_suffix(suffix))

    def get_result(self, result_id: str, owner: str) -> ResultFile:
        """Return the result and reset its idle time.

        Raises `unknown_answer` unless it exists and belongs to `owner`.
        """
        result = self._results.get(result_id)
        if result is None or result.owner != owner:
            raise _create_unknown_result_error()
        result.last_used = self._clock.monotonic()
        return result

    def read_batches(self, result: ResultFile, start_row: int) -> Generator[pa.RecordBatch]:
        """Yield the batches from `start_row` on. There is at least one, which may be empty, to carry the schema."""
        try:
            file = pa.OSFile(str(self._get_path(result.id)))
        except FileNotFoundError:
            raise _create_unknown_result_error() from None
        with file, ExitStack() as exit_stack:
            reader = pa.ipc.open_file(file)
            if start_row >= result.row_count:
                yield pa.RecordBatch.from_pylist([], reader.schema)
            first_index = bisect_right(result.batch_starts, start_row) - 1
            for index in range(first_index, reader.num_record_batches):
                if index == first_index + 1:
                    if not self._reader_slots.acquire(blocking=False):
                        reason = f"limit of {MAX_RESULT_READERS} concurrent result downloads reached"
                        raise TemporaryError(ErrorCode.BUSY, f"{reason}; resume from row {result.batch_starts[index]}")
                    exit_stack.callback(self._reader_slots.release)
                result.last_used = self._clock.monotonic()
                yield reader.get_batch(index).slice(max(start_row - result.batch_starts[index], 0))

    def remove_expired(self, ids_in_use: Collection[str]) -> None:
        """Remove the results that have been idle for `_IDLE_TIMEOUT_SECONDS`, except those in `ids_in_use`."""
        with self._lock:
            for result in list(self._results.values()):
                if result.id not in ids_in_use and self._clock.monotonic() - result.last_used > _IDLE_TIMEOUT_SECONDS:
                    self._remove_result(result)

    def _get_path(self, result_id: str) -> Path:
        return self._directory / f"{result_id}.arrow"

    def _reserve_space(self, result: ResultFile, size: int) -> None:
        with self._lock:
            result.size += size
            self._total_size += size
            if result.size > self._max_size:
                reason = f"the result exceeds max_answers_size ({self._max_size:,} bytes); select fewer rows"
                raise PermanentError(ErrorCode.TOO_LARGE, reason)
            quota = get_disk_quota(self._directory, self._total_size - size)
            if result.size > quota:
                reason = (
                    f"the result exceeds half of the servlet's free disk space ({quota:,} bytes); select fewer rows"
                )
                raise PermanentError(ErrorCode.TOO_LARGE, reason)
            while self._total_size > min(self._max_size, quota):
                evictable_results = [candidate for candidate in self._results.values() if candidate.is_evictable]
                if not evictable_results:
                    reason = (
                        f"other results fill max_answers_size ({self._max_size:,} bytes), "
                        f"or half of the free disk space ({quota:,} bytes)"
                    )
                    raise TemporaryError(ErrorCode.BUSY, reason)
                self._remove_result(min(evictable_results, key=lambda candidate: candidate.last_used))

    def _remove_result(self, result: ResultFile) -> None:
        self._results.pop(result.id, None)
        self._total_size -= result.size
        for path in sorted(self._directory.glob(f"{result.id}.*"), reverse=True):
            self._file_replicator.discard(path)

    def _recover_results(self) -> None:
        for path in self._directory.glob("*.json"):
            metadata, data_path = json.loads(path.read_bytes()), self._get_path(path.stem)
            if metadata["version"] == FORMAT_VERSION and data_path.exists():
                size, now = data_path.stat().st_size, self._clock.monotonic()
                self._results[path.stem] = ResultFile(
                    path.stem, metadata["owner"], metadata["marks"], metadata["starts"], size, now
                )
                self._total_size += size
        for path in list(self._directory.iterdir()):
            if path.stem not in self._results:
                self._file_replicator.discard(path)


def _create_unknown_result_error() -> PermanentError:
    return PermanentError(ErrorCode.UNKNOWN_ANSWER, "the servlet no longer has this result; run the query again")
