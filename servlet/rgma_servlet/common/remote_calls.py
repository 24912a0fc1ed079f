"""Function calls between the servlet and one of its subprocesses, as pickled messages over a socket."""

import pickle
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, BinaryIO, cast

import pyarrow as pa

from rgma.errors import RGMAError

_MAX_UNUSED_ARRAY_BYTES = 4096


class Pinned[T]:
    """A value that stays in its process. Another process receives a proxy, which makes remote calls."""

    def __init__(self, value: T) -> None:
        self._value = value

    def apply_function[*Arguments, R](self, function: Callable[[T, *Arguments], R], /, *arguments: *Arguments) -> R:
        """Return `function(value, *arguments)`, computed in the value's process."""
        return function(self._value, *arguments)


class _Proxy(Pinned[Any]):
    def __init__(self, channel: Channel, index: int) -> None:
        self._channel = channel
        self.index = index

    def apply_function[*Arguments, R](self, function: Callable[[Any, *Arguments], R], /, *arguments: *Arguments) -> R:
        return self._channel.call_function(Pinned.apply_function, self, function, *arguments)


class _MessageType(Enum):
    CALL = auto()
    RESULT = auto()
    ERROR = auto()
    END_OF_SESSION = auto()


class Channel:
    """One end of a connection. It executes the other end's calls while it waits for a result. Not thread-safe."""

    def __init__(self, connection: socket.socket) -> None:
        with connection:  # The file keeps it open.
            self._file = cast(BinaryIO, connection.makefile("rwb"))
        self._pinned: list[Pinned[Any]] = []
        # Above 0 after a call has failed in transit. The channel is then unusable.
        self.unanswered_call_count = 0

    def call_function[*Arguments, T](self, function: Callable[[*Arguments], T], /, *arguments: *Arguments) -> T:
        """Return `function(*arguments)`, computed at the other end. Raises its `RGMAError`, or else `RuntimeError`."""
        self.unanswered_call_count += 1
        try:
            self._send_message(_MessageType.CALL, (function, arguments))
            message_type, content = self._execute_calls()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RuntimeError("the other process exited during a remote call") from error
        self.unanswered_call_count -= 1
        if message_type is _MessageType.ERROR:
            raise content
        return cast(T, content)

    def serve_session(self) -> None:
        """Execute calls until the other end calls `end_session`, and then release the pinned values."""
        self._execute_calls()
        self._pinned.clear()

    def end_session(self) -> None:
        with suppress(OSError):  # The next call reports it.
            self._send_message(_MessageType.END_OF_SESSION, None)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _execute_calls(self) -> tuple[_MessageType, Any]:
        """Return the first message that is not a call."""
        while (message := self._receive_message())[0] is _MessageType.CALL:
            self._send_message(*_execute_call(*message[1]))
        return message

    def _send_message(self, message_type: _MessageType, content: object) -> None:
        _Pickler(self._file, self._pinned).dump((message_type, content))
        self._file.flush()

    def _receive_message(self) -> tuple[_MessageType, Any]:
        unpickler = pickle.Unpickler(self._file)
        unpickler.persistent_load = self._resolve_reference  # type: ignore[method-assign]
        return cast(tuple[_MessageType, Any], unpickler.load())

    def _resolve_reference(self, reference: tuple[bool, int]) -> Pinned[Any]:
        is_at_receiver, index = reference
        return self._pinned[index] if is_at_receiver else _Proxy(self, index)


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, pinned: list[Pinned[Any]]) -> None:
        # Protocol 5 passes large buffers to the socket, which copies them without holding the GIL.
        super().__init__(file, protocol=5)
        self._pinned = pinned

    def persistent_id(self, value: object) -> tuple[bool, int] | None:
        if not isinstance(value, Pinned):
            return None
        if isinstance(value, _Proxy):
            return True, value.index
        self._pinned.append(value)
        return False, len(self._pinned) - 1

    def reducer_override(self, value: Any) -> Any:
        """Copy a slice of an array, because Arrow would pickle all of its buffers."""
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > value.nbytes + _MAX_UNUSED_ARRAY_BYTES:
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented


def _execute_call(function: Callable[..., object], arguments: tuple[object, ...]) -> tuple[_MessageType, object]:
    try:
        return _MessageType.RESULT, function(*arguments)
    except RGMAError as error:
        return _MessageType.ERROR, error
    except Exception:  # It may not be picklable, and its traceback is not.
        return _MessageType.ERROR, RuntimeError(f"a remote call failed:\n{traceback.format_exc()}")
