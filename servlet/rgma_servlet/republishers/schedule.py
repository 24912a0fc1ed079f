"""An archiver's schedules, which continue across a restart because its state has the time of each last run."""

from rgma_servlet.common.scheduler import Scheduler, Timer


class PersistentSchedule:
    """Makes work due one interval after its last committed run."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._timer = Timer(scheduler)
        self._timer_parameters: tuple[float, int] | None = None

    def is_due(self, interval: float, last_run_time: int, now: int) -> bool:
        """Return whether `interval` seconds have passed since `last_run_time`. Times are in epoch microseconds.

        The timer restarts after a run and after a change of `interval`; only then does the wall clock matter.
        """
        if (interval, last_run_time) != self._timer_parameters:
            self._timer_parameters = interval, last_run_time
            elapsed_seconds = (now - last_run_time) / 1e6
            # A last run in the future means that the wall clock has stepped back, so its age is unknown.
            self._timer.start(interval - elapsed_seconds if elapsed_seconds >= 0 else 0)
        return self._timer.is_due

    def cancel(self) -> None:
        self._timer_parameters = None
        self._timer.cancel()
