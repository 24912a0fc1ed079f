"""Dumps of a PostgreSQL database and of JetStream streams, in forms that do not depend on a server's version."""

import asyncio
import base64
import json
import subprocess
from contextlib import asynccontextmanager, contextmanager

import nats

# The keys of a stream's configuration that R-GMA sets. The others have the server's defaults.
_STREAM_CONFIG_KEYS = ("name", "description", "subjects", "num_replicas", "storage", "max_msgs")
# Comments, psql commands and session settings, which vary with the version of pg_dump.
_VERSION_SPECIFIC_PREFIXES = ("--", "\\", "SET ")
_TIMEOUT_SECONDS = 30


def dump_database(pg_dump_path, url):
    """Return the schema and data of the database at `url`, as SQL that any driver can execute."""
    command = [pg_dump_path, "--inserts", "--no-owner", "--no-privileges", url]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(_VERSION_SPECIFIC_PREFIXES))


def dump_streams(urls):
    """Return the configuration, first sequence number and Base64 messages of every stream."""

    async def dump_all():
        async with _connect_jetstream(urls) as jetstream:
            return [await _dump_stream(jetstream, info) for info in await jetstream.streams_info()]

    return json.dumps(asyncio.run(dump_all()), indent=2)


@contextmanager
def load_streams(urls, dump):
    """Create the streams of `dump`, a result of `dump_streams`, for the duration of the block."""
    streams = json.loads(dump)

    async def load_all():
        async with _connect_jetstream(urls) as jetstream:
            for stream in streams:
                await _load_stream(jetstream, stream)

    async def delete_all():
        async with _connect_jetstream(urls) as jetstream:
            for stream in streams:
                await jetstream.delete_stream(stream["config"]["name"])

    asyncio.run(load_all())
    try:
        yield
    finally:
        asyncio.run(delete_all())


@asynccontextmanager
async def _connect_jetstream(urls):
    async with await nats.connect(urls) as client:
        yield client.jetstream(timeout=_TIMEOUT_SECONDS)


async def _dump_stream(jetstream, info):
    sequences = range(info.state.first_seq, info.state.last_seq + 1) if info.state.messages else ()
    messages = [await jetstream.get_msg(info.config.name, sequence) for sequence in sequences]
    return {
        "config": {key: getattr(info.config, key) for key in _STREAM_CONFIG_KEYS},
        "first_sequence": max(info.state.first_seq, 1),
        "messages": [base64.b64encode(message.data).decode() for message in messages],
    }


async def _load_stream(jetstream, stream):
    config, first_sequence = stream["config"], stream["first_sequence"]
    await jetstream.add_stream(**config)
    # A server before 2.10 cannot start a stream at a given sequence number, so placeholders take the earlier ones.
    messages = [b""] * (first_sequence - 1) + list(map(base64.b64decode, stream["messages"]))
    for sequence, data in enumerate(messages, 1):
        assert (await jetstream.publish(config["subjects"][0], data)).seq == sequence
    if first_sequence > 1:
        await jetstream.purge_stream(config["name"], seq=first_sequence)
