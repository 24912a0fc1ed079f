"""Maps the input's columns to the table's columns, and converts each chunk to a validated vector."""

import re
import shlex
from collections.abc import Callable, Sequence
from types import NoneType
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, format_value
from rgma_cli.loader import cells, dates, epochs, slurm
from rgma_cli.loader.source import Chunk, FormatOptions, LineError
from rgma_servlet.model.tables import METADATA, TIMESTAMP, Column, Table
from rgma_servlet.validation.columns import RowErrors, convert_column
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS, ConversionError
from rgma_servlet.validation.vectors import ColumnPayload, ValidationRules, Values, validate_vector

# Replaces a missing timestamp during validation. It is reset to NULL afterwards, and the servlet assigns the time.
_TIMESTAMP_PLACEHOLDER = pa.scalar(MIN_TIMESTAMP_MICROS + 1, TIMESTAMP.arrow_type)

# Called with the row index, the column name, the reason, and whether the value is ambiguous.
RejectCallback = Callable[[int, str | None, str, bool], None]


class ColumnMapping(NamedTuple):
    """The values of --set, --rename and --ignore."""

    constants: Sequence[tuple[str, str]]
    renames: Sequence[tuple[str, str]]
    ignored: Sequence[str]


class MatchResult(NamedTuple):
    vector: pa.RecordBatch
    # The line number of each row of `vector`.
    lines: pa.Array
    skipped_errors: list[LineError]


def normalize_name(name: str) -> str:
    """Remove whitespace, underscores and case, so that `CPU percent` matches cpu_percent."""
    return re.sub(r"[\s_]+", "", name).lower()


