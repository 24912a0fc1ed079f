"""A log's id and epochs, which persist when segments are trimmed. Each restore or repair starts an epoch.

File format: "RGMA-EPO", version u32, log id u64; per epoch, its id u64 and first record number u64; checksum.
"""

import secrets
import struct
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

from rgma import files
from rgma.log import format
from rgma.log.format import LogCorruptionError

FILE_NAME = "epochs"
_HEADER, _EPOCH = struct.Struct("<8sIQ"), struct.Struct("<QQ")
_MAGIC = b"RGMA-EPO"


class Epoch(NamedTuple):
    id: int
    first: int


class Lineage(NamedTuple):
    log_id: int
    # Oldest first. The oldest starts at record 0.
    epochs: tuple[Epoch, ...]

    @classmethod
    def create(cls) -> Lineage:
        return cls(secrets.randbits(63), ()).start_epoch(0)

    @classmethod
    def load(cls, directory: Path) -> Lineage:
        path = directory / FILE_NAME
        if not path.exists():
            raise LogCorruptionError.from_location(path, 0, "the list of the log's epochs is missing")
        return cls.decode(path.read_bytes(), path)

    @classmethod
    def decode(cls, data: bytes, path: Path | str) -> Lineage:
        if len(data) < _HEADER.size + 8 or format.append_checksum(data[:-8]) != data:
            raise LogCorruptionError.from_location(path, 0, "the list of the log's epochs fails its checksum")
        _, version, log_id = _HEADER.unpack_from(data)
        format.check_version(path, version, format.VERSION)
        return cls(log_id, tuple(map(Epoch._make, _EPOCH.iter_unpack(data[_HEADER.size : -8]))))

    @property
    def epoch_ids(self) -> list[int]:
        return [epoch.id for epoch in self.epochs]

    def save(self, directory: Path) -> None:
        files.write_atomically(directory / FILE_NAME, self.encode())

    def encode(self) -> bytes:
        parts = [_HEADER.pack(_MAGIC, format.VERSION, self.log_id), *(_EPOCH.pack(*epoch) for epoch in self.epochs)]
        return format.append_checksum(b"".join(parts))

    def start_epoch(self, first: int) -> Lineage:
        """Return a copy with a new epoch from record `first`. Its id is random, so two restores of a backup differ."""
        retained_epochs = [epoch for index, epoch in enumerate(self.epochs) if epoch.first < first or index == 0]
        return self._replace(epochs=(*retained_epochs, Epoch(secrets.randbits(63), first if retained_epochs else 0)))

    def get_epoch_id(self, number: int) -> int:
        """Return the id of the epoch that contains record `number`."""
        return self.epochs[max(bisect_right(self.epochs, number, key=lambda epoch: epoch.first) - 1, 0)].id

    def get_epoch_end(self, epoch_id: int, log_end: int) -> int | None:
        """Return one past the number of the epoch's last record, or None if this log never had the epoch."""
        ends = [*(epoch.first for epoch in self.epochs[1:]), log_end]
        return next((end for epoch, end in zip(self.epochs, ends, strict=True) if epoch.id == epoch_id), None)
