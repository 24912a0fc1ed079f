"""A model of the data directory that distinguishes durable data from data in the page cache.

It guarantees only what POSIX does. A file's bytes are durable once the file is synced, and its name once its directory
is. A failed sync loses the bytes that it covered: they stay readable, but a later sync does not persist them.
"""

import shutil
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path

_SECTOR_BYTES = 512


class _Node(ABC):
    """A file or directory. Reads see `cached`, which is `durable` plus the `unsynced` changes."""

    def __init__(self, content):
        self.durable, self.cached, self.unsynced = content, content.copy(), []

    @staticmethod
    @abstractmethod
    def apply_change(content, *change): ...

    @abstractmethod
    def fail_sync(self, end_position): ...

    @abstractmethod
    def persist_random_changes(self, rng): ...

    def record_change(self, position, *change):
        """Apply `change`, which is the call at `position` in the trace, to the page cache."""
        self.apply_change(self.cached, *change)
        self.unsynced.append((position, change))

    def sync(self, end_position):
        for change in self._pop_covered(end_position):
            self.apply_change(self.durable, *change)

    def _pop_covered(self, end_position):
        changes = [change for position, change in self.unsynced if position < end_position]
        del self.unsynced[: len(changes)]
        return changes

    def lose_power(self, rng):
        if rng and self.unsynced:
            self.persist_random_changes(rng)
        self.cached, self.unsynced = self.durable.copy(), []


class _File(_Node):
    @staticmethod
    def apply_change(content, offset, data):
        """Write `data` at `offset`; or, if `data` is None, set the file's size to `offset`."""
        content.extend(bytes(max(offset - len(content), 0)))
        content[offset : None if data is None else offset + len(data)] = data or b""

    def fail_sync(self, end_position):
        for offset, data in self._pop_covered(end_position):
            size = offset if data is None else max(len(self.durable), offset + len(data))
            self.apply_change(self.durable, size, None)

    def persist_random_changes(self, rng):
        """Persist a random prefix of the changes, and random sectors of the rest."""
        persisted_count = rng.randint(0, len(self.unsynced))
        for _, change in self.unsynced[:persisted_count]:
            self.apply_change(self.durable, *change)
        sectors = {
            sector
            for _, (offset, data) in self.unsynced[persisted_count:]
            for sector in range(offset - offset % _SECTOR_BYTES, offset + len(data or b""), _SECTOR_BYTES)
        }
        for sector in sorted(sectors):
            if rng.random() < 0.5 and (data := self.cached[sector : sector + _SECTOR_BYTES]):
                self.apply_change(self.durable, sector, data)


class _Directory(_Node):
    @staticmethod
    def apply_change(content, removed, added):
        content.pop(removed, None)
        content.update(added)

    def fail_sync(self, end_position):
        """Directory entries are in the file system's journal, which retains them for the next sync."""

    def persist_random_changes(self, rng):
        for _, change in self.unsynced[: rng.randint(0, len(self.unsynced))]:
            self.apply_change(self.durable, *change)


class DiskModel:
    def __init__(self, path):
        path.mkdir(mode=0o700)
        self._path, self._root = path, _Directory({})

    def replay_calls(self, calls):
        """Apply `calls`, which are `shim.TracedCall`s, to the model."""
        find_node = cache(self._find_node)  # Most calls are small writes, and the servlet is down during the replay.
        for position, kind, path, number, data in calls:
            node, directory = find_node(path), None
            if kind in "cdur":
                directory = self._find_node(path.parent)
                find_node.cache_clear()
            if kind in "cd":
                new_node = _File(bytearray()) if kind == "c" else _Directory({})
                directory.record_change(position, None, {path.name: new_node})
            elif node is None:
                continue  # The file was unlinked while open.
            elif kind in "wt":
                node.record_change(position, number, data if kind == "w" else None)
            elif kind in "sf":
                (node.sync if kind == "s" else node.fail_sync)(number)
            elif kind == "u":
                directory.record_change(position, path.name, {})
            else:
                new_path = Path(data.decode())
                assert new_path.parent == path.parent, "the model does not support renames across directories"
                directory.record_change(position, path.name, {new_path.name: node})

    def lose_power(self, rng=None):
        """Discard all unsynced changes; or, with `rng`, a random subset of them."""
        for _, node in self._walk_tree(self._path, self._root):
            node.lose_power(rng)

    def find_differences(self):
        """Return the paths at which the real directory differs from the model's page cache."""
        nodes = dict(self._walk_tree(self._path, self._root))
        real_paths = {self._path, *self._path.rglob("*")}
        files = (path for path in real_paths & nodes.keys() if isinstance(nodes[path], _File))
        return sorted(real_paths ^ nodes.keys() | {path for path in files if path.read_bytes() != nodes[path].cached})

    def write_to_disk(self):
        """Make the real directory equal to the model's page cache."""
        for path in self.find_differences():
            if path.is_dir():
                shutil.rmtree(path)
            elif isinstance(node := self._find_node(path), _Directory):
                path.mkdir(mode=0o700)
            elif node:
                path.touch(mode=0o600)
                path.write_bytes(node.cached)
            else:
                path.unlink(missing_ok=True)

    def _find_node(self, path):
        node = self._root if path.is_relative_to(self._path) else None
        for name in path.parts[len(self._path.parts) :]:
            node = node and node.cached.get(name)
        return node

    def _walk_tree(self, path, node):
        yield path, node
        if isinstance(node, _Directory):
            for name, child in node.cached.items():
                yield from self._walk_tree(path / name, child)
