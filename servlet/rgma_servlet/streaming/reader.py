"""The interface that the local and the distributed stream reader implement."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rgma_servlet.api_types import PopRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.tables import Table
from rgma_servlet.query.frames import Frame
from rgma_servlet.sessions.instances import Consumer
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.streaming.waiters import FrameEncoder


class ReadContext(NamedTuple):
    """The HTTP request for which frames are read."""

    principal: Principal
    # Raises if the request's token has expired or been revoked.
    check_token: Callable[[], None]
    # Called on the thread that produces a frame with rows, so that the event loop finds it encoded.
    encode_frame: FrameEncoder


class StreamReader(Protocol):
    def attach_consumer(self, principal: Principal, consumer: Consumer) -> None:
        """Make each reachable source site retain its log for a consumer that has just been opened. It blocks."""

    def find_source_sites(self, table: Table, query: ContinuousQuery) -> set[str]:
        """Return the ids of the sites from which `query` reads `table`."""

    async def read_frame(
        self, context: ReadContext, consumer_id: str, request: PopRequest, should_stop_waiting: Callable[[], bool]
    ) -> Frame:
        """Return the consumer's next frame, which is empty if no row matches within `request.wait` seconds.

        A wait on the local log ends early if `should_stop_waiting` returns True after a wake-up.
        """