class ColumnMatcher:
    """Converts chunks of input to vectors for `table`. Raises `PermanentError` if `column_mapping` does not fit it."""

    def __init__(
        self, table: Table, column_mapping: ColumnMapping, options: FormatOptions, is_new_table: bool = False
    ) -> None:
        self.table = table
        self._is_new_table = is_new_table
        self._options = options
        self._columns_by_name = {normalize_name(column.name): column for column in table.published_columns}
        self._parsers = {column: cells.ColumnParser(column.kind, options) for column in table.published_columns}
        self._constants = dict(self._parse_constant(name, text) for name, text in column_mapping.constants)
        self._renames = {normalize_name(old): self._resolve_column(new) for old, new in column_mapping.renames}
        self._ignored = set(map(normalize_name, column_mapping.ignored))
        self._unused_renames = {normalize_name(old): old for old, _ in column_mapping.renames}

    def is_known(self, name: str) -> bool:
        name = normalize_name(name)
        return bool(name) and (name in self._renames or name in self._ignored or name in self._columns_by_name)

    def build_vector(self, chunk: Chunk, skip_invalid: bool) -> MatchResult:
        """Convert and validate `chunk`.

        Raises `LineError` for the first invalid row unless `skip_invalid` is true, and always for an ambiguous value.
        """
        indices, row_count = self._map_column_indices(chunk), len(chunk.lines)
        input_names = {column.name: chunk.names[index].strip() for column, index in indices.items()}
        errors_by_row: dict[int, LineError] = {}

        def reject_row(row: int, column: str | None, reason: str, is_ambiguous: bool = False) -> None:
            hint = "" if column in input_names else f"; see --rename, or pass --set {column}=VALUE"
            if not (hint or is_ambiguous):
                reason += self._format_type_advice(chunk, indices, column)
            line_error = LineError(chunk.lines[row].as_py(), reason + hint, input_names.get(column or "", column))
            if is_ambiguous or hint:
                raise line_error
            if skip_invalid or not errors_by_row or row < min(errors_by_row):
                errors_by_row.setdefault(row, line_error)

        # Only the servlet can check timestamps against its clock, so no future timestamp is rejected here.
        rules = ValidationRules(MAX_TIMESTAMP_MICROS, 0, _TIMESTAMP_PLACEHOLDER.value, skip_bad_rows=True)
        vector, rejected = validate_vector(self._build_columns(chunk, indices, reject_row), self.table, rules)
        for error in rejected:
            row = error.row or 0
            reject_row(row, error.column, error.reason + _format_string_advice(chunk, indices, row, error.column))
        skipped_errors = sorted(
            [*errors_by_row.values(), *(line_error for line_error, _ in chunk.unparsed_rows)],
            key=lambda line_error: line_error.line,
        )
        if skipped_errors and not skip_invalid:
            raise skipped_errors[0]
        lines = chunk.lines
        if errors_by_row:
            rows = pa.arange(0, row_count).filter(
                _is_not_in(pa.arange(0, row_count), [error.row for error in rejected])
            )
            is_valid = _is_not_in(rows, list(errors_by_row))
            vector, lines = vector.filter(is_valid), lines.take(rows.filter(is_valid))
        return MatchResult(_clear_timestamp_placeholders(vector), lines, skipped_errors)

    def check_renames_were_used(self) -> None:
        for name in sorted(self._unused_renames.values()):
            raise PermanentError(ErrorCode.BAD_FILE, f"--rename names {name}, but the file has no such column")

    def _format_type_advice(self, chunk: Chunk, indices: dict[Column, int], name: str | None) -> str:
        column = self.table.get_column(name)
        if not self._is_new_table or column.kind == "text" or column == TIMESTAMP:
            return ""
        values = chunk.columns[indices[column]]
        # Typed values cannot be stored as text.
        if chunk.is_typed or (isinstance(values, list) and not _is_plain_text(values)):
            return f"; --create makes this column {column.sql_type}, see --type"
        return f"; --create makes this column {column.sql_type}, unless you pass --type {shlex.quote(column.name)}=TEXT"

    def _resolve_column(self, name: str) -> Column:
        try:
            column = self.table.get_column(name.strip())
        except PermanentError:
            table_names = [normalize_name(candidate.name) for candidate in self.table.published_columns]
            if table_names.count(normalize_name(name)) != 1:
                raise
            column = self._columns_by_name[normalize_name(name)]
        if column in METADATA:
            raise PermanentError(ErrorCode.BAD_ROW, f"the servlet sets {column.name}")
        return column

    def _parse_constant(self, name: str, text: str) -> tuple[Column, pa.Scalar]:
        column, row_errors = self._resolve_column(name), RowErrors(skip_bad_rows=False)
        try:
            parsed_values = self._parsers[column].parse_cells(
                pa.array([text]), lambda row, error: row_errors.add_error(row, None, _describe_error(text, error))
            )
            values = convert_column(parsed_values, column, row_errors)
            if row_errors.by_row:
                raise row_errors.by_row[0]
        except (PermanentError, UnicodeError) as error:
            raise PermanentError(ErrorCode.BAD_VALUE, f"--set {name}: {getattr(error, 'reason', error)}") from None
        return column, values[0]

    def _map_column_indices(self, chunk: Chunk) -> dict[Column, int]:
        indices: dict[Column, int] = {}
        for index, name in enumerate(chunk.names):
            if (key := normalize_name(name)) in self._ignored:
                continue
            if not name.strip() and key not in self._renames:
                if first_value := _find_first_value(chunk, index):
                    reason = (
                        f"{format_value(first_value[1])} is in a column with no name; "
                        "name it, or see --ignore '' and --skip-lines"
                    )
                    raise LineError(first_value[0], reason, str(index + 1))
                continue
            self._unused_renames.pop(key, None)
            try:
                column = self._renames.get(key) or self._resolve_column(name)
            except PermanentError as error:
                raise LineError(_find_name_line(chunk, index), f"{error.reason} (see --rename and --ignore)") from None
            if column in indices or column in self._constants:
                reason = "this column is given twice" if column in indices else "--set gives this column too"
                raise LineError(_find_name_line(chunk, index), reason, name.strip())
            indices[column] = index
        return indices

    def _build_columns(self, chunk: Chunk, indices: dict[Column, int], reject_row: RejectCallback) -> ColumnPayload:
        if not indices and not self._constants:  # An empty JSON object is a row.
            return ColumnPayload([self.table.columns[0].name], [pa.nulls(len(chunk.lines))])
        values = [self._convert_column(chunk, index, column, reject_row) for column, index in indices.items()]
        values += [pa.repeat(value, len(chunk.lines)) for value in self._constants.values()]
        return ColumnPayload([column.name for column in (*indices, *self._constants)], values)

    def _convert_column(self, chunk: Chunk, index: int, column: Column, reject_row: RejectCallback) -> Values:
        values = chunk.columns[index]
        if isinstance(values, list) and column.kind != "text" and (markers := self._options.nulls):
            values = [None if value in markers else value for value in values]
        if column.kind in ("date", "timestamp"):
            values = _format_as_cells(values, column.kind)
        if isinstance(values, list) or values.type != pa.string():
            return values

        def reject_first(is_ambiguous: pa.Array, problem: str) -> None:
            if (row := pc.index(is_ambiguous, True).as_py()) >= 0:
                reject_row(row, column.name, f"{format_value(values[row].as_py())} {problem}", True)

        if chunk.is_sacct and column.kind == "timestamp" and not self._options.timezone:
            reject_first(
                slurm.find_local_times(values),
                f"is in the local time of sacct's machine; name it with --timezone, or {slurm.TIME_ADVICE}",
            )
        if column.kind in ("integer", "double") and self._options.decimal_comma is None and chunk.may_group_by_points:
            problem = "may have a decimal point or a thousands separator; for the first, pass --decimal-point"
            reject_first(cells.find_ambiguous_points(values), problem)
        if column.kind != "text":

            def reject_cell(row: int, error: ConversionError) -> None:
                reason = _describe_error(values[row].as_py(), error, chunk.is_sacct)
                reject_row(row, column.name, reason, isinstance(error, dates.AmbiguousValueError))

            texts = slurm.normalize_column(chunk, index, column.kind) if chunk.is_sacct else values
            return self._parsers[column].parse_cells(texts, reject_cell)
        if self._options.trim:
            reject_first(pc.match_substring_regex(values, r'^\s+"'), "has a space before its opening quote")
            return pc.if_else(pc.utf8_is_space(values), None, pc.utf8_trim_whitespace(values))
        if self._options.trim is None and any(name != name.strip() for name in chunk.names):
            advice = "pass --trim to remove them, or --no-trim to keep them"
            is_padded = pc.not_equal(values, pc.utf8_trim_whitespace(values))
            reject_first(is_padded, f"has spaces around it, as the header's names do; {advice}")
        return values


