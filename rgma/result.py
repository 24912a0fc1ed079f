"""The result of a latest or history query."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, closing
from itertools import chain, islice
from typing import Any, Self

lazy import pyarrow

from rgma.codec import packed_columns
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.runtime.threads import run_blocking
from rgma.transport.client import FrameStream, Transport, build_path
lazy from rgma.codec import arrow

Frame = dict[str, Any]


class _FrameReader:
    """Reads a result's frames from the row index `row`, which is 0 or beyond the first frame."""

    def __init__(self, transport: Transport, first_frame: Frame, row: int = 0) -> None:
        self._transport = transport
        self._first_frame = first_frame
        self._row = row
        self._is_finished = False
        self._stream: FrameStream | None = None
        self._stream_pid = 0

    async def read_frame(self) -> Frame | None:
        """Return the next frame that has rows, or None at the end. It resumes after a lost connection."""
        while not self._is_finished:
            is_first = self._row == 0 and (self._first_frame["count"] or self._first_frame.get("end"))
            frame = self._first_frame if is_first else await self._transport.retry(self._fetch_frame)
            self._is_finished, self._row = bool(frame.get("end")), self._row + frame["count"]
            if frame["count"]:
                return frame
        return None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.exchange.close()

    async def _fetch_frame(self) -> Frame:
        if self._stream_pid != os.getpid():  # A forked child must not read from its parent's socket.
            self.close()
        if self._stream is None:
            target = f"{build_path('answers', self._first_frame['answer'])}?row={self._row}"
            self._stream, self._stream_pid = await self._transport.open_stream(target), os.getpid()
        try:
            return await self._transport.read_frame(self._stream)
        except BaseException:
            self.close()
            raise


class _BaseResult(ABC):
    def __init__(self, transport: Transport, first_frame: Frame) -> None:
        self._transport = transport
        self._first_frame = first_frame
        self.columns: list[str] = [column["name"] for column in first_frame["columns"]]
        self.warnings: list[str] = first_frame["warnings"]
        self.missing: list[str] = first_frame.get("missing", [])

    def __len__(self) -> int:
        return int(self._first_frame["total"])

    def __iter__(self) -> Iterator[Any]:
        return self._iter_rows(0)

    def __getitem__(self, index: int | slice) -> Any:
        try:
            indices = range(len(self))[index]
        except IndexError:
            raise IndexError(f"row index {index} is out of range: the result has {len(self):,} rows") from None
        if isinstance(indices, int):
            return next(self._iter_rows(indices))
        if not indices:
            return []
        first, last = sorted((indices[0], indices[-1]))
        rows = list(islice(self._iter_rows(first), 0, last - first + 1, abs(indices.step)))
        return rows if indices.step > 0 else rows[::-1]

    def __repr__(self) -> str:
        return f"<rgma.Result of {len(self):,} rows: {', '.join(self.columns)}>"

    @abstractmethod
    def _seek_frames(self, row: int) -> tuple[Iterable[Frame], int]:
        """Return the frames from the one that has the row index `row`, and the index of that row within them."""

    def _iter_rows(self, start: int) -> Iterator[Any]:
        frames, offset = self._seek_frames(start)
        rows = chain.from_iterable(map(self._unpack_rows, frames))
        return islice(rows, offset, None) if offset else rows

    def _unpack_rows(self, frame: Frame) -> Iterator[Any]:
        return packed_columns.unpack_rows(tuple(self.columns), frame["packed"])

    def _unpack_table(self, frames: Iterable[Frame]) -> pyarrow.Table:
        return arrow.unpack_table(self._first_frame["columns"], [frame["packed"] for frame in frames])


class AsyncResult(_BaseResult):
    """The rows of a query, as named tuples. Supports `len` and `async for`.

    A large result stays on the servlet, and is streamed each time it is read. Plain iteration, indexing and slicing
    cannot wait for the servlet, so on a large result they raise `PermanentError` (`bad_request`) until `load`.

    The attributes, and the errors of reading, are those of `rgma.Result`.
    """

    _loaded_frames: list[Frame] | None = None

    @classmethod
    async def fetch(cls, transport: Transport, target: str, request: dict[str, Any]) -> Self:
        """Send a query, and return its result. Applications call the methods of `Grid`."""
        result = cls(transport, await transport.call("POST", target, request | {"first_frame_only": True}))
        if result._first_frame.get("end"):
            result._loaded_frames = [result._first_frame] if len(result) else []
        return result

    async def load(self) -> Self:
        """Download all rows into memory, in packed form, and return this result. It is then a plain sequence."""
        self._loaded_frames = await self._read_frames()
        return self

    async def __aiter__(self) -> AsyncGenerator[Any]:
        async with aclosing(self._iter_frames()) as frames:
            async for frame in frames:
                for row in self._unpack_rows(frame):
                    yield row

    async def to_arrow(self) -> pyarrow.Table:
        """Return all rows as one Arrow table. Requires pyarrow."""
        return self._unpack_table(await self._read_frames())

    async def to_arrow_batches(self) -> AsyncGenerator[pyarrow.Table]:
        """Return an iterator of Arrow tables, for a result too large for memory. Requires pyarrow."""
        async with aclosing(self._iter_frames()) as frames:
            async for frame in frames:
                yield self._unpack_table([frame])

    async def _read_frames(self) -> list[Frame]:
        return [frame async for frame in self._iter_frames()]

    async def _iter_frames(self) -> AsyncGenerator[Frame]:
        if self._loaded_frames is not None:
            for loaded_frame in self._loaded_frames:
                yield loaded_frame
            return
        with closing(_FrameReader(self._transport, self._first_frame)) as reader:
            while frame := await reader.read_frame():
                yield frame

    def _seek_frames(self, row: int) -> tuple[Iterable[Frame], int]:
        if self._loaded_frames is None:
            reason = f"this result's {len(self):,} rows are on the servlet; use `async for`, or `await result.load()`"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        for index, frame in enumerate(self._loaded_frames):
            if row < frame["count"]:
                return self._loaded_frames[index:], row
            row -= frame["count"]
        return [], 0


class Result(_BaseResult):
    """The rows of a query, as named tuples. Supports `len`, iteration, indexing and slicing.

    A large result stays on the servlet, and is streamed each time it is read. Reading resumes after a lost connection,
    and raises `RGMAError` if the result cannot be completed, as after 10 idle minutes.

    Attributes: `columns`, the column names; `warnings`, a list of messages; `missing`, the sites that were unreachable
    in a query with `allow_partial`.
    """

    def __init__(self, source: AsyncResult) -> None:
        super().__init__(source._transport, source._first_frame)

    def to_arrow(self) -> pyarrow.Table:
        """Return all rows as one Arrow table. Requires pyarrow."""
        return self._unpack_table(self._iter_frames())

    def to_arrow_batches(self) -> Iterator[pyarrow.Table]:
        """Return an iterator of Arrow tables, for a result too large for memory. Requires pyarrow."""
        return (self._unpack_table([frame]) for frame in self._iter_frames())

    def iter_packed_frames(self) -> Iterator[list[Any]]:
        """Yield each frame's packed columns, undecoded."""
        return (frame["packed"] for frame in self._iter_frames())

    def _iter_frames(self, row: int = 0) -> Iterator[Frame]:
        with closing(_FrameReader(self._transport, self._first_frame, row)) as reader:
            while frame := run_blocking(reader.read_frame()):
                yield frame

    def _seek_frames(self, row: int) -> tuple[Iterable[Frame], int]:
        return (self._iter_frames(), row) if row < self._first_frame["count"] else (self._iter_frames(row), 0)
