"""The values of `--time-format`: how times are written in the URL of a paged service."""

from collections.abc import Callable
from typing import NamedTuple

from rgma.codec import wire


class TimeFormat(NamedTuple):
    resolution_micros: int
    # Takes microseconds since the epoch.
    encode: Callable[[int], str]


def _format_iso(micros: int, timespec: str) -> str:
    return wire.from_micros(micros).isoformat(timespec=timespec).replace("+00:00", "Z")


TIME_FORMATS = {
    "iso": TimeFormat(1000, lambda micros: _format_iso(micros, "milliseconds")),
    "iso-seconds": TimeFormat(10**6, lambda micros: _format_iso(micros, "seconds")),
    "epoch": TimeFormat(10**6, lambda micros: str(micros // 10**6)),
    "epoch-ms": TimeFormat(1000, lambda micros: str(micros // 1000)),
}
