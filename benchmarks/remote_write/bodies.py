"""Builds the requests that a Prometheus server sends for a number of node exporters."""

import random
import struct
import time
from collections.abc import Iterator
from itertools import batched, chain, count
from typing import NamedTuple
from zlib import crc32

import pyarrow

from benchmarks.remote_write.node_exporter import Labels, Series, list_target_series

_SCRAPE_INTERVAL_MILLISECONDS = 15_000
_SEED = 1


class Load(NamedTuple):
    series_count: int
    scrape_count: int
    samples_per_request: int
    # Each shard has one connection, and a fixed subset of the series.
    shard_count: int
    # The fraction of the targets that are replaced by new ones at each scrape.
    churn: float

    @property
    def sample_count(self) -> int:
        return self.series_count * self.scrape_count


class _Target:
    """An exporter. Its series' labels are encoded once, and grouped by shard."""

    def __init__(self, number: int, series: list[Series], shard_count: int, rng: random.Random) -> None:
        self._offset_milliseconds = rng.randrange(_SCRAPE_INTERVAL_MILLISECONDS)
        self._series_by_shard: list[list[tuple[bytes, Iterator[float]]]] = [[] for _ in range(shard_count)]
        target_labels = {"instance": f"wn{number:05}.site{number % 7}.example.org:9100", "job": "node"}
        for labels, generate_values in series:
            encoded_labels = _encode_labels(labels | target_labels)
            self._series_by_shard[crc32(encoded_labels) % shard_count].append((encoded_labels, generate_values(rng)))

    def scrape_shard(self, shard: int, start_milliseconds: int) -> list[bytes]:
        """Return a TimeSeries message with one sample for each series of `shard`. A value of 0 is omitted."""
        timestamp = b"\x10" + _encode_varint(start_milliseconds + self._offset_milliseconds)
        return [
            _encode_field(1, labels + _encode_field(2, _encode_value(next(values)) + timestamp))
            for labels, values in self._series_by_shard[shard]
        ]


def build_bodies(load: Load) -> list[list[bytes]]:
    """Return each shard's compressed requests. The last scrape is in the recent past."""
    rng, target_series, numbers = random.Random(_SEED), list_target_series(), count()
    series_by_target = [
        target_series[: load.series_count - start] for start in range(0, load.series_count, len(target_series))
    ]
    targets = [_Target(next(numbers), series, load.shard_count, rng) for series in series_by_target]
    bodies: list[list[bytes]] = [[] for _ in range(load.shard_count)]
    queues: list[list[bytes]] = [[] for _ in range(load.shard_count)]
    first_start = int(time.time() * 1000) - load.scrape_count * _SCRAPE_INTERVAL_MILLISECONDS
    for scrape in range(load.scrape_count):
        start = first_start + scrape * _SCRAPE_INTERVAL_MILLISECONDS
        for shard, queue in enumerate(queues):
            queue += chain.from_iterable(target.scrape_shard(shard, start) for target in targets)
            full_count = len(queue) - len(queue) % load.samples_per_request
            if scrape == load.scrape_count - 1:
                full_count = len(queue)
            bodies[shard] += map(_compress_request, batched(queue[:full_count], load.samples_per_request, strict=False))
            del queue[:full_count]
        for index, series in enumerate(series_by_target):
            if rng.random() < load.churn:
                targets[index] = _Target(next(numbers), series, load.shard_count, rng)
    return bodies


def _compress_request(time_series: tuple[bytes, ...]) -> bytes:
    return bytes(pyarrow.compress(b"".join(time_series), "snappy"))


def _encode_labels(labels: Labels) -> bytes:
    return b"".join(
        _encode_field(1, _encode_field(1, name.encode()) + _encode_field(2, value.encode()))
        for name, value in sorted(labels.items())
    )


def _encode_value(value: float) -> bytes:
    return struct.pack("<Bd", 0x09, value) if value else b""


def _encode_field(number: int, content: bytes) -> bytes:
    return b"%c%b%b" % (number << 3 | 2, _encode_varint(len(content)), content)


def _encode_varint(number: int) -> bytes:
    return b"%c" % number if number < 0x80 else b"%c%b" % (number & 0x7F | 0x80, _encode_varint(number >> 7))
