"""The runtime of the blocking client. Its coroutines block the calling thread, and never suspend."""

import heapq
import itertools
import select
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from rgma.runtime.interface import Event, Job, Mutex, Poller, Timer


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that waits only through a `ThreadRuntime`."""
    try:
        coroutine.send(None)
    except StopIteration as completion:
        return completion.value  # type: ignore[no-any-return]
    raise RuntimeError(f"{coroutine!r} needs an event loop")


class ThreadRuntime:
    def create_poller(self, sock: socket.socket) -> Poller:
        return _Poller(sock)

    def create_mutex(self) -> Mutex:
        return _Mutex()

    def create_event(self) -> Event:
        return _Event()

    def create_timer(self, name: str) -> Timer:
        return _Timer(name)

    def spawn(self, name: str, job: Job) -> None:
        threading.Thread(target=lambda: run_blocking(job()), name=name, daemon=True).start()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def resolve_host(self, host: str, port: int) -> Sequence[tuple[Any, ...]]:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    async def run_file_io[*Arguments, T](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return function(*arguments)

    async def cancel_jobs(self) -> None:
        """A thread cannot be cancelled. It ends when its request does."""


class _Poller:
    def __init__(self, sock: socket.socket) -> None:
        self._read_poll, self._write_poll = select.poll(), select.poll()
        self._read_poll.register(sock, select.POLLIN)
        self._write_poll.register(sock, select.POLLOUT)

    async def wait_readable(self, timeout: float) -> None:
        if not self._read_poll.poll(timeout * 1000):
            raise TimeoutError("timed out")

    async def wait_writable(self, timeout: float) -> None:
        if not self._write_poll.poll(timeout * 1000):
            raise TimeoutError("timed out")

    def close(self) -> None:
        """A poll object has no state in the kernel."""


class _Mutex:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def run[*Arguments, T](self, function: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        with self._lock:
            return await function(*arguments)


class _Event(threading.Event):
    async def wait_for(self, timeout: float) -> bool:
        return self.wait(timeout)


class _Timer:
    """Runs its jobs on one thread, which exists only while a job is scheduled."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._condition = threading.Condition()  # Guards everything below.
        self._queue: list[tuple[float, int, Job]] = []
        self._sequence = itertools.count()
        self._is_running = False
        self._is_stopped = False

    def call_later(self, delay: float, job: Job) -> None:
        with self._condition:
            if self._is_stopped:
                return
            heapq.heappush(self._queue, (time.monotonic() + delay, next(self._sequence), job))
            self._condition.notify()
            if not self._is_running:
                threading.Thread(target=self._run_jobs, name=self._name, daemon=True).start()
                self._is_running = True

    def stop(self) -> None:
        with self._condition:
            self._is_stopped = True
            self._queue.clear()
            self._condition.notify()

    def _run_jobs(self) -> None:
        while job := self._wait_for_job():
            run_blocking(job())

    def _wait_for_job(self) -> Job | None:
        with self._condition:
            while self._queue:
                if (delay := self._queue[0][0] - time.monotonic()) <= 0:
                    return heapq.heappop(self._queue)[2]
                self._condition.wait(min(delay, 3600))
            self._is_running = False
            return None
