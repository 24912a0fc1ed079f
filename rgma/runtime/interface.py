"""The interface of a runtime. All timeouts and delays are in seconds."""

import socket
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol

type Job = Callable[[], Coroutine[Any, Any, None]]


class Poller(Protocol):
    """Waits for one non-blocking socket. The waits raise `TimeoutError`."""

    async def wait_readable(self, timeout: float) -> None: ...

    async def wait_writable(self, timeout: float) -> None: ...

    def close(self) -> None:
        """Must be called before the socket is closed."""


class Mutex(Protocol):
    async def run[*Arguments, T](self, function: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        """Await `function(*arguments)` under the lock.

        This is not a context manager, because a KeyboardInterrupt in `__aenter__` could leave the lock held.
        """


class Event(Protocol):
    def set(self) -> None: ...

    def clear(self) -> None: ...

    def is_set(self) -> bool: ...

    async def wait_for(self, timeout: float) -> bool:
        """Wait until the event is set, and return True; or return False after `timeout`."""


class Timer(Protocol):
    """Runs jobs in the background, a bounded number at a time."""

    def call_later(self, delay: float, job: Job) -> None: ...

    def stop(self) -> None:
        """Discard the jobs that have not started, and all later ones."""


class Runtime(Protocol):
    def create_poller(self, sock: socket.socket) -> Poller: ...

    def create_mutex(self) -> Mutex: ...

    def create_event(self) -> Event: ...

    def create_timer(self, name: str) -> Timer: ...

    def spawn(self, name: str, job: Job) -> None:
        """Start `job` in the background."""

    async def sleep(self, seconds: float) -> None: ...

    async def resolve_host(self, host: str, port: int) -> Sequence[tuple[Any, ...]]:
        """Return the result of `socket.getaddrinfo` for a TCP connection."""

    async def run_file_io[*Arguments, T](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `function`, which may wait for a disk."""

    async def cancel_jobs(self) -> None:
        """Cancel the background jobs that are running, if the runtime can."""
