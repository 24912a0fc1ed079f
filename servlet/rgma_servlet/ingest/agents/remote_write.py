"""Parsers for Prometheus remote write 1.0.

`parse_samples` takes any request, and reports its invalid series. The other functions serve `SampleWriter`, and
raise `ConversionError` for a request that needs `parse_samples`.
"""

from collections import Counter, defaultdict
from functools import cache, lru_cache
from math import sumprod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import descriptor_pb2, message, message_factory
from numpy.typing import NDArray

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.ingest.agents.points import ParsedRequest, Points, Rejection, Series, describe_excess_keys
from rgma_servlet.model.agent_keys import FIELD, MEASUREMENT
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS, ConversionError
from rgma_servlet.wal.samples import METRIC, STALE, VALUE, decode_fields

NAME_LABEL = "__name__"
FIXED_FIELDS = frozendict({VALUE: FIELD, STALE: FIELD})
# For a table that holds several metrics.
SHARED_FIXED_FIELDS = frozendict({METRIC: MEASUREMENT, **FIXED_FIELDS})
_MAX_TIMESTAMP_MILLISECONDS = 2**53

# By protobuf message: each field's name, number and type (in a list if it is repeated). Other fields are skipped.
_MESSAGE_FIELDS: dict[str, list[tuple[str, int, Any]]] = {
    "Label": [("name", 1, "bytes"), ("value", 2, "bytes")],
    # The value is read as an integer, because conversion to a Python float need not preserve the bits of a NaN.
    "Sample": [("bits", 1, "sfixed64"), ("time", 2, "int64")],
    # Labels stay encoded, because they are the cache key of `_parse_labels`.
    "TimeSeries": [("labels", 1, ["bytes"]), ("samples", 2, ["Sample"]), ("histograms", 4, ["bytes"])],
    "WriteRequest": [("series", 1, ["TimeSeries"])],
}


class IrregularRequestError(ConversionError):
    """Some series of a request do not consist of labels and then one sample."""


class Samples(NamedTuple):
    """The samples of a request, as columns."""

    # The encoded labels of each sample's series.
    label_sets: pa.BinaryArray
    # The 64 bits of each value.
    bits: NDArray[np.int64]
    # In epoch microseconds.
    times: NDArray[np.int64]


class ParsedSamples(NamedTuple):
    parsed: ParsedRequest
    # NaNs and infinities, which are stored as NULL.
    non_finite_count: int


@cache
def _build_message_classes() -> dict[str, Any]:
    file_descriptor = descriptor_pb2.FileDescriptorProto(name="remote_write.proto", syntax="proto3")
    for name, fields in _MESSAGE_FIELDS.items():
        message_descriptor = file_descriptor.message_type.add(name=name)
        for field, number, field_type in fields:
            is_repeated = isinstance(field_type, list)
            type_name = field_type[0] if is_repeated else field_type
            label = "LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL"
            if type_name in _MESSAGE_FIELDS:
                type_options = {"type": "TYPE_MESSAGE", "type_name": type_name}
            else:
                type_options = {"type": f"TYPE_{type_name.upper()}"}
            message_descriptor.field.add(name=field, number=number, label=label, **type_options)
    return dict(message_factory.GetMessages([file_descriptor]))


