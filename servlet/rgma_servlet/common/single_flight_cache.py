"""A size-bounded cache in which concurrent requests for the same key share one computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

_MAX_ENTRIES = 1024


@dataclass
class _Entry[T]:
    compute_lock: threading.Lock = field(default_factory=threading.Lock)
    value: T | None = None
    size: int = 0


class SingleFlightCache[T]:
    """Evicts in insertion order while the total size exceeds `max_size`. The newest entry is never evicted."""

    def __init__(self, max_size: int, get_size: Callable[[T], int]) -> None:
        self._max_size = max_size
        self._get_size = get_size
        self._lock = threading.Lock()  # Guards `_entries` and `_total_size`.
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()
        self._total_size = 0

    def get_or_compute(self, key: Hashable, compute_value: Callable[[], T]) -> T:
        with self._lock:
            entry = self._entries.get(key) or self._entries.setdefault(key, _Entry())
        with entry.compute_lock:
            if entry.value is None:
                entry.value = compute_value()
                self._add_size_and_evict(key, entry, self._get_size(entry.value))
            return entry.value

    def _add_size_and_evict(self, key: Hashable, entry: _Entry[T], size: int) -> None:
        with self._lock:
            if self._entries.get(key) is entry:
                entry.size = size
                self._total_size += size
            while len(self._entries) > (1 if self._total_size > self._max_size else _MAX_ENTRIES):
                self._total_size -= self._entries.popitem(last=False)[1].size
