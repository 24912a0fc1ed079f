"""Expires the producers and consumers that send no heartbeat, and later removes the unnamed ones."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import TypeGuard

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.sessions.instances import CLOSED, EXPIRED, Consumer, Instance, Producer
from rgma_servlet.sessions.tracker import SessionTracker

# How long an unnamed instance is retained after its termination interval. A named one is retained indefinitely.
_UNNAMED_RETENTION_SECONDS = 7 * 86400.0
# A token producer that was active for this many seconds serves a periodic publisher, such as an agent.
_MIN_PERIODIC_SECONDS = 3600.0
_CONNECTION_TOKEN_PREFIX = "connection:"


def get_token_producer_name(owner: str) -> str:
    """Return the name of `owner`'s token producer, which serves the inserts that name no producer."""
    return f"token:{owner}"


def create_connection_session_token() -> str:
    """Return a session token that marks an unnamed consumer as ending with its HTTP connection."""
    return _CONNECTION_TOKEN_PREFIX + secrets.token_hex(8)


def ends_with_connection(consumer: Consumer) -> bool:
    return consumer.name is None and consumer.session_token.startswith(_CONNECTION_TOKEN_PREFIX)


def _is_token_producer(instance: Instance | None) -> TypeGuard[Producer]:
    return isinstance(instance, Producer) and instance.name == get_token_producer_name(instance.owner)


def _has_ended(instance: Producer | Consumer) -> bool:
    return instance.state in (CLOSED, EXPIRED)


class ExpiryService:
    """Scans the instances only when one may be due, because a week of grid jobs leaves many producers."""

    def __init__(self, tracker: SessionTracker) -> None:
        self._tracker = tracker
        # In seconds of uptime, and guarded by the tracker's lock. A heartbeat can only make it earlier than necessary.
        self._next_deadline = 0.0
        # Their connections ended with the previous process, which was killed before it could close them.
        self._orphaned_consumer_ids = [
            consumer.id for consumer in tracker.consumers.values() if ends_with_connection(consumer)
        ]
        tracker.add_listener(self._on_instance_change)

    def run(self) -> None:
        """Expire or remove the instances that are due."""
        tracker = self._tracker
        if tracker.get_uptime() < self._next_deadline:
            return
        with tracker.lock:
            now = tracker.get_uptime()
            self._remove_orphaned_consumers()
            self._update_token_producers()
            instances: list[Producer | Consumer] = [*tracker.producers.values(), *tracker.consumers.values()]
            remaining_times = list(map(self._get_remaining_seconds, instances))
            expired_instances, removed_instances = [], []
            for instance in compress(instances, (seconds < 0 for seconds in remaining_times)):
                if self._get_retention_seconds(instance) < 0:
                    removed_instances.append(instance)
                else:
                    expired_instances.append(self._expire_instance(instance))
            if expired_instances or removed_instances:
                tracker.save(*expired_instances, removed=removed_instances)
            self._next_deadline = now + min(remaining_times, default=math.inf)

    def _expire_instance(self, instance: Producer | Consumer) -> Producer | Consumer:
        expired = replace(instance, state=EXPIRED)
        return self._update_activity(expired) if _is_token_producer(expired) else expired

    def _remove_orphaned_consumers(self) -> None:
        if orphans := list(filter(None, map(self._tracker.consumers.get, self._orphaned_consumer_ids))):
            self._tracker.save(removed=orphans)
        self._orphaned_consumer_ids = []

    def _update_token_producers(self) -> None:
        producers = filter(_is_token_producer, self._tracker.producers.values())
        if changed := [after for before in producers if (after := self._update_activity(before)) != before]:
            self._tracker.save(*changed)

    def _update_activity(self, producer: Producer) -> Producer:
        """Return `producer` with its `active_since` and `state` updated.

        No client closes a token producer, so its timeout closes it, unless it served a periodic publisher.
        """
        last_request = self._tracker.get_uptime() - self._tracker.get_idle_seconds(producer.id)
        active_since = last_request if producer.active_since is None else producer.active_since
        has_timed_out = producer.state == EXPIRED or self._get_remaining_seconds(producer) < 0
        if producer.state == CLOSED or (has_timed_out and last_request - active_since < _MIN_PERIODIC_SECONDS):
            return replace(producer, state=CLOSED, active_since=None)
        return replace(producer, active_since=active_since)

    def _on_instance_change(self, before: Instance | None, after: Instance | None) -> None:
        if _is_token_producer(after) and not (isinstance(before, Producer) and before.state == after.state):
            self._next_deadline = 0.0  # The next run sets or clears `active_since`.
        elif isinstance(after, Producer | Consumer):
            deadline = self._tracker.get_uptime() + self._get_remaining_seconds(after)
            self._next_deadline = min(self._next_deadline, deadline)

    def _get_remaining_seconds(self, instance: Producer | Consumer) -> float:
        """Return the seconds until `instance` expires or, if it has already ended, until it is removed."""
        if _has_ended(instance):
            return self._get_retention_seconds(instance)
        return instance.termination_interval - self._tracker.get_idle_seconds(instance.id)

    def _get_retention_seconds(self, instance: Producer | Consumer) -> float:
        if instance.name is not None:
            return math.inf
        return instance.termination_interval + _UNNAMED_RETENTION_SECONDS - self._tracker.get_idle_seconds(instance.id)


def enforce_instance_limit(
    tracker: SessionTracker, instances: Mapping[str, Producer | Consumer], limit: int, setting_name: str
) -> None:
    """Ensure that one more instance fits in `instances`, whose size the setting `setting_name` limits to `limit`.

    At the limit, evict unnamed instances that have ended, longest idle first. Raises `busy` if there are too few.
    """
    if len(instances) < limit:
        return
    evictable = [instance for instance in instances.values() if instance.name is None and _has_ended(instance)]
    if len(instances) - len(evictable) >= limit:
        reason = f"the limit {setting_name} ({limit:,}) is reached by open or named instances"
        raise TemporaryError(ErrorCode.BUSY, reason)
    evictable.sort(key=lambda instance: -tracker.get_idle_seconds(instance.id))
    # An extra 1% is evicted, so that the following calls need no scan.
    tracker.save(removed=evictable[: len(instances) - limit + 1 + limit // 100])