def split_samples(body: bytes, max_size: int) -> Samples:
    """As `sample_scanner.scan_samples`, for any WriteRequest that has samples and no histograms, but slower.

    `max_size` limits the bytes of the label sets, which are repeated for each sample.
    """
    request = _parse_message("WriteRequest", body)
    request.DiscardUnknownFields()
    label_sets, sample_counts, samples = [], [], []
    for time_series in request.series:
        if time_series.histograms:
            raise ConversionError
        samples += (samples_of_series := time_series.samples[:])
        sample_counts.append(len(samples_of_series))
        time_series.ClearField("samples")
        label_sets.append(time_series.SerializeToString())
    times = np.array([sample.time for sample in samples], np.int64)
    is_in_range = (times >= MIN_TIMESTAMP_MICROS // 1000) & (times <= MAX_TIMESTAMP_MICROS // 1000)
    if not samples or not is_in_range.all() or sumprod(map(len, label_sets), sample_counts) > max_size:
        raise ConversionError
    series_indices = np.arange(len(label_sets)).repeat(sample_counts)
    bits = np.array([sample.bits for sample in samples], np.int64)
    return Samples(pa.array(label_sets, pa.binary()).take(series_indices), bits, 1000 * times)


def split_labels(label_sets: bytes) -> list[bytes]:
    """Return the encoded labels of concatenated `Samples.label_sets`. Raises `IrregularRequestError`."""
    time_series = _parse_message("TimeSeries", label_sets, IrregularRequestError)
    if time_series.samples or time_series.histograms:
        raise IrregularRequestError
    labels: list[bytes] = time_series.labels[:]
    return labels


def parse_label(encoded_label: bytes) -> tuple[str, str]:
    """Return the name and the value of a label. Both are empty if the value is, which means no label."""
    label = _parse_message("Label", encoded_label)
    try:
        return (label.name.decode(), label.value.decode()) if label.value else ("", "")
    except UnicodeError:
        raise ConversionError from None


def count_non_finite(fields: list[tuple[str, pa.Array]]) -> int:
    """Return the number of NULL values in `fields` that are not staleness markers."""
    return int(dict(fields)[VALUE].null_count - dict(fields)[STALE].true_count)


def _parse_message(name: str, data: bytes, error_type: type[ConversionError] = ConversionError) -> Any:
    try:
        return _build_message_classes()[name].FromString(data)
    except message.DecodeError:
        raise error_type from None


def parse_samples(body: bytes, table: str | None, max_key_count: int) -> ParsedSamples:
    """Parse a WriteRequest. All samples go to `table`; if it is None, each metric goes to its own table.

    A series with more than `max_key_count` labels is returned as a rejection. Raises `bad_request` if `body` is not a
    WriteRequest.
    """
    samples_by_table: defaultdict[str, list[tuple[Series, Any]]] = defaultdict(list)
    rejected_counts: Counter[tuple[str, str]] = Counter()
    try:
        for time_series in _build_message_classes()["WriteRequest"].FromString(body).series:
            series = _parse_labels(tuple(time_series.labels))
            name = table or (series.measurement if series else NAME_LABEL)
            if series is None:
                rejected_counts[name, f"a series needs the label {NAME_LABEL}, and UTF-8"] += len(time_series.samples)
            elif len(series.tags) > max_key_count:
                rejected_counts[name, describe_excess_keys(max_key_count)] += len(time_series.samples)
            elif time_series.samples:
                samples_by_table[name].append((series, time_series.samples))
            if time_series.histograms:
                rejected_counts[name, "native histograms are not stored"] += len(time_series.histograms)
    except message.DecodeError:
        raise PermanentError(ErrorCode.BAD_REQUEST, "the request is not a WriteRequest of remote write 1.0") from None
    points = [
        _build_points(name, series_samples, is_shared=table is not None)
        for name, series_samples in samples_by_table.items()
    ]
    non_finite_count = sum(count_non_finite(table_points.fields) for table_points in points)
    rejections = [
        Rejection(name, sample_count, PermanentError(ErrorCode.BAD_ROW, reason))
        for (name, reason), sample_count in rejected_counts.items()
        if sample_count
    ]
    return ParsedSamples(ParsedRequest(points, rejections), non_finite_count)


@lru_cache(maxsize=100_000)
def _parse_labels(labels: tuple[bytes, ...]) -> Series | None:
    try:
        tags = {name: value for name, value in map(parse_label, labels) if value}
        return Series.from_tags(tags.pop(NAME_LABEL), tags)
    except KeyError, ConversionError:
        return None


def _build_points(name: str, series_samples: list[tuple[Series, Any]], is_shared: bool) -> Points:
    distinct_series = [series for series, _ in series_samples]
    indices = [index for index, (_, samples) in enumerate(series_samples) for _ in range(len(samples))]
    series_indices = pa.array(indices, pa.int32())
    samples = [sample for _, samples_of_series in series_samples for sample in samples_of_series]
    fields = decode_fields(pa.array([sample.bits for sample in samples], pa.int64()))
    times = pa.array([sample.time for sample in samples], pa.int64())
    # Clamping prevents overflow. A clamped timestamp is still out of range, so validation rejects it.
    times = pc.max_element_wise(pc.min_element_wise(times, _MAX_TIMESTAMP_MILLISECONDS), -_MAX_TIMESTAMP_MILLISECONDS)
    timestamps = pc.multiply(times, 1000).view(TIMESTAMP.arrow_type)
    points = Points.from_series(name, distinct_series, series_indices, fields, timestamps)
    if not is_shared:
        return points._replace(fixed_fields=FIXED_FIELDS)
    metrics = pa.array([series.measurement for series in distinct_series], pa.string()).take(series_indices)
    return points._replace(fields=[(METRIC, metrics), *fields], fixed_fields=SHARED_FIXED_FIELDS)
