"""Callbacks that release the parent's resources in a forked child."""

import os
import weakref
from collections.abc import Callable
from typing import Any

_callbacks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def register_child_callback[T](owner: T, callback: Callable[[T], None]) -> None:
    """Call `callback(owner)` in each forked child. Unlike `os.register_at_fork`, this does not keep `owner` alive."""
    _callbacks[owner] = callback


def _run_callbacks() -> None:
    for owner, callback in list(_callbacks.items()):
        callback(owner)


os.register_at_fork(after_in_child=_run_callbacks)
