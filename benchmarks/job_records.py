"""A seeded dataset of finished batch jobs: few repeated keys, numbers that do not compress, and explicit times."""

import random
from datetime import UTC, datetime, timedelta

from benchmarks.dataset import SITE_COUNT

JOB_TABLE = "job_record"
# The primary key is (site, job_id). As in the standard dataset, totals are of the first and third values.
JOB_COLUMN_TYPES = {
    "site": str,
    "job_id": int,
    "wall_seconds": float,
    "cpu_seconds": float,
    "memory_kb": int,
    "owner": str,
    "queue": str,
}
_OWNER_COUNT = 500
_QUEUES = ("short", "long", "multicore", "gpu")
_RERUN_FRACTION = 0.02
_MAX_INTERVAL_MICROSECONDS = 20_000

# The last value is the time at which the job finished.
JobRecord = tuple[str, int, float, float, int, str, str, datetime]


def generate_job_records(count: int, seed: int = 1) -> list[JobRecord]:
    """Generate `count` records in the order of their times, which are all in the past."""
    rng = random.Random(seed)
    # Each owner uses one site, so there are 2,000 combinations of the text values, as in the standard dataset.
    owners = [(f"site{index % SITE_COUNT:02}", f"user{index:03}@vo{index % 7}.org") for index in range(_OWNER_COUNT)]
    finish_time = datetime.now(UTC) - timedelta(microseconds=count * _MAX_INTERVAL_MICROSECONDS)
    records: list[JobRecord] = []
    for index in range(count):
        if records and rng.random() < _RERUN_FRACTION:
            site, job_id, *_, owner, _, _ = rng.choice(records)
        else:  # Jobs finish in a different order than they were submitted in.
            (site, owner), job_id = rng.choice(owners), 10_000_000 + 16 * index + rng.randrange(1 << 20)
        wall_seconds, memory_kb = rng.expovariate(1 / 3600), rng.randrange(1 << 24)
        finish_time += timedelta(microseconds=rng.randrange(_MAX_INTERVAL_MICROSECONDS))
        cpu_seconds, queue = wall_seconds * rng.random(), rng.choice(_QUEUES)
        records.append((site, job_id, wall_seconds, cpu_seconds, memory_kb, owner, queue, finish_time))
    return records
