"""Fault injection into the file operations of an embedded servlet."""

import errno
import os
import threading
from contextlib import contextmanager

import pytest

from rgma import files


def is_under(descriptor, directory):
    """Return whether `descriptor` refers to `directory` or to a file under it."""
    file_status = os.fstat(descriptor)
    return any(os.path.samestat(file_status, path.stat()) for path in (directory, *directory.rglob("*")))


@contextmanager
def intercept_calls(owner, name, directory, replacement):
    """Redirect calls of `owner.name` on files under `directory` to `replacement(original, *arguments)`."""
    original = getattr(owner, name)

    def dispatch_call(descriptor, *arguments):
        if is_under(descriptor, directory):
            return replacement(original, descriptor, *arguments)
        return original(descriptor, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, dispatch_call)
        yield


def raise_io_error(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@contextmanager
def block_sync(directory, should_fail=False):
    """Block syncs under `directory` until the context exits. Yields an event that is set when one starts."""
    sync_started, released = threading.Event(), threading.Event()

    def wait_then_sync(sync, descriptor):
        is_first = not sync_started.is_set()
        sync_started.set()
        released.wait()
        (raise_io_error if should_fail and is_first else sync)(descriptor)

    with intercept_calls(files, "sync_file", directory, wait_then_sync):
        try:
            yield sync_started
        finally:
            released.set()


@contextmanager
def record_syncs():
    """Yield a list that receives the inode of each file that is synced."""
    inodes, original = [], files.sync_file

    def record_and_sync(descriptor):
        inodes.append(os.fstat(descriptor).st_ino)
        original(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "sync_file", record_and_sync)
        yield inodes


def simulate_full_disk(directory):
    """Return a context in which appends under `directory` write 30 bytes and then fail with ENOSPC."""

    def write_partially(original, descriptor, buffers, offset):
        original(descriptor, [buffers[0][:30]], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return intercept_calls(os, "pwritev", directory, write_partially)
