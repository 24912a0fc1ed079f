"""The runtime of the asyncio client. It waits on the caller's event loop."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rgma.runtime.interface import Event, Job, Mutex, Poller, Timer

# Producers that were opened together have their heartbeats together, and each heartbeat in flight needs a connection.
_MAX_CONCURRENT_JOBS = 32


class AsyncioRuntime:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def create_poller(self, sock: socket.socket) -> Poller:
        return _Poller(sock)

    def create_mutex(self) -> Mutex:
        return _Mutex()

    def create_event(self) -> Event:
        return _Event()

    def create_timer(self, name: str) -> Timer:
        return _Timer(partial(self.spawn, name))

    def spawn(self, name: str, job: Job) -> None:
        # A task that is cancelled before it starts would not run its `finally` blocks.
        task = asyncio.Task(job(), loop=asyncio.get_running_loop(), name=name, eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def resolve_host(self, host: str, port: int) -> Sequence[tuple[Any, ...]]:
        with suppress(socket.gaierror):  # An IP address needs no resolver thread.
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)

    async def run_file_io[*Arguments, T](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.to_thread(function, *arguments)

    async def cancel_jobs(self) -> None:
        if tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(tasks)


class _Poller:
    """Stays registered as a reader between waits, because registering costs more than the rest of a request."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock  # The garbage collector must not close a registered descriptor.
        self._descriptor = sock.fileno()
        self._pid = os.getpid()
        self._reader_loop: asyncio.AbstractEventLoop | None = None
        self._read_waiter: asyncio.Future[None] | None = None

    async def wait_readable(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        if self._reader_loop is not loop:
            self.close()
            loop.add_reader(self._descriptor, self._handle_readable)
            self._reader_loop = loop
        self._read_waiter = waiter = loop.create_future()
        timer = loop.call_later(timeout, _set_timed_out, waiter)
        try:
            await waiter
        finally:
            self._read_waiter = None
            timer.cancel()

    async def wait_writable(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout, _set_timed_out, waiter)
        loop.add_writer(self._descriptor, _set_ready, waiter)
        try:
            await waiter
        finally:
            loop.remove_writer(self._descriptor)
            timer.cancel()

    def close(self) -> None:
        loop, self._reader_loop = self._reader_loop, None
        if loop and self._pid == os.getpid():  # A forked child shares its parent's epoll instance.
            loop.remove_reader(self._descriptor)

    def _handle_readable(self) -> None:
        if self._read_waiter:
            _set_ready(self._read_waiter)
        else:  # Otherwise the loop would report the unread data at every iteration.
            self.close()


def _set_ready(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _set_timed_out(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_exception(TimeoutError("timed out"))


class _Mutex:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def run[*Arguments, T](self, function: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        await self._lock.acquire()
        try:
            return await function(*arguments)
        finally:
            self._lock.release()


class _Event(asyncio.Event):
    async def wait_for(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self.wait()
        return False


class _Timer:
    def __init__(self, spawn: Callable[[Job], None]) -> None:
        self._spawn = spawn
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_JOBS)
        self._handles: dict[object, asyncio.TimerHandle] = {}
        self._is_stopped = False

    def call_later(self, delay: float, job: Job) -> None:
        if not self._is_stopped:
            key = object()
            self._handles[key] = asyncio.get_running_loop().call_later(
                delay, self._spawn, partial(self._run_job, key, job)
            )

    def stop(self) -> None:
        self._is_stopped = True
        while self._handles:
            self._handles.popitem()[1].cancel()

    async def _run_job(self, key: object, job: Job) -> None:
        del self._handles[key]
        async with self._semaphore:
            await job()
