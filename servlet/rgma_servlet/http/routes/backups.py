"""The route for backups."""

import logging
import zlib
from collections.abc import Iterator
from itertools import chain

from werkzeug.wsgi import ClosingIterator

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.principal import ADMIN
from rgma_servlet.http import encoding
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.maintenance.backup import BackupService

log = logging.getLogger(__name__)


def build_routes(backup_service: BackupService) -> ApiBlueprint:
    blueprint = ApiBlueprint("backups", pool=Pool.MAINTENANCE)
    route = blueprint.define_route

    @route("GET", "/backup", role=ADMIN)
    def stream_backup(call: Call) -> object:
        """Stream a backup, in msgpack only: frames whose `data` form the file, then one with the file's `crc32`."""
        if call.response_type != wire.MSGPACK:
            raise PermanentError(ErrorCode.BAD_REQUEST, f"use `rgma backup`, or send `Accept: {wire.MSGPACK}`")
        chunks = backup_service.stream_backup()
        first_chunk = next(chunks)  # Before the status is sent, so that an early error gets an error status.
        log.info("%s began a backup", call.principal.name)
        frames = _encode_frames(call, chain([first_chunk], chunks))
        return encoding.build_raw_response(wire.MSGPACK, ClosingIterator(frames, chunks.close))

    return blueprint


def _encode_frames(call: Call, chunks: Iterator[bytes]) -> Iterator[bytes]:
    checksum = 0
    try:
        for chunk in chunks:
            call.check_token()
            checksum = zlib.crc32(chunk, checksum)
            yield wire.pack({"data": chunk})
        yield wire.pack({"crc32": checksum})
    except Exception as error:
        yield wire.pack({"error": encoding.to_rgma_error(error).to_wire()})
