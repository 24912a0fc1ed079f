"""The servlet's wall clock and monotonic clock, in one object that tests can replace."""

import time


class Clock:
    def now(self) -> int:
        """Return the wall-clock time in microseconds since the Unix epoch. It can step in either direction."""
        return time.time_ns() // 1000

    # Returns the monotonic time in seconds, for measuring intervals.
    monotonic = staticmethod(time.monotonic)


def to_microseconds(seconds: float) -> int:
    return round(seconds * 1_000_000)
