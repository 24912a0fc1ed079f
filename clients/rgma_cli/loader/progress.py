"""A progress bar on standard error, displayed only on a terminal and after a short delay."""

import sys
import time

from rich import progress
from rich.console import Console

_DISPLAY_DELAY_SECONDS = 0.5


class ProgressBar:
    def __init__(self) -> None:
        self._display_time = time.monotonic() + _DISPLAY_DELAY_SECONDS
        self._bar = progress.Progress(
            "{task.description}",
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            "{task.fields[rows]:,} rows",
            console=Console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task("", total=None, rows=0)

    def update(self, phase: str, row_count: int, fraction: float | None) -> None:
        if sys.stderr.isatty() and time.monotonic() > self._display_time:
            # At 1 the task would be marked finished, and would stay so in the next phase.
            total, completed = (None, 0.0) if fraction is None else (1, min(fraction, 0.999))
            self._bar.update(self._task, description=phase, rows=row_count, total=total, completed=completed)
            self._bar.start()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
