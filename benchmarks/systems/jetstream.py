"""NATS JetStream through nats-py."""

import asyncio
from collections.abc import Iterator, Sequence

import msgpack
import nats
from nats.js.api import AckPolicy, ConsumerConfig, StorageType

from benchmarks.dataset import TABLE, Row
from benchmarks.processes import LOOPBACK, TIMEOUT_SECONDS
from benchmarks.result_checks import ResultRow
from benchmarks.systems.base import MessageBroker


class JetStream(MessageBroker):
    program = "nats-server"
    debian_package = "nats-server"
    syncs_before_reply = False
    description = "nats-py, asynchronous publish of one msgpack message a tuple, file storage"
    max_tuple_count = 50_000

    def start(self) -> None:
        self.launch_server(
            "--addr", LOOPBACK, "--port", str(self.port), "--jetstream", "--store_dir", str(self.directory)
        )
        self.run = self.cleanup.enter_context(asyncio.Runner()).run
        self.client = self.run(nats.connect(f"nats://{LOOPBACK}:{self.port}", allow_reconnect=False))
        self.cleanup.callback(lambda: self.run(self.client.close()))
        self.jetstream = self.client.jetstream(publish_async_max_pending=10_000)
        self.run(self.jetstream.add_stream(name=TABLE, subjects=[TABLE], storage=StorageType.FILE))

    def get_version(self) -> str:
        version = self.client.connected_server_version
        return f"{version.major}.{version.minor}.{version.patch}"

    def insert(self, vector: list[Row]) -> None:
        self.run(self._publish_vector(vector))

    async def _publish_vector(self, vector: list[Row]) -> None:
        pack = msgpack.Packer().pack
        # The server timestamps each message.
        acknowledgements = [await self.jetstream.publish_async(TABLE, pack(row)) for row in vector]
        async with asyncio.timeout(TIMEOUT_SECONDS):
            for acknowledgement in acknowledgements:
                await acknowledgement

    def count_messages(self) -> int:
        return self.run(self.jetstream.stream_info(TABLE)).state.messages

    def replay(self, count: int) -> Iterator[Sequence[ResultRow]]:
        consumer_config = ConsumerConfig(ack_policy=AckPolicy.NONE)
        subscription = self.run(self.jetstream.pull_subscribe(TABLE, config=consumer_config))
        while count > 0:
            messages = self.run(subscription.fetch(min(count, self.replay_batch_size), TIMEOUT_SECONDS))
            count -= len(messages)
            yield [msgpack.unpackb(message.data, use_list=False) for message in messages]
        self.run(subscription.unsubscribe())
