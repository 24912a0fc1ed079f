"""Runs the servlet's schedules on APScheduler, and keeps them on the monotonic clock.

APScheduler stores due times as wall-clock times. Whenever the wall clock has moved relative to the monotonic clock,
`Scheduler` shifts every due time by the same amount, so a step in either direction changes no remaining delay.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from apscheduler.executors.base import BaseExecutor
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.base import BaseScheduler
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from rgma_servlet.common.clock import Clock

# APScheduler warns at each due time while the previous run is in progress, which is normal for a slow job.
_apscheduler_log = logging.getLogger("apscheduler.scheduler")
_apscheduler_log.setLevel(logging.ERROR)

# A smaller change of the clock offset is noise: the two clocks cannot be read at the same instant.
_MIN_CLOCK_STEP_SECONDS = 0.01
# Bounds the delay that a clock step can cause if it occurs while APScheduler computes its timeout.
_MAX_WAIT_SECONDS = 1.0

type Cancel = Callable[[], None]


class _CoalescingTrigger(IntervalTrigger):  # type: ignore[misc]
    """Skips directly to the first fire time after `now`. `IntervalTrigger` would enumerate every missed one."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        interval: timedelta = self.interval
        if previous_fire_time is None:
            return now
        return previous_fire_time + interval * ((now - previous_fire_time) // interval + 1)


class _InlineExecutor(BaseExecutor):  # type: ignore[misc]
    """Calls a job on the dispatching thread. Unlike `DebugExecutor`, it retains no entry for each past job."""

    def submit_job(self, job: Any, run_times: list[datetime]) -> None:
        self._do_submit_job(job, run_times)

    def _do_submit_job(self, job: Any, _run_times: list[datetime]) -> None:
        job.func()


class _ExternallyDrivenScheduler(BaseScheduler):  # type: ignore[misc]
    """An APScheduler scheduler without a thread. `wakeup_event` is set when its next due time may have changed."""

    def __init__(self) -> None:
        self.wakeup_event = threading.Event()
        # Without a grace time, a run happens however late it is.
        job_defaults = {"misfire_grace_time": None, "coalesce": True, "max_instances": 1}
        super().__init__(
            timezone=UTC, logger=_apscheduler_log, job_defaults=job_defaults, executors={"default": _InlineExecutor()}
        )

    def process_jobs(self) -> float | None:
        wait_seconds: float | None = self._process_jobs()
        return wait_seconds

    def wakeup(self) -> None:
        self.wakeup_event.set()

    def shutdown(self, wait: bool = True) -> None:
        super().shutdown(wait)


class Scheduler:
    """Calls functions after a delay or at an interval, both in seconds of `clock.monotonic()`.

    A late call still happens, once for all the due times that were missed. Each method that adds a schedule returns
    the function that cancels it.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Guards `_clock_offset` and the due times, which must change together.
        self._lock = threading.Lock()
        self._clock_offset = self._measure_clock_offset()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_loop, name="scheduler", daemon=True)
        self._apscheduler = _ExternallyDrivenScheduler()
        self._apscheduler.start()

    def call_after(self, delay: float, callback: Callable[[], None]) -> Cancel:
        """Call `callback` once. It runs under the scheduler's lock, so it must not block or use the scheduler."""
        return self._add_job(callback, delay, DateTrigger(timezone=UTC))

    def call_every(self, interval: float, callback: Callable[[], None], first_delay: float) -> Cancel:
        """Call `callback` repeatedly, under the same conditions as `call_after`."""
        return self._add_job(callback, first_delay, _CoalescingTrigger(seconds=interval, timezone=UTC))

    def repeat_in_thread(self, interval: float, task: Callable[[], None], name: str) -> Cancel:
        """Run `task` on its own thread, so that it may block: now, and then `interval` after the end of each run.

        `name` must be unique. Cancelling waits for the run in progress.
        """

        def run_and_reschedule() -> None:
            task()
            # At a fixed rate, a slow task would run almost continuously, and compete with inserts and queries.
            with self._lock, suppress(JobLookupError):  # It was cancelled during this run.
                self._apscheduler.modify_job(name, next_run_time=self._compute_wall_time(interval))

        executor = ThreadPoolExecutor(1, {"thread_name_prefix": name})
        self._apscheduler.add_executor(executor, name)
        remove_job = self._add_job(run_and_reschedule, 0, _CoalescingTrigger(seconds=interval, timezone=UTC), name)

        def cancel() -> None:
            remove_job()
            self._apscheduler.remove_executor(name)

        return cancel

    def dispatch_due_calls(self) -> float:
        """Dispatch the calls that are due now, and return the seconds to wait before the next check."""
        with self._lock:
            self._compensate_clock_step()
            wait_seconds = self._apscheduler.process_jobs()
        return _MAX_WAIT_SECONDS if wait_seconds is None else min(wait_seconds, _MAX_WAIT_SECONDS)

    def start(self) -> None:
        """Start the thread that dispatches calls. Until then, only `dispatch_due_calls` does."""
        self._thread.start()

    def close(self) -> None:
        self._is_stopping = True
        self._apscheduler.wakeup()
        if self._thread.is_alive():
            self._thread.join()

    def _run_loop(self) -> None:
        while True:
            self._apscheduler.wakeup_event.clear()
            if self._is_stopping:
                return
            self._apscheduler.wakeup_event.wait(self.dispatch_due_calls())

    def _add_job(self, function: Callable[[], None], delay: float, trigger: Any, name: str | None = None) -> Cancel:
        """`name` is the id of the job and of its executor. Without one, the job runs on the dispatching thread."""
        with self._lock:
            job = self._apscheduler.add_job(
                function, trigger, id=name, next_run_time=self._compute_wall_time(delay), executor=name or "default"
            )

        def remove_job() -> None:
            with self._lock, suppress(JobLookupError):  # APScheduler removes a job after its last run.
                job.remove()

        return remove_job

    def _measure_clock_offset(self) -> float:
        # In this order, a pause between the two readings can make a call late but never early.
        monotonic_time = self._clock.monotonic()
        return datetime.now(UTC).timestamp() - monotonic_time

    def _compute_wall_time(self, delay: float) -> datetime:
        return datetime.fromtimestamp(self._clock.monotonic() + self._clock_offset + delay, UTC)

    def _compensate_clock_step(self) -> None:
        clock_offset = self._measure_clock_offset()
        step_seconds = clock_offset - self._clock_offset
        if abs(step_seconds) < _MIN_CLOCK_STEP_SECONDS:
            return
        self._clock_offset = clock_offset
        for job in self._apscheduler.get_jobs():
            due_time = job.next_run_time + timedelta(seconds=step_seconds)
            if isinstance(job.trigger, IntervalTrigger):
                # If the step occurred during the last dispatch, this due time already includes it.
                due_time = min(due_time, self._compute_wall_time(job.trigger.interval_length))
            job.modify(next_run_time=due_time)


class Timer:
    """A flag that the scheduler sets after a delay, for work that its owner must do on its own thread or lock.

    The flag stays set until the next `start`, so work that fails or is paused remains due. It is not thread-safe.
    """

    def __init__(self, scheduler: Scheduler, delay: float | None = None) -> None:
        """Start the timer at once if `delay` is given."""
        self._scheduler = scheduler
        self._is_due = False
        self._cancel_call: Cancel | None = None
        if delay is not None:
            self.start(delay)

    @property
    def is_due(self) -> bool:
        # The scheduler's thread may be behind, and a flush must include all the work that is due when it is called.
        self._scheduler.dispatch_due_calls()
        return self._is_due

    def start(self, delay: float) -> None:
        """Clear the flag, and set it after `delay` seconds."""
        self.cancel()
        self._cancel_call = self._scheduler.call_after(delay, self._set_due)

    def cancel(self) -> None:
        if self._cancel_call:
            self._cancel_call()
        self._cancel_call, self._is_due = None, False

    def _set_due(self) -> None:
        self._is_due = True
