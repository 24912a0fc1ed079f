"""The write-ahead logs. Each table has one, and an insert is committed when its record is durable.

The store, the deduplication index, consumers and republishers all read the log, each from its own position.

Life cycle
----------
Open. `LogManager.open` returns an `rgma.log.Log`: segment files in `logs/TABLE_ID/`, or a JetStream stream in a
cluster. `TableLog` wraps it, checks that the positions of the store and of the deduplication index lie within it, and
reloads the idempotency records that the index does not have yet.

Append. `store.log_writer.LogWriter` is the only writer. For a group of requests, it does this:

    result = log.append(writes)             # For each of the group's tables.
    sync_logs({log: result.unsynced})

`TableLog.try_commit` does both for a lone small vector. The body of a very large one is first written to a file of its
own, which then becomes the next segment: see `drafts`.

A retry appends nothing, and waits for its first attempt. The idempotency record is part of the log record, so a crash
keeps both or neither.

Sync. `sync_logs` starts the sync of every log before it waits for any (group commit). On disk, they share one sync of
the commit log. In JetStream, they publish concurrently. Readers see a record only after that, so nothing is delivered
that a crash could undo. If an fsync fails, the unsynced records are discarded and their writers get `disk_error`. In
JetStream they stay pending, because they may have been stored, and the next sync sends them again.

Read. `TableLog.read` returns decoded `LogEntry`s, and `spans.Span` joins their tuples into one Arrow batch. Reads
are limited by the size of that batch. Each sync calls the readers' `wakeup_listeners`.

Apply. In the background, `store.applier` copies records to the store, and `TableLog.flush_idempotency_records` copies
idempotency records to the deduplication index. Each commits its log position with its data, and resumes from there.

Trim. `store.log_retention` removes whole segments, oldest first, and never beyond either of those positions. Record
numbers are not reused. Reading a trimmed record raises `GapError`.

The commit log
--------------
On disk, records are written to their table's segment at once. A commit then copies the same bytes, with their segment
and offset, to the `commit_log`, and syncs only that. A checkpoint switches to a new commit log file, syncs the segments
that the old one covers, and removes it. So every durable record is in a synced segment or in the commit log, and a
reader's position may be ahead of the synced part of a segment. Replaying a commit is always safe, for these reasons:

- Committed bytes never change. A repair, which rewrites segments, first replays and removes the commit log.
- A failed commit may be on disk, so it is erased durably before its offsets and record numbers are reused.
- A commit is skipped if its segment has been removed, or has another log id. `commit_format` describes the file.

`file_logs.CommittedLog` syncs its own segment instead for a large record, before a roll, and after any failure. It
keeps its unsynced writes in memory, because they must be written again after a failed fsync.

Recovery
--------
The commit log is replayed first, and removed once the segments are synced. That fills any holes before the last durable
record of each table. A clean shutdown leaves no commit log. If it is corrupt, the servlet does not start.

Opening a log on disk then reads its newest segment, with one of three outcomes:

    clean end    Every record is intact.
    torn tail    A crash interrupted the last writes. They were never synced, so they are truncated.
    corruption   A synced record is missing or fails its checksum. No segment is modified.

Corruption, whether it is found then or by a later read, quarantines the table: its reads and appends raise
`QuarantineError`, and other tables are unaffected. `rgma check --repair` replaces each unreadable record with a
`LostRecord` and starts a new epoch. A cursor names its epoch, so one from before a repair or a restore is recognised.

Record format
-------------
`rgma.log.format` frames and checksums each payload on disk, and `cluster.message_format` does so in JetStream. The
payload, which `records` encodes, is the same in both:

    header length   u32, little-endian
    header          msgpack list: [version, type index, time, previous record's time, fields]
    padding         zeros, up to a multiple of 8 bytes, so that Arrow reads the body without a copy
    body            the remaining bytes

Times are in microseconds since the Unix epoch. `fields` lists the fields of the record's type by position:

    0  Vector       An insert. The body is one Arrow IPC record batch without its schema, which is the table's first
                    `column_count` columns and RgmaTimestamp. A republisher's attachment may follow it.
                    With `has_row_body`, which version 2 added for small vectors, the body is instead a msgpack list of
                    rows with the same columns. Dates are days since the epoch; times and timestamps are microseconds.
                    With `parts`, the record joins the small vectors of one group commit. Each part is a producer id,
                    a row count and an idempotency record, and the body is the parts' lists of rows, concatenated.
                    With `has_packed_body`, it has the insert's packed columns, as `packed_bodies` describes.
                    With `has_sample_body`, it has compressed Prometheus samples, as `samples` describes.
                    Those two expand when they are read, to `decoded_size` bytes.
    1  Cleanup      A clean-up or a DELETE. It has no body.
    2  LostRecord   A placeholder that keeps the numbers of later records unchanged. It has no fields and no body.

The session journal is a `Log` from the same `LogManager`, with other payloads: see `sessions.tracker`.
"""
