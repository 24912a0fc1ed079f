"""Helpers that inspect and drive the store of an embedded servlet."""


def get_stored_table(servlet, table="load"):
    log = servlet.servlet.tables.schema.find_by_name(table)[0]
    return servlet.servlet.storage.store.get_table(log.table.id)


def flush_table(servlet, table="load"):
    """Write everything that was inserted into `table` as segments, and drop it from memory."""
    servlet.servlet.storage.applier.catch_up(servlet.servlet.tables.schema.find_by_name(table)[0])
    get_stored_table(servlet, table).release_memory()


def list_segments(servlet, kind="history", table="load"):
    return get_stored_table(servlet, table).committed.segments.get(kind, ())


def list_row_counts(servlet, kind="history", table="load"):
    return [segment.row_count for segment in list_segments(servlet, kind, table)]


def list_segment_files(servlet, kind="history", table="load"):
    pattern = f"{get_stored_table(servlet, table).id}-{kind}-*.parquet"
    return sorted(path.name for path in (servlet.data / "store" / "segments").glob(pattern))


def compact_when_idle(servlet):
    servlet.clock.advance(10)
    for _ in range(4):
        servlet.run_jobs("compaction")
