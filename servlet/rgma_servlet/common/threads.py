"""Runs blocking calls to other servers on background threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Run `function` on a new daemon thread, and return its future.

    There is no pool, so a call to an unreachable server cannot delay other calls.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="peer", daemon=True).start()
    return future
