"""Rejects the NATS releases that can lose a stream when their processes are killed.

See https://github.com/nats-io/nats-server/issues/6888, and section 3.1 of https://jepsen.io/analyses/nats-2.12.1.
"""

import asyncio
import re
from contextlib import closing

import msgspec

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

_UNSAFE_VERSION = re.compile(r"2\.10\.2[012]\b")
_GREETING_TIMEOUT_SECONDS = 2.0


def check_version(server_name: str, version: str) -> None:
    if _UNSAFE_VERSION.match(version):
        reason = (
            f"the server {server_name} runs NATS {version}, and 2.10.20 to 2.10.22 can lose streams in a crash; "
            "upgrade all servers to 2.10.23 or later"
        )
        raise PermanentError(ErrorCode.BAD_SETTING, reason)


async def check_server(host: str | None, port: int | None) -> None:
    """Check the version in a server's greeting, which precedes TLS and authentication. Skip an unreachable server."""
    try:
        async with asyncio.timeout(_GREETING_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                greeting = msgspec.json.decode((await reader.readline()).removeprefix(b"INFO"))
    except OSError, ValueError:
        return
    check_version(greeting["server_name"], greeting["version"])
