"""High-water marks in memory, which show that nearly every line is new without a read of the store.

Time is divided into buckets of about 9 minutes, and a bucket has a mark for each of its series. So a backfill does not
compete with current points, and a series that ends is forgotten with its last bucket. A line that a mark covers may
be stored, and `deduplication` compares it with the store.

That costs milliseconds, and after a stall all agents resend at once. So a mark also has a fingerprint of the series'
lines in its last small request, by which the event loop recognises the usual retry.
"""

import threading
from collections import Counter, deque
from collections.abc import Iterable
from itertools import batched
from weakref import WeakKeyDictionary

import msgspec

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.wal.table_log import TableLog

# A bucket's number is a timestamp in microseconds, shifted right by this.
BUCKET_BITS = 29
_BUCKET_NANOSECONDS = 1000 << BUCKET_BITS
# From its lowest bit, a mark has the end of the series' points, in nanoseconds from the start of the bucket, then the
# fingerprint, and then a bit for each field of the newest point. The last two are 0 if they are unknown.
_END_BITS, _FINGERPRINT_BITS = 40, 60
_END_MASK, _FINGERPRINT_MASK = (1 << _END_BITS) - 1, (1 << _FINGERPRINT_BITS) - 1
_FIELDS_SHIFT = _END_BITS + _FINGERPRINT_BITS
# Each mark takes 130 to 180 bytes.
_MAX_MARK_COUNT = 1 << 20
_MAX_BUCKET_COUNT = 1 << 15
_BUCKET_LIFETIME_SECONDS = 1800
_MAX_MISSED_BUCKETS = 64
# The event loop may wait for the lock while a thread updates this many marks.
_MARKS_PER_SLICE = 1024
_PENDING_TIMEOUT_SECONDS = 30

# A line's row, the hash of its series, its time in epoch nanoseconds, its fields' text, and a bit for each's column.
type LineSummary = tuple[int, int, int, bytes, int]
# A bucket's number, the hash of a series, and the offsets of its first and last line in the bucket, in nanoseconds.
type SeriesRange = tuple[int, int, int, int]


class _Bucket(msgspec.Struct):
    # By the hash of the series.
    marks: dict[int, int]
    # The mark of any other series.
    default_mark: int = 0


class TableMarks:
    """One table's buckets, by number."""

    def __init__(self, is_empty: bool) -> None:
        # A writer holds it from `PointIndex.raise_marks` until its lines are durable.
        self.write_lock = threading.Lock()
        self.buckets: dict[int, _Bucket] = {}
        # A missing bucket has no points, unless its number is in this range. None stands for all numbers.
        self.stored_numbers = range(0) if is_empty else None
        self._miss_counts: Counter[int] = Counter()

    def may_have_points(self, number: int) -> bool:
        return self.stored_numbers is None or number in self.stored_numbers

    def select_buckets_to_load(self, numbers: Iterable[int]) -> list[int]:
        """Count a miss for the last two of the buckets `numbers` that are not loaded. Return those missed before.

        A load reads all of a bucket's series, which a single late line or a sparse backfill would not repay.
        """
        missed_numbers = sorted(
            filter(self.may_have_points, {number for number in numbers if number not in self.buckets})
        )[-2:]
        if len(self._miss_counts) > _MAX_MISSED_BUCKETS:
            self._miss_counts.clear()
        self._miss_counts.update(missed_numbers)
        return [number for number in missed_numbers if self._miss_counts[number] > 1]


class PendingWrite(msgspec.Struct, eq=False):
    """A small request's new marks, until its lines are durable."""

    marks: list[tuple[TableMarks, _Bucket, dict[int, int]]]
    # By index in the request: the rows of each vector that are already stored.
    resent_rows: dict[int, set[int]]
    # Held until `PointIndex.finish_write`.
    lock: threading.Lock


