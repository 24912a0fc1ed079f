"""Client handles of republishers: archivers, roll-ups and watches. The republishers run in the servlet."""

import logging
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Self

from rgma.durations import Duration
from rgma.runtime.adapters import BlockingWrapper, make_blocking
from rgma.transport.client import Transport, build_path

log = logging.getLogger("rgma")

# Some requests wait for long work in the servlet, such as the initial copy of history.
_REQUEST_TIMEOUT_SECONDS = 3600.0


class AsyncRepublisher:
    """The operations that all republishers share."""

    collection_name: ClassVar[str]

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport = transport
        self.name = name
        # The warnings returned at creation, such as that a store or a site is unreachable.
        self.warnings: list[str] = []

    @classmethod
    async def open(cls, transport: Transport, name: str, definition: dict[str, object]) -> Self:
        """Create the republisher `name` from `definition`, or attach to it. Returns once it has processed history."""
        republisher = cls(transport, name)
        republisher.warnings = (await republisher._send_request("PUT", **definition)).get("warnings", [])
        for warning in republisher.warnings:
            log.warning("warning: %s", warning)
        return republisher

    async def status(self) -> dict[str, Any]:
        """Return the definition, `state`, `lag` in seconds and `last_error`."""
        return dict(await self._send_request("GET"))

    async def flush(self) -> None:
        """Wait until the output reflects every acknowledged tuple of the source."""
        await self._send_request("POST", "flush")

    async def pause(self) -> None:
        await self._send_request("PATCH", paused=True)

    async def resume(self) -> None:
        await self._send_request("PATCH", paused=False)

    async def drop(self) -> None:
        """Drop the republisher and the data that it stores in the servlet. Its tables in PostgreSQL remain."""
        await self._send_request("DELETE")

    def __repr__(self) -> str:
        return f"<rgma.{type(self).__name__.removeprefix('Async')} {self.name}>"

    async def _send_request(self, method: str, *action: str, **content: object) -> Any:
        request_path = build_path(self.collection_name, self.name, *action)
        return await self._transport.retry(
            lambda: self._transport.call_once(method, request_path, content, timeout=_REQUEST_TIMEOUT_SECONDS)
        )


class AsyncArchiver(AsyncRepublisher):
    collection_name = "archivers"

    async def set_aside(self) -> list[dict[str, Any]]:
        """Return the first 1,000 dead-letter rows, which the store rejected. Each has `values` and `reason`."""
        return list((await self._send_request("GET", "set-aside"))["rows"])

    async def retry(self) -> int:
        """Insert the dead-letter rows into the store again. Returns the number of rows inserted."""
        return int((await self._send_request("POST", "retry"))["landed"])


class Restated(NamedTuple):
    """The result of `Rollup.restate`. `windows` is the number of recomputed windows."""

    windows: int
    # Which windows were not recomputed, and why.
    warnings: list[str]


class AsyncRollup(AsyncRepublisher):
    collection_name = "rollups"

    async def restate(self, start: datetime | Duration, end: datetime | Duration = 0) -> Restated:
        """Recompute from history the windows that overlap `start` to `end`. A duration counts back from now."""
        reply = await self._send_request("POST", "restate", start=start, end=end)
        return Restated(reply["windows"], reply["warnings"])


class AsyncWatch(AsyncRepublisher):
    collection_name = "watches"


class Republisher[T: AsyncRepublisher = AsyncRepublisher](BlockingWrapper[T]):
    __doc__ = AsyncRepublisher.__doc__

    def __init__(self, wrapped: T) -> None:
        super().__init__(wrapped)
        self.name, self.warnings = wrapped.name, wrapped.warnings

    status = make_blocking(AsyncRepublisher.status)
    flush = make_blocking(AsyncRepublisher.flush)
    pause = make_blocking(AsyncRepublisher.pause)
    resume = make_blocking(AsyncRepublisher.resume)
    drop = make_blocking(AsyncRepublisher.drop)


class Archiver(Republisher[AsyncArchiver]):
    set_aside = make_blocking(AsyncArchiver.set_aside)
    retry = make_blocking(AsyncArchiver.retry)


class Rollup(Republisher[AsyncRollup]):
    restate = make_blocking(AsyncRollup.restate)


class Watch(Republisher[AsyncWatch]):
    pass
