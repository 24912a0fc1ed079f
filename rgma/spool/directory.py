"""The files of a spool directory.

`log/` holds the publisher's calls in order, each as a msgpack record. `state` says which records have been sent and
which are in flight. It is written before they are sent, so after a crash they form the same vectors, with the same
sequence numbers.
"""

import fcntl
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from rgma import files
from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.forking import register_child_callback
from rgma.log import SegmentLog
from rgma.serialization import Key, from_dict, to_dict

VERSION = 2
_MAX_SEGMENT_BYTES = 4 << 20


class Refusal(NamedTuple):
    """A tuple, statement or declaration that the servlet rejected."""

    table: Annotated[str | None, Key("table")]
    code: Annotated[str, Key("code")]
    reason: Annotated[str, Key("reason")]
    values: Annotated[Any, Key("values")]
    columns: Annotated[Sequence[str] | None, Key("columns")] = None


@dataclass
class SpoolState:
    """The sender's checkpoint, stored in the file `state`."""

    series: Annotated[str, Key("series")] = field(default_factory=lambda: os.urandom(16).hex())
    # The records before `sent_until` are done. Those from there to `in_flight_until` may have reached the servlet.
    sent_until: Annotated[int, Key("sent")] = 0
    in_flight_until: Annotated[int, Key("sending")] = 0
    # The sequence number of the next vector, by table.
    next_sequence_numbers: Annotated[dict[str, int], Key("numbers")] = field(default_factory=dict)
    # As of `sent_until`: the producer's chosen id and definition, its declarations, and the size of refused.jsonl.
    producer: Annotated[list[Any] | None, Key("producer")] = None
    declarations: Annotated[dict[str, Any], Key("declarations")] = field(default_factory=dict)
    dead_letter_bytes: Annotated[int, Key("refused_size")] = 0
    # The ids of the in-flight vectors that are sent as two halves. Each id is saved before its halves are sent.
    split_vectors: Annotated[list[str], Key("split_vectors")] = field(default_factory=list)


class SpoolDirectory:
    """A spool directory, locked for one producer. Raises `PermanentError` (`spool_in_use`) if another has it open."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path.expanduser().absolute()
        self.dead_letter_path = self.path / "refused.jsonl"
        files.create_directory(self.path)
        self._lock_file = (self.path / "lock").open("ab", buffering=0)
        # A flock lasts until the last copy of its descriptor is closed.
        register_child_callback(self._lock_file, FileIO.close)
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.log = SegmentLog(self.path / "log", min(max_bytes // 4, _MAX_SEGMENT_BYTES), f"the spool {self.path}")
        except BaseException as error:
            self._lock_file.close()
            if isinstance(error, BlockingIOError):
                raise PermanentError(
                    ErrorCode.SPOOL_IN_USE, f"another producer has the spool {self.path} open"
                ) from None
            raise

    def load_state(self) -> SpoolState:
        """Return the saved state, or the initial one. Raises `PermanentError` (`newer_format`) for a later version."""
        try:
            version, fields = wire.decode_opaque("spool_state", (self.path / "state").read_text())
        except FileNotFoundError:
            return SpoolState(sent_until=self.log.first, in_flight_until=self.log.first)
        if version > VERSION:
            raise PermanentError(
                ErrorCode.NEWER_FORMAT, f"the spool {self.path} was written by a newer R-GMA ({version})"
            )
        return from_dict(SpoolState, fields)

    def save_state(self, state: SpoolState) -> None:
        files.write_atomically(
            self.path / "state", wire.encode_opaque("spool_state", [VERSION, to_dict(state)]).encode()
        )

    def append_dead_letters(self, rejections: Sequence[Refusal], committed_bytes: int) -> int:
        """Append `rejections` to refused.jsonl durably, and return the file's size in bytes.

        The file is first truncated to `committed_bytes`, which discards what an interrupted attempt appended.
        """
        lines = "".join(f"{_encode_json(rejection)}\n" for rejection in rejections)
        with open(os.open(self.dead_letter_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.truncate(min(committed_bytes, file.tell()))
            file.write(lines.encode())
            file.flush()
            files.sync_file(file.fileno())
            return os.fstat(file.fileno()).st_size

    def close(self) -> None:
        self.log.close()
        fcntl.flock(self._lock_file, fcntl.LOCK_UN)  # A new child may not have closed its copy yet.
        self._lock_file.close()


def _encode_json(rejection: Refusal) -> str:
    try:
        return json.dumps(to_dict(rejection), default=str)
    except TypeError:  # A dict has keys that are not strings.
        return json.dumps(to_dict(rejection._replace(values=repr(rejection.values))), default=str)
