"""The protocol-independent form of an agent's request: points, each with a series, a timestamp and fields."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma_servlet.common.request_memory import BYTES_PER_VALUE, reserve_table_memory

# NULLs are not sent, so the size of a request does not bound the size of its columns.
_MAX_VALUE_COUNT = 1 << 25
_ESCAPES = str.maketrans({" ": "\\ ", ",": "\\,", "=": "\\="})


class Series(NamedTuple):
    """A measurement with one set of tags."""

    measurement: str
    tags: Mapping[str, str]
    # In line protocol syntax, with the tags sorted by key.
    text: str

    @classmethod
    def from_tags(cls, measurement: str, tags: Mapping[str, str]) -> Series:
        pairs = (f",{escape_text(key)}={escape_text(value)}" for key, value in sorted(tags.items()))
        return cls(measurement, tags, escape_text(measurement) + "".join(pairs))


class Points(NamedTuple):
    """The points for one table, as columns, in request order."""

    # The measurement, from which `derive_table_name` derives the table's name.
    name: str
    series: pa.Array
    tags: dict[str, pa.Array]
    # A key occurs once for each type that its values have.
    fields: list[tuple[str, pa.Array]]
    # NULL for a point without a timestamp.
    times: pa.Array
    # The role of each field that the protocol itself defines. Every point has these, even where they are NULL.
    fixed_fields: Mapping[str, str] = frozendict()
    # For line protocol in nanoseconds: the uint16 remainder of each of `times`. None if all are 0.
    nanoseconds: pa.Array | None = None

    def filter_rows(self, mask: pa.Array) -> Points:
        """Return the points for which `mask` is true, without the keys that only other points have."""
        if not mask.false_count:
            return self
        tags = {key: values.filter(mask) for key, values in self.tags.items()}
        fields = [(key, values.filter(mask)) for key, values in self.fields]
        return self._replace(
            series=self.series.filter(mask),
            tags={key: values for key, values in tags.items() if values.null_count < len(values)},
            fields=[
                (key, values) for key, values in fields if values.null_count < len(values) or key in self.fixed_fields
            ],
            times=self.times.filter(mask),
            nanoseconds=None if self.nanoseconds is None else self.nanoseconds.filter(mask),
        )

    @classmethod
    def from_series(
        cls,
        name: str,
        distinct_series: Sequence[Series],
        series_indices: pa.Array,
        fields: list[tuple[str, pa.Array]],
        times: pa.Array,
    ) -> Points:
        """Build the points, where `series_indices` has each point's index in `distinct_series`."""
        keys = dict.fromkeys(key for series in distinct_series for key in series.tags)
        check_value_count(name, len(keys), len(series_indices))
        texts = pa.array([series.text for series in distinct_series], pa.string())
        # Each point repeats its series' text, and the same again as tags.
        text_size = 2 * (pc.sum(pc.binary_length(texts).take(series_indices)).as_py() or 0)
        reserve_table_memory(name, text_size + len(series_indices) * (len(keys) + len(fields)) * BYTES_PER_VALUE)
        tags = {
            key: pa.array([series.tags.get(key) for series in distinct_series], pa.string()).take(series_indices)
            for key in keys
        }
        return cls(name, texts.take(series_indices), tags, fields, times)


class Rejection(NamedTuple):
    """Points of one measurement that were not stored, with the error of the first."""

    name: str
    point_count: int
    error: RGMAError


class ParsedRequest(NamedTuple):
    points: list[Points]
    # The points that could not be parsed.
    rejections: list[Rejection]


def escape_text(text: str) -> str:
    """Escape a name or a value for the text of a series."""
    return text.translate(_ESCAPES)


def build_mask(row_count: int, rows: Collection[int]) -> pa.Array:
    """Return `row_count` booleans that are true at the indices in `rows`."""
    return pc.is_in(pa.arange(0, row_count), pa.array(rows, pa.int64()))


def describe_excess_keys(max_key_count: int) -> str:
    return f"a point has more tags or fields than max_columns ({max_key_count:,})"


def check_value_count(name: str, key_count: int, point_count: int) -> None:
    if key_count * point_count > _MAX_VALUE_COUNT:
        reason = (
            f"{name:.100} has {point_count:,} points with {key_count:,} different keys, which exceeds the limit of "
            f"{_MAX_VALUE_COUNT:,} values; send smaller batches"
        )
        raise PermanentError(ErrorCode.TOO_LARGE, reason)
