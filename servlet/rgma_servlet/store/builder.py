"""Opens the store, and builds the services that move tuples from the logs into it."""

from pathlib import Path
from typing import NamedTuple

from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.compaction import Compactor
from rgma_servlet.store.flushing import Flusher
from rgma_servlet.store.log_retention import LogRetention
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.store.retention_clock import RetentionClock
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.stored_table import StoreReplicator

_RETENTION_TIME_FILE = "time"
# In a cluster, replaying a record takes a request to JetStream.
_MAX_REPLAY_RECORDS, _MAX_CLUSTER_REPLAY_RECORDS = 100_000, 2000


class StoreServices(NamedTuple):
    store: Store
    applier: Applier
    flusher: Flusher
    compactor: Compactor
    log_writer: LogWriter
    log_retention: LogRetention
    retention_clock: RetentionClock
    jobs: list[JobSpec]


def build_store_services(
    context: BuildContext, directory: Path, store_replicator: StoreReplicator | None, tracker: SessionTracker
) -> StoreServices:
    settings, clock = context.settings, context.clock
    store = Store(
        directory, settings.store_memory, settings.max_query_time, clock, store_replicator, settings.max_spill_size
    )
    context.exit_stack.callback(store.close)
    retention_clock = RetentionClock(directory / _RETENTION_TIME_FILE, clock, context.file_replicator)
    flusher = Flusher(store, clock, _MAX_CLUSTER_REPLAY_RECORDS if store_replicator else _MAX_REPLAY_RECORDS)
    if not store_replicator:  # In a cluster, a flush would delay the takeover.
        context.exit_stack.callback(flusher.flush_for_shutdown)
    compactor = Compactor(store, flusher, retention_clock, clock)
    applier = Applier(store, flusher)
    log_writer = LogWriter(applier, context.counters, clock, is_local=store_replicator is None)
    log_retention = LogRetention(tracker, store, applier, log_writer, settings, retention_clock)
    jobs = [
        JobSpec("sync", 60, log_writer.sync, log_writer.wakeup_event),
        JobSpec("flush", 2, flusher.flush_due_tables, flusher.wakeup_event),
        JobSpec("compaction", 2, compactor.compact_tables, compactor.wakeup_event),
        JobSpec("retention-time", 60, retention_clock.save_if_due),
        JobSpec("slow-queries", 0.5, store.engine.interrupt_overdue_queries),
        JobSpec("footer-cache", 5, store.engine.check_footer_cache),
        JobSpec("spill-limit", 1, store.engine.update_spill_limit),
    ]
    return StoreServices(store, applier, flusher, compactor, log_writer, log_retention, retention_clock, jobs)
