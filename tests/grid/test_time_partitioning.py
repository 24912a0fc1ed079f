"""Time partitioning, for every overlap of three data sources over four timestamps."""

from itertools import product

from rgma_servlet.query.distributed.time_partitioning import DataSource, partition_time_range


def test_each_timestamp_is_read_from_one_complete_source_or_merged_from_all_candidates():
    times = range(4)
    for bounds, since, until in product(product(product(times, times), repeat=3), times, times):
        sources = [DataSource(str(number), None, None, *source_bounds) for number, source_bounds in enumerate(bounds)]
        partitions = partition_time_range(sources, since, until)
        for time in times:
            covering_partitions = [partition for partition in partitions if partition.since <= time < partition.until]
            chosen_sites = {partition.source.site for partition in covering_partitions}
            is_complete = any(partition.source.complete_since <= time for partition in covering_partitions)
            if since <= time < until:
                assert is_complete or chosen_sites >= {
                    source.site for source in sources if source.oldest_timestamp <= time
                }
                assert len(covering_partitions) < 2 or all(partition.needs_merge for partition in covering_partitions)
            else:
                assert not covering_partitions
