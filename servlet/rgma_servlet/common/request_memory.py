"""Accounts for the memory that the current request takes once it is decoded.

A small body can expand to many values: a dictionary repeats them, and an omitted column becomes NULLs. Code that is
about to expand a request reserves the size first. Outside a request, reserving does nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

# A value takes 2 bytes of JSON or more, and 8 in a column, so no request with only explicit values exceeds this.
MAX_EXPANSION = 4
BYTES_PER_VALUE = 8
# Sizes up to this are not accounted for.
MAX_UNRESERVED_BYTES = 4 << 20


class RequestMemory:
    """`acquire(size)` waits until the servlet has that much memory for this request, or raises `busy`."""

    def __init__(self, max_request_size: int, acquire: Callable[[int], None]) -> None:
        self.max_request_size = max_request_size
        self._acquire = acquire
        self._size_by_table: dict[str, int] = {}
        self._total_table_size = 0

    def reserve_total(self, size: int) -> None:
        if size <= MAX_UNRESERVED_BYTES:
            return
        if size > MAX_EXPANSION * self.max_request_size:
            raise PermanentError(
                ErrorCode.TOO_LARGE,
                f"the request expands to {size:,} bytes or more in memory, counting repeated values and NULLs; the "
                f"limit is {MAX_EXPANSION} times max_request_size ({self.max_request_size:,}); send smaller vectors",
            )
        self._acquire(size)

    def reserve_for_table(self, table_name: str, size: int) -> None:
        growth = size - self._size_by_table.get(table_name, 0)
        if growth > 0:
            self._size_by_table[table_name] = size
            self._total_table_size += growth
            self.reserve_total(self._total_table_size)


CURRENT_REQUEST: ContextVar[RequestMemory | None] = ContextVar("request_memory", default=None)


def reserve_memory(size: int) -> None:
    """Reserve `size` bytes in total, not in addition to earlier calls. Raises `too_large` or `busy`."""
    if memory := CURRENT_REQUEST.get():
        memory.reserve_total(size)


def reserve_table_memory(table_name: str, size: int) -> None:
    """As `reserve_memory`, for one table's vector. The sizes of different tables add up."""
    if memory := CURRENT_REQUEST.get():
        memory.reserve_for_table(table_name, size)
