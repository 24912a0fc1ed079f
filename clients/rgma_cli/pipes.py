"""Checks the state of the pipe on standard output."""

import fcntl
import io
import os
import select
import stat
import sys
import termios

_INITIAL_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.1


def check_pipe_open(timeout: float = 0) -> None:
    """Raise BrokenPipeError if the reader closes the pipe within `timeout` seconds.

    An idle command makes no write that would detect this.
    """
    poller = select.poll()
    try:
        poller.register(sys.stdout, 0)
    except io.UnsupportedOperation:  # The caller may have replaced standard output with an in-memory stream.
        return
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(timeout * 1000)):
        raise BrokenPipeError


def wait_until_drained() -> None:
    """Wait until the reader has emptied the pipe, because unread data is lost if the reader exits."""
    poll_interval = _INITIAL_POLL_SECONDS
    while _has_unread_bytes():
        try:
            check_pipe_open(poll_interval)
        except BrokenPipeError:
            if _has_unread_bytes():  # Otherwise the reader exited after reading everything.
                raise
        poll_interval = min(2 * poll_interval, _MAX_POLL_SECONDS)


def _has_unread_bytes() -> bool:
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    except io.UnsupportedOperation:
        return False
    return is_pipe and any(fcntl.ioctl(sys.stdout, termios.FIONREAD, bytes(4)))
