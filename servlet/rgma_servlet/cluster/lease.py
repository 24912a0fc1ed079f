"""Leader election: the active servlet renews a lease by appending to a stream. A standby takes over an expired lease.

Each servlet uses only its own monotonic clock. The lease is valid for less than `takeover_after` from when a renewal
was sent, and a standby waits for `takeover_after` from when it first read that renewal, so the terms never overlap.
"""

import json
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma_servlet.cluster.jetstream import JetStream, SequenceConflictError, Stream

log = logging.getLogger(__name__)

_RENEWALS_PER_PERIOD = 10
# Allows for drift between two servlets' clocks.
_VALID_PERIOD_FRACTION = 0.9
# A servlet that cannot renew for this long restarts, in case the stream has lost the preceding message.
_RENEWAL_TIMEOUT_SECONDS = 60.0


def create_deposed_error() -> TemporaryError:
    return TemporaryError(ErrorCode.STANDBY, "another servlet has taken over this site")


class _LeaseRecord(NamedTuple):
    term: int
    # None after a release.
    owner_id: str | None


class Lease:
    """The right to be a site's active servlet. `period` is the setting `takeover_after`, in seconds."""

    def __init__(self, jetstream: JetStream, site_id: str, period: float) -> None:
        self._stream = Stream(jetstream, f"rgma.{site_id}.lease")
        self._stream.ensure_exists(max_message_count=64)
        self._period = period
        self._owner_id = secrets.token_hex(8)
        self.term = 0
        # Whether a renewal by another servlet has been observed.
        self.is_contested = False
        # The sequence number of the latest lease record, and the monotonic time at which it was first read.
        self._sequence, self._first_read_at = -1, math.inf
        self._renewed_at = -math.inf
        self._renewal_condition = threading.Condition()
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def has_been_read(self) -> bool:
        return self._sequence >= 0

    def try_acquire(self, previous_term: int) -> bool:
        """Acquire a released or expired lease, with a term above `previous_term`. Return whether that succeeded.

        Call it repeatedly: expiry is measured from the first call that read the latest renewal.
        """
        try:
            sequence, data = self._stream.read_last(retry_timeout=0)
        except TemporaryError:
            self._first_read_at = math.inf  # The owner could not renew the lease either.
            raise
        record, now = _LeaseRecord(*json.loads(data)) if data else _LeaseRecord(0, None), time.monotonic()
        self.is_contested |= 0 <= self._sequence != sequence
        self._first_read_at = min(self._first_read_at, now) if sequence == self._sequence else now
        self._sequence = sequence
        if record.owner_id not in (None, self._owner_id) and now < self._first_read_at + self._period:
            return False
        self.term = max(record.term, previous_term) + 1
        try:
            self._append_record(self._owner_id, now)
        except SequenceConflictError:
            return False
        return True

    def start_renewal(self, on_lost: Callable[[], None]) -> None:
        """Renew the lease on a background thread, which calls `on_lost` if the lease is lost."""
        self._thread = threading.Thread(target=self._run_renewal, args=[on_lost], name="lease", daemon=True)
        self._thread.start()

    def is_held(self, timeout: float = 0) -> bool:
        """Return whether the lease is valid, after waiting up to `timeout` seconds for a renewal."""
        if self._is_valid() or not timeout:
            return self._is_valid()
        with self._renewal_condition:
            return self._renewal_condition.wait_for(self._is_valid, timeout)

    def release(self) -> None:
        """Stop renewing and release the lease, so that a standby need not wait for it to expire."""
        self._stop_event.set()
        if self._thread:
            self._thread.join()
            with suppress(TemporaryError, SequenceConflictError):
                self._append_record(None, -math.inf)

    def delete(self) -> None:
        self._stream.delete()

    def _is_valid(self) -> bool:
        return time.monotonic() < self._renewed_at + self._period * _VALID_PERIOD_FRACTION

    def _append_record(self, owner_id: str | None, sent_at: float) -> None:
        self._stream.append(self._sequence + 1, json.dumps(_LeaseRecord(self.term, owner_id)).encode(), retry_timeout=0)
        self._sequence += 1
        with self._renewal_condition:
            self._renewed_at = sent_at
            self._renewal_condition.notify_all()

    def _run_renewal(self, on_lost: Callable[[], None]) -> None:
        try:
            self._renew_until_released()
        except SequenceConflictError:
            pass
        except Exception as error:  # Otherwise the servlet would be neither active nor a standby.
            log.error("abandoning the site's lease: %s", error, exc_info=not isinstance(error, RGMAError))
        else:
            return
        self._renewed_at = -math.inf
        on_lost()

    def _renew_until_released(self) -> None:
        sent_at = failure = None
        while not self._stop_event.wait(self._period / _RENEWALS_PER_PERIOD if self._is_valid() else 0.05):
            # An in-doubt renewal may have been stored by its first attempt, so its validity starts then.
            sent_at = sent_at or time.monotonic()
            try:
                self._append_record(self._owner_id, sent_at)
                sent_at = failure = None
            except TemporaryError as error:
                if sent_at and time.monotonic() > sent_at + _RENEWAL_TIMEOUT_SECONDS:
                    raise
                if failure is None:
                    log.warning("cannot renew the site's lease: %s", failure := error)
