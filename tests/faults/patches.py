"""Patches that the fault harness applies in the servlet's process.

Each fails if its target does not exist. A plain assignment would create an unused attribute after a rename, and the
fault runs would pass while exercising less.
"""

from copy import copy
from types import SimpleNamespace

import pytest

from rgma import files
from rgma_servlet.application import Servlet
from rgma_servlet.common.jobs import Job
from rgma_servlet.republishers import open_windows, sorted_runs
from rgma_servlet.sessions import tracker
from rgma_servlet.store import (
    compaction,
    encodings,
    flushing,
    log_writer,
    removal,
    segment_store,
    segment_writer,
    table_state,
    transaction,
)
from rgma_servlet.store.log_retention import LogRetention
from rgma_servlet.store.stored_table import StoredTable
from rgma_servlet.wal import commit_log, file_logs
from rgma_servlet.wal.file_logs import CommittedLog
from rgma_servlet.wal.table_log import TableLog


def _skip_segment_syncs(monkeypatch):
    monkeypatch.setattr(segment_writer, "files", SimpleNamespace(**vars(files) | {"sync_file": lambda _: None}))


def _trim_unflushed_records(monkeypatch):
    """Show `LogRetention` each table's state in memory as if it were committed."""
    trim_before = LogRetention._trim_before

    def trim_before_applied_position(retention, *arguments):
        store, retention = retention._store, copy(retention)
        retention._store = copy(store)
        retention._store.get_table = lambda table_id: SimpleNamespace(committed=store.get_table(table_id).state)
        return trim_before(retention, *arguments)

    monkeypatch.setattr(LogRetention, "_trim_before", trim_before_applied_position)


# The safeguards that can be disabled, to show that the harness detects their absence.
SAFEGUARDS = {
    "sync": lambda monkeypatch: monkeypatch.setattr(log_writer.LogWriter, "_run_sync", lambda *_: {}),
    "lone-sync": lambda monkeypatch: monkeypatch.setattr(commit_log.CommitLog, "commit_write", lambda *_: None),
    "checkpoint-sync": lambda monkeypatch: monkeypatch.setattr(CommittedLog, "flush", lambda _: None),
    "retry-detection": lambda monkeypatch: monkeypatch.setattr(TableLog, "_find_append", lambda *_: None),
    "segment-sync": _skip_segment_syncs,
    "flush-before-trim": _trim_unflushed_records,
}
_FREQUENT_JOB_NAMES = ("apply", "receipts", "trim", "flush", "compaction", "retention", "journal", "relays")
# By event name: a function, and whether its result shows that the event occurred.
_STORE_EVENTS = {
    "flushes": (StoredTable, "_finish_flush", lambda _: True),
    "compactions": (compaction.Compactor, "compact_relation", bool),
    "purges of expired tuples": (removal, "purge_expired", lambda stats: stats.tuple_count),
}
_EVENTS_SUFFIX = ".events"


def apply(*disabled_safeguards):
    """Patch a standalone servlet, which runs for under a second and must still do all its maintenance."""
    monkeypatch = pytest.MonkeyPatch()
    shorten_maintenance_periods(monkeypatch, 0.1, (*_FREQUENT_JOB_NAMES, "commit-log"))
    monkeypatch.setattr(commit_log, "_MIN_FILE_BYTES", 8192)
    monkeypatch.setattr(commit_log, "_MAX_FILE_BYTES", 32768)
    monkeypatch.setattr(file_logs, "_MAX_SMALL_RECORD_BYTES", 1024)
    disable_safeguards(monkeypatch, disabled_safeguards)


def apply_in_cluster(*disabled_safeguards):
    """Patch a cluster's servlet, which runs for some seconds."""
    monkeypatch = pytest.MonkeyPatch()
    shorten_maintenance_periods(monkeypatch, 0.5, _FREQUENT_JOB_NAMES)
    disable_safeguards(monkeypatch, disabled_safeguards)


def disable_safeguards(monkeypatch, names):
    for name in names:
        SAFEGUARDS[name](monkeypatch)


def shorten_maintenance_periods(monkeypatch, period_seconds, job_names):
    """Run the jobs `job_names` every `period_seconds`, lower the store's thresholds, and record its events."""
    original_start_jobs = Servlet.start_jobs

    def set_period(job: Job):
        monkeypatch.setattr(job, "_period", period_seconds)

    def start_frequent_jobs(servlet: Servlet):
        jobs_by_name = {job.name: job for job in servlet.jobs}
        for name in job_names:
            set_period(jobs_by_name[name])
        _record_events(monkeypatch, servlet.settings.data.with_suffix(_EVENTS_SUFFIX))
        original_start_jobs(servlet)

    monkeypatch.setattr(Servlet, "start_jobs", start_frequent_jobs)
    for module, name, value in (
        (tracker, "_SNAPSHOT_PERIOD_SECONDS", period_seconds * 1.5),
        (flushing, "_MAX_DIRTY_SECONDS", period_seconds * 3),
        (segment_store, "_MAX_FLUSH_BYTES", 128 << 10),
        (segment_writer, "MIN_SORTED_ROWS", 200),
        (encodings, "_MIN_SAMPLED_ROWS", 200),
        (compaction, "_IDLE_SECONDS", 0),
        (compaction, "_MIN_SEGMENT_BYTES", 16 << 10),
        (table_state, "MAX_CACHED_BYTES", 4000),
        (table_state, "_MIN_COPIED_ROWS", 1),
        (transaction, "MAX_CACHED_BYTES", 4000),
        (open_windows, "MAX_MEMORY_STATES", 4),
        (open_windows, "_MIN_BATCH_STATES", 16),
        (sorted_runs, "_BLOCK_ROWS", 8),
        (sorted_runs, "_BLOCKS_PER_RANGE", 2),
    ):
        monkeypatch.setattr(module, name, value)


def list_events(work_directory):
    """Return the name of each event that the servlets under `work_directory` have recorded."""
    return [name for path in work_directory.rglob(f"*{_EVENTS_SUFFIX}") for name in path.read_text().splitlines()]


def _record_events(monkeypatch, path):
    def wrap_function(event_name, function, has_occurred):
        def run_and_record(*arguments):
            if has_occurred(result := function(*arguments)):
                with path.open("a") as file:
                    file.write(f"{event_name}\n")
            return result

        return run_and_record

    for event_name, (owner, name, has_occurred) in _STORE_EVENTS.items():
        monkeypatch.setattr(owner, name, wrap_function(event_name, getattr(owner, name), has_occurred))
