"""The error of a table whose log is corrupt, and the placeholder for a log that cannot be opened."""

from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.log import CORRUPTION_ADVICE


class QuarantineError(TemporaryError):
    """Temporary, so that publishers keep their tuples and retry after the repair."""


def describe_quarantine(table_name: str, corruption: PermanentError) -> str:
    return (
        f"table {table_name} is quarantined: {corruption.reason.removesuffix(f'; {CORRUPTION_ADVICE}')}. "
        "Stop the servlet and run `rgma check --repair`, or restore a backup"
    )


class UnopenedLog:
    """A `Log` whose identity and end are unknown. Reading them raises, so no cursor is compared with a guess."""

    # No record counts as trimmed.
    first = size = 0
    is_sync_slow = False

    def __init__(self, quarantine_reason: str) -> None:
        self._quarantine_reason = quarantine_reason

    def __getattr__(self, name: str) -> NoReturn:
        raise QuarantineError(ErrorCode.TABLE_QUARANTINED, self._quarantine_reason)

    def suspend_trimming(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        """Do nothing: no file is open."""
