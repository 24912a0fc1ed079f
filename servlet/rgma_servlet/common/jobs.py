"""Background jobs. Each has its own thread, so a slow job delays no other."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from rgma.codec import wire
from rgma.errors import RGMAError
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.scheduler import Cancel, Scheduler

log = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 0.5


class Job(ABC):
    """A named task that runs repeatedly, with the outcome of its last run. `period` is in seconds."""

    def __init__(self, name: str, task: Callable[[], None], period: float, clock: Clock) -> None:
        self.name = name
        self._task = task
        self._period = period
        self._clock = clock
        self.last_success: int | None = None
        self.error: str | None = None

    def run(self) -> None:
        """Run the task once and record the outcome. An exception is logged, unless it repeats the previous one."""
        try:
            self._task()
            if self.error is not None:
                log.info("job %s has recovered", self.name)
            self.last_success, self.error = self._clock.now(), None
        except Exception as error:
            if str(error) != self.error:
                log.error("job %s failed: %s", self.name, error, exc_info=not isinstance(error, RGMAError | OSError))
            self.error = str(error)

    def get_status(self) -> dict[str, Any]:
        return {"name": self.name, "last_success": self.last_success and wire.from_micros(self.last_success)}

    @abstractmethod
    def start(self) -> None:
        """Run the task in the background, first at once and then repeatedly."""

    @abstractmethod
    def stop(self) -> None:
        """Prevent further runs, and wait for the run in progress."""


class ScheduledJob(Job):
    """A job that the scheduler runs. The next run is `period` after the end of the last one."""

    def __init__(self, name: str, task: Callable[[], None], period: float, clock: Clock, scheduler: Scheduler) -> None:
        super().__init__(name, task, period, clock)
        self._scheduler = scheduler
        self._cancel_schedule: Cancel | None = None

    def start(self) -> None:
        self._cancel_schedule = self._scheduler.repeat_in_thread(self._period, self.run, self.name)

    def stop(self) -> None:
        if self._cancel_schedule:
            self._cancel_schedule()
            self._cancel_schedule = None


class WorkerJob(Job):
    """A job that runs in a loop. Between runs it waits for `min_delay`, and then for `wakeup_event` or `period`."""

    def __init__(
        self,
        name: str,
        task: Callable[[], None],
        period: float,
        clock: Clock,
        wakeup_event: threading.Event | None,
        min_delay: float = 0.0,
    ) -> None:
        super().__init__(name, task, period, clock)
        self._wakeup_event = wakeup_event or threading.Event()
        self._min_delay = min_delay
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wakeup_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run_loop(self) -> None:
        while True:
            self._wakeup_event.clear()
            if self._stopping.is_set():
                return
            self.run()
            if delay := self._min_delay if self.error is None else _RETRY_DELAY_SECONDS:
                self._stopping.wait(delay)
            self._wakeup_event.wait(self._period)
