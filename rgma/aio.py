"""The R-GMA client for asyncio. It has the names of `rgma`, and its methods are awaited. Start with `connect`."""

from collections.abc import Sequence

from rgma.consumer import AsyncConsumer
from rgma.durations import Duration
from rgma.errors import GapError, PermanentError, RGMAError, TemporaryError
from rgma.grid import AsyncGrid, PathName, create_transport
from rgma.producer import AsyncProducer, Rejection
from rgma.republishers import AsyncArchiver, AsyncRollup, AsyncWatch
from rgma.result import AsyncResult
from rgma.runtime.event_loop import AsyncioRuntime
from rgma.submissions import AsyncSubmission

__all__ = [
    "Archiver",
    "Consumer",
    "GapError",
    "Grid",
    "PermanentError",
    "Producer",
    "RGMAError",
    "Rejection",
    "Result",
    "Rollup",
    "Submission",
    "TemporaryError",
    "Watch",
    "connect",
]

Archiver = AsyncArchiver
Consumer = AsyncConsumer
Grid = AsyncGrid
Producer = AsyncProducer
Result = AsyncResult
Rollup = AsyncRollup
Submission = AsyncSubmission
Watch = AsyncWatch


def connect(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    token_file: PathName | None = None,
    ca_file: PathName | None = None,
    retry_for: Duration | None = None,
) -> Grid:
    """Return a connection to the grid, for the tasks of one event loop. Nothing is sent until the first call.

    Use it in `async with`, or await its `close`. The parameters and the errors are those of `rgma.connect`.
    """
    return Grid(create_transport(AsyncioRuntime(), url, token, token_file, ca_file, retry_for))