def _describe_error(text: str, error: ConversionError, is_sacct: bool = False) -> str:
    reason = f"{format_value(text.strip())} {error}"
    if isinstance(error, dates.ClockChangeError):
        return f"{reason}; {slurm.TIME_ADVICE if is_sacct else 'write its offset'}"
    return reason


def _format_string_advice(chunk: Chunk, indices: dict[Column, int], row: int, name: str | None) -> str:
    """Return the advice for a JSON string in a numeric or boolean column."""
    for column, index in indices.items():
        if column.name == name and column.kind in ("integer", "double", "boolean"):
            values = chunk.columns[index]
            if isinstance(values, list) and isinstance(value := values[row], str):
                return (
                    "; in quotes it is text"
                    if cells.is_number(value)
                    else f"; if it means NULL, pass --null {format_value(value)}"
                )
    return ""


def _format_as_cells(values: Values, kind: str) -> Values:
    """Convert JSON's dates, and epoch numbers that are not seconds, to text, so that the rules for cells apply."""
    if not isinstance(values, list):
        is_epoch = kind == "timestamp" and (pa.types.is_integer(values.type) or values.type == pa.float64())
        if not is_epoch or (pc.max(values).as_py() or 0) < epochs.MAX_SECONDS:
            return values
        if pa.types.is_integer(values.type):
            return values.cast(pa.string())
        values = values.to_pylist()  # Arrow would format these with an exponent.
    if _is_plain_text(values):
        return pa.array(values, pa.string())
    types = set(map(type, values)) - {NoneType}
    if kind != "timestamp" or not types <= {int, float, str}:
        return values
    if str not in types and max(filter(None, values), default=0) < epochs.MAX_SECONDS:
        return values
    return pa.array([None if value is None else str(value).encode(errors="replace") for value in values], pa.string())


def _clear_timestamp_placeholders(vector: pa.RecordBatch) -> pa.RecordBatch:
    timestamps = vector[TIMESTAMP.name]
    return vector.set_column(
        vector.num_columns - 1,
        TIMESTAMP.name,
        pc.if_else(pc.equal(timestamps, _TIMESTAMP_PLACEHOLDER), None, timestamps),
    )


def _is_plain_text(values: list[object]) -> bool:
    return all(value is None or (isinstance(value, str) and value.isascii()) for value in values)


def _is_not_in(rows: pa.Array, excluded_rows: list[int | None] | list[int]) -> pa.Array:
    return pc.invert(pc.is_in(rows, pa.array(excluded_rows, pa.int64())))


def _find_first_value(chunk: Chunk, index: int) -> tuple[int, object] | None:
    """Return the line number and value of the first non-blank cell in column `index`, or None.

    Spreadsheets export unnamed columns that are entirely empty.
    """
    values = chunk.columns[index]
    indexed_values = enumerate(values if isinstance(values, list) else values.to_pylist())
    return next(
        (
            (chunk.lines[row].as_py(), value)
            for row, value in indexed_values
            if value is not None and str(value).strip()
        ),
        None,
    )


def _find_name_line(chunk: Chunk, index: int) -> int:
    return chunk.header_line or (_find_first_value(chunk, index) or (int(chunk.lines[0].as_py()),))[0]
