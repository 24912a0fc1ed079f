"""Copies large buffers without holding the GIL. With its page faults, a copy can take a millisecond for each MiB."""

import io

import pyarrow as pa

_MAX_BYTES_WITH_GIL = 4 << 20


def join_buffers(*buffers: bytes | memoryview) -> bytes:
    """As `bytes.join`, which releases the GIL only if no buffer is a memoryview."""
    if (size := sum(map(len, buffers))) <= _MAX_BYTES_WITH_GIL:
        return b"".join(buffers)
    # The zeroed pages are not touched, and `BytesIO` copies neither its initial value nor its result.
    output = io.BytesIO(bytes(size))
    with output.getbuffer() as view:
        _write_buffers(view, buffers)
    return output.getvalue()


def _write_buffers(target: memoryview, buffers: tuple[bytes | memoryview, ...]) -> None:
    writer = pa.FixedSizeBufferWriter(pa.py_buffer(target))
    for buffer in buffers:
        writer.write(buffer)
