"""The backend that holds a servlet's durable state: its data directory, or a cluster (see `cluster`)."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from rgma_servlet.common.build_context import JobSpec
from rgma_servlet.common.data_directory import DataDirectory
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.settings import Settings
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.restore import reject_unfinished_restore
from rgma_servlet.maintenance.upgrade import upgrade_directory
from rgma_servlet.store.stored_table import StoreReplicator
from rgma_servlet.wal.deduplication import DeduplicationIndex, SqliteDeduplicationIndex
from rgma_servlet.wal.log_manager import FileLogManager, LogManager


class StorageBackend(NamedTuple):
    directory: DataDirectory
    logs: LogManager
    deduplication_index: DeduplicationIndex
    file_replicator: FileReplicator
    store_replicator: StoreReplicator | None = None
    # Returns whether this servlet may act for its site, after waiting up to the given number of seconds for its lease.
    is_active: Callable[[float], bool] = lambda _: True
    # Raises while a replica of the logs is down or lagging.
    check_replicas: Callable[[], None] | None = None
    jobs: Sequence[JobSpec] = ()


def open_local_backend(settings: Settings, exit_stack: ExitStack) -> StorageBackend:
    directory = exit_stack.enter_context(closing(DataDirectory(settings.data)))
    reject_unfinished_restore(directory.path)
    paths.reject_working_copy(directory.path)
    upgrade_directory(directory.path, settings.store_memory)
    deduplication_index = exit_stack.enter_context(
        closing(SqliteDeduplicationIndex(directory.path / paths.DEDUPLICATION_INDEX))
    )
    logs = FileLogManager(directory.path, settings.segment_size)
    commit_log = exit_stack.enter_context(closing(logs.commit_log))
    jobs = [JobSpec("commit-log", 60, commit_log.run_checkpoint, commit_log.wakeup_event)]
    return StorageBackend(directory, logs, deduplication_index, FileReplicator(), jobs=jobs)
