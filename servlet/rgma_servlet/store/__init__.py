"""The store of history and latest tuples, and the path by which records reach it.

    table log > tail (Arrow, in memory) > flush > segments (Parquet) + manifest > compaction

`Applier` appends a log's records to its table's tails, in a `Transaction`. `Flusher` writes the tails as segments, and
commits them to the manifest with the log position. After a crash, the later records are applied again.

A segment is synced before a commit lists it, and is never modified. Its file is removed only after a commit has dropped
it and its readers have finished. A crash therefore leaves only unlisted files, which the next start removes.

A query reads one immutable `Relation` for each table, which `RelationScanner` presents to DuckDB.
"""
