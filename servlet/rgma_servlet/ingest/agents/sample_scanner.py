"""Finds the samples in the bytes of a remote write request, without creating an object for each.

Prometheus sends one sample for each series, after its labels. A request is then a sequence of these fields:

    0A LENGTH  LABELS  12 10  09 VALUE  10 TIME     VALUE has 8 bytes. TIME is a varint, of 6 bytes from 1971 to 2109.
    0A LENGTH  LABELS  12 07            10 TIME     The value is 0.

The scanner searches for the end of a sample, and then checks that each LENGTH leads from one match to the next, so a
false match cannot go unnoticed. `remote_write.split_labels` later checks that LABELS has nothing else.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rgma_servlet.ingest.agents.remote_write import IrregularRequestError, Samples

type _Integers = NDArray[np.int64]

_SERIES_TAG, _TIME_TAG = 0x0A, 0x10
_SAMPLE_BYTES, _ZERO_SAMPLE_BYTES, _TIME_BYTES = 18, 9, 6
# As little-endian integers.
_SAMPLE_HEADER, _ZERO_SAMPLE_HEADER = 0x091012, 0x100712
# The bit of each byte of TIME that shows whether another follows.
_CONTINUATION_MASK, _CONTINUATION_BITS = 0x808080808080, 0x008080808080
_HIGHEST_BITS = np.array([octet.bit_length() - 1 for octet in range(256)])
# The bytes around the end of a sample, which are gathered at once. The next series starts at `_SAMPLE_BYTES`.
_WINDOW = np.dtype(
    {
        "names": ["header", "bits", "zero_header", "time", "next_header"],
        "formats": ["<i4", "<i8", "<i4", "<i8", "<i4"],
        "offsets": [0, 3, _SAMPLE_BYTES - _ZERO_SAMPLE_BYTES, _SAMPLE_BYTES - _TIME_BYTES, _SAMPLE_BYTES],
    }
)


def scan_samples(body: bytes) -> Samples:
    """Return the samples of the WriteRequest `body`. Raises `IrregularRequestError` unless it has the usual form."""
    if len(body) < _SAMPLE_BYTES:
        raise IrregularRequestError
    starts = _find_candidates(np.frombuffer(body, np.uint8))
    # The last window ends with the first header.
    all_windows = np.ndarray(len(body) - _SAMPLE_BYTES + 1, f"V{_WINDOW.itemsize}", body + body[:4], strides=[1])
    windows = all_windows[starts].view(_WINDOW)
    has_value = windows["header"] & 0xFFFFFF == _SAMPLE_HEADER
    is_zero = windows["zero_header"] & 0xFFFFFF == _ZERO_SAMPLE_HEADER
    is_match = (has_value | is_zero) & (windows["time"] & _CONTINUATION_MASK == _CONTINUATION_BITS)
    if not is_match.all():
        starts, has_value = starts[is_match], has_value[is_match]
        windows = all_windows[starts].view(_WINDOW)
    if not len(ends := starts + _SAMPLE_BYTES) or ends[-1] != len(body):
        raise IrregularRequestError
    label_ends = ends - _ZERO_SAMPLE_BYTES - (_SAMPLE_BYTES - _ZERO_SAMPLE_BYTES) * has_value
    headers = np.concatenate([windows["next_header"][-1:], windows["next_header"][:-1]])
    label_sets = _copy_ranges(body, _find_label_starts(headers, ends), label_ends)
    return Samples(label_sets, windows["bits"] * has_value, 1000 * _decode_varints(windows["time"].copy()))


def _find_candidates(octets: NDArray[np.uint8]) -> _Integers:
    """Return the offsets of the windows that have TIME's tag and first byte.

    A search of bits is faster than one of booleans. Among 8 offsets, no false match can follow a true one.
    """
    offset = _SAMPLE_BYTES - _TIME_BYTES
    is_candidate = octets[offset - 1 : -_TIME_BYTES] == _TIME_TAG
    is_candidate &= octets[offset : 1 - _TIME_BYTES] >= 0x80
    bits = np.packbits(is_candidate, bitorder="little")
    indices = (bits != 0).nonzero()[0]
    return 8 * indices + _HIGHEST_BITS.take(bits[indices])


def _find_label_starts(headers: NDArray[np.int32], ends: _Integers) -> _Integers:
    # LENGTH has one byte or two.
    is_long = headers >> 15 & 1
    lengths = (headers >> 8 & 0x7F) | (headers >> 9 & 0x7F80) * is_long
    label_starts: _Integers = np.concatenate([[0], ends[:-1]]) + (2 + is_long)
    if (headers & 0xFF != _SERIES_TAG).any() or (label_starts + lengths != ends).any() or lengths.max() >= 1 << 14:
        raise IrregularRequestError
    return label_starts


def _copy_ranges(body: bytes, starts: _Integers, ends: _Integers) -> pa.BinaryArray:
    if (starts >= ends).any():
        raise IrregularRequestError
    offsets = np.empty(2 * len(starts), np.int32)
    offsets[0::2], offsets[1::2] = starts, ends
    ranges_and_gaps = pa.Array.from_buffers(
        pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(body)]
    )
    return pc.take(ranges_and_gaps, pa.arange(0, len(offsets), 2), boundscheck=False)


def _decode_varints(varints: _Integers) -> _Integers:
    """Join the 7-bit groups of each of `varints`: first in pairs, and then the three pairs."""
    pairs = (varints & 0x007F007F007F) | (varints >> 1 & 0x3F803F803F80)
    return (pairs & 0x3FFF) | (pairs >> 2 & 0x3FFF << 14) | (pairs >> 4 & 0x3FFF << 28)
