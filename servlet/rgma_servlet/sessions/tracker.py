"""The session tracker: producers, consumers and clean-up rules, made durable by the journal.

A command is the msgpack list [version, uptime, is_snapshot, saved, removed, heartbeats]: the complete instances that it
saves, the instances that it removes, and the uptime at each instance's last heartbeat. A snapshot is a command that
holds all instances, at the start of a segment. The segments before it are then trimmed.

Idle time is measured in uptime, the total of the servlet's runs. It does not count an outage against a client, is not
reset by a restart, and ignores the wall clock.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.log import CORRUPTION_ADVICE, Log, Record
from rgma.serialization import to_dict
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.scheduler import Scheduler, Timer
from rgma_servlet.sessions.instances import CleanupRule, Consumer, Instance, Producer, decode_instance

VERSION = 1
_SNAPSHOT_THRESHOLD_BYTES = 4 << 20
_SNAPSHOT_PERIOD_SECONDS = 600.0
# Bounds the time for which one run of the maintenance job holds the lock.
_MAX_ADVANCES_PER_RUN = 200

# Called under the lock with the instance before and after each change. None means that it does not exist.
Listener = Callable[[Instance | None, Instance | None], None]


class SessionTracker:
    """Holds all instances in memory, and journals each change. The constructor replays the journal."""

    def __init__(self, journal: Log, clock: Clock, scheduler: Scheduler) -> None:
        self._journal = journal
        self._clock = clock
        # Held from reading an instance until its change is saved. A lookup needs no lock.
        self.lock = threading.RLock()
        self.producers: dict[str, Producer] = {}
        self.consumers: dict[str, Consumer] = {}
        self.cleanups: dict[str, CleanupRule] = {}
        self._instances_by_type: dict[str, dict[str, Any]] = {
            Producer.TYPE_TAG: self.producers,
            Consumer.TYPE_TAG: self.consumers,
            CleanupRule.TYPE_TAG: self.cleanups,
        }
        self._ids_by_name: dict[tuple[str, str, str], str] = {}
        self._last_heartbeats: dict[str, float] = {}
        self._unjournaled_heartbeat_ids: set[str] = set()
        # Guards changes to the dicts of instances, and `_unjournaled_consumer_ids`. It is never held during I/O.
        self._memory_lock = threading.Lock()
        self._unjournaled_consumer_ids: dict[str, None] = {}
        self._listeners: list[Listener] = []
        # Set after a failed sync, when the journal may differ from the commands that have been applied in memory.
        self._needs_snapshot = False
        self._previous_uptime = self._replay_journal()
        self._start_time = clock.monotonic()
        self._snapshot_timer = Timer(scheduler, _SNAPSHOT_PERIOD_SECONDS)
        self._last_snapshot_bytes = 0

    def get_uptime(self) -> float:
        """Return the total seconds that this servlet has run, over all restarts."""
        return self._previous_uptime + self._clock.monotonic() - self._start_time

    def add_listener(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def find_by_name[T: (Producer, Consumer)](self, instance_type: type[T], owner: str, name: str) -> T | None:
        """Return the producer or consumer of `owner` with this `name`, or None."""
        instance_id = self._ids_by_name.get((instance_type.TYPE_TAG, owner, name), "")
        instance: T | None = self._instances_by_type[instance_type.TYPE_TAG].get(instance_id)
        return instance

    def record_heartbeat(self, instance_id: str) -> None:
        """Reset the instance's idle time. The next command journals the heartbeat."""
        self._last_heartbeats[instance_id] = self.get_uptime()
        self._unjournaled_heartbeat_ids.add(instance_id)

    def get_idle_seconds(self, instance_id: str) -> float:
        """Return the seconds of uptime since the instance's last heartbeat."""
        return self.get_uptime() - self._last_heartbeats.get(instance_id, 0.0)

    def save(self, *saved: Instance, removed: Sequence[Instance] = (), sync: bool = True) -> None:
        """Journal the `saved` and `removed` instances as one command, then apply it.

        With `sync=False`, a power failure may undo it. If this raises `TemporaryError`, nothing is applied.
        """
        with self.lock:
            if self._needs_snapshot:
                self.write_snapshot()
            self._append_command(False, saved, removed, self._pop_unjournaled_heartbeats())
            if sync:
                self._sync_journal()
            for instance in removed:
                self._apply_change(instance.TYPE_TAG, instance.id, None)
            for instance in saved:
                self._apply_change(instance.TYPE_TAG, instance.id, instance)

    def advance_consumer(self, consumer_id: str, transform: Callable[[Consumer], Consumer]) -> None:
        """Move a consumer's positions with `transform`, without blocking. Listeners are not called.

        A later command journals the result, at the latest in `sync`. A crash or a concurrent `save` may undo it, which
        is safe because a log is trimmed only under `lock`, and after `sync`.
        """
        with self._memory_lock:
            if (consumer := self.consumers.get(consumer_id)) and (advanced := transform(consumer)) is not consumer:
                self.consumers[consumer_id] = advanced
                self._unjournaled_consumer_ids[consumer_id] = None

    def suspend_trimming(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager within which the journal is not trimmed."""
        return self._journal.suspend_trimming()

    def sync(self) -> None:
        """Make all changes durable. Raises `TemporaryError` (`disk_error`) if that fails."""
        with self.lock:
            if self._needs_snapshot:
                self.write_snapshot()
            self._journal_advances(None)
            self._sync_journal()

    def run_maintenance(self) -> None:
        """Journal the current uptime, or write a snapshot if the journal is long or the last snapshot is old."""
        with self.lock:
            is_journal_long = self._journal.size > 2 * self._last_snapshot_bytes + _SNAPSHOT_THRESHOLD_BYTES
            if is_journal_long or self._snapshot_timer.is_due:
                self.write_snapshot()
            elif any(self._instances_by_type.values()):
                self._journal_advances(_MAX_ADVANCES_PER_RUN)
                self.save(sync=False)

    def write_snapshot(self) -> None:
        """Write all instances to a new segment, and trim the earlier segments."""
        with self.lock:
            instances: list[Instance] = [*self.producers.values(), *self.consumers.values(), *self.cleanups.values()]
            heartbeats = {
                instance.id: self._last_heartbeats[instance.id]
                for instance in instances
                if instance.id in self._last_heartbeats
            }
            with self._detect_rollback():
                self._journal.roll()
                snapshot_record = self._journal.end
                self._append_command(True, instances, (), heartbeats)
                self._journal.sync()
            self._needs_snapshot = False
            self._journal.trim(snapshot_record)
            self._last_snapshot_bytes = self._journal.size
            self._snapshot_timer.start(_SNAPSHOT_PERIOD_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(TemporaryError, OSError):
            self.save(sync=False)
            self.sync()
        self._journal.close()

    def _sync_journal(self) -> None:
        try:
            self._journal.sync()
        except TemporaryError:
            self._needs_snapshot = True
            raise

    def _journal_advances(self, max_count: int | None) -> None:
        """Journal up to `max_count` of the consumers that `advance_consumer` has changed, oldest change first."""
        with self._memory_lock:
            consumer_ids = list(islice(self._unjournaled_consumer_ids, max_count))
            for consumer_id in consumer_ids:
                del self._unjournaled_consumer_ids[consumer_id]
        if consumers := list(filter(None, map(self.consumers.get, consumer_ids))):
            try:
                self._append_command(False, consumers, (), {})
            except TemporaryError:
                self._needs_snapshot = True
                raise

    @contextlib.contextmanager
    def _detect_rollback(self) -> Iterator[None]:
        """Require a snapshot if a failed sync within the block discards journal records."""
        previous_end = self._journal.end
        try:
            yield
        finally:
            self._needs_snapshot |= self._journal.end < previous_end

    def _pop_unjournaled_heartbeats(self) -> dict[str, float]:
        ids = [self._unjournaled_heartbeat_ids.pop() for _ in range(len(self._unjournaled_heartbeat_ids))]
        return {
            instance_id: self._last_heartbeats[instance_id]
            for instance_id in ids
            if instance_id in self._last_heartbeats
        }

    def _append_command(
        self, is_snapshot: bool, saved: Iterable[Instance], removed: Iterable[Instance], heartbeats: dict[str, float]
    ) -> None:
        saved_entries = [(instance.TYPE_TAG, to_dict(instance)) for instance in saved]
        removed_entries = [(instance.TYPE_TAG, instance.id) for instance in removed]
        command = [VERSION, self.get_uptime(), is_snapshot, saved_entries, removed_entries, heartbeats]
        self._journal.append(wire.pack(command), self._journal.end)

    def _apply_change(self, type_tag: str, instance_id: str, after: Instance | None) -> None:
        instances = self._instances_by_type[type_tag]
        with self._memory_lock:
            before = instances.get(instance_id)
            if after is None:
                instances.pop(instance_id, None)
            else:
                instances[instance_id] = after
        if after is None:
            self._last_heartbeats.pop(instance_id, None)
            if isinstance(before, Producer | Consumer) and before.name is not None:
                self._ids_by_name.pop((type_tag, before.owner, before.name), None)
        elif isinstance(after, Producer | Consumer) and after.name is not None:
            self._ids_by_name[type_tag, after.owner, after.name] = instance_id
        for listener in self._listeners:
            listener(before, after)

    def _replay_journal(self) -> float:
        """Restore the instances, and return the last journaled uptime."""
        uptime, is_complete = 0.0, self._journal.first == 0
        for command in self._read_commands():
            uptime, is_snapshot, saved, removed, heartbeats = command
            if is_snapshot:  # A crash before the trim leaves older commands ahead of a snapshot.
                self._ids_by_name, self._last_heartbeats, is_complete = {}, {}, True
                for instances in self._instances_by_type.values():
                    instances.clear()
            self._last_heartbeats |= heartbeats
            for type_tag, instance_id in removed:
                self._apply_change(type_tag, instance_id, None)
            for type_tag, fields in saved:
                instance = decode_instance(type_tag, fields)
                self._apply_change(type_tag, instance.id, instance)
        if not is_complete:
            reason = f"the journal starts with no snapshot: its oldest files are missing; {CORRUPTION_ADVICE}"
            raise PermanentError(ErrorCode.LOG_DAMAGED, reason)
        return uptime

    def _read_commands(self) -> Iterator[list[Any]]:
        record_number = self._journal.first
        while records := self._journal.read(record_number, _SNAPSHOT_THRESHOLD_BYTES):
            yield from map(decode_command, records)
            record_number += len(records)


def decode_command(record: Record) -> list[Any]:
    """Return the command without its version. Raises `PermanentError` (`newer_format`) for a later version."""
    version, *command = wire.unpack(record.payload)
    if version > VERSION:
        raise PermanentError(ErrorCode.NEWER_FORMAT, f"the journal was written by a newer R-GMA (format {version})")
    return list(command)


def encode_empty_command(uptime: float, is_snapshot: bool) -> bytes:
    return wire.pack([VERSION, uptime, is_snapshot, [], [], {}])
