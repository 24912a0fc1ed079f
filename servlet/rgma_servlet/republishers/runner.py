"""The base class of republishers: consumes logs from a position that commits atomically with the output."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma_servlet.model.republishers import RepublisherDefinition
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.remote_sources import RemoteLogSources, RemoteRemoval
from rgma_servlet.store import layout
from rgma_servlet.store.applier import read_batch
from rgma_servlet.store.archive.interface import State
from rgma_servlet.wal.records import Cleanup, LogEntry, LostRecord
from rgma_servlet.wal.table_log import TableLog

log = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 10.0


class Runner(ABC):
    """Consumes the local and remote logs of a source table.

    After any failure it discards its in-memory state and resumes from its last commit.
    """

    # How long new log records may wait, so that they are processed in large batches.
    poll_interval_seconds: float
    max_batch_bytes: int
    # Whether it can start while some sites are unreachable. If so, it implements `_load_stored_tuples`.
    allows_partial_start = False

    def __init__(self, reader: LogReader, remote_sources: RemoteLogSources, target: TableLog) -> None:
        self.reader = reader
        self.remote_sources = remote_sources
        self.source = reader.source
        self.target = target
        # Held during processing. Lock order: this, then the lock of any republisher that it reads, then the store's.
        self.lock = threading.RLock()
        self.error: str | None = None
        self.next_record = reader.definition.start_record
        self._state: State | None = None
        self._is_loaded = False
        self._is_stopped = False
        self._backoff_seconds = 0.0
        self._lost_record_count = 0

    @property
    def definition(self) -> RepublisherDefinition:
        return self.reader.definition

    @property
    def state(self) -> State | None:
        """The last committed state, or None until it is loaded.

        "next" is the local record to resume from, and "sites" has the positions in the remote logs.
        """
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state, self.remote_sources.committed_positions = state, state.get("sites", {})

    @property
    def start_record(self) -> int:
        """The first record to read if there is no state: at creation, or after a repair that lost the store."""
        return max(self.definition.start_record, self.source.segments.first)

    @property
    def resume_record(self) -> int:
        """The first local log record that it may still need. Equal to `start_record` until the state is loaded."""
        return int(self.state["next"]) if self.state else self.start_record

    @property
    def retained_target_record(self) -> int | None:
        """The first record that it may still need from the log that it writes, if any."""
        return None

    @property
    def needs_steps(self) -> bool:
        """False while it is paused, but only once its state is loaded, so that it retains no excess log."""
        return not (self.definition.is_paused and self.state)

    def run_step(self) -> float:
        """Run one background step, and return the seconds to wait before the next.

        A failure is recorded in `error`, and lengthens the wait exponentially.
        """
        try:
            self.process_input()
        except Exception:
            self._backoff_seconds = min(max(self._backoff_seconds * 2, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
        return max(self._backoff_seconds, self.poll_interval_seconds)

    def process_input(self) -> None:
        self.run_locked(self._process_unless_paused)

    def catch_up(self) -> None:
        """Process every tuple acknowledged before this call.

        Raises `PermanentError` (`paused`) if it is paused, and `TemporaryError` if a source site is unreachable.
        """
        if self.definition.is_paused:
            raise PermanentError(ErrorCode.PAUSED, f"{self.definition} is paused")
        with self.lock:
            self.run_locked(lambda: self._process_unless_paused(force=True))
            self.remote_sources.check_reachable()

    def run_locked[T](self, operation: Callable[[], T]) -> T:
        """Call `operation` under the lock, loading the state first if needed. An error discards uncommitted state."""
        with self.lock:
            self._check_running()
            try:
                if not self._is_loaded:
                    self.state = state = self._load_state()
                    self.remote_sources.load_state(state, self.allows_partial_start)
                    self.next_record, self._is_loaded = max(self.resume_record, self.source.segments.first), True
                    self._count_lost_records(self.next_record - self.resume_record)
                result = operation()
            except Exception as error:
                if str(error) != self.error and not self._is_stopped:
                    log.error("%s failed: %s", self.definition, error, exc_info=not isinstance(error, RGMAError))
                self.error, self._is_loaded, self.next_record = str(error), False, self.resume_record
                raise
            self.error, self._backoff_seconds = None, 0.0
            return result

    def request_stop(self) -> None:
        self._is_stopped = True
        self.remote_sources.stop()

    def stop(self) -> None:
        """Request a stop, and wait for the step in progress to finish."""
        self.request_stop()
        with self.lock:
            pass

    @abstractmethod
    def drop_storage(self) -> None:
        """Remove the republisher's stored data. The runner must be stopped."""

    def get_error(self) -> str | None:
        """Return the last step's error, or else those of the unreachable sites. It takes no lock and does no I/O."""
        return self.error or self.remote_sources.describe_failures()

    def get_status(self) -> dict[str, Any]:
        definition, sources, error = self.definition, self.remote_sources.describe_sources(), self.get_error()
        lags = [self.source.get_lag(max(self.next_record, self.resume_record)), *sources]
        return definition.to_wire(self.remote_sources.local_site_name) | {
            "state": "paused" if definition.is_paused else "failing" if error else "running",
            "lag": max((lag["lag"] for lag in lags if lag["lag"] is not None), default=None),
            "lag_records": sum(lag["lag_records"] or 0 for lag in lags),
            "lost_records": self._lost_record_count,
            "last_error": error,
            "sources": sources,
        }

    def get_consumed_ranges(self, start_records: dict[str, int] | None = None) -> layout.LogRanges:
        """Return the record ranges that it has consumed, by log. `start_records` gives their starts, by site."""
        epochs_and_ends = {
            site: (site_position["log"], site_position["position"][2])
            for site, site_position in self.remote_sources.site_positions.items()
        }
        epochs_and_ends[self.definition.site] = self.source.segments.lineage.epoch_ids, self.next_record
        record_ranges = [
            (epochs, (start_records or {}).get(site, 0), end) for site, (epochs, end) in epochs_and_ends.items()
        ]
        return layout.LogRanges(record_ranges, start_records is None)

    def consume_local_log(self) -> None:
        """Process the local log up to its current end."""
        self.source.sync()
        end = self.source.end
        while self.next_record < end:
            self._check_running()
            entries, _ = read_batch(self.source, self.next_record, self.max_batch_bytes)
            self._process_local_entries(entries)
            self._count_lost_records(sum(isinstance(entry.content, LostRecord) for entry in entries))
            self.next_record = entries[-1].number + 1

    def consume_remote_logs(self, force: bool) -> None:
        """Process the logs of the reachable remote sites. With `force`, fetch without waiting for their long polls."""
        self.remote_sources.include_pending_sites(force, self._load_stored_tuples)
        for batch in self.remote_sources.fetch_batches(force):
            self._check_running()
            self._process_remote_groups(batch.groups)
            self._count_lost_records(batch.lost_count)

    def build_local_cleanup_condition(self, cleanup: Cleanup) -> str:
        """Return the SQL condition of a local clean-up.

        Each remote site's own log record removes that site's tuples.
        """
        is_remote = layout.build_epoch_condition(self.remote_sources.list_epochs(active_only=True))
        return f"NOT {is_remote} AND {layout.build_cleanup_condition(cleanup)}"

    def _process_unless_paused(self, force: bool = False) -> None:
        # Checked under the lock, so that nothing is processed after a pause request has returned.
        if not self.definition.is_paused:
            self.reader.authorize_source()
            self._process_sources(force)

    def _load_stored_tuples(self, sites: list[str]) -> None:
        """Add, in one commit, the stored tuples of `sites`, which were unreachable at its start."""
        raise NotImplementedError

    def _count_lost_records(self, count: int) -> None:
        if count:
            self._lost_record_count += count
            log.error("%s lacks %d records that a repair discarded", self.definition, count)

    def _check_running(self) -> None:
        if self._is_stopped:
            raise TemporaryError(ErrorCode.STOPPING, f"{self.definition} is stopping")

    @abstractmethod
    def _load_state(self) -> State:
        """Discard all uncommitted state, and return the committed state."""

    @abstractmethod
    def _process_sources(self, force: bool) -> None:
        """Call `consume_local_log` and `consume_remote_logs`, and do other due work. With `force`, flush all output."""

    @abstractmethod
    def _process_local_entries(self, entries: list[LogEntry]) -> None:
        """Process `entries`, the local records from `next_record` on."""

    @abstractmethod
    def _process_remote_groups(self, groups: list[pa.Table | RemoteRemoval]) -> None:
        """Process the output of a remote `LogShipper`, up to the current positions of `remote_sources`."""
