"""Time partitions of a PostgreSQL history table: listing, creation and expiry."""

from bisect import bisect_right, insort
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from rgma.codec import wire
from rgma_servlet.common.postgresql import Session, execute_sql, get_sqlstate
from rgma_servlet.model.tables import INSERT_TIME, TIMESTAMP
from rgma_servlet.store.archive.postgres.layout import (
    MAX_TIMESTAMP_MICROS,
    Layout,
    build_internal_name,
    format_timestamp,
    quote_literal,
)
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS

_HOUR_MICROS = 3_600_000_000
_DAY_MICROS = 24 * _HOUR_MICROS
_MONTH_MICROS = 31 * _DAY_MICROS
# An hour, a day, a month, a year and a millennium. The last three follow the calendar.
_WIDTHS_MICROS = (_HOUR_MICROS, _DAY_MICROS, _MONTH_MICROS, 12 * _MONTH_MICROS, 12_000 * _MONTH_MICROS)
# A timestamp more than this many widths from the present gets a partition of the next width.
_MAX_DISTANCE_IN_WIDTHS = 40
# Each time this many partitions exist, the minimum width increases, since a query may have to lock them all.
_PARTITIONS_PER_LEVEL = 100
_LOCK_NOT_AVAILABLE = "55P03"


class Partition(NamedTuple):
    start: int
    end: int
    name: str


def list_partitions(session: Session, layout: Layout) -> list[Partition]:
    """Read the partitions from the system catalog each time, since an administrator may detach or drop one."""
    bounds = (rf"substring(bound FROM '{keyword} \(''([^'']*)''\)')::timestamptz" for keyword in ("FROM", "TO"))
    select = f"""
        SELECT {", ".join(f"(extract(epoch FROM {bound}) * 1000000)::bigint" for bound in bounds)}, oid::regclass::text
        FROM pg_inherits JOIN pg_class ON oid = inhrelid, pg_get_expr(relpartbound, oid) AS bound
        WHERE inhparent = {quote_literal(layout.rows_table)}::regclass AND bound <> 'DEFAULT'
    """
    return sorted(
        Partition(MIN_TIMESTAMP_MICROS if start is None else start, MAX_TIMESTAMP_MICROS if end is None else end, name)
        for start, end, name in execute_sql(session, select)
    )


def ensure_partitions_for_tuples(session: Session, layout: Layout, tuples: pa.Table) -> None:
    since_earliest = pc.subtract(tuples[TIMESTAMP.name].cast(pa.int64()), MIN_TIMESTAMP_MICROS)
    hours = pc.unique(pc.divide(since_earliest, _HOUR_MICROS)).to_pylist()
    now = pc.max(tuples[INSERT_TIME.name]).value
    hour_starts = (MIN_TIMESTAMP_MICROS + hour * _HOUR_MICROS for hour in sorted(hours, reverse=True))
    _ensure_partitions(session, layout, hour_starts, now)


def ensure_future_partitions(session: Session, layout: Layout, now: int) -> None:
    _ensure_partitions(session, layout, (now + step * _WIDTHS_MICROS[_get_min_level(layout)] for step in range(3)), now)


def _get_min_level(layout: Layout) -> int:
    return 0 if layout.retention_micros is not None and layout.retention_micros <= _DAY_MICROS else 1


