"""The alarm state machine of one key of a watch."""

from dataclasses import dataclass

from rgma_servlet.model.republishers import ENTER, LEAVE, STALE


@dataclass(slots=True)
class AlarmState:
    # The time since which the key has matched continuously, in microseconds.
    matching_since: int | None = None
    # The last event if it is ENTER or STALE, otherwise None.
    status: str | None = None

    def try_enter(self, time: int, hold_micros: int) -> bool:
        """Change to ENTER if the key has matched for `hold_micros` at `time`. Return whether it changed."""
        if self.matching_since is None or self.status is not None or time - self.matching_since < hold_micros:
            return False
        self.status = ENTER
        return True

    def process_tuple(self, is_match: bool, time: int, hold_micros: int) -> str | None:
        """Return the event that a tuple arriving at `time` causes, if any. After STALE, the hold timer restarts."""
        previous_status = self.status
        if not is_match or previous_status == STALE:
            self.matching_since, self.status = None, None
        if is_match and self.matching_since is None:
            self.matching_since = time
        if self.try_enter(time, hold_micros):
            return ENTER
        return LEAVE if previous_status and self.status is None else None
