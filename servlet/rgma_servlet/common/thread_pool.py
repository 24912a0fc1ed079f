"""Runs blocking calls for coroutines of the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor


class ThreadPool:
    """A pool of at most `max_threads` threads, which start on demand."""

    def __init__(self, name: str, max_threads: int) -> None:
        self._executor = ThreadPoolExecutor(max_threads, name)

    async def run[*Arguments, T](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Return `function(*arguments)`.

        A cancellation takes effect once the call has finished, so the caller's clean-up never races with it.
        """
        future = asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            await asyncio.gather(future, return_exceptions=True)
            raise

    async def iterate(self, chunks: Iterable[bytes]) -> AsyncGenerator[bytes]:
        """Yield the blocking `chunks`, and close them at the end. No thread is occupied between two chunks."""
        iterator = iter(chunks)
        try:
            while (chunk := await self.run(next, iterator, None)) is not None:
                yield chunk
        finally:
            if close := getattr(chunks, "close", None):
                await self.run(close)

    def close(self) -> None:
        """Let the threads exit once they are idle."""
        self._executor.shutdown(wait=False)