class PointIndex:
    """The marks of all tables, in bounded memory. It is thread-safe."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # Guards everything below, and the buckets.
        self._tables: WeakKeyDictionary[TableLog, TableMarks] = WeakKeyDictionary()
        # Each bucket's monotonic expiry time, table and number. Oldest first.
        self._expiry_queue: deque[tuple[float, TableMarks, int]] = deque()
        self._mark_count = 0
        self._has_new_bucket = False
        self._pending_writes: set[PendingWrite] = set()

    def get_table_marks(self, log: TableLog) -> TableMarks:
        with self._lock:
            if (table := self._tables.get(log)) is None:
                table = self._tables[log] = TableMarks(is_empty=not log.recovered_end)
            return table

    def try_start_write(self, vectors: Iterable[tuple[TableMarks, int, list[LineSummary]]]) -> PendingWrite | None:
        """Raise the marks if every line is certainly new or certainly stored. Otherwise return None, with no effect.

        The seed of a vector's fingerprints must differ for another publisher, and after any other kind of write.
        """
        write = PendingWrite([], {}, threading.Lock())
        with self._lock:
            for index, (table, seed, lines) in enumerate(vectors):
                if (resent_rows := self._stage_marks(write, table, seed, lines)) is None:
                    return None
                if resent_rows:
                    write.resent_rows[index] = resent_rows
            for _, bucket, staged_marks in write.marks:
                self._mark_count -= len(bucket.marks)
                bucket.marks.update(staged_marks)
                self._mark_count += len(bucket.marks)
            self._enforce_limits()
            write.lock.acquire()
            self._pending_writes.add(write)
        return write

    def finish_write(self, write: PendingWrite, is_durable: bool) -> None:
        with self._lock:
            if not is_durable:
                for _, bucket, staged_marks in write.marks:
                    for series in staged_marks.keys() & bucket.marks.keys():
                        bucket.marks[series] &= _END_MASK
            self._pending_writes.remove(write)
        write.lock.release()

    def wait_for_pending_writes(self, table: TableMarks) -> None:
        """Wait until the writes to `table` that `try_start_write` has accepted so far are finished."""
        with self._lock:
            pending_writes = list(self._pending_writes)
        for write in pending_writes:
            if any(other_table is table for other_table, _, _ in write.marks):
                if not write.lock.acquire(timeout=_PENDING_TIMEOUT_SECONDS):
                    reason = f"an earlier write to the table is not durable after {_PENDING_TIMEOUT_SECONDS} seconds"
                    raise TemporaryError(ErrorCode.BUSY, reason)
                write.lock.release()

    def raise_marks(self, table: TableMarks, ranges: Iterable[SeriesRange]) -> list[bool]:
        """Raise the marks above `ranges`. Return for each whether it may include a stored point."""
        is_covered = []
        for ranges_slice in batched(ranges, _MARKS_PER_SLICE, strict=False):
            with self._lock:
                for number, series, first_offset, last_offset in ranges_slice:
                    if not (bucket := table.buckets.get(number) or self._try_add_empty_bucket(table, number)):
                        is_covered.append(True)
                        continue
                    if (mark := bucket.marks.get(series)) is None:
                        mark = bucket.default_mark
                        self._mark_count += 1
                    is_covered.append(first_offset < (end := mark & _END_MASK))
                    bucket.marks[series] = end if last_offset < end else last_offset + 1
                self._enforce_limits()
        return is_covered

    def load_bucket(self, table: TableMarks, number: int, last_times: Iterable[tuple[str | None, int]]) -> None:
        """Add a bucket, given each series' last stored timestamp in it. The series None stands for all series."""
        bucket = _Bucket({})
        for series, time in last_times:
            end = (time - (number << BUCKET_BITS) + 1) * 1000
            if series is None or len(bucket.marks) >= _MAX_MARK_COUNT:
                bucket.default_mark = max(bucket.default_mark, end)
            else:
                bucket.marks[hash(series)] = max(bucket.marks.get(hash(series), 0), end)
        with self._lock:
            self._add_bucket(table, number, bucket)
            self._enforce_limits()

    def _stage_marks(
        self, write: PendingWrite, table: TableMarks, seed: int, lines: list[LineSummary]
    ) -> set[int] | None:
        """Add the marks of `lines` to `write`, and return the resent rows. Return None if any line is in doubt."""
        resent_rows: set[int] = set()
        # By bucket number and series: the covered rows that no fingerprint has confirmed yet.
        doubtful_rows: dict[tuple[int, int], list[int]] = {}
        marks_by_number: dict[int, dict[int, int]] = {}
        previous_time = None
        for row, series, time, text, fields in lines:
            if time != previous_time:
                number, offset = divmod(previous_time := time, _BUCKET_NANOSECONDS)
                if not (next_bucket := table.buckets.get(number) or self._try_add_empty_bucket(table, number)):
                    return None
                bucket, staged_marks = next_bucket, marks_by_number.setdefault(number, {})
                if not staged_marks:
                    write.marks.append((table, bucket, staged_marks))
                line_end = offset + 1
            if mark := staged_marks.get(series):
                fingerprint = hash((mark >> _END_BITS & _FINGERPRINT_MASK, time, text)) & _FINGERPRINT_MASK
            else:
                mark = bucket.marks.get(series, bucket.default_mark)
                fingerprint = hash((seed, time, text)) & _FINGERPRINT_MASK
            if line_end > (end := mark & _END_MASK):
                end = line_end
            elif line_end == end and (point_fields := mark >> _FIELDS_SHIFT) and fields & ~point_fields:
                fields |= point_fields
            else:
                fields = mark >> _FIELDS_SHIFT
                doubtful_rows.setdefault((number, series), []).append(row)
                if fingerprint == bucket.marks.get(series, 0) >> _END_BITS & _FINGERPRINT_MASK:
                    resent_rows.update(doubtful_rows.pop((number, series)))
            staged_marks[series] = (fields << _FINGERPRINT_BITS | fingerprint) << _END_BITS | end
        if doubtful_rows or (resent_rows and self._has_pending_series(table, {line[1] for line in lines})):
            return None
        return resent_rows

    def _has_pending_series(self, table: TableMarks, series: set[int]) -> bool:
        return any(
            other_table is table and not series.isdisjoint(staged_marks)
            for write in self._pending_writes
            for other_table, _, staged_marks in write.marks
        )

    def _try_add_empty_bucket(self, table: TableMarks, number: int) -> _Bucket | None:
        return None if table.may_have_points(number) else self._add_bucket(table, number, _Bucket({}))

    def _add_bucket(self, table: TableMarks, number: int, bucket: _Bucket) -> _Bucket:
        self._expiry_queue.append((self._clock.monotonic() + _BUCKET_LIFETIME_SECONDS, table, number))
        self._mark_count += len(bucket.marks)
        self._has_new_bucket = True
        table.buckets[number] = bucket
        return bucket

    def _enforce_limits(self) -> None:
        if self._has_new_bucket:
            self._remove_old_buckets()
        if self._mark_count > _MAX_MARK_COUNT:
            self._merge_oldest_marks()

    def _remove_old_buckets(self) -> None:
        queue, now, self._has_new_bucket = self._expiry_queue, self._clock.monotonic(), False
        while len(queue) > _MAX_BUCKET_COUNT or (queue and queue[0][0] < now):
            _, table, number = queue.popleft()
            numbers = table.stored_numbers or range(number, number)
            table.stored_numbers = range(min(numbers.start, number), max(numbers.stop, number + 1))
            self._mark_count -= len(table.buckets.pop(number).marks)

    def _merge_oldest_marks(self) -> None:
        """Replace the marks of the oldest buckets by one for each bucket, until a tenth of the limit is free."""
        for _, table, number in self._expiry_queue:
            if self._mark_count <= 0.9 * _MAX_MARK_COUNT:
                return
            bucket = table.buckets[number]
            last_end = max(map(_END_MASK.__and__, bucket.marks.values()), default=0)
            self._mark_count -= len(bucket.marks)
            bucket.marks, bucket.default_mark = {}, max(bucket.default_mark, last_end)
