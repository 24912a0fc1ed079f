"""Submissions: reports that the servlet stores, and converts to tuples in the background."""

import math
import os
import time
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from rgma.codec.request_body import Body
from rgma.durations import Duration, to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.runtime.adapters import BlockingWrapper, make_blocking
from rgma.transport.client import Transport, build_path, generate_backoff_delays

_GZIP_MAGIC = b"\x1f\x8b"


class AsyncSubmission:
    """A handle to a submitted report, from `Grid.submit` or `Grid.submission`. `id` identifies it."""

    def __init__(self, transport: Transport, submission_id: str) -> None:
        self._transport = transport
        self.id = submission_id

    @classmethod
    async def send(
        cls, transport: Transport, report: bytes | str | os.PathLike[str], mapping: str, name: str | None
    ) -> Self:
        """Upload `report`, and return its handle. Applications call `Grid.submit`."""
        if not isinstance(report, bytes):
            name, report = name or Path(report).name, await transport.runtime.run_file_io(Path(report).read_bytes)
        target = f"{build_path('submissions')}?{urlencode({'mapping': mapping, 'name': name or ''}, errors='replace')}"
        headers = {"Idempotency-Key": os.urandom(16).hex()} | (
            {"Content-Encoding": "gzip"} if report[:2] == _GZIP_MAGIC else {}
        )
        body = Body("application/octet-stream", report)
        return cls(transport, (await transport.retry(lambda: transport.call_once("POST", target, body, headers)))["id"])

    async def status(self) -> dict[str, Any]:
        """Return the status. `state` is queued, running, done (with `rows` per table) or failed (with `reason`)."""
        return dict(await self._transport.call("GET", build_path("submissions", self.id)))

    async def wait(self, timeout: Duration | None = None) -> dict[str, Any]:
        """Wait until the report has been processed, and return its status.

        Raises `PermanentError` (`bad_report`) if it failed, and `TemporaryError` (`busy`) after the duration `timeout`.
        None waits indefinitely.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else to_seconds(timeout, "timeout"))
        backoff_delays = generate_backoff_delays()
        while (status := await self.status())["state"] in ("queued", "running"):
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise TemporaryError(ErrorCode.BUSY, f"submission {self.id} is still {status['state']}")
            await self._transport.runtime.sleep(min(next(backoff_delays), remaining_seconds, 1.0))
        if status["state"] == "failed":
            raise PermanentError(ErrorCode.BAD_REPORT, f"submission {self.id} failed: {status['reason']}")
        return status

    async def retry(self) -> None:
        """Queue the submission again, if it has failed."""
        await self._transport.call("POST", build_path("submissions", self.id, "retry"))

    async def drop(self) -> None:
        """Delete the submission and its report. Its tuples remain."""
        await self._transport.call("DELETE", build_path("submissions", self.id))

    def __repr__(self) -> str:
        return f"<rgma.Submission {self.id}>"


class Submission(BlockingWrapper[AsyncSubmission]):
    __doc__ = AsyncSubmission.__doc__

    def __init__(self, wrapped: AsyncSubmission) -> None:
        super().__init__(wrapped)
        self.id = wrapped.id

    status = make_blocking(AsyncSubmission.status)
    wait = make_blocking(AsyncSubmission.wait)
    retry = make_blocking(AsyncSubmission.retry)
    drop = make_blocking(AsyncSubmission.drop)