def _ensure_partitions(session: Session, layout: Layout, times: Iterable[int], now: int) -> None:
    partitions = list_partitions(session, layout)
    for time in times:
        index = bisect_right(partitions, time, key=lambda partition: partition.start)
        gap_start = partitions[index - 1].end if index else MIN_TIMESTAMP_MICROS
        if time < gap_start:
            continue
        gap_end = partitions[index].start if index < len(partitions) else MAX_TIMESTAMP_MICROS
        widths = _WIDTHS_MICROS[_get_min_level(layout) + len(partitions) // _PARTITIONS_PER_LEVEL :]
        suitable_widths = (width for width in widths if abs(now - time) <= _MAX_DISTANCE_IN_WIDTHS * width)
        start, end = _get_period_bounds(time, next(suitable_widths, _WIDTHS_MICROS[-1]))
        insort(partitions, _create_partition(session, layout, max(start, gap_start), min(end, gap_end)))


def _get_period_bounds(time: int, width: int) -> tuple[int, int]:
    if width < _MONTH_MICROS:
        return time - time % width, time - time % width + width
    day, months = wire.from_micros(time), width // _MONTH_MICROS
    first_month = (day.year * 12 + day.month - 1) // months * months
    return _get_month_start(first_month), _get_month_start(first_month + months)


def _get_month_start(months: int) -> int:
    year, month = divmod(months, 12)
    if not 1 <= year <= 9999:
        return MIN_TIMESTAMP_MICROS if year < 1 else MAX_TIMESTAMP_MICROS
    return wire.to_micros(datetime(year, month + 1, 1, tzinfo=UTC))


def _create_partition(session: Session, layout: Layout, start: int, end: int) -> Partition:
    start_time = wire.from_micros(start)
    name = base_name = build_internal_name(layout.number, f"{start_time.year:04}{start_time:%m%d_%H}")
    # A detached partition may still have the name.
    while execute_sql(session, f"SELECT to_regclass('{name}')").scalar():
        name = f"{base_name}_{int(name[len(base_name) + 1 :] or 1) + 1}"
    end_sql = "MAXVALUE" if end == MAX_TIMESTAMP_MICROS else format_timestamp(end)
    bounds = f"FROM ({format_timestamp(start)}) TO ({end_sql})"
    # Two statements, because CREATE TABLE ... PARTITION OF would wait for all readers and block new ones.
    execute_sql(
        session, f"CREATE TABLE {name} (LIKE {layout.rows_table} INCLUDING ALL EXCLUDING INDEXES EXCLUDING IDENTITY)"
    )
    execute_sql(session, f"ALTER TABLE {layout.rows_table} ATTACH PARTITION {name} FOR VALUES {bounds}")
    return Partition(start, end, name)


class PartitionExpiry:
    """Purges expired history. It prefers dropping a partition after a short delay to deleting its rows."""

    def __init__(self) -> None:
        # By partition and retention. Scanning every partition at each purge would be too expensive.
        self._next_check_times: dict[tuple[Partition, int | None], int] = {}

    def purge_expired(self, session: Session, layout: Layout, now: int) -> None:
        expired_names, next_check_times = [], {}
        for partition in list_partitions(session, layout):
            key = partition, layout.retention_micros
            if now < self._next_check_times.get(key, now):
                next_check_times[key] = self._next_check_times[key]
            elif partition.end <= now:
                if (next_check_time := _check_expiry(session, layout, partition, now)) is None:
                    expired_names.append(partition.name)
                else:
                    next_check_times[key] = next_check_time
        self._next_check_times = next_check_times
        if expired_names:
            _drop_partitions(session, expired_names)


def _check_expiry(session: Session, layout: Layout, partition: Partition, now: int) -> int | None:
    """Return the time of the next check, or None if the partition can be dropped. May delete its expired rows."""
    rows, expired = f"FROM {partition.name}", f"FROM {partition.name} WHERE {layout.build_expired_condition(now)}"
    if execute_sql(session, f"SELECT EXISTS (SELECT {rows}) AND NOT EXISTS (SELECT {expired})").scalar():
        return now
    max_expires, max_timestamp = execute_sql(
        session,
        f"""SELECT extract(epoch FROM max("RgmaExpires")) * 1000000,
            extract(epoch FROM max("RgmaTimestamp") FILTER (WHERE "RgmaExpires" IS NULL)) * 1000000 {rows}""",
    ).one()
    last_expiry = now if max_expires is None else int(max_expires)
    if max_timestamp is not None:
        last_expiry = max(
            last_expiry,
            MAX_TIMESTAMP_MICROS if layout.retention_micros is None else int(max_timestamp) + layout.retention_micros,
        )
    if last_expiry <= now:
        return None
    max_delay = min(partition.end - partition.start, _MONTH_MICROS)
    if last_expiry <= now + max_delay:
        return last_expiry
    execute_sql(session, f"DELETE {expired}")
    return now + max_delay // 24


def _drop_partitions(session: Session, names: list[str]) -> None:
    """Drop the partitions, or leave them for the next purge if they are in use. A waiting DROP blocks new readers."""
    try:
        with session.begin_nested():
            execute_sql(session, "SET LOCAL lock_timeout = '200ms'")
            execute_sql(session, f"DROP TABLE {', '.join(names)}")
    except sa.exc.DBAPIError as error:
        if get_sqlstate(error) != _LOCK_NOT_AVAILABLE:
            raise
