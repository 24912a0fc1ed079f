"""Redis streams through redis-py and hiredis."""

from collections.abc import Iterator, Sequence

import hiredis  # noqa: F401  (without it, redis-py would silently use its slow parser)
import msgpack
import redis

from benchmarks.dataset import TABLE, Row
from benchmarks.processes import LOOPBACK
from benchmarks.result_checks import ResultRow
from benchmarks.systems.base import MessageBroker

# One packed field is faster to write and read than one field per column, and preserves value types.
FIELD = b"row"


class RedisStreams(MessageBroker):
    program = "redis-server"
    debian_package = "redis-server"
    syncs_before_reply = True
    description = "redis-py with hiredis, pipelined XADD of one msgpack entry a tuple, appendfsync always"
    max_tuple_count = 400_000
    replay_batch_size = 1_000  # larger replies are slower to parse

    def start(self) -> None:
        self.launch_server(
            *("--bind", LOOPBACK, "--port", str(self.port), "--dir", str(self.directory)),
            *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
        )
        self.client = self.cleanup.enter_context(redis.Redis(LOOPBACK, self.port, protocol=2))

    def get_version(self) -> str:
        return str(self.client.info("server")["redis_version"])

    def insert(self, vector: list[Row]) -> None:
        pack = msgpack.Packer().pack
        pipeline = self.client.pipeline()  # one transaction, so one sync
        for row in vector:
            # xadd() would validate its options for every row. The id generated for "*" is the timestamp.
            pipeline.execute_command("XADD", TABLE, "*", FIELD, pack(row))
        pipeline.execute()

    def count_messages(self) -> int:
        return int(self.client.xlen(TABLE))

    def replay(self, count: int) -> Iterator[Sequence[ResultRow]]:
        start = b"-"
        while entries := self.client.xrange(TABLE, start, count=self.replay_batch_size):
            yield [msgpack.unpackb(fields[FIELD], use_list=False) for _, fields in entries]
            start = b"(" + entries[-1][0]
