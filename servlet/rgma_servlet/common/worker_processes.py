"""Subprocesses that decode large requests.

A thread would stall the event loop: one call into a decoder can hold the GIL for seconds, and so can the garbage
collection and deallocation of its result. A worker process keeps those objects, and returns only Arrow data.
"""

import gc
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from rgma_servlet.common.remote_calls import Channel
from rgma_servlet.common.request_memory import CURRENT_REQUEST, RequestMemory, reserve_memory, reserve_table_memory

# A smaller body holds the GIL for about 10 ms at a time, and starting a process takes about 300 ms.
MIN_OFFLOADED_BYTES = 2 << 20
_IDLE_TIMEOUT_SECONDS = 300.0
# Each skipped row grows a reservation, and a remote call for each would take longer than validating the row.
_RESERVATION_STEP_BYTES = 1 << 20


class Executor(Protocol):
    def __call__[*Arguments, T](self, function: Callable[[*Arguments], T], /, *arguments: *Arguments) -> T:
        """Return `function(*arguments)`. The function, its arguments and its result must be picklable."""


class WorkerProcessPool:
    """Thread-safe. It starts a process whenever none is idle, so the calling threads bound their number."""

    def __init__(self, max_request_size: int, idle_timeout: float = _IDLE_TIMEOUT_SECONDS) -> None:
        self._max_request_size = max_request_size
        self._idle_timeout = idle_timeout
        self._lock = threading.Lock()  # Guards `_idle_timers`.
        # The idle workers, each with the timer that stops it. The most recently used is last.
        self._idle_timers: dict[_Worker, threading.Timer] = {}

    @contextmanager
    def reserve_executor(self, body_size: int) -> Iterator[Executor]:
        """Yield an executor for one request: a worker process, or the calling thread if `body_size` is small.

        The `Pinned` values in its results are valid until the block ends.
        """
        if body_size < MIN_OFFLOADED_BYTES:
            yield _execute_locally
            return
        worker = self._take_idle_worker() or _Worker(self._max_request_size)
        try:
            yield worker.channel.call_function
        finally:
            self._release_worker(worker)

    def _take_idle_worker(self) -> _Worker | None:
        with self._lock:
            while self._idle_timers:
                worker, timer = self._idle_timers.popitem()
                timer.cancel()
                if worker.process.poll() is None:
                    return worker
                worker.stop()
        return None

    def _release_worker(self, worker: _Worker) -> None:
        if worker.channel.unanswered_call_count:
            worker.stop()
            return
        worker.channel.end_session()
        with self._lock:
            self._idle_timers[worker] = timer = threading.Timer(self._idle_timeout, self._stop_if_idle, [worker])
            timer.daemon = True
            timer.start()

    def _stop_if_idle(self, worker: _Worker) -> None:
        with self._lock:
            timer = self._idle_timers.pop(worker, None)
        if timer:
            worker.stop()


def _execute_locally[*Arguments, T](function: Callable[[*Arguments], T], /, *arguments: *Arguments) -> T:
    return function(*arguments)


class _Worker:
    def __init__(self, max_request_size: int) -> None:
        servlet_socket, worker_socket = socket.socketpair()
        self.channel = Channel(servlet_socket)
        with worker_socket:
            descriptor = worker_socket.fileno()
            command = [sys.executable, "-P", "-m", __name__, str(descriptor), str(max_request_size)]
            # In its own process group, Ctrl-C does not interrupt a request that the servlet is still finishing.
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[descriptor], process_group=0)

    def stop(self) -> None:
        with self.process:
            self.process.kill()
        self.channel.close()


class _RemoteRequestMemory(RequestMemory):
    """Forwards a worker's reservations to the servlet's thread that is waiting for it."""

    def __init__(self, max_request_size: int, channel: Channel) -> None:
        super().__init__(max_request_size, self._forward_reservation)
        self._channel = channel
        self._reserved_size = 0

    def reserve_for_table(self, table_name: str, size: int) -> None:
        self._channel.call_function(reserve_table_memory, table_name, size)

    def _forward_reservation(self, size: int) -> None:
        if size >= self._reserved_size + _RESERVATION_STEP_BYTES:
            self._channel.call_function(reserve_memory, size)
            self._reserved_size = size


def _exit_with_servlet() -> None:
    """Standard input ends when the servlet exits, even after SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    descriptor, max_request_size = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with_servlet, daemon=True).start()
    channel = Channel(socket.socket(fileno=descriptor))
    gc.disable()  # Collections during a request would repeatedly traverse its rows.
    with suppress(EOFError, ConnectionError):
        while True:
            with CURRENT_REQUEST.set(_RemoteRequestMemory(max_request_size, channel)):
                channel.serve_session()
            gc.collect()


if __name__ == "__main__":
    main()
