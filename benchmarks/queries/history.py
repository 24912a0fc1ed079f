"""The history that each system loads: one sample of every host every ten seconds."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache

import pyarrow as pa

from benchmarks.dataset import COLUMNS, HOST_COUNT, generate_rows

TIMESTAMP = "RgmaTimestamp"
END_TIME = datetime(2026, 1, 1, 20, tzinfo=UTC)
_INTERVAL = timedelta(seconds=10)
_MAX_GENERATED_VECTORS = 1000


def iterate_vectors(tuple_count: int) -> Iterator[pa.Table]:
    """Yield vectors of `HOST_COUNT` tuples, oldest first. The last one's timestamp is just before `END_TIME`."""
    rng, vector_count = random.Random(1), tuple_count // HOST_COUNT
    generated_count = min(vector_count, _MAX_GENERATED_VECTORS)
    samples = _generate_samples(generated_count + 1)
    keys, values = samples.select(COLUMNS[:2]).slice(0, HOST_COUNT), samples.select(COLUMNS[2:])
    for index in range(vector_count):
        # In each repetition a host takes the values of another, so that no system can compress the repetitions.
        repetition, position = divmod(index, generated_count)
        columns = values.slice(position * HOST_COUNT + repetition % HOST_COUNT, HOST_COUNT).columns
        time = END_TIME - (vector_count - index) * _INTERVAL + timedelta(milliseconds=rng.randrange(1000))
        yield pa.table([*keys.columns, *columns, pa.repeat(time, HOST_COUNT)], names=[*COLUMNS, TIMESTAMP])


def list_keys() -> list[tuple[str, str]]:
    """Return the site and the name of each host."""
    return [row[:2] for row in generate_rows(HOST_COUNT)]


@cache
def _generate_samples(vector_count: int) -> pa.Table:
    return pa.table(list(zip(*generate_rows(vector_count * HOST_COUNT), strict=True)), names=COLUMNS)
