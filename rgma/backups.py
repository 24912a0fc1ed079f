"""Download of a servlet's backup to a file."""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.transport.client import Transport, build_path


async def download_backup(transport: Transport, output_path: Path) -> int:
    """Download a backup to `output_path`, and return its size in bytes.

    The file is created or replaced atomically, after the download is complete.
    """
    if output_path.exists() and not output_path.is_file():  # The rename would replace a device such as /dev/stdout.
        raise PermanentError(ErrorCode.BAD_REQUEST, f"{output_path} is not a regular file")
    if not output_path.parent.is_dir():
        raise PermanentError(ErrorCode.BAD_REQUEST, f"directory {output_path.parent} does not exist")
    output_path = output_path.resolve()
    temporary_path = output_path.with_name(f"{output_path.name}.{os.urandom(4).hex()}.draft")
    try:
        with files.create_private_file(temporary_path) as file:
            await transport.retry(lambda: _download_to_file(transport, file))
            file.flush()
            await transport.runtime.run_file_io(files.sync_file, file.fileno())
            size = file.tell()
        temporary_path.replace(output_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    await transport.runtime.run_file_io(files.sync_path, output_path.parent)
    return size


async def _download_to_file(transport: Transport, file: BinaryIO) -> None:
    file.seek(0)
    file.truncate()
    checksum = 0
    stream = await transport.open_stream(build_path("backup"))
    with stream.exchange:
        while "crc32" not in (frame := await transport.read_frame(stream)):
            checksum = zlib.crc32(frame["data"], checksum)
            await transport.runtime.run_file_io(file.write, frame["data"])
    if frame["crc32"] != checksum:
        raise TemporaryError(ErrorCode.UNREACHABLE, "the downloaded backup failed its CRC-32 check")
