"""Encoding of the rows passed to `insert` as a request body."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import countOf, iadd, itemgetter
from typing import Any, NamedTuple

from rgma.codec import wire
from rgma.codec.packed_columns import pack_column, unpack_column
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
lazy from rgma.codec import arrow

# Up to this many rows, transposing and packing cost the client and the servlet more than they save.
_MAX_PLAIN_ROWS = 16
# The servlet decodes these types to the same values from rows as from packed columns.
_PLAIN_TYPES = frozenset((str, int, float, bool, type(None)))
_BLOCK_BYTES = 128 << 10
_MIN_BLOCK_ROWS = 128


class Body(NamedTuple):
    content_type: str
    data: bytes


def transpose_rows(rows: Sequence[Any], first_row: Any = None) -> tuple[list[Any] | None, list[list[Any]]] | None:
    """Return the keys (None unless the rows are dicts) and the columns; or None if the rows differ in shape.

    `first_row` gives the shape, and defaults to the first of `rows`.
    """
    if not rows or not isinstance(first_row := first_row or rows[0], tuple | list | dict) or not first_row:
        return None
    column_count, row_count = len(first_row), len(rows)
    if countOf(map(type, rows), type(first_row)) != row_count or countOf(map(len, rows), column_count) != row_count:
        return None
    if isinstance(first_row, dict):
        try:
            return list(first_row), [list(map(itemgetter(key), rows)) for key in first_row]
        except KeyError:
            return None
    values: list[Any] = reduce(iadd, rows, [])
    return None, [values[index::column_count] for index in range(column_count)]


def encode_rows(rows: Any, columns: Sequence[str] | None, is_stable: bool = True) -> tuple[Body, Any]:
    """Return the request body, and the rows as a list or an Arrow table, so that they can be indexed.

    With `is_stable`, the body must stay the same in every release, because the servlet compares its digest with that of
    an earlier insert with the same key. Without it, a short list is not packed by column.
    """
    if isinstance(columns, str):
        raise PermanentError(ErrorCode.BAD_REQUEST, "columns must be a list of names, not one string")
    column_names = None if columns is None else list(columns)
    if not is_stable and type(rows) is list and _has_only_plain_rows(rows):
        return Body(wire.MSGPACK, wire.pack({"columns": column_names, "rows": rows})), rows
    if hasattr(rows, "itertuples"):
        return _encode_data_frame(rows, column_names)
    if hasattr(rows, "__arrow_c_stream__"):
        return _encode_table(rows, column_names)
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        reason = f"insert takes a list of tuples or dicts, not one {type(rows).__name__}"
        raise PermanentError(ErrorCode.BAD_REQUEST, reason)
    if not isinstance(rows, list):
        rows = list(rows)
    data = _try_pack_in_blocks(rows, column_names, is_stable) or wire.pack(
        rows_to_content(rows, column_names, is_stable)
    )
    return Body(wire.MSGPACK, data), rows


def encode_statements(statements: str | Iterable[str]) -> Body:
    return Body(
        wire.MSGPACK, wire.pack({"statements": [statements] if isinstance(statements, str) else list(statements)})
    )


def rows_to_content(rows: list[Any], column_names: list[str] | None, is_stable: bool = True) -> dict[str, Any]:
    if transposed := transpose_rows(rows):
        keys, values = transposed
        return {"columns": keys or column_names, "packed": [pack_column(column, is_stable) for column in values]}
    return {"columns": column_names, "rows": rows}


def content_to_rows(content: dict[str, Any]) -> tuple[list[str] | None, list[Any]]:
    """Return the column names, and the rows or statements, of a decoded request body."""
    if "packed" in content:
        return content["columns"], list(zip(*map(unpack_column, content["packed"]), strict=True))
    return content.get("columns"), content.get("rows") or content.get("statements") or []


def _try_pack_in_blocks(rows: list[Any], column_names: list[str] | None, is_stable: bool) -> bytes | None:
    """Return `rows_to_content` in msgpack, or None if the rows fit in one block or differ in shape.

    Only the result is a large buffer. Several would be returned to the kernel after each vector, and their page faults
    would add two thirds to the time.
    """
    if len(rows) <= _MIN_BLOCK_ROWS or not isinstance(first_row := rows[0], tuple | list | dict) or not first_row:
        return None
    is_dict = isinstance(first_row, dict)
    keys = list(first_row if is_dict else range(len(first_row)))
    row_bytes = sum(len(value) + 1 if type(value := first_row[key]) is str else 8 for key in keys)
    if len(rows) <= (block_size := max(_BLOCK_BYTES // row_bytes, _MIN_BLOCK_ROWS)):
        return None
    blocks = []
    for start in range(0, len(rows), block_size):
        if not (transposed := transpose_rows(rows[start : start + block_size], first_row)):
            return None
        blocks.append([pack_column(column, is_stable) for column in transposed[1]])
    pack = wire.create_packer()
    # An empty list is one byte, which the columns replace.
    buffers = [
        pack({"columns": keys if is_dict else column_names, "packed": []})[:-1],
        wire.pack_array_header(len(keys)),
    ]
    for key, parts in zip(keys, zip(*blocks, strict=True), strict=True):
        buffers += _join_packed_parts(parts, pack) or [pack(list(map(itemgetter(key), rows)))]
    return b"".join(buffers)


def _join_packed_parts(parts: Sequence[Any], pack: Callable[[object], bytes]) -> list[bytes] | None:
    """Return the msgpack of one column from those of its blocks, or None unless all are packed with the same type."""
    type_name, *other_types = {part["type"] if type(part) is dict else None for part in parts}
    if other_types or not type_name:
        return None
    separator = b"\0" if type_name == "text" else b""
    buffers = [buffer for part in parts for buffer in (separator, part["data"])][1:]
    # The binary data replaces the one byte of None.
    return [pack({"type": type_name, "data": None})[:-1], wire.pack_binary_header(sum(map(len, buffers))), *buffers]


def _has_only_plain_rows(rows: list[Any]) -> bool:
    if len(rows) > _MAX_PLAIN_ROWS:
        return False
    for row in rows:
        if type(row) is dict:
            row = chain(row, row.values())
        elif type(row) is not tuple and type(row) is not list:
            return False
        if not _PLAIN_TYPES.issuperset(map(type, row)):
            return False
    return True


def _encode_table(data: Any, column_names: list[str] | None) -> tuple[Body, Any]:
    table = arrow.to_table(data)
    if column_names is not None:
        if len(column_names) != table.num_columns:
            reason = f"columns has {len(column_names)} names, but the data has {table.num_columns} columns"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        table = table.rename_columns(list(map(str, column_names)))
    return Body(wire.ARROW, arrow.to_ipc(table)), table


def _encode_data_frame(frame: Any, column_names: list[str] | None) -> tuple[Body, Any]:
    """Encode a pandas data frame. Named index levels become columns. Missing values, including NaN, become NULL."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    if (table := arrow.from_pandas(frame)) is not None:
        return _encode_table(table, column_names)
    values = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return encode_rows(values, list(map(str, frame.columns)) if column_names is None else column_names)
