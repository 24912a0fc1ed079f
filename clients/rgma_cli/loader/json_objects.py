"""Reads JSON Lines, or one JSON array. In both formats each row is an object."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from rgma.codec.request_body import transpose_rows
from rgma.errors import format_value
from rgma_cli.loader.source import MAX_ROW_CHARACTERS, Block, BlockReader, Chunk, LineError
from rgma_servlet.common import strict_json

_ROW_SEPARATOR = re.compile(r"[\s,]*")
_LINE_ENDS = re.compile(r"[\r\n]\s*")
_NOT_FINITE = re.compile("NaN|-?Infinity")
_SYNTAX_ERROR = re.compile(r"JSON is malformed: (?P<cause>.+) \(byte (?P<offset>\d+)\)")
_UNPAIRED_SURROGATE = re.compile(r"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)
_DUPLICATE_KEY_REASON = "this column is given twice"


class _Row(NamedTuple):
    line: int
    value: Any
    text: str


def read_json_lines(source: BlockReader) -> Iterator[Chunk]:
    while (block := source.read()).text:
        yield _parse_json_lines(block)


def _parse_json_lines(block: Block) -> Chunk:
    rows, unparsed_rows = [], []
    for line_number, line in enumerate(block.split_lines(), block.line):
        try:
            rows.append(_Row(line_number, strict_json.decode_allowing_duplicates(line.encode()), line))
        except ValueError as error:
            if not line.isspace():
                unparsed_rows.append((LineError(line_number, _describe_decode_error(line, error)), line))
    return _build_chunk(block.text, rows, unparsed_rows)


def _describe_decode_error(line: str, error: ValueError) -> str:
    """Convert the byte offset in msgspec's message, if it has one, to a character position in `line`."""
    if not (match := _SYNTAX_ERROR.fullmatch(str(error))):
        if escape := _UNPAIRED_SURROGATE.search(line):  # Near the end of the line, msgspec reports it as truncation.
            return f"{escape[0]}, at character {escape.start() + 1}, is half of a surrogate pair"
        return f"not one JSON object on one line: {error}"
    index = len(line.encode()[: int(match["offset"])].decode(errors="ignore"))
    if constant := _NOT_FINITE.match(line, index):  # Python's json module writes these.
        return f"{constant[0]}, at character {index + 1}, is not a finite number; write null"
    return f"not one JSON object on one line: {match['cause']}, at character {index + 1}"


def read_json_list(source: BlockReader) -> Iterator[Chunk]:
    block = source.read(complete_lines=False)
    start_offset = len(block.text) - len(block.text.lstrip())
    if not block.text.startswith("[", start_offset):
        raise LineError(block.get_line_number(start_offset), "a JSON file must contain one list of objects")
    remaining_text = block.text[start_offset + 1 :]
    while not remaining_text.startswith("]"):
        source.push_back(remaining_text)
        block = source.read(complete_lines=False)
        chunk, remaining_text = _parse_list_items(block, source.is_at_end)
        yield chunk
    source.push_back(remaining_text[1:])
    while (block := source.read(complete_lines=False)).text:
        if trailing_text := block.text.lstrip():
            raise LineError(
                block.get_line_number(-len(trailing_text)), "there is text after the list; a row must be an object"
            )


def _parse_list_items(block: Block, is_at_end: bool) -> tuple[Chunk, str]:
    """Return the complete rows in `block`, and the text after them."""
    text, decode = block.text, json.JSONDecoder().raw_decode
    rows: list[_Row] = []
    offset = counted_offset = 0
    line = block.line
    while (separator := _ROW_SEPARATOR.match(text, offset)) and not text.startswith("]", offset := separator.end()):
        try:
            row, end = decode(text, offset)
        except json.JSONDecodeError as error:
            if not is_at_end and len(text) - offset < MAX_ROW_CHARACTERS:
                break
            reason = "the list is never closed" if offset == len(text) else f"not JSON: {error.msg}"
            raise LineError(block.get_line_number(error.pos), reason) from None
        except ValueError, RecursionError:
            raise LineError(
                block.get_line_number(offset), "a number is too long, or a value nested too deeply"
            ) from None
        line, counted_offset = Block(line, text[counted_offset:offset]).get_line_number(offset), offset
        # Keep the text as one JSON Lines row. Line breaks occur only outside strings, where they are insignificant.
        rows.append(_Row(line, row, _LINE_ENDS.sub(" ", text[offset:end])))
        offset = end
    return _build_chunk(text[:offset], rows, []), text[offset:]


def _build_chunk(text: str, rows: list[_Row], unparsed_rows: list[tuple[LineError, str]]) -> Chunk:
    if not strict_json.has_unique_keys(text.encode(), values := [row.value for row in rows]):
        rows = list(map(_reparse_strictly, rows))
        values = [row.value for row in rows]
    names, columns = transpose_rows(values) or (None, [])
    if names is None:
        unparsed_rows += [(error, row.text) for row in rows if (error := _find_row_error(row))]
        rows = [row for row in rows if not _find_row_error(row)] if unparsed_rows else rows
        names, columns = transpose_sparse([row.value for row in rows])
    lines = pa.array([row.line for row in rows], pa.int64())
    return Chunk(names, columns, lines, lambda: [row.text for row in rows], unparsed_rows=unparsed_rows)


def _reparse_strictly(row: _Row) -> _Row:
    """Parse `row` again with exact integers and duplicate key detection. On failure, its value is the error."""
    try:
        return row._replace(value=strict_json.decode_with_key_check(row.text))
    except strict_json.DuplicateKeyError as error:
        return row._replace(value=LineError(row.line, _DUPLICATE_KEY_REASON, error.key))
    except ValueError as error:
        return row._replace(value=LineError(row.line, str(error)))


def _find_row_error(row: _Row) -> LineError | None:
    if isinstance(row.value, LineError):
        return row.value
    if not isinstance(row.value, dict):
        return LineError(row.line, f"a row must be a JSON object, not {format_value(row.value)}")
    keys = [key.strip().lower() for key in row.value]
    if len(set(keys)) < len(keys):
        duplicate_key = next(key for key in reversed(row.value) if keys.count(key.strip().lower()) > 1)
        return LineError(row.line, _DUPLICATE_KEY_REASON, duplicate_key)
    return None


def transpose_sparse(objects: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """Return the names and columns of objects that omit keys, or whose keys differ in case or padding."""
    canonical_keys: dict[str, str] = {}
    columns: dict[str, dict[int, Any]] = {}
    for index, row in enumerate(objects):
        for key, value in row.items():
            columns.setdefault(canonical_keys.setdefault(key.strip().lower(), key), {})[index] = value
    return list(columns), [list(map(column.get, range(len(objects)))) for column in columns.values()]
