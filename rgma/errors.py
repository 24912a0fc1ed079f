"""The exception hierarchy, and its wire format."""

from datetime import date, time
from typing import Any

from rgma.error_codes import ErrorCode


class RGMAError(Exception):
    """Base class of all R-GMA errors.

    Attributes:
    - `code`: a stable identifier, such as `unknown_table`. docs/reference/errors.md lists the codes.
    - `reason`: a description for humans.
    - `row`, `column`: the zero-based row index and the column name of an invalid value, or None.
    - `cursor`: the position after the tuple on which a continuous query failed, or None.
    """

    def __init__(
        self,
        code: str,
        reason: str,
        *,
        row: int | None = None,
        column: str | None = None,
        cursor: str | None = None,
    ) -> None:
        self.code = str(code)  # A plain string, whether it is an `ErrorCode` or was received from a servlet.
        super().__init__(self.code, reason)
        self.reason = reason
        self.row = row
        self.column = column
        self.cursor = cursor

    @property
    def message(self) -> str:
        """`reason`, prefixed with the row and column if they are set."""
        coordinates = (("row", self.row), ("column", self.column))
        location = ", ".join(f"{label} {value}" for label, value in coordinates if value is not None)
        return f"{location}: {self.reason}" if location else self.reason

    @property
    def http_status(self) -> int:
        """The status with which a servlet reports this error."""
        if isinstance(self, TemporaryError):
            return 503
        return ErrorCode(self.code).http_status if self.code in ErrorCode else 400

    def __str__(self) -> str:
        return self.message

    def to_wire(self) -> dict[str, Any]:
        """Return the fields of the `error` object in an HTTP response."""
        names = ("code", "message", "reason", "row", "column", "cursor")
        fields = {name: _escape_surrogates(value) for name in names if (value := getattr(self, name)) is not None}
        return fields | {"temporary": isinstance(self, TemporaryError)}


class TemporaryError(RGMAError):
    """A retry may succeed. The library raises it only after retrying for `retry_for`.

    From an insert, the outcome is unknown: repeat the insert with `key=error.key` to store the rows exactly once.
    """

    key: str | None = None


class PermanentError(RGMAError):
    """The same request would fail again. From an insert, it means that nothing was stored."""


class GapError(PermanentError):
    """Tuples that a consumer has not read are no longer in the log. The code is `gap`."""


def _escape_surrogates(value: object) -> object:
    """Escape lone surrogates in a string, because JSON cannot encode them and a terminal cannot print them."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def format_value(value: object) -> str:
    """Format any value for an error message, in at most 60 characters."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a dict"
    text = value.isoformat() if isinstance(value, date | time) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def from_wire(fields: dict[str, Any]) -> RGMAError:
    """Build the exception for the `error` object of an HTTP response."""
    error_class = (
        TemporaryError if fields["temporary"] else GapError if fields["code"] == ErrorCode.GAP else PermanentError
    )
    location = {name: fields.get(name) for name in ("row", "column", "cursor")}
    return error_class(fields["code"], fields["reason"], **location)
