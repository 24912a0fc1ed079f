"""Purges the idempotency records that no retry can need any more, and keeps the filter of the others current."""

from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.wal.deduplication import EMPTY_DIGEST, DeduplicationIndex

_RETENTION_MICROSECONDS = to_microseconds(7 * 86400)
# An agent's key is valid for at most 20 minutes of uptime: see `ingest.agents.retries`.
_AGENT_RETENTION_MICROSECONDS = to_microseconds(25 * 60)


class KeyExpiry:
    def __init__(self, deduplication_index: DeduplicationIndex, clock: Clock) -> None:
        self._deduplication_index = deduplication_index
        self._clock = clock
        self._start_time, self._monotonic_start_time = clock.now(), clock.monotonic()
        # The agents' records from before this time have been purged.
        self._purged_time = 0

    def purge_expired(self) -> None:
        now = self._clock.now()
        self._deduplication_index.purge_ranges(0, now - _RETENTION_MICROSECONDS)
        # Neither downtime nor a forward step of the wall clock counts towards the age of an agent's record.
        uptime = to_microseconds(self._clock.monotonic() - self._monotonic_start_time)
        if uptime > _AGENT_RETENTION_MICROSECONDS:
            cutoff_time = min(now, self._start_time + uptime) - _AGENT_RETENTION_MICROSECONDS
            self._deduplication_index.purge_ranges(self._purged_time, cutoff_time, EMPTY_DIGEST)
            self._purged_time = cutoff_time
        self._deduplication_index.load_filter()
