"""Infers the table for --create.

A column has the kind of most of its values. The load then rejects each value of another kind, with its line.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from rgma import PermanentError
from rgma.error_codes import ErrorCode
from rgma_cli.loader import dates, slurm
from rgma_cli.loader.cells import NULL_WORDS
from rgma_cli.loader.matching import ColumnMapping, normalize_name
from rgma_cli.loader.source import Chunk, LineError
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.sql.parsing import quote_identifier

_NON_VALUES = (*NULL_WORDS, "inf", "+inf", "-inf", "infinity", "-infinity", "#div/0!", "#value!", "#ref!", "#num!")
_GROUP_SEPARATOR = "[ '\xa0\u202f]"
# Four groups separated by points are an IP address.
_GROUPED_NUMBER = (
    rf"[1-9]\d{{0,2}}((,\d{{3}})+(\.\d+)?|({_GROUP_SEPARATOR}\d{{3}})+([.,]\d+)?|(\.\d{{3}})+,\d+|(\.\d{{3}}){{2}})"
)
_EXPONENT = r"[eE][-+]?\d{1,3}"
# No two of these match one cell. Besides the kinds of column, there are these classes:
#   identifier: 007, which a numeric column would change
#   plus_prefixed: +44, which is a number only among other numbers
#   declared_text: text by the file's format, which never outweighs another declared kind
#   non_value: n/a, which can occur in a column of any kind
_PATTERNS = {
    "integer": r"^-?(0|[1-9]\d*)$",
    "identifier": r"^0\d+$",
    "plus_prefixed": r"^\+\d+$",
    "double": rf"^[-+]?((\d+[.,]\d+|\d+\.|\.\d+)({_EXPONENT})?|\d+{_EXPONENT}|{_GROUPED_NUMBER})$",
    "timestamp": r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:?\d\d)?$",
    "time": r"^([01]?\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?$",
    "boolean": "^(?i:true|false)$",
    "non_value": f"^(?i:{'|'.join(map(re.escape, _NON_VALUES))})$",
}
# JSON has numbers and booleans, so a string is never one.
_JSON_STRING_PATTERNS = {name: _PATTERNS[name] for name in ("timestamp", "non_value")}
_JSON_KINDS = {int: "integer", float: "double", bool: "boolean"}
# In each group, a kind can store the values of the kinds after it.
_KIND_GROUPS = (("double", "integer"), ("timestamp", "date"), ("boolean",), ("time",))
# A column that is mostly text, with this many text values, is not examined further.
_TEXT_COUNT_THRESHOLD = 1000


@dataclass
class _Column:
    name: str
    sql_type: str | None = None
    class_counts: Counter[str] = field(default_factory=Counter)

    @property
    def is_decided(self) -> bool:
        text_count = self.class_counts["text"]
        return bool(self.sql_type) or (text_count >= _TEXT_COUNT_THRESHOLD and self.choose_kind() == "text")

    def choose_kind(self) -> str | None:
        counts = self.class_counts
        group = max(_KIND_GROUPS, key=lambda kinds: sum(counts[kind] for kind in kinds))
        if counts["identifier"] or counts["text"] > sum(counts[kind] for kind in group):
            return "text"
        if "timestamp" in group and (counts["integer"] or counts["double"]):
            return None  # The load would accept the numbers, as epoch seconds.
        return next((kind for kind in group if counts[kind]), "text" if counts["declared_text"] else None)


def infer_create_statement(
    table_name: str,
    chunks: Iterable[Chunk],
    column_mapping: ColumnMapping,
    key: Sequence[str],
    types: Sequence[tuple[str, str]],
    null_markers: Sequence[str],
) -> str:
    """Return the CREATE TABLE statement. `types` has the (column name, SQL type) pairs of --type."""
    renames = {normalize_name(old): new for old, new in column_mapping.renames}
    ignored = set(map(normalize_name, column_mapping.ignored))
    sql_types = {normalize_name(renames.get(normalize_name(name), name)): sql_type for name, sql_type in types}
    sql_types[normalize_name(TIMESTAMP.name)] = TIMESTAMP.type
    columns: dict[str, _Column] = {}

    def get_column(name: str) -> _Column:
        return columns.setdefault(normalize_name(name), _Column(name, sql_types.get(normalize_name(name))))

    for name, text in column_mapping.constants:
        counts = _classify_cells(pa.array([text.encode(errors="replace")], pa.string()), _PATTERNS, ())
        column = get_column(name.strip())
        column.class_counts.update(counts)
        column.class_counts["text"] += column.choose_kind() is None
    first_row_error = None
    for chunk in chunks:
        first_row_error = first_row_error or next((error for error, _ in chunk.unparsed_rows), None)
        for index, name in enumerate(chunk.names):
            if normalize_name(name) not in ignored and (normalize_name(name) or "" in renames):
                column = get_column(renames.get(normalize_name(name)) or re.sub(r"\s+", "_", name.strip()))
                if not column.is_decided:
                    column.class_counts.update(_classify_column(chunk, index, null_markers))
    for name, _ in types:
        if normalize_name(renames.get(normalize_name(name), name)) not in columns:
            raise PermanentError(ErrorCode.BAD_FILE, f"--type names {name}, but the file has no such column")
    columns.pop(normalize_name(TIMESTAMP.name), None)
    definitions = _format_definitions(list(columns.values()), first_row_error)
    if key:
        key_names = (columns.get(normalize_name(name), _Column(name)).name for name in key)
        definitions.append(f"PRIMARY KEY ({', '.join(map(quote_identifier, key_names))})")
    return f"CREATE TABLE {quote_identifier(table_name)} ({', '.join(definitions)})"


def _format_definitions(columns: list[_Column], first_row_error: LineError | None) -> list[str]:
    """If a type is unknown, raise `first_row_error`: the values may be in the rows that could not be parsed."""
    if not columns:
        raise first_row_error or PermanentError(ErrorCode.BAD_FILE, "the file has no columns to create a table from")
    sql_types = {column.name: column.sql_type or column.choose_kind() for column in columns}
    if names := [name for name, sql_type in sql_types.items() if sql_type is None]:
        flags = " ".join(f"--type {shlex.quote(name)}=TYPE" for name in names)
        reason = (
            f"the file's values do not determine the type of {', '.join(names)}; pass {flags}, where TYPE is TEXT, "
            "BIGINT, DOUBLE, BOOLEAN, DATE, TIME or TIMESTAMP, or see --ignore"
        )
        raise first_row_error or PermanentError(ErrorCode.BAD_FILE, reason)
    return [
        f"{quote_identifier(name)} {'BIGINT' if kind == 'integer' else str(kind).upper()}"
        for name, kind in sql_types.items()
    ]


def _classify_column(chunk: Chunk, index: int, null_markers: Sequence[str]) -> Counter[str]:
    values, declared_kind = chunk.columns[index], chunk.declared_kinds[index] if chunk.declared_kinds else None
    if isinstance(values, list):
        return _classify_json_values(values, null_markers)
    if chunk.is_typed:
        return Counter() if values.type == pa.null() else Counter([_get_arrow_kind(values.type)])
    if declared_kind == "text":
        return Counter(declared_text=1)
    if declared_kind not in (None, "integer"):
        return Counter({declared_kind: len(values) or 1})
    cells = slurm.normalize_column(chunk, index, "double") if chunk.is_sacct else values
    cells = pc.utf8_trim_whitespace(cells)
    if (has_text := pc.not_equal(cells, "")).false_count:
        cells = cells.filter(has_text)
    counts = _classify_cells(cells, _PATTERNS, null_markers)
    if slurm.is_job_id(chunk.names[index]) and (counts["double"] or counts["text"]):
        return Counter(identifier=1)  # A numeric column would merge the job steps 12.1 and 12.10.
    return counts + Counter([declared_kind] if declared_kind else [])


def _classify_json_values(values: list[object], null_markers: Sequence[str]) -> Counter[str]:
    type_counts = Counter(map(type, values))
    if counts := Counter({kind: type_counts[cls] for cls, kind in _JSON_KINDS.items() if cls in type_counts}):
        return counts  # A TEXT column would reject these, so the strings among them are the errors.
    strings = pa.array([value.encode(errors="replace") for value in values if type(value) is str], pa.string())
    counts = _classify_cells(strings, _JSON_STRING_PATTERNS, null_markers)
    return counts + Counter(text=type_counts[dict] + type_counts[list])


def _classify_cells(cells: pa.Array, patterns: dict[str, str], null_markers: Sequence[str]) -> Counter[str]:
    cells, counts = cells.drop_null(), Counter[str]()
    if null_markers:
        cells = cells.filter(pc.invert(pc.is_in(cells, pa.array(null_markers, pa.string()))))
    # The first cell's class usually matches all cells.
    first_cell = cells[0].as_py() if len(cells) else ""
    for name in sorted(patterns, key=lambda name: not re.match(patterns[name], first_cell)):
        is_match = pc.match_substring_regex(cells, patterns[name])
        counts[name] = is_match.true_count
        if not is_match.false_count:
            return counts
        cells = cells.filter(pc.invert(is_match))
    # With all digits made equal, each date format is parsed once.
    candidates = cells.filter(pc.match_substring_regex(cells, r"^.{0,30}\d,?[-/. ].{0,12}\d\d.{0,40}$"))
    for entry in pc.replace_substring_regex(candidates, r"\d", "1").value_counts().to_pylist():
        if dates.is_date(entry["values"]):
            kind = "timestamp" if ":" in entry["values"] else "date"
            counts[kind] += entry["counts"]
            counts["text"] -= entry["counts"]
    counts["text"] += len(cells)
    return counts


def _get_arrow_kind(arrow_type: pa.DataType) -> str:
    kinds = {"integer": "integer", "floating": "double", "decimal": "double", "boolean": "boolean"}
    kinds |= {name: name for name in ("date", "time", "timestamp")}
    return next((kind for name, kind in kinds.items() if getattr(pa.types, f"is_{name}")(arrow_type)), "text")
